"""Quantizing weights in training, in one pass each way and with nothing extra kept."""

from typing import Any

import torch
from torch import Tensor

from bittrue.numerics.compiled import kernel
from bittrue.numerics.formats import Format, to_codes
from bittrue.numerics.layout import laid_out, shaped


def _rows(weight: Tensor) -> Tensor:
    """One row for each output channel, of contiguous and of channels-last weights alike."""
    width = weight.numel() // len(weight)
    return weight.as_strided((len(weight), width), (width, 1))


@kernel
def _quantize(weight: Tensor, factors: Tensor, rounding: str, dtype: torch.dtype) -> Tensor:
    to_steps, to_real, low, high = factors.split(1, 1)
    return (to_codes(weight * to_steps, low, high, rounding) * to_real).to(dtype)


@kernel
def _gradients(
    grad: Tensor, weight: Tensor, factors: Tensor, rounding: str, clips: bool
) -> tuple[Tensor, Tensor]:
    to_steps, to_real, low, high = factors.split(1, 1)
    grad, steps = grad.float(), weight * to_steps
    below, above, by_steps = steps < low - 0.5, steps > high + 0.5, grad * to_real
    inside = torch.where(below | above, 0.0, by_steps)
    terms = (
        # No scale changes a sign. A straight-through gradient would shrink it without end.
        inside * weight * (rounding != "sign"),
        grad * to_codes(steps, low, high, rounding),
        torch.where(below, by_steps, 0.0),
        torch.where(above, by_steps, 0.0),
    )
    passed = inside if clips else by_steps
    return passed * to_steps, torch.stack([each.sum(1) for each in terms], 1)


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, factors: Tensor, format: Format, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(weight, factors)
        ctx.format = format
        return shaped(_quantize(_rows(weight), factors, format.rounding, dtype), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, factors = ctx.saved_tensors
        # Many weights lie outside a level set's few levels, and must still learn.
        clips = ctx.format.levels is None
        rows, grad_factors = _gradients(
            _rows(laid_out(grad, weight)), _rows(weight), factors, ctx.format.rounding, clips
        )
        return shaped(rows, weight), grad_factors, None, None


def quantize_weight(weight: Tensor, factors: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    """`to_real * clamp(round(weight * to_steps), low, high)`, rounding passed straight through.

    `factors` has a row of `to_steps, to_real, low, high` for each channel. The first two hold the
    scale and a folded batch norm. Nothing is divided, so a zero gamma is harmless.
    """
    return _Quantize.apply(weight, factors, format, dtype)
