"""Learning from another model's answers (Hinton et al. 2015, arXiv 1503.02531)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.errors import InputError
from bittrue.graph.model import QuantizedModel
from bittrue.training.defaults import DISTILLATION
from bittrue.training.methods import Method, Timeline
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


class FeatureDistillation(Method):
    """Adds the error of a feature map, which says far more of each image than its logits do.

    It follows a `Distillation` from the same teacher, whose forward pass it listens to.
    """

    def __init__(
        self, q: QuantizedModel, teacher: QuantizedModel, layer: str, weight: float
    ) -> None:
        self.models, self.layer, self.weight = (q, teacher), layer, weight
        self._maps: dict[int, Tensor] = {}

    def begin(self, timeline: Timeline, step: int) -> None:
        for index, model in enumerate(self.models):
            model.listeners[self.layer] = partial(self._maps.__setitem__, index)

    def __call__(self, loss: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        found, wanted = (self._maps.pop(index).float() for index in range(2))
        return loss + self.weight * F.mse_loss(found, wanted) / (wanted.square().mean() + 1e-12)

    def end(self) -> None:
        for model in self.models:
            model.listeners.pop(self.layer, None)


def teaching(model: nn.Module, teacher: nn.Module, recipe: Recipe) -> list[Method]:
    """What the recipe asks for. Features need a teacher that was prepared from the same model."""
    methods: list[Method] = [Distillation(teacher, recipe.distillation or 0, recipe.temperature)]
    weight = recipe.feature_distillation
    if weight and isinstance(model, QuantizedModel) and isinstance(teacher, QuantizedModel):
        own, theirs = model.last_map, teacher.last_map
        if own and theirs and (own.name, own.shape) == (theirs.name, theirs.shape):
            methods.append(FeatureDistillation(model, teacher, own.name, weight))
    return methods
