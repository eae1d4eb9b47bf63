"""Live batch norm, in one pass with its quantizer."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bittrue.numerics.activations import (
    Simulated,
    Site,
    limits_gradient,
    passed_back,
    rounded,
    stored,
)
from bittrue.numerics.compiled import kernel
from bittrue.numerics.layout import channels_innermost, flat, laid_out, pixel_rows, shaped

# Sums by channel first go over at most this many neighbouring pixels, which stay in cache.
MAX_RUN = 128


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
