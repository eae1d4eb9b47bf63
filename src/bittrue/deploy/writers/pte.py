"""An ExecuTorch program with our scales, lowered to XNNPACK."""

import json
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.deploy.metadata import OUTPUT, Metadata
from bittrue.deploy.quiet import quiet
from bittrue.errors import RunError
from bittrue.graph.activation import Activation
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.arithmetic import GlobalPool
from bittrue.graph.operators.foreign import Foreign
from bittrue.graph.operators.moves import Dropout
from bittrue.graph.operators.pointwise import Clip
from bittrue.graph.placement import grid_owner
from bittrue.graph.weighted import Weighted
from bittrue.numerics.quantizer import Grid

DESCRIPTION = "bittrue"
"""The program's method that returns its metadata, as JSON."""
INT8 = (-128, 127, torch.int8)
_CLIPS = ("relu", "hardtanh")
_INTEGER_KERNELS = (
    *("convolution", "linear", "add", "mul", "cat", "mean", "max_pool2d", "slice_copy"),
    *_CLIPS,
)
_PLUMBING = ("quantize", "view", "permute", "clone", "dim_order")


class _Decomposed(nn.Module):
    """The model on int8 tensors, spelled in the operators that ExecuTorch's partitioner knows."""

    def __init__(self, q: QuantizedModel, outputs: Sequence[str]) -> None:
        super().__init__()
        self.steps, self.outputs = tuple(q.layers), outputs
        self.grids: dict[str, tuple[float, int]] = {}
        self.clips: dict[str, Clip | None] = {}
        self.stored = nn.ModuleList(nn.Module() for _ in q.layers)
        layers = q.named_layers()
        for layer, holder in zip(q.layers, self.stored, strict=True):
            if quantizer := grid_owner(layers, layer.name).quantizer:
                grid = quantizer.grid()
                self.grids[layer.name] = float(grid.scale), int(grid.zero_point)
            self.clips[layer.name] = layer.separate_clip
            source = grid_owner(layers, layer.inputs[0]).quantizer if layer.inputs else None
            for index, value in enumerate(_constants(layer, source.grid() if source else None)):
                holder.register_buffer(f"at{index}", value.detach().contiguous().clone())

    def forward(self, images: Tensor) -> list[Tensor]:
        ops, values = torch.ops.quantized_decomposed, dict[str, Tensor]()

        def read(name: str) -> Tensor:
            # Each reader gets a node of its own, or the delegate is split there.
            grid = self.grids.get(name)
            return ops.dequantize_per_tensor(values[name], *grid, *INT8) if grid else values[name]

        for layer, holder in zip(self.steps, self.stored, strict=True):
            if isinstance(layer.op, Dropout):
                values[layer.name] = values[layer.inputs[0]]
                continue
            skipped = [images] * (isinstance(layer.op, Foreign) or not values)
            inputs = skipped + [read(name) for name in layer.inputs[len(skipped) :]]
            result = _compute(layer, inputs, list(holder.buffers()))
            result = clip(result) if (clip := self.clips[layer.name]) else result
            grid = self.grids.get(layer.name)
            values[layer.name] = ops.quantize_per_tensor(result, *grid, *INT8) if grid else result
        return [read(self.steps[-1].name if name == OUTPUT else name) for name in self.outputs]


def _constants(layer: Layer, source: Grid | None) -> Sequence[Tensor]:
    if isinstance(layer, Weighted) and layer.weight_quantizer:
        codes, grid, bias, bias_scale = layer.deployed_parameters(source)
        scale = grid.scale.expand(len(codes))
        # Lowering divides the bias by the same product of scales, and rounds.
        bias = bias if bias_scale is None else (bias * bias_scale).float()
        return codes.to(torch.int8), scale, torch.zeros(len(codes), dtype=torch.int64), bias
    if isinstance(layer, Activation):
        return layer.gains.view(2, -1, *[1] * (len(layer.shape) - 2)).unbind() * layer.rescales
    return layer.constants()


def _compute(layer: Layer, inputs: list[Tensor], constants: list[Tensor]) -> Tensor:
    if isinstance(layer, Weighted) and layer.weight_quantizer:
        *weight, bias = constants
        dequantize = torch.ops.quantized_decomposed.dequantize_per_channel
        return layer.op(*inputs, dequantize(*weight, 0, -127, 127, torch.int8), bias)
    if isinstance(layer, Activation) and constants:
        return layer.op(inputs[0] * constants[0]) * constants[1]
    if isinstance(layer.op, GlobalPool):
        return inputs[0].mean((-1, -2), keepdim=True)
    return layer.op(*inputs, *constants)


def _census(program: Any) -> dict[str, Counter[str]]:
    """The operators inside and outside the delegates, by whether XNNPACK has them on codes."""
    found = {"integer": Counter[str](), "floating": Counter[str]()}
    delegates = (getattr(each, "original_module", None) for each in program.graph_module.children())
    for graph in (program.graph, *(each.graph for each in delegates if each)):
        for node in graph.nodes:
            name = _operator(node)
            on_codes = all(_operator(x).startswith("dequantize") for x in node.all_input_nodes[:2])
            is_fused = name in _CLIPS and not on_codes
            if name and not (is_fused or any(part in name for part in _PLUMBING)):
                integer = on_codes and name in _INTEGER_KERNELS and graph is not program.graph
                found["integer" if integer else "floating"][name] += 1
    return found


def _operator(node: Any) -> str:
    schema = getattr(node.target, "_schema", None)
    return schema.name.partition("::")[2] if schema else ""


def write_program(q: QuantizedModel, outputs: Sequence[str] = (OUTPUT,)) -> bytes:
    """`outputs` may name layers too, whose results are then returned as real values."""
    with quiet():
        # It registers the quantize and dequantize operators.
        import_module("torch.ao.quantization.fx._decomposed")
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import EdgeCompileConfig, EdgeProgramManager
        from executorch.exir import to_edge_transform_and_lower as lower

        example = torch.zeros(1, *q.layers[0].shape[1:])
        config = EdgeCompileConfig(_check_ir_validity=False)
        try:
            program = torch.export.export(_Decomposed(q, outputs), (example,), strict=False)
            lowered = lower(program, partitioner=[XnnpackPartitioner()], compile_config=config)
            census = _census(lowered.exported_program())
            description = json.dumps(Metadata.of(q).entries() | {"census": census})
            described = EdgeProgramManager(
                lowered.exported_program(), {DESCRIPTION: description}, config
            )
            return bytes(described.to_executorch().buffer)
        except Exception as error:  # Its passes raise every type.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise RunError(f"ExecuTorch cannot lower the model: {cause}") from error
