"""The interface through which a training method plugs into the loop."""

from typing import Any

from torch import Tensor


class Method:
    """Override the hooks that the method needs. None of a step's may wait for the device."""

    def __call__(self, loss: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        """The loss to minimise for this batch, given the loss so far."""
        return loss

    def after_step(self, step: int) -> None:
        """Called once the optimizer has made `step` steps."""

    def after_epoch(self, epoch: int) -> dict[str, float]:
        """Called before validation once `epoch` epochs are done. Returns figures to log."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs: tensors and plain values, in nested dicts and lists."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave, with its tensors on the CPU."""
