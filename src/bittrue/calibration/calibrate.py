"""Setting every range from a few unlabelled images."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bittrue.batches import images_of
from bittrue.calibration.equalization import Channels, equalize
from bittrue.calibration.histogram import Histogram
from bittrue.calibration.ranges import activation_grid, weight_grid
from bittrue.calibration.sample import draw_sample
from bittrue.calibration.sequence import mend_layers
from bittrue.calibration.settings import CalibrationSettings
from bittrue.errors import InputError
from bittrue.graph.activation import Activation
from bittrue.graph.fusion import find_readers
from bittrue.graph.layer import Layer, by_channel
from bittrue.graph.model import QuantizedModel, evaluating, require_prepared
from bittrue.graph.weighted import Weighted
from bittrue.options import from_keywords

CHUNK = 16


@torch.no_grad()
def calibrate(q: QuantizedModel, batches: Iterable[Any], **options: Any) -> None:
    """Calibrates `q` in one pass over `batches` of images or (images, labels).

    `options` are the fields of `CalibrationSettings`. Under `torch.distributed`, every rank calls
    this with its own share of the images, and all end with the result for the whole.
    """
    require_prepared(q)
    settings = from_keywords(CalibrationSettings, options)
    for layer in q.weighted_layers():
        if not all(each.isfinite().all() for each in layer.constants()):
            raise InputError(f"The weights of {layer.name} are not finite.")
    batches = [batches] if isinstance(batches, Tensor) else batches
    images = (q.checked(images_of(batch).to(q.device)) for batch in batches)
    with evaluating(q), torch.autocast(q.device.type, enabled=False):
        if settings.calibration == "full" and any(q.quantizers()):
            _calibrate_fully(q, images, settings)
        else:
            _set_ranges(q, images, settings, across_ranks=dist.is_initialized())
    if dist.is_initialized():
        # Processors may round differently, and ranks must start alike.
        for tensor in q.state_dict().values():
            shared = tensor.contiguous()
            dist.broadcast(shared, 0)
            tensor.copy_(shared)


def calibrate_weights(layer: Weighted, search: bool) -> None:
    if quantizer := layer.weight_quantizer:
        rows = layer.weight_on_grid().reshape(quantizer.channels or 1, -1)
        quantizer.start_at(weight_grid(rows, quantizer.format, search))


def _calibrate_fully(
    q: QuantizedModel, images: Iterable[Tensor], settings: CalibrationSettings
) -> None:
    finite = Histogram(q.device, counting=False)

    def noted(batch: Tensor) -> Tensor:
        finite.add(batch, len(batch))
        return batch

    sample = draw_sample(map(noted, images), settings.calibration_images)
    if dist.is_initialized():
        finite.merge_ranks()
    _require(len(sample), {q.layers[0].name: finite.finite})
    stacked = (torch.stack(sample[i : i + CHUNK]) for i in range(0, len(sample), CHUNK))
    chunks, skip = [q.checked(each.to(q.device)) for each in stacked], settings.calibration_skip
    del sample

    q.remember_float()
    if "equalization" not in skip:
        seen: dict[str, Channels] = {}

        def note(layer: Layer, values: Tensor, _: int) -> None:
            if len(layer.shape) in (2, 4) and layer.shape[1] > 0 and values.is_floating_point():
                seen[layer.name] = Channels.of(values, seen.get(layer.name))

        count = _observe(q, chunks, settings, note)
        quantized = (layer.name for layer in q.layers if layer.quantizer and layer.name in seen)
        _require(count, {name: bool(seen[name].energy.isfinite().all()) for name in quantized})
        equalize(q, seen)
    _set_ranges(q, chunks, settings, across_ranks=False)
    if not {"rounding", "bias_correction"} <= set(skip):
        mend_layers(q, chunks, skip)


def _set_ranges(
    q: QuantizedModel, images: Iterable[Tensor], settings: CalibrationSettings, across_ranks: bool
) -> None:
    sites = {layer.name: layer.quantizer for layer in q.layers if layer.quantizer}
    seen = {each: Histogram(q.device, settings.calibration != "minmax") for each in sites.values()}

    def note(layer: Layer, values: Tensor, count: int) -> None:
        if layer.quantizer:
            seen[layer.quantizer].add(values, count)

    count = torch.tensor(_observe(q, images, settings, note), device=q.device)
    if across_ranks:
        dist.all_reduce(count)
        for histogram in seen.values():
            histogram.merge_ranks()
    _require(int(count), {name: seen[each].finite for name, each in sites.items()})
    for quantizer, histogram in seen.items():
        quantizer.start_at(activation_grid(histogram, quantizer.format, settings))
    for layer in q.weighted_layers():
        calibrate_weights(layer, search=settings.calibration in ("full", "mse"))


def _require(images: int, finite: dict[str, bool]) -> None:
    if not images:
        raise InputError("Calibration needs at least one image, and there were none.")
    for name, is_finite in finite.items():
        if not is_finite:
            raise InputError(f"Calibration met a value that is not finite in {name}.")


def _observe(
    q: QuantizedModel,
    images: Iterable[Tensor],
    settings: CalibrationSettings,
    note: Callable[[Layer, Tensor, int], None],
) -> int:
    """Shows `note` each layer's float output, and returns the number of images."""
    by_effect = settings.calibration == "full" and "output_ranges" not in settings.calibration_skip
    readers, total = find_readers(q.layers), 0

    def step(layer: Layer, *inputs: Tensor) -> Tensor:
        result = layer.in_float(*inputs)
        match readers[layer.name]:
            case [Activation() as reader] if by_effect:
                # No range needs to reach where the function after it has gone flat.
                ends = (by_channel(end / reader.gains[0], result.ndim) for end in reader.op.varies)
                note(layer, result.clamp(*ends), len(batch))
            case _:
                note(layer, result, len(batch))
        return result

    with _estimating_new_norms(q):
        for batch in images:
            q.walk(batch, step)
            total += len(batch)
    return total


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
            norm.eval().momentum = momentum
