"""Compares each layer with the runtime's, on the inputs that the runtime gave it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.deploy.runtime import OnnxRuntime
from bittrue.deploy.writer import OUTPUT
from bittrue.errors import InputError
from bittrue.graph.layer import Layer, real
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.moves import Move
from bittrue.numerics.quantizer import Coded

# Float kernels sum in different orders. This share of a tensor's largest value is one step.
FLOAT_ROUNDING = 1e-4


@dataclass
class LayerResult:
    name: str
    allowed_steps: int
    values: int = 0
    differing: int = 0
    mismatches: int = 0
    """Values that differ by more than is allowed."""
    largest_gap: float = 0.0
    """In steps of the layer's grid, or of float rounding."""

    def add(self, gaps: Tensor) -> None:
        gaps = gaps.nan_to_num(torch.inf, torch.inf)
        self.values += gaps.numel()
        if largest := float(gaps.max()):
            self.differing += int(gaps.count_nonzero())
            self.mismatches += int((gaps > self.allowed_steps).sum())
            self.largest_gap = max(self.largest_gap, largest)


def reproduced(layer: Layer) -> bool:
    """Whether `exact` repeats the runtime's arithmetic, on a processor that it was written for."""
    return layer.integer or layer.op.reproducible


class LayerComparison:
    def __init__(self, q: QuantizedModel, runtime: OnnxRuntime, bit_true: bool) -> None:
        self.q, self.runtime = q, runtime
        present = runtime.tensor_names()
        self.tensors: dict[str, str] = {}
        for layer in q.layers:
            names = [f"{layer.name}.codes", f"{layer.name}.rounded", layer.name]
            names += [OUTPUT] * (layer is q.layers[-1])
            if found := [name for name in names if name in present]:
                self.tensors[layer.name] = found[0]
            elif layer.inputs and not isinstance(layer.op, Move):
                raise InputError(f"The file has no layer {layer.name}: it is another model's.")
        self.results = {
            layer.name: LayerResult(layer.name, 0 if bit_true and reproduced(layer) else 1)
            for layer in q.layers
            if layer.name in self.tensors
        }

    def add(self, images: Tensor) -> None:
        seen = self.runtime.inspect(images, self.tensors.values())

        def compared(layer: Layer, *inputs: Tensor | Coded) -> Tensor | Coded:
            ours = layer.exact(*inputs)
            if layer.name not in self.tensors:
                return ours
            name = self.tensors[layer.name]
            theirs = seen.pop(name).to(self.q.device)
            if theirs.shape != real(ours).shape:
                raise InputError(
                    f"{layer.name} has another shape in the file: it is another model's."
                )
            if isinstance(ours, Coded):
                stored, grid = name.endswith(".codes"), ours.grid
                codes = (
                    theirs.float() - grid.zero_point if stored else (theirs / grid.scale).round()
                )
                self.results[layer.name].add((codes - ours.codes).abs())
                return Coded(codes, grid)
            gaps = torch.where(theirs == ours, 0.0, (theirs.float() - ours.float()).abs())
            largest = ours.float().nan_to_num(0, 0, 0).abs().max()
            self.results[layer.name].add(gaps / (FLOAT_ROUNDING * largest).clamp(min=1e-30))
            return theirs

        self.q.walk(self.q.checked(images.to(self.q.device)), compared)
