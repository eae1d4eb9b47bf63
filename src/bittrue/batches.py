"""Users' batches come as images alone, as (images, labels), or as a dict of those."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bittrue.errors import InputError

IMAGE_KEYS = ("image", "images", "img", "pixel_values", "input", "inputs", "x")
LABEL_KEYS = ("label", "labels", "target", "targets", "y")


def from_dict(batch: Mapping[Any, Any]) -> list[Any]:
    images, labels = ([batch[k] for k in keys if k in batch] for keys in (IMAGE_KEYS, LABEL_KEYS))
    # Labels under an unknown key must not pass for no labels.
    if len(images) != 1 or len(labels) != min(1, len(batch) - 1):
        raise InputError(
            f"Can't tell the images and the labels among a batch's keys {list(batch)}. "
            "Call them 'image' and 'label', or give (images, labels)."
        )
    return images + labels


def images_of(batch: Any) -> Tensor:
    batch = from_dict(batch) if isinstance(batch, Mapping) else batch
    return torch.as_tensor(batch[0] if isinstance(batch, tuple | list) else batch)
