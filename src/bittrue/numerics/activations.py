"""Quantizing activations in training, keeping two bytes of each for the backward pass.

One byte is the code, from which the next layer rebuilds its input. The other is the rounding
residue, or a mark that the value was clipped, which is all that the gradients need.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bittrue.numerics.compiled import kernel
from bittrue.numerics.formats import Format, to_codes
from bittrue.numerics.layout import channels_innermost, dense, flat, laid_out, shaped

# Rounding moves a value by half a step at most, which leaves two residues to mark clipping.
RESIDUE_UNITS, CLIPPED = 252, 127


def pack_limits(scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A grid as one tensor for the kernels. The fourth number keeps each row aligned in memory."""
    return torch.stack((scale, low, high, torch.zeros_like(scale)), -1)


class Site(NamedTuple):
    """A place where a tensor is rounded."""

    limits: Tensor
    format: Format
    owns_gradient: bool = False
    """Whether the gradient that comes back here is new memory, which may be overwritten."""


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


def rounded(values: Tensor, limits: Tensor, rounding: str) -> tuple[Tensor, Tensor, Tensor]:
    """`scale * clamp(round(values / scale), low, high)`, its codes and its residues."""
    scale, low, high, _ = limits
    steps = values / scale
    codes = to_codes(steps, low, high, rounding)
    # Only between the two levels of a sign can a value move by more than half a step.
    moved = (codes - steps).clamp(-0.5, 0.5) if rounding == "sign" else codes - steps
    residue = (moved * RESIDUE_UNITS).round()
    residue = torch.where(steps <= low, CLIPPED, torch.where(steps > high, -CLIPPED, residue))
    return codes * scale, (codes - low).to(torch.uint8), residue.to(torch.int8)


def passed_back(grad: Tensor, residue: Tensor, limits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `rounded`'s values, straight through, and two terms for `limits_gradient`."""
    _, low, high, _ = limits
    grad, residue = grad.float(), residue.float()
    # 1 below the range, -1 above it and 0 within. Arithmetic is quicker than selecting by masks.
    side = (residue * (1 / (CLIPPED - 0.5))).trunc()
    clipped = grad * side.abs()
    inside = grad - clipped
    by_scale = inside * residue * (1 / RESIDUE_UNITS) + grad * side * ((low - high) / 2)
    return inside, by_scale, clipped


def limits_gradient(by_scale: Tensor, clipped: Tensor, limits: Tensor) -> Tensor:
    scale, low, high, unused = limits
    clipped = clipped.sum()
    # Both ends follow the zero point, so the lower one can stand for the two.
    return pack_limits(by_scale.sum() + clipped * (low + high) / 2, clipped * scale, unused)


def stored(result: Tensor, source: Tensor, overwrite: bool) -> Tensor:
    """A kernel's result, in the type of its `source` and perhaps in its place."""
    return source.copy_(result) if overwrite else result.to(source.dtype)


@kernel
def _quantize(
    values: Tensor, addend: Tensor | None, limits: Tensor, rounding: str, overwrite: bool
) -> tuple[Tensor, Tensor, Tensor]:
    total = values.float() if addend is None else values.float() + addend
    result, codes, residue = rounded(total, limits, rounding)
    return stored(result, values, overwrite), codes, residue


@kernel
def _gradients(
    grad: Tensor, residue: Tensor, limits: Tensor, overwrite: bool
) -> tuple[Tensor, Tensor]:
    inside, *terms = passed_back(grad, residue, limits)
    grad_limits = limits_gradient(terms[0], terms[1], limits)
    return stored(inside, grad, overwrite), grad_limits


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
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, addend: Tensor | None, limits: Tensor, site: Site, overwrite: bool
    ) -> tuple[Tensor, Tensor]:
        values = dense(values.detach())
        view, ctx.by_channel = flat(values), addend is not None and addend.shape != values.shape
        if addend is not None:
            view = view.view(-1, len(addend)) if ctx.by_channel else view
            addend = addend if ctx.by_channel else flat(laid_out(addend, values))
        results = _quantize(view, addend, limits, site.format.rounding, overwrite)
        result, codes, residue = (shaped(each, values) for each in results)
        ctx.owns_gradient = site.owns_gradient
        ctx.save_for_backward(residue, limits)
        ctx.set_materialize_grads(False)
        return result, codes

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        residue, limits = ctx.saved_tensors
        vector = flat(laid_out(grad, residue))
        vector, grad_limits = _gradients(vector, flat(residue), limits, ctx.owns_gradient)
        grad = grad_addend = shaped(vector, residue)
        if ctx.by_channel:
            grad_addend = vector.view(-1, residue.shape[1]).sum(0, dtype=torch.float32)
        return grad, grad_addend if ctx.needs_input_grad[1] else None, grad_limits, None, None


def quantize(
    values: Tensor, site: Site, addend: Tensor | None = None, *, overwrite: bool = False
) -> Simulated:
    """Rounds `values`, after adding a tensor of the same shape or a bias by channel.

    With `overwrite`, nothing else may use `values` afterwards.
    """
    if addend is not None and addend.shape != values.shape:
        values = channels_innermost(values)
    values, codes = _Quantize.apply(values, addend, site.limits, site, overwrite)
    return Simulated(values, site.limits, site.format, codes)
