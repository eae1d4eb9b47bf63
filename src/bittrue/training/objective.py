"""The loss on labels, with smoothing and mixup."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.data.images import UNLABELLED
from bittrue.errors import InputError
from bittrue.training.settings import Recipe


def check_labels(labels: Tensor | None, logits: Tensor) -> None:
    outputs = logits.shape[1]
    if labels is not None and len(wrong := labels[(labels < UNLABELLED) | (labels >= outputs)]):
        raise InputError(f"Label {wrong[0]} is beyond the {outputs} outputs, which count from 0.")


def label_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Mean cross-entropy, in which an image without a label counts as 0."""
    total = F.cross_entropy(
        logits.float(), labels, ignore_index=UNLABELLED, label_smoothing=smoothing, reduction="sum"
    )
    return total / len(labels)


def supervise(
    model: nn.Module, images: Tensor, labels: Tensor, recipe: Recipe, to_check: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs the model. Returns the loss, the images as the model saw them, and its logits.

    `to_check` are the same labels, given where reading them is cheap.
    """
    smoothing = recipe.label_smoothing
    if not recipe.mixup:
        logits = model(images)
        check_labels(to_check, logits)
        return label_loss(logits, labels, smoothing), images, logits
    # Drawn on the host. An image keeps the larger share, so that training accuracy means something.
    share = float(torch.distributions.Beta(float(recipe.mixup), float(recipe.mixup)).sample())
    share = max(share, 1 - share)
    # Batches are shuffled, so a neighbour is as good as a random partner.
    images = images.lerp(images.roll(1, 0), 1 - share)
    logits = model(images)
    check_labels(to_check, logits)
    own, other = (label_loss(logits, each, smoothing) for each in (labels, labels.roll(1, 0)))
    return share * own + (1 - share) * other, images, logits
