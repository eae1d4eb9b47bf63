"""Compares each layer with the runtime's, on the inputs that the runtime gave it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.deploy.metadata import OUTPUT
from bittrue.deploy.runners.base import Runtime
from bittrue.errors import InputError
from bittrue.graph.layer import Layer, real
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.moves import Move
from bittrue.numerics.quantizer import Coded, Grid

# How writers name a layer's result: as stored, minus the zero point, or as real values.
SUFFIXES = (".codes", ".centred", ".rounded", "")


@dataclass
class LayerResult:
    name: str
    allowed_steps: int
    values: int = 0
    differing: int = 0
    mismatches: int = 0
    """Values that differ by more than is allowed, or that no rounding would give."""
    largest_gap: float = 0.0
    """In steps of the layer's grid, or of float rounding."""

    def add(self, gaps: Tensor, misrounded: Tensor | bool = False) -> None:
        gaps = gaps.nan_to_num(torch.inf, torch.inf)
        self.values += gaps.numel()
        if largest := float(gaps.max()):
            self.differing += int(gaps.count_nonzero())
            self.mismatches += int(((gaps > self.allowed_steps) | misrounded).sum())
            self.largest_gap = max(self.largest_gap, largest)


class LayerComparison:
    def __init__(self, q: QuantizedModel, runtime: Runtime) -> None:
        self.q, self.runtime = q, runtime
        present = runtime.tensor_names()
        self.tensors: dict[str, str] = {}
        for layer in q.layers:
            names = [layer.name + suffix for suffix in SUFFIXES]
            names += [OUTPUT] * (layer is q.layers[-1])
            if found := [name for name in names if name in present]:
                self.tensors[layer.name] = found[0]
            elif layer.inputs and not isinstance(layer.op, Move):
                raise InputError(f"The file has no layer {layer.name}: it is another model's.")
        self.results = {
            layer.name: LayerResult(layer.name, self._allowed_steps(layer))
            for layer in q.layers
            if layer.name in self.tensors
        }
        self.results[OUTPUT] = LayerResult(OUTPUT, 1)

    def _allowed_steps(self, layer: Layer) -> int:
        if self.runtime.reproduces(layer):
            return 0
        return math.ceil(self.runtime.slack(layer.quantizer.format.bits)) if layer.quantizer else 1

    def add(self, images: Tensor) -> Tensor:
        """Returns the logits that the runtime gave while it showed its layers."""
        parts = images.split(self.runtime.at_once or len(images))
        return torch.cat([self._add(part) for part in parts])

    def _add(self, images: Tensor) -> Tensor:
        seen = self.runtime.inspect(images, dict.fromkeys([*self.tensors.values(), OUTPUT]))
        logits = seen[OUTPUT]

        def compared(layer: Layer, *inputs: Tensor | Coded) -> Tensor | Coded:
            ours = layer.exact(*inputs)
            if layer.name not in self.tensors:
                return ours
            theirs = seen.pop(self.tensors[layer.name]).to(self.q.device)
            if isinstance(ours, Coded):
                return self._compare_codes(layer, inputs, ours, theirs)
            return self._compare_floats(layer.name, ours, theirs)

        last = self.q.walk(self.q.checked(images.to(self.q.device)), compared)
        # The last codes may be right, and yet be turned into the wrong logits.
        self._compare_floats(OUTPUT, real(last), logits.to(self.q.device))
        return logits

    def _compare_codes(
        self, layer: Layer, inputs: tuple[Tensor | Coded, ...], ours: Coded, theirs: Tensor
    ) -> Coded:
        _require_same_shape(layer.name, ours.codes, theirs)
        codes = _centred(theirs, self.tensors[layer.name], ours.grid)
        gaps = (codes - ours.codes).abs()
        misrounded = gaps > 0
        if gaps.any() and not isinstance(layer.op, Move):
            misrounded &= ~self._may_round_to(codes, layer, inputs, ours.grid)
            misrounded &= misrounded.float().mean() > self.runtime.strays
        self.results[layer.name].add(gaps, misrounded)
        return Coded(codes.round().clamp(ours.grid.low, ours.grid.high), ours.grid)

    def _may_round_to(
        self, codes: Tensor, layer: Layer, inputs: tuple[Tensor | Coded, ...], grid: Grid
    ) -> Tensor:
        """Where the value before rounding lay close enough to these codes.

        A wrong zero point, scale or bias can stay within one step, but it cannot pass this.
        """
        steps = layer.steps(grid, *inputs).clamp(grid.low, grid.high)
        return (codes - steps).abs() <= 0.5 + self.runtime.slack(grid.format.bits)

    def _compare_floats(self, name: str, ours: Tensor, theirs: Tensor) -> Tensor:
        _require_same_shape(name, ours, theirs)
        gaps = torch.where(theirs == ours, 0.0, (theirs.float() - ours.float()).abs())
        step = self.runtime.float_rounding * ours.float().nan_to_num(0, 0, 0).abs().max()
        self.results[name].add(gaps / step.clamp(min=1e-30))
        return theirs


def _require_same_shape(name: str, ours: Tensor, theirs: Tensor) -> None:
    if ours.shape != theirs.shape:
        raise InputError(f"{name} has another shape in the file: it is another model's.")


def _centred(values: Tensor, name: str, grid: Grid) -> Tensor:
    """The codes of the tensor `name`. Real values that miss the grid keep their fractions."""
    if name.endswith(".codes"):
        return values.float() - grid.zero_point
    if name.endswith(".centred"):
        return values
    steps = values / grid.scale
    return torch.where((steps - steps.round()).abs() < 0.1, steps.round(), steps)
