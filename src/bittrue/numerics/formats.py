"""Which integers a tensor may hold, and how real numbers are rounded to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def _round_half_up(steps: Tensor) -> Tensor:
    # Adding a half first would itself round, and carry 0.49999997 up to 1.
    whole = steps.floor()
    return whole + (steps - whole >= 0.5).to(steps.dtype)


def _round_half_away(steps: Tensor) -> Tensor:
    return _round_half_up(steps.abs()) * steps.sign()


def _round_to_sign(steps: Tensor) -> Tensor:
    return (steps >= 0).to(steps.dtype) * 2 - 1


def _round_to_shift(steps: Tensor) -> Tensor:
    return torch.where(steps.abs() < 2.5, steps.round(), steps.sign() * (2 + 2 * (steps.abs() > 3)))


ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "even": torch.round_,
    "half_up": _round_half_up,
    "half_away": _round_half_away,
    "sign": _round_to_sign,
    "shift": _round_to_shift,
}

# Each set's integer levels, and the rounding that finds the nearest of them.
LEVEL_SETS: dict[str, tuple[tuple[int, ...], str]] = {
    "binary": ((-1, 1), "sign"),
    "ternary": ((-1, 0, 1), "even"),
    "shift1": ((-2, -1, 0, 1, 2), "even"),
    "shift2": ((-4, -2, -1, 0, 1, 2, 4), "shift"),
}


def to_codes_(steps: Tensor, low: Any, high: Any, rounding: str) -> Tensor:
    """The nearest centred codes (code minus zero point) to `steps`, which it may overwrite."""
    # Round before adding the zero point: ties go to even, so the order matters.
    return ROUNDINGS[rounding](steps).clamp_(low, high)


def to_codes(steps: Tensor, low: Tensor, high: Tensor, rounding: str) -> Tensor:
    return to_codes_(steps.clone(), low, high, rounding)


@dataclass(frozen=True, kw_only=True)
class Format:
    bits: int
    low: int
    """The lowest code, as it is stored."""
    high: int
    zero_point: int | None = 0
    """The code for 0.0. None lets calibration and training choose it."""
    signed: bool = True
    """Whether the type that stores the codes is signed."""
    rounding: str = "even"
    power_of_two: bool = False
    levels: str | None = None
    scale: float | None = None
    """The only scale that the runtime takes, if it leaves no choice."""

    def __post_init__(self) -> None:
        if not (1 <= self.bits <= 16 and self.low < self.high and self.rounding in ROUNDINGS):
            raise ValueError(f"Not a valid format: {self!r}")

    @staticmethod
    def of_levels(name: str) -> "Format":
        levels, rounding = LEVEL_SETS[name]
        bits = (len(levels) - 1).bit_length()
        return Format(bits=bits, low=levels[0], high=levels[-1], rounding=rounding, levels=name)

    @property
    def storage_bits(self) -> int:
        return 8 if self.bits <= 8 else 16

    @property
    def storage_range(self) -> tuple[int, int]:
        low = -(2 ** (self.storage_bits - 1)) if self.signed else 0
        return low, low + 2**self.storage_bits - 1

    @property
    def reach(self) -> int:
        """The largest magnitude that a centred code can have."""
        if self.zero_point is None:
            return self.high - self.low
        return max(self.high - self.zero_point, self.zero_point - self.low)

    def __str__(self) -> str:
        return self.levels or f"{self.bits} bits"
