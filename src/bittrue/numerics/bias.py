"""Biases as integer kernels hold them."""

import torch
from torch import Tensor

from bittrue.numerics.formats import ROUNDINGS, Format

INT16_MAX = 2**15 - 1


def narrow_bias(bias: Tensor, step: Tensor, weights: Format, inputs: Format) -> Tensor:
    """The bias in accumulator steps of size `step`, as whole numbers in float64.

    TI's kernel feeds it in as one more weight, times a constant input. So it has the weights' bits
    on a power-of-two grid of its own, unless that constant would be too large for an input.
    """
    bias, half = bias.double(), 2 ** (weights.bits - 1)
    own_step = bias.abs().max().clamp(min=2**-16).log2().ceil().exp2() / half
    on_own_grid = ROUNDINGS[weights.rounding](bias / own_step).clamp(-half, half - 1) * own_step
    largest_input = inputs.high - (inputs.zero_point or 0)
    in_int16 = (bias / step).round().clamp(-INT16_MAX - 1, INT16_MAX)
    coarse = (in_int16 / largest_input).trunc().clamp(-half, half - 1) * largest_input
    return torch.where(own_step / step > largest_input, coarse, (on_own_grid / step).trunc())
