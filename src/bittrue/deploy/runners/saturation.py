"""Finds out whether a runtime's kernels overflow when they add two uint8-by-int8 products."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from bittrue.deploy.metadata import OUTPUT
from bittrue.deploy.runners.base import OnnxFile
from bittrue.deploy.writers.onnx_graph import OnnxGraph

# Two products of 255 and this much still fit in int16.
SAFE_WEIGHT = 64
CHANNELS = 32


def saturates(runtime: OnnxFile, layer: str) -> bool:
    weight = runtime.constants().get(f"{layer}.weight")
    if weight is None or weight.dtype != np.int8 or abs(weight.astype(int)).max() <= SAFE_WEIGHT:
        return False
    probe = _largest_products()
    probe.metadata_props.extend(runtime.model.metadata_props)
    return float(type(runtime)(probe)(torch.full((1, CHANNELS, 4, 4), 255.0)).max()) < 254


def _largest_products() -> onnx.ModelProto:
    """A convolution of 255s with 127s, scaled so that the right answer is 255."""
    graph = OnnxGraph(13)

    def rounded(x: str) -> str:
        grid = (1.0, np.uint8(0))
        return graph.emit("DequantizeLinear", graph.emit("QuantizeLinear", x, *grid), *grid)

    codes = np.full((CHANNELS, CHANNELS, 1, 1), 127, np.int8)
    weight = graph.emit("DequantizeLinear", codes, 1 / (127 * CHANNELS), np.int8(0))
    graph.named(rounded(graph.emit("Conv", rounded("images"), weight)), OUTPUT)
    images, logits = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, CHANNELS, 4, 4))
        for name in ("images", OUTPUT)
    )
    return graph.model(images, logits)
