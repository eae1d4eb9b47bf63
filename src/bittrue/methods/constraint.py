"""How far weights are from a level set (Kim and Jeong 2021, arXiv 2110.02550)."""

from itertools import pairwise

import torch
from torch import Tensor

from bittrue.graph.model import QuantizedModel
from bittrue.graph.weighted import Weighted
from bittrue.methods.blocks import blocks_of, grids_of, quantizer_of
from bittrue.numerics.formats import LEVEL_SETS
from bittrue.numerics.quantizer import Grid
from bittrue.training.methods import Method


def level_layers(q: QuantizedModel) -> list[Weighted]:
    """The layers whose weights are binary, ternary or shifts."""
    quantized = (layer for layer in q.weighted_layers() if layer.weight_quantizer)
    return [layer for layer in quantized if quantizer_of(layer).format.levels]


def constraint(
    weights: Tensor, grid: Tensor, levels: str, share: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Twice each weight's distance from its level, and the slope of that.

    Only `share` of each gap between two levels is constrained. The window in its middle is free.
    """
    to_steps, to_weights, _, _ = grid.split(1, 1)
    steps = weights * to_steps
    first, *others = pairwise(LEVEL_SETS[levels][0])
    lower, upper = (torch.full_like(steps, level) for level in first)
    for start, end in others:
        beyond = steps >= start
        lower, upper = torch.where(beyond, start, lower), torch.where(beyond, end, upper)
    # Outside the levels, one of these is negative.
    above, below = steps - lower, upper - steps
    reach, nearest = share * (upper - lower) / 2, torch.minimum(above, below)
    value = torch.where(nearest <= reach, 2 * (nearest * to_weights).abs(), 0.0)
    rises = ((above >= 0) & (above < reach)) | (below <= 0)
    falls = (above < 0) | (below <= reach)
    return value, torch.where(rises, 2.0, torch.where(falls, -2.0, 0.0)) * to_weights.sign()


def constraint_failure(q: QuantizedModel) -> float:
    """The mean constraint with no window, over all weights on level sets."""
    blocks = blocks_of(level_layers(q))
    total = sum(
        constraint(block.weights(), grid, str(block.format.levels), 1.0)[0].sum(dtype=torch.float64)
        for block, grid in zip(blocks, grids_of(blocks), strict=True)
    )
    return float(total) / sum(layer.weight.numel() for layer in level_layers(q))


@torch.no_grad()
def scale_levels_by_mean(q: QuantizedModel) -> None:
    """The paper's start: each layer's top level is the mean magnitude of its weights."""
    for layer in level_layers(q):
        quantizer = quantizer_of(layer)
        scale, low, high, format = quantizer.grid()
        mean = layer.weight_on_grid().abs().mean()
        # A layer of zeros keeps its scale.
        scale = torch.where(mean > 0, mean / format.high, scale)
        if format.power_of_two:
            scale = scale.log2().round().exp2()
        quantizer.start_at(Grid(scale, low, high, format))


class ConstraintScore(Method):
    """Logs the constraint-failure score, and changes nothing."""

    def __init__(self, q: QuantizedModel) -> None:
        self.q = q

    def after_epoch(self, epoch: int) -> dict[str, float]:
        return {"constraint_failure": constraint_failure(self.q)}
