"""A convolution or linear layer, with the batch norm after it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bittrue.graph.layer import real
from bittrue.graph.norms import Normalized
from bittrue.graph.operators.weighted import Conv, Product
from bittrue.numerics.activations import Simulated
from bittrue.numerics.bias import narrow_bias
from bittrue.numerics.integer import count_pieces, exact_sums
from bittrue.numerics.quantizer import MIN_SCALE, Coded, Grid, Quantizer, straight_through
from bittrue.numerics.weights import quantize_weight

# Half of int32's range, which leaves the other half for the products.
MAX_BIAS_CODE = 2**30


class Deployed(NamedTuple):
    """A layer's parameters as the exported file holds them, with batch norm absorbed."""

    codes: Tensor
    """Centred, in the weight's shape."""
    grid: Grid
    """With one entry for each output channel, or scalars."""
    bias: Tensor | None
    bias_scale: Tensor | None
    """None if `bias` is real. Otherwise `bias` holds integers, in float64."""


def _by_output(vector: Tensor, weight: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (weight.ndim - 1))


class Weighted(Normalized):
    """The weights stay as the float model had them, and batch norm's gain is applied on the way.

    A per-channel grid lies on the weights themselves, so the gain only multiplies the deployed
    scale. A per-tensor or power-of-two grid has to lie on the folded weights.
    """

    op: Product
    weight_quantizer: Quantizer | None

    def hold(self, weight: nn.Parameter, bias: nn.Parameter | None) -> "Weighted":
        layout = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
        weight.data = weight.data.contiguous(memory_format=layout)
        self.weight, self.bias, self.weight_quantizer = weight, bias, None
        self.attach(None)
        return self

    @property
    def kind(self) -> str:
        grouped = isinstance(self.op, Conv) and self.op.groups > 1
        return "depthwise" if grouped and self.weight.shape[1] == 1 else self.op.kind

    def folding(self) -> tuple[Tensor, Tensor | None]:
        """Batch norm's gain as a column, and the bias with batch norm folded in."""
        if self.norm is None:
            return self.weight.new_ones(len(self.weight), 1), self.bias
        gain, offset = self.gain_and_offset()
        return gain[:, None], offset if self.bias is None else offset + gain * self.bias

    @property
    def gain_scales_grid(self) -> bool:
        quantizer = self.weight_quantizer
        return bool(quantizer and quantizer.channels and not quantizer.format.power_of_two)

    def split_gain(self, gain: Tensor) -> tuple[Tensor, Tensor | float]:
        """The gain's factors before and after rounding."""
        if self.gain_scales_grid:
            # The sign comes first, because scales are positive and grids not quite symmetric.
            sign = torch.where(gain < 0, -1.0, 1.0)
            return sign, gain * sign
        return gain, 1.0

    def constants(self) -> tuple[Tensor, ...]:
        gain, bias = self.folding()
        weight = self.weight if self.norm is None else self.weight * _by_output(gain, self.weight)
        return (weight,) if bias is None else (weight, bias)

    def compute(self, *inputs: Tensor) -> Tensor:
        if norm := self.updating_norm:
            return norm(self.op(*inputs, self.weight, self.bias))
        return super().compute(*inputs)

    def simulate(self, *inputs: Tensor | Simulated) -> Tensor:
        (x,), norm = inputs, self.updating_norm
        if self.weight_quantizer is None or self.weight_quantizer.delayed:
            return super().simulate(x)
        if norm is None:
            return self._product(x, *self._folded(x))
        if self.fold == "two-conv":
            return self._two_convolutions(x, norm)
        if self.fold == "ti":
            with torch.no_grad():
                value = self._product(x, *self._folded(x))
            return straight_through(self.compute(real(x)), value)
        return norm(self._product(x, self._unfolded(), self.bias))

    def _product(self, x: Tensor | Simulated, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(x, Simulated) and x.grid.format.bits <= 8:
            return self.op.keeping_bytes(x, weight, None if bias is None else bias.to(weight.dtype))
        return self.op(real(x), weight, bias)

    def _rounded(self, to_steps: Tensor, to_real: Tensor, grid: Grid) -> Tensor:
        device = self.weight.device.type
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else torch.float32
        # Most weights lie outside a level set's few levels, and must still learn.
        margin = torch.inf if grid.format.levels else 0.5
        return quantize_weight(self.weight, to_steps, to_real, grid, margin, dtype)

    def _folded(self, x: Tensor | Simulated) -> tuple[Tensor, Tensor | None]:
        """The weight and bias as they will be deployed, with gradients."""
        assert self.weight_quantizer is not None
        grid, (gain, bias) = self.weight_quantizer.grid(), self.folding()
        before, after = self.split_gain(gain)
        scale = grid.scale * after
        if self.target.bias == "narrow" and bias is not None and isinstance(x, Simulated):
            step = (x.grid.scale * scale.flatten()).detach().clamp(min=MIN_SCALE**2)
            codes = narrow_bias(bias.detach(), step, grid.format, x.grid.format)
            bias = straight_through(bias, codes.float() * step)
        return self._rounded(before / grid.scale, scale, grid), bias

    def _unfolded(self) -> Tensor:
        """The weight as it will be rounded, but without the gain, which a live norm applies."""
        assert self.weight_quantizer is not None
        grid = self.weight_quantizer.grid()
        with torch.no_grad():
            before, _ = self.split_gain(self.folding()[0])
        to_steps = before / grid.scale
        if self.gain_scales_grid:
            return self._rounded(to_steps, grid.scale * before, grid)
        # A channel that rounds to all zeros stays in float, or its gamma could never recover.
        largest = self.weight.detach().flatten(1).abs().amax(1, keepdim=True)
        vanishes = largest * to_steps.abs() <= 0.5
        weight = self._rounded(to_steps, grid.scale / torch.where(vanishes, 1.0, before), grid)
        return torch.where(_by_output(vanishes, weight), self.weight.to(weight.dtype), weight)

    def _two_convolutions(self, x: Tensor | Simulated, norm: _BatchNorm) -> Tensor:
        """Convolves with folded weights, then corrects for the statistics of a float pass."""
        assert norm.running_var is not None
        running_deviation = (norm.running_var + norm.eps).sqrt()
        folded = self._product(x, self._folded(x)[0], None)
        in_float = self.op(real(x), self.weight)
        variance, mean = torch.var_mean(in_float.float(), (0, *range(2, folded.ndim)), correction=0)
        with torch.no_grad():
            norm(in_float if self.bias is None else in_float + self._by_channel(self.bias))
        inverse = torch.rsqrt(variance + norm.eps)
        offset = -mean * inverse
        if norm.weight is not None:
            offset = offset * norm.weight + norm.bias
        if self.bias is not None:
            offset = offset + 0 * self.bias  # It cancels, but DDP waits for its gradient.
        result = folded * self._by_channel(running_deviation * inverse) + self._by_channel(offset)
        return result.to(folded.dtype)

    def deployed_parameters(self, source: Grid | None) -> Deployed:
        """`source` is the input's grid, which sets that of an integer bias."""
        assert self.weight_quantizer is not None
        grid, weight = self.weight_quantizer.grid(), self.weight
        gain, bias = self.folding()
        before, after = self.split_gain(gain)
        scale, low, high = (
            _by_output(each, weight) for each in (grid.scale * after, grid.low, grid.high)
        )
        steps = weight * _by_output(before / grid.scale, weight)
        codes = Grid(scale, low, high, grid.format).round_(steps)

        floor = torch.full_like(scale, MIN_SCALE)
        integer_bias = bias is not None and self.integer and self.target.bias != "float"
        if integer_bias and bias is not None and source is not None:
            needed = _by_output(bias.abs(), weight) / (source.scale * MAX_BIAS_CODE)
            floor = torch.maximum(floor, needed if len(scale) > 1 else needed.max())
        if (scale < floor).any():
            # Nearly dead weights give way to the bias: clipping it would ruin the channel.
            wider = torch.maximum(scale, floor.log2().ceil().exp2())
            wider = torch.where(scale < floor, wider, scale)
            codes, scale = (codes * (scale / wider)).round(), wider

        shape = (-1,) if self.weight_quantizer.channels else ()
        grid = Grid(scale.view(shape), low.view(shape), high.view(shape), grid.format)
        if integer_bias and bias is not None and source is not None:
            bias_scale = source.scale * grid.scale
            if self.target.bias == "narrow":
                bias = narrow_bias(bias, bias_scale, grid.format, source.format)
                return Deployed(codes, grid, bias, bias_scale)
            return Deployed(codes, grid, (bias.double() / bias_scale).round(), bias_scale)
        return Deployed(codes, grid, bias, None)

    def _by_channel(self, vector: Tensor) -> Tensor:
        return vector.view(-1, *[1] * (len(self.shape) - 2))

    def _sums(self, x: Coded) -> tuple[Tensor, Tensor, Tensor | None]:
        """The accumulators, their scale, and the bias if it is not among them."""
        codes, grid, bias, bias_scale = self.deployed_parameters(x.grid)
        inside, outside = (None, bias) if bias_scale is None else (bias, None)
        pieces = count_pieces(codes, inside, x.grid.format.reach)
        sums = exact_sums(self.op, x.codes, codes, inside, pieces)
        return sums, self._by_channel(x.grid.scale * grid.scale), outside

    def deployed(self, *inputs: Tensor | Coded) -> Tensor:
        (x,) = inputs
        if self.weight_quantizer is None:
            return super().deployed(x)
        if self.integer and isinstance(x, Coded):
            sums, scale, bias = self._sums(x)
            sums *= scale
            return sums if bias is None else sums.add_(self._by_channel(bias))
        codes, grid, bias, _ = self.deployed_parameters(None)
        return self.op(real(x), codes * _by_output(grid.scale, codes), bias)

    def steps(self, grid: Grid, *inputs: Tensor | Coded) -> Tensor:
        (x,) = inputs
        if self.integer and isinstance(x, Coded) and self.target.bias != "float":
            sums, scale, _ = self._sums(x)
            return sums.mul_(scale / grid.scale)
        return self.deployed(x).div_(grid.scale)
