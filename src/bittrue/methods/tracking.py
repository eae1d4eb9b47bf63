"""Ranges that follow their tensors, as TI's and MindSpore's do, instead of learning."""

from typing import Any, get_args

import torch
from torch import Tensor

from bittrue.calibration.calibrate import calibrate_weights
from bittrue.errors import unknown
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.methods.settings import Tracking
from bittrue.methods.shared import mean_over_ranks
from bittrue.numerics.quantizer import Quantizer, covering_grid
from bittrue.training.methods import Method, Timeline

BINS = 256
TAIL = 1e-4
SLOWEST_BLEND = 0.001
# TI's kernels can shift a channel by at most 8 bits against the others.
WIDEST_SPREAD = 256


def histogram_bounds(values: Tensor) -> Tensor:
    """TI's range of one batch: its extremes, less the bins that hold a negligible tail."""
    if values.ndim == 4 and min(values.shape[2:]) > 4:
        row, column = torch.randint(2, (2,)).tolist()  # Drawn on the host.
        values = values[:, :, row::2, column::2]
    values = values.float()
    low, high = values.aminmax()
    width = (high - low) / (BINS - 1)
    # Neither a constant tensor nor an overflowed one may index out of bounds.
    bins = (
        ((values - low) / width).round_().nan_to_num_(0, 0, 0).clamp_(0, BINS - 1).long().flatten()
    )
    counts = bins.new_zeros(BINS).scatter_add_(0, bins, bins.new_ones(()).expand_as(bins))
    tails = torch.stack((counts, counts.flip(0))).cumsum(1) < TAIL * len(bins)
    from_low, from_high = (tails.sum(1) - 1).clamp(min=0) * width
    return torch.stack((low + from_low, high - from_high))


class _Observer:
    """Keeps a pair of bounds for each layer that writes to one quantizer."""

    def __init__(
        self, quantizer: Quantizer, layers: list[Layer], bounds: Tensor, kind: Tracking
    ) -> None:
        self.quantizer, self.layers, self.bounds, self.kind = quantizer, layers, bounds, kind
        self.calls = 0
        scale, low, high, _ = quantizer.grid()
        bounds.copy_(torch.stack((low, high)) * scale)

    @torch.no_grad()
    def __call__(self, values: Tensor) -> None:
        batches, turn = divmod(self.calls, len(self.layers))
        self.calls += 1
        if self.kind == "histogram":
            seen, blend = histogram_bounds(values), max(1 / max(batches, 1), SLOWEST_BLEND)
        else:
            seen, blend = torch.stack(values.aminmax()).float(), SLOWEST_BLEND
        # Where the range stands in for a ReLU6, it must not follow what that would cut off.
        if clip := self.layers[turn].clip:
            seen = seen.clamp(clip.low, clip.high)
        bounds = self.bounds[turn]
        bounds.lerp_(torch.where(seen.isfinite(), seen, bounds), blend)
        self.move_range()

    def move_range(self) -> None:
        self.quantizer.start_at(covering_grid(self.quantizer.format, *self.bounds.aminmax()))


class RangeTracking(Method):
    """Activation ranges follow a running estimate, and weight ranges the weights' extremes.

    It stops those ranges from learning, so make it before any optimizer or DDP wrapper.
    """

    def __init__(self, q: QuantizedModel, kind: Tracking = "histogram") -> None:
        if kind not in get_args(Tracking):
            raise unknown("range tracking", kind, get_args(Tracking))
        q.require_calibration()
        self.q, self.kind = q, kind
        self._writers: dict[Quantizer, list[Layer]] = {}
        for layer in q.layers:
            if layer.quantizer:
                self._writers.setdefault(layer.quantizer, []).append(layer)
        # Extremes are no range for a level set.
        self._weighted = {
            layer: own
            for layer in q.weighted_layers()
            if (own := layer.weight_quantizer) and not own.format.levels
        }
        for quantizer in (*self._writers, *self._weighted.values()):
            quantizer.requires_grad_(False)

    def begin(self, timeline: Timeline, step: int) -> None:
        self.attach()

    @torch.no_grad()
    def attach(self) -> None:
        """Starts to observe, from the ranges that the model has."""
        counts = [len(layers) for layers in self._writers.values()]
        self.bounds = torch.zeros(sum(counts), 2, device=self.q.device)
        rows = zip(self._writers.items(), self.bounds.split(counts or [0]), strict=False)
        self.observers = [_Observer(*site, bounds, self.kind) for site, bounds in rows]
        for observer in self.observers:
            observer.quantizer.observer = observer

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        observing = [each for each in self.observers if each.quantizer.observer]
        if observing and torch.distributed.is_initialized():
            mean_over_ranks(self.bounds)
            for observer in observing:
                observer.move_range()
        for layer, quantizer in self._weighted.items():
            calibrate_weights(layer, search=False)
            if quantizer.channels and quantizer.format.power_of_two:
                quantizer.start_scale.clamp_(min=quantizer.start_scale.max() / WIDEST_SPREAD)

    def end(self) -> None:
        for quantizer in self._writers:
            quantizer.observer = None

    def state_dict(self) -> dict[str, Any]:
        return {"bounds": self.bounds, "calls": [each.calls for each in self.observers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bounds.copy_(state["bounds"])
        for observer, calls in zip(self.observers, state["calls"], strict=True):
            observer.calls = calls
