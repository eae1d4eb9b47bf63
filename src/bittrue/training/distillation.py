"""Learning from another model's answers (Hinton et al. 2015, arXiv 1503.02531)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.errors import InputError
from bittrue.training.defaults import DISTILLATION
from bittrue.training.methods import Method
from bittrue.training.settings import Recipe


class Distillation(Method):
    """Blends the loss with the divergence from a teacher, which sees the same images.

    In a loop of your own: `loss = distill(loss, images, logits)`.
    """

    def __init__(
        self,
        teacher: nn.Module,
        weight: float = DISTILLATION,
        temperature: float = Recipe.temperature,
    ) -> None:
        self.teacher = teacher.eval()
        self.weight = weight
        self.temperature = temperature

    def __call__(self, loss: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self.teacher(images)
        if wanted.shape != logits.shape:
            raise InputError(
                f"The teacher has {wanted.shape[1]} outputs and the model {logits.shape[1]}."
            )
        divergence = F.kl_div(
            self._soften(logits), self._soften(wanted), reduction="batchmean", log_target=True
        )
        # The square keeps the gradient's size independent of the temperature.
        return (1 - self.weight) * loss + self.weight * self.temperature**2 * divergence

    def _soften(self, logits: Tensor) -> Tensor:
        return F.log_softmax(logits.float() / self.temperature, dim=1)
