"""A convolution or linear layer, with the batch norm after it."""

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from bittrue.graph.layer import by_channel, real
from bittrue.graph.norms import Normalized, gain_and_offset
from bittrue.graph.operators.weighted import Conv, Product
from bittrue.numerics.bias import narrow_bias
from bittrue.numerics.integer import count_pieces, exact_sums, requantized
from bittrue.numerics.layout import channels_innermost
from bittrue.numerics.quantizer import MIN_SCALE, Coded, Grid, Quantizer, next_power_of_two


class Deployed(NamedTuple):
    """A layer's parameters as the exported file holds them, with batch norm absorbed."""

    codes: Tensor
    """Centred, in the weight's shape."""
    grid: Grid
    """With one entry for each output channel, or scalars."""
    bias: Tensor
    bias_scale: Tensor | None
    """None if `bias` is real. Otherwise `bias` holds integers, in float64."""


def by_output(vector: Tensor, weight: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (weight.ndim - 1))


def folded(correction: Tensor, bias: Tensor | None, *statistics: Any) -> tuple[Tensor, Tensor]:
    """Batch norm's gain, and the bias with batch norm folded in."""
    if statistics[0] is None:
        return torch.ones_like(correction), correction if bias is None else bias + correction
    gain, offset = gain_and_offset(*statistics)
    return gain, offset if bias is None else offset + gain * bias


def split_gain(gain: Tensor, scales_grid: bool) -> tuple[Tensor, Tensor]:
    """The gain's factors before and after rounding."""
    if not scales_grid:
        return gain, torch.ones_like(gain)
    # The sign comes first, because scales are positive and grids not quite symmetric.
    sign = torch.where(gain < 0, -1.0, 1.0)
    return sign, gain * sign


class Weighted(Normalized):
    """The weights stay as the float model had them, and batch norm's gain is applied on the way.

    A per-channel grid lies on the weights themselves, so the gain only multiplies the deployed
    scale. A per-tensor or power-of-two grid has to lie on the folded weights.
    """

    op: Product
    weight_quantizer: Quantizer | None
    correction: Tensor
    """What calibration adds to the bias of a layer without a norm, which may have none."""

    def hold(self, weight: nn.Parameter, bias: nn.Parameter | None) -> "Weighted":
        weight.data = channels_innermost(weight.data)
        self.weight, self.bias, self.weight_quantizer = weight, bias, None
        self.register_buffer("correction", torch.zeros(len(weight)))
        self.attach(None)
        return self

    @property
    def kind(self) -> str:
        grouped = isinstance(self.op, Conv) and self.op.groups > 1
        return "depthwise" if grouped and self.weight.shape[1] == 1 else self.op.kind

    @property
    def gain_scales_grid(self) -> bool:
        quantizer = self.weight_quantizer
        return bool(quantizer and quantizer.channels and not quantizer.format.power_of_two)

    def folding(self) -> tuple[Tensor, Tensor]:
        return folded(self.correction, self.bias, *self.statistics())

    def weight_on_grid(self) -> Tensor:
        """The values that the weight quantizer rounds."""
        before, _ = split_gain(self.folding()[0], self.gain_scales_grid)
        return self.weight * by_output(before, self.weight)

    def constants(self) -> tuple[Tensor, ...]:
        gain, bias = self.folding()
        weight = self.weight if self.norm is None else self.weight * by_output(gain, self.weight)
        return weight, bias

    def compute(self, *inputs: Tensor) -> Tensor:
        if norm := self.updating_norm:
            return norm(self.op(*inputs, self.weight, self.bias))
        return super().compute(*inputs)

    def deployed_parameters(self, source: Grid | None) -> Deployed:
        """`source` is the input's grid, which sets that of an integer bias."""
        assert self.weight_quantizer is not None
        grid, (gain, bias) = self.weight_quantizer.grid(), self.folding()
        before, after = split_gain(gain, self.gain_scales_grid)
        steps = self.weight * by_output(before / grid.scale, self.weight)
        low, high = by_output(grid.low, steps), by_output(grid.high, steps)
        codes = grid._replace(low=low, high=high).round_(steps)
        scale = grid.scale * after if self.gain_scales_grid else grid.scale

        source = source if self.integer and self.target.bias != "float" else None
        floor = torch.full_like(scale, MIN_SCALE)
        if source is not None:
            needed = bias.abs() / (source.scale * 2.0 ** (self.target.bias_bits - 1))
            if self.quantizer:
                ratio = self.quantizer.grid().scale / source.scale
                needed = needed.clamp(min=ratio * 2.0**-self.target.longest_shift)
            floor = torch.maximum(floor, needed if scale.ndim else needed.max())
        if (scale < floor).any():
            # Nearly dead weights give way to the bias: clipping it would ruin the channel.
            wider = torch.where(scale < floor, next_power_of_two(floor), scale)
            codes, scale = (codes * by_output(scale / wider, codes)).round(), wider
        grid = grid._replace(scale=scale)
        if source is None:
            return Deployed(codes, grid, bias, None)
        step = source.scale * scale
        if self.target.bias == "narrow":
            return Deployed(codes, grid, narrow_bias(bias, step, grid.format, source.format), step)
        return Deployed(codes, grid, (bias.double() / step).round(), step)

    def _kernel(self, source: Grid | None) -> tuple[Deployed, int]:
        """The deployed parameters and how to split their sums."""

        def make() -> tuple[Deployed, int]:
            deployed = self.deployed_parameters(source)
            bias = None if deployed.bias_scale is None else deployed.bias
            if source is None:
                return deployed, 0
            ends = float(source.low), float(source.high)
            return deployed, count_pieces(deployed.codes, bias, *ends)

        return self.remembered(make, *[source] if source else [])

    def _sums(self, x: Coded) -> tuple[Tensor, Tensor, Tensor | None]:
        """The accumulators, their scale, and the bias if it is not among them."""
        (codes, grid, bias, bias_scale), pieces = self._kernel(x.grid)
        inside, outside = (None, bias) if bias_scale is None else (bias, None)
        sums = exact_sums(self.op, x.codes, codes, inside, pieces)
        return sums, by_channel(x.grid.scale * grid.scale, sums.ndim), outside

    def deployed(self, *inputs: Tensor | Coded) -> Tensor:
        (x,) = inputs
        if self.weight_quantizer is None:
            return super().deployed(x)
        if self.integer and isinstance(x, Coded):
            sums, scale, bias = self._sums(x)
            sums *= scale
            return sums if bias is None else sums.add_(by_channel(bias, sums.ndim))
        (codes, grid, bias, _), _ = self._kernel(None)
        return self.op(real(x), codes * by_output(grid.scale, codes), bias)

    def _only_rescales(self, x: Tensor | Coded) -> TypeGuard[Coded]:
        return self.integer and isinstance(x, Coded) and self.target.bias != "float"

    def steps(self, grid: Grid, *inputs: Tensor | Coded) -> Tensor:
        (x,) = inputs
        if self._only_rescales(x):
            sums, scale, _ = self._sums(x)
            return sums.mul_(scale / grid.scale)
        return self.deployed(x).div_(grid.scale)

    def codes(self, grid: Grid, *inputs: Tensor | Coded) -> Tensor:
        (x,) = inputs
        if self._only_rescales(x):
            sums, scale, _ = self._sums(x)
            return requantized(sums, scale / grid.scale, grid)
        return super().codes(grid, x)
