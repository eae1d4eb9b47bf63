"""An exponential moving average of a model's weights."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from bittrue.training.methods import Method


class Averaging(Method):
    """Keeps the average in `self.model`. In a loop of your own: `average.after_step(step)`."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.source = model
        self.model = deepcopy(model)
        self.decay = decay

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        # A shorter memory at first, or a short run would never leave its start.
        decay = min(self.decay, (1 + step) / (10 + step))
        averages, weights = list(self.model.parameters()), list(self.source.parameters())
        torch._foreach_lerp_(averages, weights, 1 - decay)  # type: ignore[arg-type]
        # Buffers are running averages already, or flags and counts.
        if buffers := list(self.model.buffers()):
            torch._foreach_copy_(buffers, list(self.source.buffers()))

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)
