"""ONNX with QuantizeLinear and DequantizeLinear around each operator, and integer weights."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto
from torch import Tensor

from bittrue.deploy.writers.base import Writer
from bittrue.deploy.writers.onnx_graph import to_array
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.moves import Dropout, Pad
from bittrue.graph.operators.pointwise import Clip
from bittrue.graph.placement import grid_owner
from bittrue.graph.weighted import Weighted
from bittrue.numerics.formats import Format
from bittrue.numerics.quantizer import Grid

PER_CHANNEL_OPSET = 13
WIDE_OPSET = 21
# The types narrower than a byte, each with the first opset that has it.
PACKED: tuple[tuple[Any, int], ...] = ((ml_dtypes.int2, 25), (ml_dtypes.int4, 21))


def packed_types(format: Format) -> list[tuple[Any, int]]:
    def holds(dtype: Any) -> bool:
        return (
            ml_dtypes.iinfo(dtype).min <= format.low and format.high <= ml_dtypes.iinfo(dtype).max
        )

    return [(dtype, opset) for dtype, opset in PACKED if holds(dtype)]


def lowest_opset(q: QuantizedModel) -> int:
    widest = max((each.format.bits for each in q.quantizers()), default=0)
    return WIDE_OPSET if widest > 8 else PER_CHANNEL_OPSET if widest else 0


def narrowest_opset(q: QuantizedModel) -> int:
    """The lowest opset in which every tensor has its narrowest type."""
    weights = [layer.weight_quantizer for layer in q.weighted_layers() if q.target.weights.packed]
    opsets = [opset for each in weights if each for _, opset in packed_types(each.format)[:1]]
    return max([lowest_opset(q), *opsets])


def storage_type(format: Format) -> np.dtype:
    return np.dtype(f"{'int' if format.signed else 'uint'}{format.storage_bits}")


class QdqWriter(Writer):
    """The codes of a quantized layer are named `<layer>.codes`."""

    def __init__(self, q: QuantizedModel, opset: int, signed_weights: bool) -> None:
        super().__init__(q, opset)
        self.signed_weights = signed_weights

    def grid_of(self, name: str) -> tuple[str, str]:
        owner = grid_owner(self.layers, name).name
        return f"{owner}.scale", f"{owner}.zero_point"

    def read(self, name: str) -> str:
        if grid_owner(self.layers, name).quantizer is None:
            return self.results[name]
        # Each reader gets a node of its own, to fuse with.
        return self.emit("DequantizeLinear", self.results[name], *self.grid_of(name))

    def _works_on_codes(self, grid: Grid) -> bool:
        return self.q.target.clip_codes and grid.format.bits <= 8

    def move(self, layer: Layer) -> str:
        (source,) = layer.inputs
        if (grid := self.grid(source)) is None:
            return super().move(layer)
        if isinstance(layer.op, Dropout):
            return self.results[source]
        scale, zero_point = self.grid_of(source)
        if isinstance(layer.op, Pad) and self._works_on_codes(grid):
            codes = layer.op.write(self.emit, self.results[source], zero_point)
        else:
            moved = layer.op.write(self.emit, self.read(source))
            codes = self.emit("QuantizeLinear", moved, scale, zero_point)
        return self.graph.named(codes, f"{layer.name}.codes")

    def finish(self, layer: Layer, result: str) -> str:
        if layer.quantizer is None:
            return super().finish(layer, result)
        grid = layer.quantizer.grid()
        scale, zero_point = self.grid_of(layer.name)
        self.graph.constant(grid.scale, scale)
        self.graph.constant(grid.zero_point, zero_point, storage_type(grid.format))
        quantize = self._clipping_codes if self._works_on_codes(grid) else self._clipping_floats
        codes = quantize(layer, result, grid)
        return self.graph.named(codes, f"{layer.name}.codes")

    def _clipping_codes(self, layer: Layer, result: str, grid: Grid) -> str:
        codes = self.emit("QuantizeLinear", result, *self.grid_of(layer.name))
        allowed = layer.code_bounds(grid)
        ends = tuple(int(each + grid.zero_point) for each in (allowed.low, allowed.high))
        if ends == grid.format.storage_range:
            return codes
        return self.emit("Clip", codes, *(to_array(x, storage_type(grid.format)) for x in ends))

    def _clipping_floats(self, layer: Layer, result: str, grid: Grid) -> str:
        format, allowed, names = grid.format, layer.code_bounds(grid), self.grid_of(layer.name)
        low, high = format.storage_range
        # A grid that starts at zero holds a tensor that is never negative.
        fills_its_type = format.high == high and format.low in (low, format.zero_point)
        if fills_its_type and not layer.separate_clip:
            result = self.emit("Relu", result) if layer.clip else result
            return self.emit("QuantizeLinear", result, *names)
        # Runtimes fuse no other clip than a ReLU, so it gets a pair of quantizers of its own.
        rounded = self.emit("DequantizeLinear", self.emit("QuantizeLinear", result, *names), *names)
        ends = (float(each * allowed.scale) for each in (allowed.low, allowed.high))
        return self.emit("QuantizeLinear", Clip(*ends).write(self.emit, rounded), *names)

    def operands(self, layer: Layer) -> list[str]:
        if not isinstance(layer, Weighted):
            return super().operands(layer)
        x, *parameters = (
            self._quantized(layer) if layer.weight_quantizer else super().operands(layer)
        )
        if self.grid(layer.inputs[0]) and not layer.integer:
            # onnxruntime would quantize the float parameters of a layer that reads codes directly.
            x = self.emit("Sum", x)
        return [x, *parameters]

    def _quantized(self, layer: Weighted) -> list[str]:
        codes, grid, bias, bias_scale = self.deployed(layer)
        inputs = [self.read(layer.inputs[0]), self._weight(f"{layer.name}.weight", codes, grid)]
        if bias is not None:
            name = f"{layer.name}.bias"
            stored = self.graph.constant(bias, name, np.float32 if bias_scale is None else np.int32)
            inputs.append(
                stored if bias_scale is None else self._dequantized(name, stored, bias_scale)
            )
        return inputs

    def _weight(self, name: str, codes: Tensor, grid: Grid) -> str:
        format = grid.format
        # Only full bytes can saturate a kernel that multiplies uint8 by int8.
        unsigned = format.bits == 8 and not self.signed_weights
        dtype = np.dtype("uint8") if unsigned else storage_type(format)
        zero_point = grid.zero_point + 128 * unsigned
        codes = codes + zero_point.view(-1, *[1] * (codes.ndim - 1))
        types = packed_types(format) if self.q.target.weights.packed else []
        packed = [each for each, opset in types if opset <= self.graph.opset]
        stored = self.graph.constant(to_array(codes, dtype), name, (*packed, dtype)[0])
        if packed:
            # The runtime folds the cast as it loads, and then has integer kernels for the result.
            stored = self.emit("Cast", stored, to=TensorProto.INT8)
        return self._dequantized(name, stored, grid.scale, to_array(zero_point, dtype))

    def _dequantized(self, name: str, stored: str, scale: Tensor, zero_point: Any = None) -> str:
        grid = [self.graph.constant(scale, f"{name}.scale")]
        if zero_point is not None:
            grid.append(self.graph.constant(zero_point, f"{name}.zero_point"))
        return self.emit("DequantizeLinear", stored, *grid, **({"axis": 0} if scale.ndim else {}))
