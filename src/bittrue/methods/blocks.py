"""Quantized weights as a few matrices, so that a method's pass serves many layers at once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bittrue.graph import folds
from bittrue.graph.weighted import Weighted
from bittrue.numerics.formats import Format
from bittrue.numerics.quantizer import Quantizer, learned_grid
from bittrue.numerics.together import together

# From this size up, copying a layer's weights would cost more than a pass of its own.
LARGE = 2**18


def quantizer_of(layer: Weighted) -> Quantizer:
    assert layer.weight_quantizer is not None
    return layer.weight_quantizer


class Block:
    """Layers of one format and fan-in, seen as one matrix with a row for each output channel."""

    def __init__(self, format: Format, layers: Sequence[Weighted]) -> None:
        self.format, self.layers = format, layers

    def weights(self) -> Tensor:
        return _stacked([layer.weight.detach() for layer in self.layers])

    def gradients(self) -> Tensor:
        return _stacked(self._gradients())

    def set_weights(self, rows: Tensor) -> None:
        _unstack(rows, [layer.weight.detach() for layer in self.layers])

    def set_gradients(self, rows: Tensor) -> None:
        _unstack(rows, self._gradients())

    def _gradients(self) -> list[Tensor]:
        weights = (layer.weight for layer in self.layers)
        return [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]


def blocks_of(layers: Iterable[Weighted]) -> list[Block]:
    groups: dict[tuple[Format, Any], list[Weighted]] = defaultdict(list)
    for layer in layers:
        size = layer.weight.numel()
        kind = layer if size >= LARGE else size // len(layer.weight)
        groups[quantizer_of(layer).format, kind].append(layer)
    return [Block(format, group) for (format, _), group in groups.items()]


@torch.no_grad()
def grids_of(blocks: Sequence[Block]) -> list[Tensor]:
    """For each row: the factors from weights to steps and back, and the lowest and highest code."""
    layers = [layer for block in blocks for layer in block.layers]
    grids = together(learned_grid, {layer: quantizer_of(layer).state() for layer in layers})
    arguments = {layer: folds.factor_arguments(layer, grids[layer]) for layer in layers}
    factors = together(folds.weight_factors, arguments)
    rows = torch.cat([factors[layer][0] for layer in layers])
    # A zero gamma, folded in, leaves a channel's weights with no grid.
    rows[:, 1] = torch.where(rows[:, 0].abs() < 2**-60, 0.0, 1 / rows[:, 0])
    heights = [sum(len(layer.weight) for layer in block.layers) for block in blocks]
    return [each.clone() for each in rows.split(heights)]


def agreed_grids(blocks: Sequence[Block]) -> list[Tensor]:
    """The first rank's. A folded grid follows batch norm's statistics, which differ in a step."""
    grids = grids_of(blocks)
    for grid in grids if dist.is_initialized() else ():
        dist.broadcast(grid, 0)
    return grids


def _stacked(tensors: list[Tensor]) -> Tensor:
    """A view, for one channels-last tensor. The order of columns is the same in any layout."""
    parts = [each.movedim(1, -1).flatten(1) for each in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _unstack(rows: Tensor, tensors: list[Tensor]) -> None:
    if rows.data_ptr() != tensors[0].data_ptr():
        targets = [each.movedim(1, -1) for each in tensors]
        parts = rows.split([len(each) for each in tensors])
        torch._foreach_copy_(targets, [p.view_as(t) for p, t in zip(parts, targets, strict=True)])
