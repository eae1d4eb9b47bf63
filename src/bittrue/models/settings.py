"""The settings that choose a float model. Importing them does not import torch."""

from dataclasses import dataclass
from typing import Literal

from bittrue.errors import InputError
from bittrue.preprocessing import ChannelOrder, Interpolation

Init = Literal["fan-in", "fan-out", "xavier"]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    arch: str = "timm/resnet18.a1_in1k"
    """The model: timm/NAME, a torchvision name such as resnet18, or file.py:callable."""
    pretrained: str | None = None
    """Weights: a FILE, a URL, or none. Default: those that come with the model."""
    num_classes: int | None = None
    """The number of outputs. Default: the model's own, or that of its weights."""
    image_size: int | None = None
    """The input's side in pixels. Default: the model's own, or 224."""
    mean: tuple[float, ...] | None = None
    """Subtracted from pixels in 0..1, in the model's channel order. One value means grey."""
    std: tuple[float, ...] | None = None
    """Divides pixels after the mean is subtracted."""
    crop_pct: float | None = None
    """The centre crop's share of the resized photo. Default: the model's, or 1 up to 64 pixels."""
    interpolation: Interpolation | None = None
    """How photos are resized. Default: the model's own, or bilinear."""
    channel_order: ChannelOrder = "rgb"
    """The order of colours that the model reads."""
    init: Init | None = None
    """How an untrained model's convolutions start. Default: as the model's code has it."""

    def __post_init__(self) -> None:
        for name in ("num_classes", "image_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} must be at least 1: {value}.")
