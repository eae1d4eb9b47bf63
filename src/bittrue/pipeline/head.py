"""Fitting a new last layer on frozen features, before any other weight is disturbed.

Gradients from a random head wreck good features (Kumar et al. 2022, arXiv 2202.10054).
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.models.head import Head
from bittrue.training.cluster import Cluster
from bittrue.training.feeds import Batch

IMAGES_PER_CLASS = 20
MIN_IMAGES = 2000
ITERATIONS = 100
# The prior on weights, for features of unit mean square. More images outweigh it.
PRIOR = 10.0


def images_for_head(classes: int) -> int:
    return max(MIN_IMAGES, IMAGES_PER_CLASS * classes)


def fit_head(module: nn.Module, head: Head, batches: Iterable[Batch], cluster: Cluster) -> None:
    """Sets `head` to the logistic regression of every process's labels on its inputs."""
    if head.weight.shape[2:].numel() > 1 or getattr(head, "groups", 1) > 1:
        return  # Not a product with pooled features, so it is left to fine-tuning.
    pairs = [
        pair
        for share in cluster.gather(_features(module, head, batches, cluster))
        for pair in share
    ]
    features, labels = (torch.cat(part).to(cluster.device) for part in zip(*pairs, strict=True))
    mean = features.mean(0) if head.bias is not None else torch.zeros_like(features[0])
    spread = (features - mean).square().mean().sqrt().clamp_min(1e-12)
    weight, bias = _regress((features - mean) / spread, labels, len(head.weight))
    with torch.no_grad():
        head.weight.copy_((weight / spread).view_as(head.weight))
        if head.bias is not None:
            head.bias.copy_(bias - weight @ mean / spread)


@torch.no_grad()
def _features(
    module: nn.Module, head: Head, batches: Iterable[Batch], cluster: Cluster
) -> list[Batch]:
    inputs: list[Tensor] = []
    found = []
    module.eval()
    with head.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        for images, labels in batches:
            module(cluster.place_images(images))
            seen = inputs.pop().movedim(-1 if isinstance(head, nn.Linear) else 1, -1)
            pooled = seen.reshape(len(images), -1, seen.shape[-1]).mean(1)
            found.append((pooled.cpu(), labels.cpu()))
    return found


def _regress(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        solver.zero_grad()
        penalty = PRIOR * (weight.square().sum() + bias.square().sum()) / len(labels)
        loss = F.cross_entropy(F.linear(features, weight, bias), labels) + penalty
        loss.backward()
        return loss

    solver.step(objective)
    return weight.detach(), bias.detach()
