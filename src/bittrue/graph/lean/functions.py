"""A pointwise function such as SiLU, in one pass with its quantizer."""

from typing import Any

import torch
from torch import Tensor

from bittrue.graph.activation import Activation
from bittrue.graph.operators.pointwise import Pointwise
from bittrue.numerics.activations import (
    Simulated,
    Site,
    decoded,
    limits_gradient,
    passed_back,
    rounded,
    stored,
)
from bittrue.numerics.compiled import kernel
from bittrue.numerics.layout import channels_innermost, dense, flat, laid_out, shaped


def activate(layer: Activation, x: Simulated, site: Site, overwrite: bool) -> Simulated:
    """With `overwrite`, nothing else may use the values of `x` afterwards."""
    values = (channels_innermost if layer.has_channels else dense)(x.values)
    kept = laid_out(x.bytes(), values), x.limits.detach()
    values, codes = _Activate.apply(values, site.limits, site, layer, overwrite, *kept)
    return Simulated(values, site.limits, site.format, codes)


@kernel
def _activate(
    x: Tensor, op: Pointwise, gains: Tensor, limits: Tensor, rounding: str, overwrite: bool
) -> tuple[Tensor, Tensor, Tensor]:
    result, codes, residue = rounded(op(x * gains[0]) * gains[1], limits, rounding)
    return stored(result, x, overwrite), codes, residue


@kernel
def _activation_gradients(
    grad: Tensor,
    residue: Tensor,
    input_codes: Tensor,
    input_limits: Tensor,
    op: Pointwise,
    gains: Tensor,
    limits: Tensor,
    overwrite: bool,
) -> tuple[Tensor, Tensor]:
    inside, by_scale, clipped = passed_back(grad, residue, limits)
    grad_limits = limits_gradient(by_scale, clipped, limits)
    slope = op.slope(decoded(input_codes, input_limits) * gains[0]) * (gains[0] * gains[1])
    return stored(inside * slope, grad, overwrite), grad_limits


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        limits: Tensor,
        site: Site,
        layer: Activation,
        overwrite: bool,
        *kept: Tensor,
    ) -> tuple[Tensor, Tensor]:
        rows = flat(x.detach()).view(-1, layer.gains.shape[1])
        # With limits for each channel, as it has gains, the compiler keeps to one loop.
        each = limits[:, None].repeat(1, rows.shape[1])
        results = _activate(rows, layer.op, layer.gains, each, site.format.rounding, overwrite)
        result, codes, residue = (shaped(part, x) for part in results)
        ctx.op, ctx.owns_gradient = layer.op, site.owns_gradient
        ctx.save_for_backward(residue, *kept, layer.gains, limits)
        ctx.set_materialize_grads(False)
        return result, codes

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        residue, input_codes, input_limits, gains, limits = ctx.saved_tensors
        alike = laid_out(grad, residue), residue, input_codes
        rows = [flat(each).view(-1, gains.shape[1]) for each in alike]
        grad, grad_limits = _activation_gradients(
            rows[0], rows[1], rows[2], input_limits, ctx.op, gains, limits, ctx.owns_gradient
        )
        return shaped(grad, residue), grad_limits, None, None, None, None, None
