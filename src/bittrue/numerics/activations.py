"""Quantizing activations in training, keeping two bytes of each for the backward pass.

One byte is the code, from which the next layer rebuilds its input. The other is the rounding
residue, or a mark that the value was clipped, which is all that the gradients need.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bittrue.numerics.compiled import channels_innermost, dense, flat, kernel, laid_out, shaped
from bittrue.numerics.formats import Format, to_codes

RESIDUE_UNITS = 252
BELOW, ABOVE = -127.0, 127.0


def pack_limits(scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A grid as one tensor for the kernels. The fourth number keeps each row aligned in memory."""
    return torch.stack((scale, low, high, torch.zeros_like(scale)), -1)


class Simulated(NamedTuple):
    """A tensor in training: real values that lie on a grid, and the same as bytes if known."""

    values: Tensor
    limits: Tensor
    format: Format
    codes: Tensor | None = None

    def real(self) -> Tensor:
        return self.values

    def bytes(self) -> Tensor:
        """The codes, counted from the lowest."""
        if self.codes is not None:
            return self.codes
        values = dense(self.values.detach())
        return shaped(_encode(flat(values), self.limits), values)


@kernel
def _quantize_in_place(
    values: Tensor, bias: Tensor | None, limits: Tensor, rounding: str
) -> tuple[Tensor, Tensor]:
    scale, low, high, _ = limits
    steps = (values.float() if bias is None else values + bias) / scale
    codes = to_codes(steps, low, high, rounding)
    residue = ((codes - steps) * RESIDUE_UNITS).round()
    residue = torch.where(steps <= low, BELOW, torch.where(steps > high, ABOVE, residue))
    values.copy_(codes * scale)
    return (codes - low).to(torch.uint8), residue.to(torch.int8)


@kernel
def _gradients(grad: Tensor, residue: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    scale, low, high, _ = limits
    wide, residue = grad.float(), residue.float()
    inside = residue.abs() < ABOVE
    rounded = torch.where(inside, wide * residue, 0.0).sum() / RESIDUE_UNITS
    below = torch.where(residue == BELOW, wide, 0.0).sum()
    above = torch.where(residue == ABOVE, wide, 0.0).sum()
    grad_limits = pack_limits(rounded + below * low + above * high, below * scale, above * scale)
    return torch.where(inside, grad, 0.0), grad_limits


@kernel
def _encode(values: Tensor, limits: Tensor) -> Tensor:
    return ((values.float() / limits[0]).round() - limits[1]).clamp(0, 255).to(torch.uint8)


def decoded(codes: Tensor, limits: Tensor) -> Tensor:
    """The values that `Simulated.bytes` stood for."""
    return (codes.float() + limits[1]) * limits[0]


@kernel
def _decode(codes: Tensor, limits: Tensor, dtype: torch.dtype) -> Tensor:
    return decoded(codes, limits).to(dtype)


def decode(codes: Tensor, limits: Tensor, dtype: torch.dtype) -> Tensor:
    return shaped(_decode(flat(codes), limits, dtype), codes)


class _Quantize(torch.autograd.Function):
    """`scale * clamp(round(values / scale), low, high)`, with rounding passed straight through."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, bias: Tensor | None, limits: Tensor, rounding: str
    ) -> tuple[Tensor, Tensor]:
        values = dense(values.detach())
        view = flat(values) if bias is None else flat(values).view(-1, len(bias))
        codes, residue = _quantize_in_place(view, bias, limits, rounding)
        ctx.save_for_backward(shaped(residue, values), limits)
        ctx.set_materialize_grads(False)
        return values, shaped(codes, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        residue, limits = ctx.saved_tensors
        inside, grad_limits = _gradients(flat(laid_out(grad, residue)), flat(residue), limits)
        grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_bias = inside.view(-1, residue.shape[1]).sum(0, dtype=torch.float32)
        return shaped(inside, residue), grad_bias, grad_limits, None


def quantize_in_place(
    values: Tensor, limits: Tensor, format: Format, bias: Tensor | None = None
) -> Simulated:
    """Rounds `values`, which nothing else may use afterwards, after adding a bias by channel."""
    if bias is not None:
        values = channels_innermost(values)
    values, codes = _Quantize.apply(values, bias, limits, format.rounding)
    return Simulated(values, limits, format, codes)
