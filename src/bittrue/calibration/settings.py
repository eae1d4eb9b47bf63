"""What the user asks of calibration."""

from dataclasses import dataclass
from typing import Literal

from bittrue.errors import InputError

Method = Literal["full", "mse", "percentile", "minmax"]
Step = Literal["equalization", "output_ranges", "rounding", "bias_correction"]


@dataclass(frozen=True, kw_only=True)
class CalibrationSettings:
    calibration: Method = "full"
    """mse, percentile and minmax only set ranges: at the least squared error, at a percentile or at
    the extremes. full also equalizes channels, rounds weights with care and corrects biases."""
    calibration_skip: tuple[Step, ...] = ()
    """Steps to leave out of full calibration."""
    percentile: float = 99.99
    """The share of values, in percent, that a percentile range keeps on each side."""
    calibration_images: int = 256
    """How many training images a command calibrates on, and full calibration holds at most."""

    def __post_init__(self) -> None:
        if not 50 < self.percentile <= 100:
            raise InputError(f"percentile must be above 50 and at most 100: {self.percentile}.")
        if self.calibration_images < 1:
            raise InputError("calibration_images must be at least 1.")
