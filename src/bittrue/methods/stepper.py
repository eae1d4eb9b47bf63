"""Training methods in a loop of the user's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue.training.methods import Method, Timeline, rate_factor_of


class Stepper:
    """`stepper.step(loss)` takes the place of `optimizer.step()`, and runs the methods' hooks.

    Make it once the model is on its device. To resume, load the model's state before this one's.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        methods: Sequence[Method],
        *,
        epochs: int,
        steps_per_epoch: int,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.optimizer, self.methods = optimizer, methods
        self.scaler = scaler or torch.amp.GradScaler(enabled=False)
        self.timeline = Timeline(epochs=epochs, steps_per_epoch=steps_per_epoch)
        self.figures: dict[str, float] = {}
        """What the methods reported at the end of the last epoch."""
        self._begin(0)

    def _begin(self, steps: int) -> None:
        self.steps = steps
        for method in self.methods:
            method.begin(self.timeline, steps)

    def step(self, loss: Tensor) -> None:
        """Call it after the backward pass of `loss`. It also steps and updates a scaler."""
        self.scaler.unscale_(self.optimizer)
        for method in self.methods:
            method.before_step(loss)
        self._step_optimizer()
        self.steps += 1
        for method in self.methods:
            method.after_step(self.steps)
        epoch, within = divmod(self.steps, self.timeline.steps_per_epoch)
        for method in () if within else self.methods:
            self.figures |= method.after_epoch(epoch)
        for method in self.methods if self.steps == self.timeline.steps else ():
            method.end()

    def _step_optimizer(self) -> None:
        # The rates are put back, so that the user's scheduler never sees a method's factor.
        groups, factor = self.optimizer.param_groups, rate_factor_of(self.methods)
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "methods": [each.state_dict() for each in self.methods]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._begin(state["steps"])
        for method, saved in zip(self.methods, state["methods"], strict=True):
            method.load_state_dict(saved)
