"""A convolution or linear layer, with the batch norm after it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bittrue.graph.layer import real
from bittrue.graph.norms import Normalized
from bittrue.graph.operators.weighted import Conv, Product
from bittrue.numerics.activations import Simulated
from bittrue.numerics.integer import count_pieces, exact_sums
from bittrue.numerics.quantizer import MIN_SCALE, Coded, Grid, Quantizer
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
    scale. A per-tensor grid has to lie on the folded weights.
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

    def split_gain(self, gain: Tensor) -> tuple[Tensor, Tensor | float]:
        """The gain's factors before and after rounding."""
        if self.weight_quantizer is not None and self.weight_quantizer.channels:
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
        if self.weight_quantizer is None:
            return super().simulate(*inputs)
        (x,), norm, device = inputs, self.updating_norm, self.weight.device.type
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else torch.float32
        weight, bias = self._training_parameters(self.weight_quantizer, norm is not None, dtype)
        if isinstance(x, Simulated) and x.grid.format.bits <= 8:
            result = self.op.keeping_bytes(x, weight, None if bias is None else bias.to(dtype))
        else:
            result = self.op(real(x), weight, bias)
        return norm(result) if norm else result

    def _training_parameters(
        self, quantizer: Quantizer, live: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        grid = quantizer.grid()
        margin = torch.inf if grid.format.levels else 0.5
        with torch.set_grad_enabled(torch.is_grad_enabled() and not live):
            gain, bias = self.folding()
            before, after = self.split_gain(gain)
        to_steps = before / grid.scale
        if not live:
            to_real = grid.scale * after
            return quantize_weight(self.weight, to_steps, to_real, grid, margin, dtype), bias
        # The live norm applies the gain itself, so it is taken out again after rounding.
        if quantizer.channels:
            to_real = grid.scale * before
            return quantize_weight(self.weight, to_steps, to_real, grid, margin, dtype), self.bias
        # A channel that rounds to all zeros stays in float, or its gamma could never recover.
        largest = self.weight.detach().flatten(1).abs().amax(1, keepdim=True)
        vanishes = largest * to_steps.abs() <= 0.5
        to_real = grid.scale / torch.where(vanishes, 1.0, before)
        weight = quantize_weight(self.weight, to_steps, to_real, grid, margin, dtype)
        return torch.where(_by_output(vanishes, weight), self.weight.to(dtype), weight), self.bias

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
        integer_bias = bias is not None and self.integer and self.target.bias == "int32"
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
        if self.integer and isinstance(x, Coded) and self.target.bias == "int32":
            sums, scale, _ = self._sums(x)
            return sums.mul_(scale / grid.scale)
        return self.deployed(x).div_(grid.scale)
