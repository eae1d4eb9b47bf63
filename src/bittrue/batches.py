"""Users' batches come as images alone or as (images, labels)."""

from typing import Any

import torch
from torch import Tensor


def images_of(batch: Any) -> Tensor:
    return torch.as_tensor(batch[0] if isinstance(batch, tuple | list) else batch)
