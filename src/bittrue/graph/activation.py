"""A pointwise function that is not fused into the layer before it."""

import torch
from torch import Tensor

from bittrue.graph.layer import Layer, by_channel, real
from bittrue.graph.operators.base import Emit, Operator, Shape
from bittrue.graph.operators.pointwise import Pointwise
from bittrue.numerics.compiled import is_worth_compiling, kernel
from bittrue.numerics.layout import channels_innermost, pixel_rows, shaped
from bittrue.numerics.quantizer import Coded, Grid
from bittrue.numerics.tables import MAX_BITS, every_code, look_up


def _deployed(x: Tensor, op: Pointwise, before: Tensor, after: Tensor) -> Tensor:
    return op.deployed(x * before) * after


@kernel
def _codes(codes: Tensor, scale: Tensor, op: Pointwise, gains: Tensor, grid: Grid) -> Tensor:
    return grid.encode(_deployed(codes * scale, op, gains[0], gains[1]))


class Activation(Layer):
    """Computes `gains[1] * f(gains[0] * x)`, with a pair of gains for each channel.

    They are 1 until equalization rescales the tensors on either side, which `f` must not notice.
    """

    op: Pointwise
    gains: Tensor

    def __init__(self, name: str, op: Operator, inputs: tuple[str, ...], shape: Shape) -> None:
        super().__init__(name, op, inputs, shape)
        self.has_channels = len(shape) in (2, 4) and shape[1] > 0
        self.register_buffer("gains", torch.ones(2, shape[1] if self.has_channels else 1))

    @staticmethod
    def of(layer: Layer) -> "Activation":
        return Activation(layer.name, layer.op, layer.inputs, layer.shape)

    @property
    def rescales(self) -> bool:
        return bool((self.gains != 1).any())

    def _gains(self, rank: int) -> tuple[Tensor, ...]:
        return tuple(by_channel(each, rank) for each in self.gains)

    def compute(self, *inputs: Tensor) -> Tensor:
        # On a GPU, looking at the gains would cost more than applying them.
        if inputs[0].is_cpu and not self.rescales:
            return self.op(*inputs)
        before, after = self._gains(inputs[0].ndim)
        return (self.op(inputs[0] * before) * after).to(inputs[0].dtype)

    def deployed(self, *inputs: Tensor | Coded) -> Tensor:
        x = real(inputs[0])
        return _deployed(x, self.op, *self._gains(x.ndim))

    def exact(self, *inputs: Tensor | Coded) -> Tensor | Coded:
        (x,) = inputs
        if self.quantizer and isinstance(x, Coded) and self._fuses(x.codes):
            return self._in_one_pass(x, self.quantizer.grid())
        if not isinstance(x, Coded) or x.grid.format.bits > MAX_BITS:
            return self._computed(x)
        channels = self.gains.shape[1]

        def make() -> Tensor | Coded:
            return self._computed(Coded(every_code(x.grid)[:, None].expand(-1, channels), x.grid))

        columns = by_channel(torch.arange(channels).to(x.codes), x.codes.ndim)
        return look_up(self.remembered(make, x.grid), x.codes, columns, x.grid.low, 0)

    def _fuses(self, codes: Tensor) -> bool:
        divides = not self.integer and self.target.arithmetic != "fixed_point"
        return divides and self.has_channels and is_worth_compiling(codes)

    def _in_one_pass(self, x: Coded, grid: Grid) -> Coded:
        """Compiled, the function is quicker to compute than a table is to read."""
        codes = channels_innermost(x.codes)
        rows = _codes(pixel_rows(codes), x.grid.scale, self.op, self.gains, self.code_bounds(grid))
        return Coded(shaped(rows, codes), grid)

    def write(self, emit: Emit, *inputs: str) -> str:
        def scaled(x: str, gain: Tensor) -> str:
            return x if (gain == 1).all() else emit("Mul", x, gain)

        before, after = self._gains(len(self.shape))
        return scaled(self.op.write(emit, scaled(inputs[0], before)), after)
