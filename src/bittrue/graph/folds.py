"""The ways in which a weighted layer trains with its batch norm."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bittrue.graph.layer import by_channel, real
from bittrue.graph.weighted import Weighted, folded, split_gain
from bittrue.numerics.activations import Simulated


def applies_norm(layer: Weighted) -> bool:
    """Whether the norm itself runs after the product, instead of being folded into it."""
    return layer.updating_norm is not None and layer.fold in ("live", "one-conv")


def factor_arguments(layer: Weighted, grid: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """The arguments of `weight_factors`, given the weight quantizer's scale and ends."""
    ends = (each if each.ndim else each.expand(len(layer.weight)) for each in grid)
    rules = (applies_norm(layer), layer.gain_scales_grid)
    return *rules, *ends, layer.correction, layer.bias, *layer.statistics()


def weight_factors(
    live: bool, gain_scales_grid: bool, scale: Tensor, low: Tensor, high: Tensor, *norm: Any
) -> tuple[Tensor, Tensor | None]:
    """What `quantize_weight` takes, and the folded bias."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not live):
        gain, bias = folded(*norm)
        before, after = split_gain(gain, gain_scales_grid)
    if live:
        # The gain is taken out again after rounding.
        after = 1 / torch.where(before.abs() < 2**-40, 1.0, before)
    return torch.stack((before / scale, scale * after, low, high), 1), None if live else bias


def spare_vanishing_channels(layer: Weighted, weight: Tensor) -> Tensor:
    """A channel that rounds to all zeros stays in float, or its gamma could never recover."""
    alive = weight.detach().abs().amax(tuple(range(1, weight.ndim)), keepdim=True) > 0
    return torch.where(alive, weight, layer.weight.to(weight.dtype))


def corrected_by_batch(
    layer: Weighted, norm: _BatchNorm, x: Tensor | Simulated, product: Tensor
) -> Tensor:
    """The two-convolution fold: rescales a folded `product` by a float pass's statistics."""
    assert norm.running_var is not None
    running_deviation = (norm.running_var + norm.eps).sqrt()
    in_float = layer.op(real(x), layer.weight, layer.bias)
    variance, mean = torch.var_mean(in_float.float(), (0, *range(2, product.ndim)), correction=0)
    with torch.no_grad():
        norm(in_float)
    inverse = torch.rsqrt(variance + norm.eps)
    offset = (-mean if layer.bias is None else layer.bias - mean) * inverse
    if norm.weight is not None:
        offset = offset * norm.weight + norm.bias
    gain, offset = (
        by_channel(each, product.ndim) for each in (running_deviation * inverse, offset)
    )
    return (product * gain + offset).to(product.dtype)
