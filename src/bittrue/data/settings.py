"""The settings of the data path. Importing them does not import torch."""

from dataclasses import dataclass
from typing import Literal

from bittrue.errors import InputError


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    workers: int | None = None
    """Loading threads for each device; 0 loads in the main thread. Default: the cores, up to 8."""
    data_backend: Literal["native", "dali-cpu", "dali-gpu"] = "native"
    """What decodes and resizes JPEG photos. DALI needs `pip install 'bittrue[dali]'`."""
    flip: bool = True
    """Mirror half of the training images. Turn it off for digits and text."""
    val_fraction: float = 0.1
    """The share of each class that is held out for validation when there is no val/ split."""
    cache_mb: int = 256
    """MiB in which each loader of a run keeps a small set's decoded images; 0 turns that off."""

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 0:
            raise InputError(f"workers must be 0 or more: {self.workers}.")
        if not 0 <= self.val_fraction < 1:
            raise InputError(f"val_fraction must be at least 0 and below 1: {self.val_fraction}.")
        if self.cache_mb < 0:
            raise InputError(f"cache_mb must be 0 or more: {self.cache_mb}.")


DEFAULTS = DataSettings()
