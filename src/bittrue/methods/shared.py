"""What methods with state of their own need, to agree over ranks and to resume."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def mean_over_ranks(tensor: Tensor) -> Tensor:
    """In place. On GPUs the host does not wait for it."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()
    return tensor


def copy_into(own: Any, saved: Any) -> None:
    """Copies nested lists of tensors onto the device that each is needed on."""
    if isinstance(own, Tensor):
        own.copy_(saved)
    else:
        for pair in zip(own, saved, strict=True):
            copy_into(*pair)
