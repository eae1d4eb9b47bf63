"""A tiny task that a tiny model learns in a few steps."""

import torch
from torch import nn


def toy_model(norm: bool = True, dropout: float = 0.0) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8) if norm else nn.Identity(),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(8, 3),
    )


def toy_images(count: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Noise in which the channel of the class is brighter."""
    labels = torch.arange(count) % 3
    images = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    images[torch.arange(count), labels] += 1
    return images, labels


def toy_batches(count: int = 48, size: int = 8, seed: int = 0) -> list:
    images, labels = toy_images(count, seed)
    return list(zip(images.split(size), labels.split(size), strict=True))


def snapshot(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_identical(one: dict, other: dict) -> None:
    torch.testing.assert_close(one, other, rtol=0, atol=0)
