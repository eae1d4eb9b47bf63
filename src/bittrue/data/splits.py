"""Opening a data set as its training, validation and test images."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bittrue.data.images import ImageSet
from bittrue.data.order import generator
from bittrue.data.settings import DEFAULTS, DataSettings
from bittrue.data.sources import read_source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    train: ImageSet | None
    val: ImageSet | None
    """Chooses the best checkpoint."""
    test: ImageSet | None
    """Gives the final score, and nothing else."""


def open_data(source: str | Path, *, seed: int = 0, settings: DataSettings = DEFAULTS) -> Splits:
    """All splits, labelled by the training classes. A missing `val` is held out of `train`."""
    found = read_source(source)
    train = found.pop("train", None)
    if train is None:
        return Splits(None, found.get("val"), found.get("test"))
    if train.classes:
        for split in [split for split in found if not found[split].classes]:
            log.warning("Ignoring the %s split, whose images have no classes.", split)
            del found[split]
        found = {split: images.with_classes(train.classes) for split, images in found.items()}
    val = found.get("val")
    if val is None:
        train, val = hold_out(train, settings.val_fraction, seed)
    return Splits(train, val, found.get("test"))


def open_for_evaluation(source: str | Path) -> ImageSet:
    """The validation split, else the test split, else everything. Labelled ones come first."""
    return next(iter(read_source(source, first_of=("val", "test", "train")).values()))


def hold_out(images: ImageSet, fraction: float, seed: int) -> tuple[ImageSet, ImageSet | None]:
    """Sets aside `fraction` of each class: at least one image, but never its last."""
    shuffled = generator(seed, "hold out").permutation(len(images))
    by_class = shuffled[np.argsort(images.labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(images.labels[by_class], return_index=True, return_counts=True)
    held = np.zeros(len(images), bool)
    for start, count in zip(starts, counts, strict=True):
        held[by_class[start : start + min(count - 1, max(1, round(fraction * count)))]] = True
    if fraction == 0 or not held.any():
        return images, None
    return images.take(~held), replace(images.take(held), held_out=True)
