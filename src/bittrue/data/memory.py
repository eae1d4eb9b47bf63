"""Images that come from Python instead of from files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from bittrue.data.decode import DamagedImage, to_picture
from bittrue.data.images import ImageSet, Store
from bittrue.data.order import generator
from bittrue.data.transforms import Picture
from bittrue.errors import InputError


def synthetic(classes: int = 1000, count: int = 10_000, *, seed: int = 0) -> ImageSet:
    """Noise tinted by class, which costs no disk and no decoding, and which a model can learn."""
    if classes < 1 or count < 1:
        raise InputError(f"Synthetic data needs classes and images, not {classes} and {count}.")
    store = _Noise(classes, count, seed)
    return ImageSet.of(store, np.arange(count) % classes, map(str, range(classes)))


def from_dataset(dataset: Any, classes: Sequence[str] | None = None) -> ImageSet:
    """Wraps a map-style PyTorch Dataset of images or of (image, label number).

    An image is a Pillow image, or an array or tensor of uint8 or of floats in 0..1.
    """
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError("The Dataset must have a length, and at least one image.")
    store = _Dataset(dataset)
    store.read(0, None)
    if not isinstance(dataset[0], tuple | list):
        return ImageSet.of(store)
    targets = getattr(dataset, "targets", None)
    if targets is None or getattr(dataset, "target_transform", None):
        targets = [dataset[row][1] for row in range(len(dataset))]
    labels = [int(target) for target in targets]
    names = classes or getattr(dataset, "classes", None) or range(max(labels) + 1)
    if min(labels) < 0 or max(labels) >= len(names):
        raise InputError(
            f"The Dataset's labels run from {min(labels)} to {max(labels)}, "
            f"but there are {len(names)} classes."
        )
    return ImageSet.of(store, labels, map(str, names))


class _Noise(Store):
    SIDE = 256

    def __init__(self, classes: int, count: int, seed: int) -> None:
        super().__init__([f"synthetic/{row}" for row in range(count)])
        self.tints = generator(0, "tints").integers(192, size=(classes, 3), dtype=np.uint8)
        shape = (2 * self.SIDE, 2 * self.SIDE, 3)
        self.noise = generator(seed, "noise").integers(64, size=shape, dtype=np.uint8)

    def read(self, row: int, side: int | None) -> Picture:
        side = min(side or self.SIDE, self.SIDE)
        top, left = divmod(row % self.SIDE**2, self.SIDE)
        tint = np.tile(self.tints[row % len(self.tints)], (side, 1))
        return self.noise[top : top + side, left : left + side] + tint


class _Dataset(Store):
    def __init__(self, dataset: Any) -> None:
        super().__init__([f"{type(dataset).__name__}[{row}]" for row in range(len(dataset))])
        self.dataset = dataset

    def read(self, row: int, side: int | None) -> Picture:
        try:
            item = self.dataset[row]
            image = item[0] if isinstance(item, tuple | list) else item
            return to_picture(image if isinstance(image, Image.Image) else _pillow(image))
        except OSError as error:
            raise DamagedImage(str(error)) from None


def _pillow(image: Any) -> Image.Image:
    """Tensors have their channels first, and arrays last."""
    if isinstance(image, torch.Tensor):
        image = (image.permute(1, 2, 0) if image.ndim == 3 else image).numpy(force=True)
    pixels = np.asarray(image)
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"The Dataset gives {pixels.dtype} of shape {pixels.shape}, not pixels as uint8 or in "
            "0..1. Remove its normalisation, or hand its DataLoader straight to bittrue.fit."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
