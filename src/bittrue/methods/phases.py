"""Methods that only switch something at a given step, and so need no saved state."""

import math

from torch import Tensor

from bittrue.graph.model import QuantizedModel
from bittrue.graph.norms import Normalized
from bittrue.training.methods import Method, Timeline


class Freezing(Method):
    """Holds batch norm's statistics after `norms` steps, and ranges after `ranges` steps.

    `halfway` fills in either from TI's schedule. List it after a `RangeTracking`, whose weight
    ranges go on following the weights.
    """

    def __init__(
        self,
        q: QuantizedModel,
        *,
        norms: int | None = None,
        ranges: int | None = None,
        halfway: bool = False,
    ) -> None:
        self.q, self.norms, self.ranges, self.halfway = q, norms, ranges, halfway
        self._folds = {layer: layer.fold for layer in q.layers if isinstance(layer, Normalized)}
        self._quantizers, self._offsets = list(q.quantizers()), q.range_parameters()

    def begin(self, timeline: Timeline, step: int) -> None:
        def when(steps: int | None, epochs_from_middle: int) -> float:
            if steps is not None:
                return timeline.first + steps
            epoch = timeline.epochs // 2 + epochs_from_middle
            return epoch * timeline.steps_per_epoch if self.halfway else math.inf

        self._norms_at, self._ranges_at = when(self.norms, -1), when(self.ranges, 1)
        self.after_step(step)

    def before_step(self, loss: Tensor) -> None:
        for offset in self._offsets if self._step >= self._ranges_at else ():
            offset.grad = None

    def after_step(self, step: int) -> None:
        self._step = step
        for layer in self._folds if step >= self._norms_at else ():
            layer.fold = "static"
        for quantizer in self._quantizers if step >= self._ranges_at else ():
            quantizer.observer = None

    def end(self) -> None:
        for layer, fold in self._folds.items():
            layer.fold = fold


class Delay(Method):
    """Training leaves weights and activations unrounded for so many steps. Evaluation rounds."""

    def __init__(self, q: QuantizedModel, *, weights: int = 0, activations: int = 0) -> None:
        self._steps = {each.quantizer: activations for each in q.layers if each.quantizer}
        self._steps |= {
            each.weight_quantizer: weights for each in q.weighted_layers() if each.weight_quantizer
        }

    def begin(self, timeline: Timeline, step: int) -> None:
        self._first = timeline.first
        self.after_step(step)

    def __call__(self, loss: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        # Idle ranges get a zero gradient, because DDP waits for one.
        idle = (p for each in self._steps if each.delayed for p in each.parameters())
        return sum((0 * each.sum() for each in idle if each.requires_grad), loss)

    def after_step(self, step: int) -> None:
        for quantizer, steps in self._steps.items():
            quantizer.delayed = step - self._first < steps

    def end(self) -> None:
        for quantizer in self._steps:
            quantizer.delayed = False
