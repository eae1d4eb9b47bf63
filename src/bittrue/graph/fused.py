"""Activation functions and live batch norm in training, each in one pass with its quantizer."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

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
from bittrue.numerics.compiled import (
    channels_innermost,
    dense,
    flat,
    kernel,
    laid_out,
    pixel_rows,
    shaped,
)

# Sums by channel first go over at most this many neighbouring pixels, which stay in cache.
MAX_RUN = 128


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


def can_normalize(norm: _BatchNorm, x: Tensor) -> bool:
    """The rare kinds of batch norm, and its refusal of a single value, are left to the module."""
    is_local = not isinstance(norm, nn.SyncBatchNorm)
    is_usual = norm.weight is not None and norm.bias is not None and norm.momentum is not None
    return is_local and is_usual and x.numel() > x.shape[1]


def normalize(norm: _BatchNorm, x: Tensor, site: Site) -> Simulated:
    """Rounds `norm(x)` in the place of `x`, and updates the norm's statistics."""
    assert norm.momentum is not None and norm.num_batches_tracked is not None
    x = channels_innermost(x)
    norm.num_batches_tracked += 1
    running = norm.running_mean, norm.running_var
    mean, variance = torch.batch_norm_update_stats(x.detach(), *running, norm.momentum)
    statistics = mean, torch.rsqrt(variance + norm.eps)
    values, codes = _Normalize.apply(x, norm.weight, norm.bias, site.limits, site, *statistics)
    return Simulated(values, site.limits, site.format, codes)


@kernel
def _normalize(
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    gamma: Tensor,
    beta: Tensor,
    limits: Tensor,
    rounding: str,
) -> tuple[Tensor, Tensor, Tensor]:
    standard = (x - mean) * inverse_deviation
    result, codes, residue = rounded(standard * gamma + beta, limits, rounding)
    x.copy_(result)
    # Half precision is enough for the gradients, which use it only in sums and small corrections.
    return codes, residue, standard.to(torch.float16 if x.itemsize > 2 else x.dtype)


@kernel
def _norm_sums(
    grad: Tensor, residue: Tensor, standard: Tensor, limits: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    inside, by_scale, clipped = passed_back(grad, residue, limits)
    terms = inside * standard, inside, by_scale, clipped
    by_gamma, by_beta, by_scale, clipped = (each.sum(1) for each in terms)
    return by_gamma.sum(0), by_beta.sum(0), limits_gradient(by_scale, clipped, limits)


@kernel
def _norm_gradient(
    grad: Tensor,
    residue: Tensor,
    standard: Tensor,
    limits: Tensor,
    factors: Tensor,
    overwrite: bool,
) -> Tensor:
    gain, along_standard, along_mean = factors
    inside, _, _ = passed_back(grad, residue, limits)
    return stored((inside - standard * along_standard - along_mean) * gain, grad, overwrite)


@cache
def _run_length(pixels: int) -> int:
    return max(run for run in range(1, min(pixels, MAX_RUN) + 1) if pixels % run == 0)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, limits: Tensor, site: Site, *batch: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, (mean, inverse_deviation) = x.detach(), batch
        rows, rounding = pixel_rows(x), site.format.rounding
        results = _normalize(rows, mean, inverse_deviation, gamma, beta, limits, rounding)
        codes, residue, standard = (shaped(each, x) for each in results)
        ctx.owns_gradient = site.owns_gradient
        ctx.save_for_backward(residue, standard, gamma * inverse_deviation, limits)
        ctx.set_materialize_grads(False)
        return x, codes

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        residue, standard, gain, limits = ctx.saved_tensors
        pixels = residue.numel() // len(gain)
        alike = [flat(each) for each in (laid_out(grad, residue), residue, standard)]
        runs = [each.view(-1, _run_length(pixels), len(gain)) for each in alike]
        by_gamma, by_beta, grad_limits = _norm_sums(runs[0], runs[1], runs[2], limits)
        factors = torch.stack((gain, by_gamma / pixels, by_beta / pixels))
        rows = [each.view(pixels, -1) for each in alike]
        grad = _norm_gradient(rows[0], rows[1], rows[2], limits, factors, ctx.owns_gradient)
        return shaped(grad, residue), by_gamma, by_beta, grad_limits, None, None, None
