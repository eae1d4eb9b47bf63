"""Operators without weights that runtimes compute on integers.

Each `integer` follows onnxruntime's x86 kernel operation by operation, so that it rounds alike,
and each `fixed_point` follows XNNPACK's.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.graph.operators.base import UNBOUNDED, Bounds, Call, Emit, Operator
from bittrue.numerics.integer import fma
from bittrue.numerics.quantizer import Coded, Grid


@dataclass(frozen=True)
class Arithmetic(Operator):
    has_integer_kernel = True

    def bounds(self, *inputs: Bounds) -> Bounds:
        return (0, math.inf) if all(low >= 0 for low, _ in inputs) else UNBOUNDED


def _round_with_zero_point(steps: Tensor, grid: Grid) -> Tensor:
    """Some kernels add the zero point before they round, which moves ties."""
    return steps.add_(grid.zero_point).round_().sub_(grid.zero_point)


@dataclass(frozen=True)
class Add(Arithmetic):
    kind = "add"
    captures = ("add",)
    reproducible = True

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        return cls() if len(call.input_shapes) == 2 and call["alpha"] == 1 else None

    def __call__(self, *inputs: Any) -> Tensor:
        return inputs[0] + inputs[1]

    def integer(self, grid: Grid, *inputs: Coded) -> Tensor:
        a, b = inputs
        # Where one side is broadcast along the innermost axis, the kernel takes it second.
        if a.codes.shape != b.codes.shape and _innermost_size(a, b) == 1:
            a, b = b, a
        ratio_a, ratio_b = a.grid.scale / grid.scale, b.grid.scale / grid.scale
        offset = grid.zero_point - fma(a.grid.zero_point, ratio_a, ratio_b * b.grid.zero_point)
        total = fma(a.stored(), ratio_a, fma(b.stored(), ratio_b, offset))
        return total.round_().sub_(grid.zero_point)

    def fixed_point(self, grid: Grid, *inputs: Coded) -> Tensor:
        ratios = torch.stack([each.grid.scale / grid.scale for each in inputs])
        # The larger multiplier has 21 bits, and halves round up.
        unit = (21 - ratios.max().frexp().exponent).double().exp2()
        a, b = (x.codes.double() * m for x, m in zip(inputs, (ratios * unit).round(), strict=True))
        return ((a + b) / unit + 0.5).floor_().float()

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Add", *inputs)


def _innermost_size(a: Coded, b: Coded) -> int:
    """The size of `a` along the last axis of the result that is longer than 1."""
    # The runtime moves the channels of images last.
    first, second = (x.movedim(1, -1) if x.ndim == 4 else x for x in (a.codes, b.codes))
    pairs = zip(reversed(first.shape), reversed(second.shape), strict=False)
    return next((ours for ours, theirs in pairs if max(ours, theirs) > 1), 1)


@dataclass(frozen=True)
class Mul(Arithmetic):
    kind = "mul"
    captures = ("mul",)
    reproducible = True

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        return cls() if len(call.input_shapes) == 2 else None

    def __call__(self, *inputs: Any) -> Tensor:
        return inputs[0] * inputs[1]

    def integer(self, grid: Grid, *inputs: Coded) -> Tensor:
        return _round_with_zero_point(self.fixed_point(grid, *inputs), grid)

    def fixed_point(self, grid: Grid, *inputs: Coded) -> Tensor:
        a, b = inputs
        return (a.codes * b.codes).mul_(a.grid.scale * b.grid.scale / grid.scale)

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Mul", *inputs)


@dataclass(frozen=True)
class Concat(Arithmetic):
    kind = "concat"
    captures = ("cat", "concat", "concatenate", "hstack")
    reproducible = True

    axis: int

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        if len(call.shape) < 2 or any(len(each) != len(call.shape) for each in call.input_shapes):
            return None
        return cls(1 if call.name == "hstack" else call.axis("dim"))

    def __call__(self, *inputs: Any) -> Tensor:
        return torch.cat(inputs, self.axis)

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Concat", *inputs, axis=self.axis)


@dataclass(frozen=True)
class Pool(Arithmetic):
    def plain(self, grid: Grid, *inputs: Coded) -> Tensor:
        # The sum of the codes is exact, so that only the division rounds.
        codes, source = inputs[0]
        return self(codes.double()).float() * source.scale / grid.scale


@dataclass(frozen=True)
class GlobalPool(Pool):
    """The mean over height and width. Capture adds a reshape where those axes are dropped."""

    kind = "global_pool"
    captures = ("adaptive_avg_pool2d", "avg_pool2d", "mean")

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        source = call.input_shapes[0]
        if len(source) != 4 or call.shape not in (source[:2], (*source[:2], 1, 1)):
            return None
        if call.name == "mean":
            return cls() if sorted(axis % 4 for axis in call["dim"] or ()) == [2, 3] else None
        if call.name == "avg_pool2d":
            whole = call.pair("kernel_size") == source[2:] and call.pair("padding") == (0, 0)
            return cls() if whole and call["divisor_override"] is None else None
        return cls()

    def __call__(self, *inputs: Any) -> Tensor:
        return F.adaptive_avg_pool2d(inputs[0], 1)

    def integer(self, grid: Grid, *inputs: Coded) -> Tensor:
        codes, source = inputs[0]
        area = codes.shape[2] * codes.shape[3]
        sums = codes.sum((2, 3), keepdim=True, dtype=torch.float64 if area > 2**16 else None)
        return sums.float() * (source.scale / (grid.scale * area))

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("GlobalAveragePool", *inputs)


@dataclass(frozen=True)
class AveragePool(Pool):
    kind = "average_pool"
    captures = ("avg_pool2d", "adaptive_avg_pool2d")

    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    count_padding: bool = True

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        if len(call.shape) != 4:
            return None
        (height, width), (rows, columns) = call.input_shapes[0][2:], call.shape[2:]
        if call.name == "adaptive_avg_pool2d":
            window = (height // rows, width // columns)
            return None if height % rows or width % columns else cls(window, window)
        kernel, padding = call.pair("kernel_size"), call.pair("padding")
        stride = call.pair("stride") if call["stride"] else kernel
        sides = zip((height, width), (rows, columns), kernel, stride, padding, strict=True)
        overhangs = any((out - 1) * s + k > size + 2 * p for size, out, k, s, p in sides)
        if overhangs or call["divisor_override"] is not None:
            return None
        return cls(kernel, stride, padding, call["count_include_pad"])

    def __call__(self, *inputs: Any) -> Tensor:
        return F.avg_pool2d(
            inputs[0], self.kernel, self.stride, self.padding, False, self.count_padding
        )

    def integer(self, grid: Grid, *inputs: Coded) -> Tensor:
        return _round_with_zero_point(self(inputs[0].real()) / grid.scale, grid)

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit(
            "AveragePool",
            *inputs,
            kernel_shape=self.kernel,
            strides=self.stride,
            pads=self.padding * 2,
            count_include_pad=int(self.count_padding),
        )
