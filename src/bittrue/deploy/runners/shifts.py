"""Fixed-point tensors and their operators: integer sums and shifts, and nothing else.

This checks the model's arithmetic, so it must import none of it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Fixed(NamedTuple):
    """The numbers `codes * 2**exponent / divisor`. The last two broadcast against the codes."""

    codes: np.ndarray
    exponent: np.ndarray
    divisor: np.ndarray | int = 1

    def real(self) -> np.ndarray:
        return np.ldexp(self.codes / self.divisor, self.exponent).astype(np.float32)

    def at(self, exponent: np.ndarray) -> np.ndarray:
        """The codes on a finer grid."""
        return self.codes.astype(np.int64) << (self.exponent - exponent)


class Range(NamedTuple):
    """The codes from `low` to `high`, in steps of `2**exponent`."""

    low: int
    high: int
    exponent: np.ndarray

    def quantize(self, values: np.ndarray) -> Fixed:
        """For floats, such as the images."""
        return self._clamped(np.floor(np.ldexp(values.astype(np.float64), -self.exponent) + 0.5))

    def requantize(self, x: Fixed) -> Fixed:
        """Halves round up."""
        finest = np.minimum(x.exponent, self.exponent - 1)
        codes, shift = x.at(finest), (self.exponent - finest).astype(np.int64)
        codes += x.divisor << (shift - 1)
        codes >>= shift
        return self._clamped(codes if np.all(x.divisor == 1) else codes // x.divisor)

    def _clamped(self, codes: np.ndarray) -> Fixed:
        return Fixed(codes.clip(self.low, self.high).astype(np.int32), self.exponent)


def range_of(low: float, high: float, bits: int) -> Range | None:
    """What a Clip stands for, if its bounds are 0 or -C, and C, a power of two."""
    fraction, exponent = np.frexp(high)
    if fraction != 0.5 or low not in (0, -high):
        return None
    top = bits - (low < 0)
    return Range(-(2**top) if low else 0, 2**top - 1, np.array(exponent - 1 - top))


def parameter(values: np.ndarray, by_channel: bool) -> Fixed:
    """Floats as whole numbers, on the coarsest power-of-two grid that holds them all exactly."""
    rows = values.reshape(len(values) if by_channel else 1, -1).astype(np.float64)
    fractions, exponents = np.frexp(rows)
    mantissas = np.ldexp(fractions, 24).astype(np.int32)
    lowest_bits = exponents - 25 + np.frexp(mantissas & -mantissas)[1]
    exponent = lowest_bits.min(1, where=rows != 0, initial=0)
    codes = np.ldexp(rows, -exponent[:, None]).clip(-(2**62), 2**62)
    return Fixed(codes.astype(np.int64).reshape(values.shape), exponent)


def aligned(inputs: Sequence[Fixed]) -> tuple[list[np.ndarray], np.ndarray]:
    finest = functools.reduce(np.minimum, (each.exponent for each in inputs))
    return [each.at(finest) for each in inputs], finest


def add(*inputs: Fixed) -> Fixed:
    (a, b), exponent = aligned(inputs)
    return Fixed(a + b, exponent)


def windows(
    codes: np.ndarray,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int] = (1, 1),
    fill: int = 0,
) -> np.ndarray:
    """Of shape (images, channels, kernel rows, kernel columns, rows, columns)."""
    padded = np.pad(codes, [(0, 0), (0, 0), pads[::2], pads[1::2]], constant_values=fill)
    spans = tuple((size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True))
    views = sliding_window_view(padded, spans, (2, 3))
    picked = views[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    return picked.transpose(0, 1, 4, 5, 2, 3)


def convolve(patches: np.ndarray, weight: np.ndarray, groups: int) -> np.ndarray:
    count, *_, rows, columns = patches.shape
    inputs = np.ascontiguousarray(patches).reshape(count, groups, -1, rows * columns)
    kernels = weight.reshape(groups, len(weight) // groups, -1)
    return np.einsum("gok,ngkp->ngop", kernels, inputs).reshape(count, -1, rows, columns)
