"""How a photo becomes a model's input. It travels in checkpoints and exported files."""

from dataclasses import dataclass
from typing import Literal

from bittrue.errors import InputError

Interpolation = Literal["nearest", "bilinear", "bicubic"]
ChannelOrder = Literal["rgb", "bgr"]

SMALL_SIDE = 64
"""Inputs up to this size get no centre crop, and are augmented by pad-and-crop."""


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: tuple[int, int] = (224, 224)
    """Height and width of the model's input."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    """Subtracted from pixels in 0..1, in the model's channel order. One value means grey."""
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_pct: float = 0.875
    """The centre crop's share of the resized photo."""
    interpolation: Interpolation = "bilinear"
    channel_order: ChannelOrder = "rgb"

    def __post_init__(self) -> None:
        # JSON and YAML bring lists.
        for name in ("size", "mean", "std"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if len(self.size) != 2 or min(self.size) < 1:
            raise InputError(f"The image size must be a positive height and width: {self.size}.")
        if len(self.mean) != len(self.std) or len(self.mean) not in (1, 3):
            raise InputError("mean and std need one value each (grey) or three each (colour).")
        if min(self.std) <= 0:
            raise InputError(f"std must be positive: {self.std}.")
        if not 0 < self.crop_pct <= 1:
            raise InputError(f"crop_pct must be above 0 and at most 1: {self.crop_pct}.")
