"""Setting every range from a few unlabelled images."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bittrue.batches import images_of
from bittrue.calibration.histogram import Histogram
from bittrue.calibration.ranges import activation_grid, weight_grid
from bittrue.calibration.settings import CalibrationSettings
from bittrue.errors import InputError
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel, evaluating
from bittrue.graph.weighted import Weighted
from bittrue.numerics.quantizer import Quantizer


@torch.no_grad()
def calibrate(q: QuantizedModel, batches: Iterable[Any], **options: Any) -> None:
    """Sets the ranges of `q` in one pass over `batches` of images or (images, labels).

    `options` are the fields of `CalibrationSettings`. Under `torch.distributed`, every rank calls
    this with its own share of the images, and all end with the ranges for the whole.
    """
    settings = CalibrationSettings(**options)
    for layer in q.weighted_layers():
        if not all(each.isfinite().all() for each in layer.constants()):
            raise InputError(f"The weights of {layer.name} are not finite.")
    seen = _observe(q, [batches] if isinstance(batches, Tensor) else batches, settings)
    for quantizer, histogram in seen.items():
        quantizer.start_at(activation_grid(histogram, quantizer.format, settings))
    for layer in q.weighted_layers():
        calibrate_weights(layer, settings)


def calibrate_weights(layer: Weighted, settings: CalibrationSettings) -> None:
    if quantizer := layer.weight_quantizer:
        rows = layer.weight_on_grid().reshape(quantizer.channels or 1, -1)
        quantizer.start_at(weight_grid(rows, quantizer.format, settings))


def _observe(
    q: QuantizedModel, batches: Iterable[Any], settings: CalibrationSettings
) -> dict[Quantizer, Histogram]:
    counting = settings.calibration != "minmax"
    sites = [(layer.name, layer.quantizer) for layer in q.layers if layer.quantizer]
    seen = {quantizer: Histogram(q.device, counting) for _, quantizer in sites}

    def observed(layer: Layer, *inputs: Tensor) -> Tensor:
        result = layer.in_float(*inputs)
        if layer.quantizer:
            seen[layer.quantizer].add(result)
        return result

    count = torch.zeros((), device=q.device)
    with evaluating(q), _estimating_new_norms(q), torch.autocast(q.device.type, enabled=False):
        for batch in batches:
            images = q.checked(images_of(batch).to(q.device))
            q.walk(images, observed)
            count += len(images)
    if dist.is_initialized():
        dist.all_reduce(count)
        for histogram in seen.values():
            histogram.merge_ranks()
    if not count:
        raise InputError("Calibration needs at least one image, and there were none.")
    for name, quantizer in sites:
        if not seen[quantizer].finite:
            raise InputError(f"Calibration met a value that is not finite in {name}.")
    return seen


@contextmanager
def _estimating_new_norms(q: QuantizedModel) -> Iterator[None]:
    """Live norms that never saw data learn their statistics now, as training would have them."""
    untrained = [
        n for n in q.live_norms() if (n.running_var == 1).all() and not n.running_mean.any()
    ]
    momenta = {norm: norm.momentum for norm in untrained}
    for norm in untrained:
        norm.train().momentum = None
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
    if dist.is_initialized():
        for norm in untrained:
            for statistic in (norm.running_mean, norm.running_var):
                dist.all_reduce(statistic.div_(dist.get_world_size()))
