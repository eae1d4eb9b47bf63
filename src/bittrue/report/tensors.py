"""Each layer's bits, its rounding noise, and where its values lie on their grid."""

import math
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.costs import multiply_accumulates
from bittrue.graph.layer import Layer, real
from bittrue.graph.model import QuantizedModel, evaluating
from bittrue.graph.operators.moves import Move
from bittrue.graph.weighted import Weighted
from bittrue.numerics.formats import LEVEL_SETS
from bittrue.numerics.quantizer import Coded, Grid

BINS = 64
MOST_VALUES = 2**16
MOST_LEVELS_DRAWN = 32
NOISELESS_DB = 99.0
# The pass stays within this many multiply-accumulates, so that large models get fewer images.
WORK, MOST_IMAGES = 2e10, 32
# Handling a value takes about as long as this many of them.
WORK_PER_VALUE = 100


def images_to_inspect(q: QuantizedModel) -> int:
    each = sum(map(multiply_accumulates, q.weighted_layers()))
    each += WORK_PER_VALUE * sum(abs(math.prod(layer.shape)) for layer in q.layers)
    return max(2, min(MOST_IMAGES, int(WORK / (each or 1))))


@torch.no_grad()
def inspect_layers(q: QuantizedModel, images: Tensor) -> list[dict[str, Any]]:
    """A row for each layer that has weights or rounds its output."""
    rows: list[dict[str, Any]] = []

    def step(layer: Layer, *inputs: Tensor | Coded) -> Tensor | Coded:
        if isinstance(layer.op, Move) or not (layer.quantizer or isinstance(layer, Weighted)):
            return layer.exact(*inputs)
        row = {
            "name": layer.name,
            "kind": layer.kind,
            "integer": layer.integer,
            "has_weights": isinstance(layer, Weighted),
            "weights": _weights(layer),
            "output": None,
        }
        rows.append(row)
        values = _unrounded(layer, *inputs)
        if layer.quantizer is None:
            return values
        grid, flat = layer.quantizer.grid(), values.permute(values.dim_order()).flatten()
        row["output"] = _on_grid(_thinned(flat[None]), grid)
        return Coded(grid.encode(values), grid)

    with evaluating(q):
        q.walk(q.checked(images.to(q.device)), step)
    return rows


def _unrounded(layer: Layer, *inputs: Tensor | Coded) -> Tensor:
    if not isinstance(layer, Weighted):
        # Not as deployed: matching a runtime's float functions bit for bit is slow.
        return layer.in_float(*map(real, inputs))
    values = layer.deployed(*inputs)
    return layer.clip(values) if layer.clip else values


def _weights(layer: Layer) -> dict[str, Any] | None:
    if not isinstance(layer, Weighted) or layer.weight_quantizer is None:
        return None
    grid, weight = layer.weight_quantizer.grid(), layer.weight_on_grid()
    rows = weight.permute(0, *range(2, weight.ndim), 1).reshape(grid.scale.numel(), -1)
    scale, low, high = (each.reshape(-1, 1) for each in grid[:3])
    return _on_grid(_thinned(rows), Grid(scale, low, high, grid.format))


def _thinned(rows: Tensor) -> Tensor:
    if rows.numel() <= MOST_VALUES:
        return rows
    count, generator = max(1, MOST_VALUES // len(rows)), torch.Generator().manual_seed(0)
    return rows[:, torch.randint(rows.shape[1], (count,), generator=generator).to(rows.device)]


def _on_grid(rows: Tensor, grid: Grid) -> dict[str, Any]:
    """Positions are shares of the histogram's width, which reaches past the grid on each side."""
    format, span = grid.format, grid.format.high - grid.format.low
    noise = float((grid.encode(rows) * grid.scale - rows).double().square().sum())
    signal = float(rows.double().square().sum())
    steps, margin = rows / grid.scale - grid.low, max(0.15 * span, 0.75)
    width = span + 2 * margin
    bins = ((steps + margin) * BINS / width).nan_to_num().clamp(0, BINS - 1).long()
    codes = LEVEL_SETS[format.levels][0] if format.levels else range(format.low, format.high + 1)
    drawn = codes if len(codes) <= MOST_LEVELS_DRAWN else (codes[0], codes[-1])
    decibels = 10 * math.log10(signal / noise) if signal > 0 and noise > 0 else NOISELESS_DB
    return {
        "format": str(format),
        "decibels": round(min(decibels, NOISELESS_DB), 1),
        "clipped": 100 * float(((steps < -0.5) | (steps > span + 0.5)).float().mean()),
        "counts": torch.bincount(bins.flatten().cpu(), minlength=BINS).tolist(),
        "levels": [round((code - format.low + margin) / width, 4) for code in drawn],
    }
