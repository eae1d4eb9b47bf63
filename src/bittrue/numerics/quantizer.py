"""Ranges that can be learned, and that no optimizer step can make invalid."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bittrue.numerics.formats import Format, to_codes_

# Products and quotients of three such scales stay normal float32 numbers.
MIN_SCALE, MAX_SCALE = 2.0**-40, 2.0**40


class Grid(NamedTuple):
    """The values `scale * code` for the centred codes from `low` to `high`."""

    scale: Tensor
    low: Tensor
    high: Tensor
    format: Format

    @property
    def zero_point(self) -> Tensor:
        return self.format.low - self.low

    def round_(self, steps: Tensor) -> Tensor:
        """The nearest codes. It may overwrite `steps`."""
        if self.low.is_cpu and not self.low.ndim and not torch.compiler.is_compiling():
            # Plain numbers take a much quicker kernel.
            return to_codes_(steps, self.low.item(), self.high.item(), self.format.rounding)
        return to_codes_(steps, self.low, self.high, self.format.rounding)

    def encode(self, values: Tensor) -> Tensor:
        return self.round_(values / self.scale)


class Coded(NamedTuple):
    """A tensor as the runtime holds it: centred integer codes, here in float32."""

    codes: Tensor
    grid: Grid

    def real(self) -> Tensor:
        return self.codes * self.grid.scale

    def stored(self) -> Tensor:
        return self.codes + self.grid.zero_point


def straight_through(smooth: Tensor, hard: Tensor) -> Tensor:
    """Exactly the value of `hard`, with the gradient of `smooth`."""
    return hard.detach() + (smooth - smooth.detach())


def next_power_of_two(values: Tensor) -> Tensor:
    return values.double().log2().ceil().exp2().to(values.dtype)


def covering_grid(format: Format, low: Tensor, high: Tensor) -> Grid:
    """The finest grid of this format that spans `low` to `high`, and zero."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    # A tensor that is all zeros today may come alive in training: give it room.
    empty = high == low
    low, high = torch.where(empty, -1.0, low), torch.where(empty, 1.0, high)
    if format.zero_point is None:
        scale = ((high - low) / (format.high - format.low)).clamp(MIN_SCALE, MAX_SCALE)
        zero_point = (format.low - (low / scale).round()).clamp(format.low, format.high)
    else:
        below, above = format.zero_point - format.low, format.high - format.zero_point
        # The top of a power-of-two range is itself a power of two, one step above the last code.
        above += format.power_of_two
        scale = torch.maximum(high / above, -low / below) if below else high / above
        scale = scale.clamp(MIN_SCALE, MAX_SCALE)
        zero_point = torch.full_like(scale, format.zero_point)
    if format.power_of_two:
        scale = next_power_of_two(scale)
    return Grid(scale, format.low - zero_point, format.high - zero_point, format)


def learned_grid(
    format: Format,
    max_scale: float,
    scale: Tensor,
    zero_point: Tensor,
    stretch: Tensor | None,
    shift: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A grid's scale and its lowest and highest centred codes."""
    if stretch is not None:
        # In float64, so that every processor rounds to the same float32.
        scale = (scale * stretch.double().clamp(-60, 60).exp()).clamp(MIN_SCALE, max_scale).float()
        if format.power_of_two:
            scale = straight_through(scale, scale.double().log2().round().exp2().float())
    if shift is not None:
        moved = (zero_point + shift * (format.high - format.low)).clamp(format.low, format.high)
        zero_point = straight_through(moved, moved.round())
    return scale, format.low - zero_point, format.high - zero_point


class Quantizer(nn.Module):
    """One range for a tensor, or one for each of its `channels`.

    Training learns offsets from the calibrated start: the logarithm of a factor on the scale, and
    the zero point's move as a share of the range. Any value of either gives a valid grid, one
    learning rate suits every layer, and weight decay pulls towards the start.
    """

    start_scale: Tensor
    start_zero_point: Tensor

    def __init__(
        self,
        format: Format,
        channels: int | None = None,
        learned: bool = True,
        ceiling: float = math.inf,
    ) -> None:
        """`ceiling` caps the top of the range, so that the grid's clamp can act as a ReLU6."""
        super().__init__()
        self.format, self.channels, self.learned, self.ceiling = format, channels, learned, ceiling
        self.observer: Callable[[Tensor], None] | None = None
        """In training, is shown each activation before it is rounded, and may move the range."""
        self.delayed = False
        """While this is set, training passes values through unrounded."""
        shape = (channels,) if channels else ()
        self.register_buffer("start_scale", torch.zeros(shape))
        self.register_buffer("start_zero_point", torch.zeros(shape))
        self.stretch = nn.Parameter(torch.zeros(shape)) if learned else None
        shifts = learned and format.zero_point is None
        self.shift = nn.Parameter(torch.zeros(shape)) if shifts else None

    @property
    def calibrated(self) -> bool:
        return bool((self.start_scale > 0).all())

    @torch.no_grad()
    def start_at(self, grid: Grid) -> None:
        self.start_scale.copy_(grid.scale.clamp(max=self._max_scale).view_as(self.start_scale))
        if self.format.scale:
            self.start_scale.fill_(self.format.scale)
        self.start_zero_point.copy_(grid.zero_point.view_as(self.start_scale))
        for offset in self.parameters():
            offset.zero_()

    @property
    def _max_scale(self) -> float:
        return min(MAX_SCALE, self.ceiling / self.format.reach)

    def state(self) -> tuple[Any, ...]:
        """The arguments of `learned_grid`."""
        start = self.start_scale, self.start_zero_point
        return self.format, self._max_scale, *start, self.stretch, self.shift

    def grid(self) -> Grid:
        return Grid(*learned_grid(*self.state()), self.format)

    def extra_repr(self) -> str:
        if not self.calibrated:
            return f"{self.format}, not calibrated"
        with torch.no_grad():
            scale, low, high, _ = self.grid()
        return f"{self.format} [{(low * scale).min():.3g}, {(high * scale).max():.3g}]"
