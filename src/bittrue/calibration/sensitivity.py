"""The damage that each convolution and linear layer would do at each width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.calibration.costs import multiply_accumulates
from bittrue.calibration.fisher import Fisher, rounding_damage
from bittrue.calibration.ranges import weight_grid
from bittrue.errors import InputError
from bittrue.graph.model import QuantizedModel
from bittrue.graph.scheme import Bits
from bittrue.graph.weighted import Weighted
from bittrue.graph.widths import activation_format, weight_format, weight_width
from bittrue.targets.target import Target

WIDTHS = (2, 3, 4, 5, 6, 8)
VALUES_FOR_RANGE = 2**13


@dataclass(frozen=True)
class Sensitivity:
    name: str
    weights: int
    multiply_accumulates: int
    weight_damage: dict[int, float]
    """By width: the divergence from float's answers, in nats, if only these were rounded."""
    input_damage: dict[int, float]

    def damage(self, bits: Bits) -> float:
        """Widths that were not measured are wide enough to do none."""
        of_weights = self.weight_damage.get(bits.weights or 0, 0.0)
        return of_weights + self.input_damage.get(bits.activations or 0, 0.0)


def weight_widths(target: Target) -> list[int]:
    return [width for width in WIDTHS if weight_width(width, target) in target.weights.bits]


def input_widths(target: Target) -> list[int]:
    return [width for width in WIDTHS if width in target.activations.bits]


@torch.no_grad()
def measure(q: QuantizedModel, chunks: Sequence[Tensor]) -> list[Sensitivity]:
    """Of `q`'s float weights, so that it need not be calibrated."""
    widths = input_widths(q.target)
    sums = {layer: dict.fromkeys(widths, 0.0) for layer in q.weighted_layers()}

    def note(layer: Weighted, values: Tensor, gradient: Tensor) -> None:
        some = _some_of(values)
        for width in widths:
            format = activation_format(width, bool(some.min() >= 0), q.target)
            sums[layer][width] += rounding_damage(values, gradient, weight_grid(some, format, True))

    fisher = Fisher(q, chunks, on_input=note)
    found = [
        Sensitivity(
            layer.name,
            layer.weight.numel(),
            multiply_accumulates(layer),
            {n: fisher.weight_damage(layer, _error(layer, n)) for n in weight_widths(q.target)},
            {width: total / fisher.images for width, total in totals.items()},
        )
        for layer, totals in sums.items()
    ]
    for each in found:
        if not all(map(math.isfinite, (*each.weight_damage.values(), *each.input_damage.values()))):
            raise InputError(f"The analysis met a value that is not finite in {each.name}.")
    return found


def _some_of(values: Tensor) -> Tensor:
    """One row of random values and the extremes, which is enough to choose a range by."""
    flat = values.permute(values.dim_order()).flatten()
    if len(flat) <= VALUES_FOR_RANGE:
        return flat[None]
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randint(len(flat), (VALUES_FOR_RANGE,), generator=generator).to(flat.device)
    return torch.cat([flat[chosen], torch.stack(flat.aminmax())])[None]


def _error(layer: Weighted, width: int) -> Tensor:
    weight, target = layer.constants()[0], layer.target
    rows = weight.reshape(len(weight) if layer.kind in target.weights.per_channel else 1, -1)
    grid = weight_grid(rows, weight_format(Bits(width, None), target), True)
    return (grid.encode(rows) * grid.scale - rows).view(weight.shape)
