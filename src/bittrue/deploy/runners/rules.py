"""Targets whose own tools are not at hand: their documented rules, checked on the file."""

from collections.abc import Iterator

import numpy as np

from bittrue.deploy.runners.base import OnnxFile
from bittrue.deploy.runners.grids import Grids
from bittrue.deploy.runners.onnxruntime import Reference

Broken = Iterator[tuple[str, str]]
"""Rules, each with a node that breaks it."""

PRODUCTS = ("Conv", "Gemm")
TIDL_OPSET = 19
TIDL_SYMMETRIC = (
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Mul", "Sigmoid", "HardSigmoid", "LeakyRelu"),
    *("Slice", "Pad"),
)


def worded(owner: str, broken: Broken) -> list[str]:
    first: dict[str, str] = {}
    for rule, node in broken:
        first.setdefault(rule, node)
    return [f"{node} breaks a rule of {owner}: {rule}." for rule, node in first.items()]


def _common_rules(file: OnnxFile, grids: Grids) -> Broken:
    for node, scale, _ in grids.all:
        if not (np.isfinite(scale) & (scale > 0)).all():
            yield "scales are positive", node.name
        if scale.size > 1 and node.input[0] not in grids.stored:
            yield "activations have one range for the whole tensor", node.name
    for node in file.model.graph.node:
        weight = grids.read(node.input[1]) if node.op_type in PRODUCTS else None
        if weight and (weight.zero_point.dtype != np.int8 or weight.zero_point.any()):
            yield "weights are symmetric int8", node.name


def tensorrt_rules(file: OnnxFile) -> Broken:
    grids = Grids(file)
    yield from _common_rules(file, grids)
    for node, _, zero_point in grids.all:
        if zero_point.dtype == np.int32:
            yield "biases are float", node.name
        elif zero_point.dtype != np.int8 or zero_point.any():
            yield "codes are int8 with zero point 0", node.name
    for node in file.model.graph.node:
        if node.op_type.startswith("QLinear") or node.op_type.endswith("Integer"):
            yield "quantization is spelled with Q and DQ nodes", node.name


def tidl_rules(file: OnnxFile) -> Broken:
    grids, graph = Grids(file), file.model.graph
    yield from _common_rules(file, grids)
    if file.model.opset_import[0].version > TIDL_OPSET:
        yield f"the opset is at most {TIDL_OPSET}", "The file"
    if not all(size.dim_value for size in graph.input[0].type.tensor_type.shape.dim):
        yield "shapes are fixed", graph.input[0].name
    for node, _, zero_point in grids.all:
        if zero_point.dtype not in (np.int8, np.uint8, np.int32):
            yield "codes have 8 bits", node.name
    if (first := grids.written(graph.input[0].name)) and first.zero_point.any():
        yield "the input is symmetric", first.node.name
    for node in graph.node:
        standalone_relu = node.op_type == "Relu" and not grids.is_fused_clip(node)
        if node.op_type in TIDL_SYMMETRIC or standalone_relu:
            around = [*map(grids.read, node.input), grids.written(node.output[0])]
            if grids.surround(node) and any(each and each.zero_point.any() for each in around):
                yield f"{node.op_type} reads and writes symmetric tensors", node.name


class TensorRtRules(Reference):
    caveat = (
        "TensorRT was not run, as it or a GPU is missing. The file was checked against its "
        "documented rules, and run in float."
    )

    def broken_rules(self) -> list[str]:
        return worded("TensorRT", tensorrt_rules(self))


class TidlRules(Reference):
    caveat = (
        "TI's own compiler was not run. The file was checked against its documented rules for "
        "quantization, and run in float."
    )

    def broken_rules(self) -> list[str]:
        return worded("TIDL", tidl_rules(self))
