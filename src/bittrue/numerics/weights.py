"""Quantizing weights in training, in one pass each way and with nothing extra kept."""

from typing import Any

import torch
from torch import Tensor

from bittrue.numerics.compiled import kernel, laid_out, shaped
from bittrue.numerics.formats import to_codes
from bittrue.numerics.quantizer import Grid


def _rows(weight: Tensor) -> Tensor:
    """One row for each output channel, of contiguous and of channels-last weights alike."""
    width = weight.numel() // len(weight)
    return weight.as_strided((len(weight), width), (width, 1))


@kernel
def _quantize(
    weight: Tensor,
    to_steps: Tensor,
    to_real: Tensor,
    low: Tensor,
    high: Tensor,
    rounding: str,
    dtype: torch.dtype,
) -> Tensor:
    return (to_codes(weight * to_steps, low, high, rounding) * to_real).to(dtype)


@kernel
def _gradients(
    grad: Tensor,
    weight: Tensor,
    to_steps: Tensor,
    to_real: Tensor,
    low: Tensor,
    high: Tensor,
    rounding: str,
    margin: float,
) -> tuple[Tensor, ...]:
    grad, steps = grad.float(), weight * to_steps
    grad_codes = grad * to_real
    below = torch.where(steps < low - margin, grad_codes, 0.0)
    above = torch.where(steps > high + margin, grad_codes, 0.0)
    inside = grad_codes - below - above
    sums = (inside * weight, grad * to_codes(steps, low, high, rounding), below, above)
    return inside * to_steps, *(each.sum(1, keepdim=True) for each in sums)


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, rounding: str, margin: float, dtype: torch.dtype, *columns: Tensor
    ) -> Tensor:
        columns = tuple(each.expand(len(weight), 1).contiguous() for each in columns)
        ctx.save_for_backward(weight, *columns)
        ctx.rounding, ctx.margin = rounding, margin
        to_steps, to_real, low, high = columns
        rows = _quantize(_rows(weight), to_steps, to_real, low, high, rounding, dtype)
        return shaped(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, to_steps, to_real, low, high = ctx.saved_tensors
        grad = _rows(laid_out(grad, weight))
        rows, *sums = _gradients(
            grad, _rows(weight), to_steps, to_real, low, high, ctx.rounding, ctx.margin
        )
        return shaped(rows, weight), None, None, None, *sums


def quantize_weight(
    weight: Tensor, to_steps: Tensor, to_real: Tensor, grid: Grid, margin: float, dtype: torch.dtype
) -> Tensor:
    """`to_real * clamp(round(weight * to_steps))`, with rounding passed straight through.

    The two factors, one of each for a channel, hold the scale and a folded batch norm. Nothing is
    divided, so a zero gamma is harmless. Weights more than `margin` steps outside the range get
    no gradient.
    """
    columns = (to_steps, to_real, grid.low, grid.high)
    return _Quantize.apply(weight, grid.format.rounding, margin, dtype, *columns)
