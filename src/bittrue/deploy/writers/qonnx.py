"""QONNX, in which Quant nodes round float tensors.

Its executor computes in float32, where products of scaled values round but sums of whole numbers
do not. So every Quant node has scale 1, and the scales stand around it as Div and Mul nodes, which
FINN and hls4ml fold into their thresholds.
"""

import numpy as np
import torch

from bittrue.deploy.writers.base import Writer
from bittrue.graph.layer import Layer, by_channel
from bittrue.graph.operators.arithmetic import Pool
from bittrue.graph.weighted import Weighted
from bittrue.numerics.quantizer import Grid

DOMAIN = "qonnx.custom_op.general"


class QonnxWriter(Writer):
    """The codes of a quantized layer are named `<layer>.centred`."""

    def read(self, name: str) -> str:
        grid = self.grid(name)
        return self.emit("Mul", self.results[name], grid.scale) if grid else self.results[name]

    def move(self, layer: Layer) -> str:
        (source,) = layer.inputs
        if self.grid(source) is None:
            return super().move(layer)
        moved = layer.write(self.emit, self.results[source])
        return self.graph.named(moved, f"{layer.name}.centred")

    def compute(self, layer: Layer) -> str:
        if isinstance(layer, Weighted) and layer.weight_quantizer:
            return self._product(layer)
        if isinstance(layer.op, Pool) and layer.integer and (grid := self.grid(layer.inputs[0])):
            return self.emit(
                "Mul", layer.write(self.emit, self.results[layer.inputs[0]]), grid.scale
            )
        return super().compute(layer)

    def _product(self, layer: Weighted) -> str:
        (source,), (codes, grid, bias, _) = layer.inputs, self.deployed(layer)
        weight, scale = self.graph.constant(codes, f"{layer.name}.weight"), grid.scale
        weight = self._quant(weight, grid)
        if grid.format.levels == "binary":
            # It has no zero, which is all that is left of a dead channel.
            scale = torch.where(codes.flatten(1).any(1), scale, 0.0)
        if source_grid := self.grid(source):
            scale = source_grid.scale * scale
        sums = layer.write(self.emit, self.results[source], weight)
        rank = len(layer.shape)
        result = self.emit("Mul", sums, by_channel(scale, rank)[None])
        return result if bias is None else self.emit("Add", result, by_channel(bias, rank)[None])

    def finish(self, layer: Layer, result: str) -> str:
        if layer.quantizer is None:
            return super().finish(layer, result)
        grid = layer.quantizer.grid()
        if clip := layer.separate_clip:
            result = clip.write(self.emit, result)
        steps = self.emit("Div", result, grid.scale)
        # FINN takes unsigned codes only from a ReLU.
        steps = steps if grid.low < 0 else self.emit("Relu", steps)
        return self.graph.named(self._quant(steps, grid), f"{layer.name}.centred")

    def _quant(self, steps: str, grid: Grid) -> str:
        if grid.format.levels == "binary":
            return self.emit("BipolarQuant", steps, 1.0, domain=DOMAIN)
        low, high = int(grid.low.min()), int(grid.high.max())
        bits = high.bit_length() + (low < 0)
        return self.emit(
            "Quant",
            steps,
            *np.array([1, 0, bits], np.float32),
            domain=DOMAIN,
            signed=int(low < 0),
            narrow=int(high - low < 2**bits - 1),
            rounding_mode="ROUND",
        )
