"""The interface through which a training method plugs into the loop."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Timeline:
    epochs: int
    steps_per_epoch: int
    start_epoch: int = 0

    @property
    def first(self) -> int:
        """The step at which the run joins its schedule."""
        return self.start_epoch * self.steps_per_epoch

    @property
    def steps(self) -> int:
        """How many the run makes."""
        return self.epochs * self.steps_per_epoch - self.first

    def progress(self, step: int) -> float:
        return min(1.0, (step - self.first) / max(1, self.steps))


class Method:
    """Override the hooks that the method needs. None of a step's may wait for the device."""

    @property
    def rate_factor(self) -> float:
        """Multiplies the learning rates of the next step."""
        return 1.0

    def begin(self, timeline: Timeline, step: int) -> None:
        """Called with the model on its device, `step` steps in, and before `load_state_dict`."""

    def __call__(self, loss: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        """The loss to minimise for this batch, given the loss so far."""
        return loss

    def before_step(self, loss: Tensor) -> None:
        """May change the gradients, which are whole and unscaled. `loss` is the step's mean."""

    def after_step(self, step: int) -> None:
        """Called once the optimizer has made `step` steps."""

    def after_epoch(self, epoch: int) -> dict[str, float]:
        """Called before validation once `epoch` epochs are done. Returns figures to log."""
        return {}

    def end(self) -> None:
        """Takes off the model whatever only training needs."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs: tensors and plain values, in nested dicts and lists."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave, with its tensors on the CPU."""


def rate_factor_of(methods: Iterable[Method]) -> float:
    return math.prod(method.rate_factor for method in methods)
