"""Quantizing activations in training, keeping two bytes of each for the backward pass.

One byte is the code, from which the next layer rebuilds its input. The other is the rounding
residue, or a mark that the value was clipped, which is all that the gradients need.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bittrue.numerics.compiled import dense, flat, kernel, laid_out, shaped
from bittrue.numerics.formats import to_codes
from bittrue.numerics.quantizer import Grid

RESIDUE_UNITS = 252
BELOW, ABOVE = -127.0, 127.0


class Simulated(NamedTuple):
    """A tensor in training: real values that lie on a grid, and the same as bytes if known."""

    values: Tensor
    grid: Grid
    codes: Tensor | None = None

    def real(self) -> Tensor:
        return self.values

    def bytes(self) -> Tensor:
        """The codes, counted from the lowest."""
        if self.codes is not None:
            return self.codes
        with torch.no_grad():
            steps = dense(self.values).float() / self.grid.scale
            return steps.round_().sub_(self.grid.low).clamp_(0, 255).to(torch.uint8)


@kernel
def _quantize_in_place(
    values: Tensor, scale: Tensor, low: Tensor, high: Tensor, rounding: str
) -> tuple[Tensor, Tensor]:
    steps = values.float() / scale
    codes = to_codes(steps, low, high, rounding)
    residue = ((codes - steps) * RESIDUE_UNITS).round()
    residue = torch.where(steps <= low, BELOW, torch.where(steps > high, ABOVE, residue))
    values.copy_(codes * scale)
    return (codes - low).to(torch.uint8), residue.to(torch.int8)


@kernel
def _gradients(grad: Tensor, residue: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    wide, residue = grad.float(), residue.float()
    inside = residue.abs() < ABOVE
    rounded = torch.where(inside, wide * residue, 0.0).sum() / RESIDUE_UNITS
    below = torch.where(residue == BELOW, wide, 0.0).sum()
    above = torch.where(residue == ABOVE, wide, 0.0).sum()
    return torch.where(inside, grad, 0.0), rounded, below, above


@kernel
def _decode(codes: Tensor, scale: Tensor, low: Tensor, dtype: torch.dtype) -> Tensor:
    return ((codes.float() + low) * scale).to(dtype)


def decode(codes: Tensor, scale: Tensor, low: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that `Simulated.bytes` stood for."""
    return shaped(_decode(flat(codes), scale, low, dtype), codes)


class _Quantize(torch.autograd.Function):
    """`scale * clamp(round(values / scale), low, high)`, with rounding passed straight through."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, scale: Tensor, low: Tensor, high: Tensor, rounding: str
    ) -> tuple[Tensor, Tensor]:
        values = dense(values.detach())
        codes, residue = _quantize_in_place(flat(values), scale, low, high, rounding)
        ctx.save_for_backward(shaped(residue, values), scale, low, high)
        ctx.set_materialize_grads(False)
        return values, shaped(codes, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        residue, scale, low, high = ctx.saved_tensors
        inside, rounded, below, above = _gradients(flat(laid_out(grad, residue)), flat(residue))
        grad_scale = rounded + below * low + above * high
        return shaped(inside, residue), grad_scale, below * scale, above * scale, None


def quantize_in_place(values: Tensor, grid: Grid) -> Simulated:
    """Rounds `values`, which nothing else may use afterwards, to a per-tensor grid."""
    values, codes = _Quantize.apply(values, grid.scale, grid.low, grid.high, grid.format.rounding)
    return Simulated(values, grid, codes)
