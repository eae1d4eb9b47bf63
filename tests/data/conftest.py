from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bittrue.data.loader import Loader


@pytest.fixture(scope="session")
def photo():
    """A smooth picture that differs for each seed, and from its own mirror image."""

    def photo(seed: int = 0, size: tuple[int, int] = (48, 40)) -> Image.Image:
        coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
        return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)

    return photo


@pytest.fixture(scope="session")
def make_classes(photo):
    def make_classes(root: Path, size=(48, 40), **counts: int) -> Path:
        for label, (name, count) in enumerate(counts.items()):
            (root / name).mkdir(parents=True)
            for number in range(count):
                photo(1000 * label + number, size).save(root / name / f"{number:03}.jpg")
        return root

    return make_classes


@pytest.fixture(scope="session")
def everything():
    """All of a loader's images and labels, as two tensors."""

    def everything(loader: Loader) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = zip(*loader, strict=True)
        return torch.cat(images), torch.cat(labels)

    return everything


@pytest.fixture(scope="session")
def labelled():
    """Each image's class by its name."""
    return lambda s: {s.name(index): s.classes[label] for index, label in enumerate(s.labels)}
