"""What TI's flow does to a calibrated model before it trains."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from bittrue.batches import images_of
from bittrue.calibration.calibrate import calibrate_weights
from bittrue.calibration.sequence import shift_output
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel, evaluating
from bittrue.graph.weighted import Weighted, by_output
from bittrue.methods.tracking import RangeTracking
from bittrue.numerics.quantizer import Coded, next_power_of_two

HARMLESS_WEIGHT = 15
WIDEST_RATIO = 16
# Leaves the weights room to grow before their range doubles.
HEADROOM = 120 / 128
BIAS_RATE = 0.05


def without_outliers(weights: Tensor) -> Tensor:
    """Clamps weights whose largest would leave most of the others no steps."""
    sizes = weights.abs()
    allowed = WIDEST_RATIO * sizes.median()
    if sizes.max() <= HARMLESS_WEIGHT or not 0 < allowed < sizes.max():
        return weights
    limit = HEADROOM * next_power_of_two(allowed)
    return weights.clamp(-limit, limit)


@torch.no_grad()
def constrain_weights(q: QuantizedModel) -> None:
    """In each layer with one weight range: clamps the outliers, and rounds the float weights."""
    q.require_calibration()
    q.remember_float()
    for layer in q.weighted_layers():
        quantizer = layer.weight_quantizer
        if quantizer and not quantizer.channels and not quantizer.format.levels:
            _unfold(layer, without_outliers(layer.weight_on_grid()))
            calibrate_weights(layer, search=False)
            grid = quantizer.grid()
            _unfold(layer, grid.encode(layer.weight_on_grid()) * grid.scale)


def _unfold(layer: Weighted, folded: Tensor) -> None:
    """A channel that folds to all zeros keeps its weights, or its gamma could never recover."""
    gain = by_output(layer.folding()[0], folded)
    alive = by_output(folded.flatten(1).any(1), folded)
    layer.weight.copy_(torch.where(alive, folded / gain, layer.weight))


@torch.no_grad()
def calibrate_biases(q: QuantizedModel, batches: Iterable[Any], track_ranges: bool = True) -> None:
    """Each batch moves every bias a twentieth of the way to the float model's mean output.

    With `track_ranges`, activation ranges follow TI's histogram meanwhile, and no longer learn.
    """
    q.require_calibration()
    q.remember_float()
    reference = q.float_copy()
    with evaluating(q), torch.autocast(q.device.type, enabled=False), ExitStack() as stack:
        if track_ranges:
            tracking = RangeTracking(q, "histogram")
            tracking.attach()
            stack.callback(tracking.end)
        for batch in batches:
            images = q.checked(images_of(batch).to(q.device))
            wanted, found = _mean_outputs(reference, images), _mean_outputs(q, images)
            for layer in q.weighted_layers():
                if layer.name in wanted:
                    shift_output(layer, BIAS_RATE * (wanted[layer.name] - found[layer.name]))


def _mean_outputs(q: QuantizedModel, images: Tensor) -> dict[str, Tensor]:
    """Each weighted layer's mean by channel, before its clip."""
    means = {}

    def step(layer: Layer, *inputs: Any) -> Tensor | Coded:
        observer = layer.quantizer.observer if layer.quantizer else None
        if observer or isinstance(layer, Weighted):
            values = layer.deployed(*inputs) if q.quantizing else layer.compute(*inputs)
            if isinstance(layer, Weighted):
                means[layer.name] = values.movedim(1, -1).flatten(0, -2).mean(0)
            if observer:
                observer(values)
        return layer.exact(*inputs) if q.quantizing else layer.in_float(*inputs)

    q.walk(images, step)
    return means
