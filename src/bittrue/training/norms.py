"""Batch-norm statistics: held still, or measured afresh."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bittrue.errors import InputError
from bittrue.training.cluster import Cluster
from bittrue.training.feeds import Batch

REESTIMATION_IMAGES = 2000


def freeze_norms(model: nn.Module) -> None:
    """Until the next `train()`, batch norm uses its running statistics and leaves them alone."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.training = False


@contextmanager
def norms_for_pass(model: nn.Module, frozen: bool) -> Iterator[None]:
    """Freezes batch norm for one pass if asked, and explains its refusal of a single image."""
    modules = model.modules() if frozen else ()
    paused = [each for each in modules if isinstance(each, _BatchNorm) and each.training]
    for norm in paused:
        norm.training = False
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise InputError(
            "This model's batch norm has one value a channel from each image, so it can't train on "
            "batches of one. Use a batch_size of 2 or more, or freeze_norms."
        ) from None
    finally:
        for norm in paused:
            norm.training = True


@torch.no_grad()
def reestimate_norms(
    model: nn.Module, norms: Sequence[Any], batches: Iterable[Batch], cluster: Cluster
) -> None:
    """Sets the running statistics of `norms` to their plain means over `batches`.

    Low-bit weights flip between levels from step to step, so running averages describe a mix of
    models and not the one about to be validated (Nagel et al. 2022, arXiv 2203.11086).
    """
    momenta = [norm.momentum for norm in norms]
    model.train()
    try:
        for count, (images, _) in enumerate(batches, 1):
            for norm in norms:
                norm.momentum = 1 / count
            with cluster.autocast():
                model(cluster.place_images(images))
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
    cluster.average(tensor for norm in norms for tensor in (norm.running_mean, norm.running_var))
