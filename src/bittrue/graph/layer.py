"""A layer is one call site: an operator, the ReLU fused into it, and its output's quantizer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bittrue.graph.operators.base import Operator, Shape
from bittrue.graph.operators.foreign import Foreign
from bittrue.graph.operators.moves import Dropout, Move
from bittrue.graph.operators.pointwise import Clip, Pointwise
from bittrue.numerics.activations import Simulated, quantize_in_place
from bittrue.numerics.quantizer import Coded, Grid, Quantizer
from bittrue.targets.target import Target

Signal = Tensor | Simulated | Coded


def real(signal: Signal) -> Tensor:
    return signal if isinstance(signal, Tensor) else signal.real()


class Layer(nn.Module):
    """Runs in three ways: `in_float`, `simulated` for training, and `exact` as the runtime does."""

    target: Target

    def __init__(self, name: str, op: Operator, inputs: Sequence[str], shape: Shape) -> None:
        super().__init__()
        self.name, self.op, self.inputs, self.shape = name, op, tuple(inputs), tuple(shape)
        self.clip: Clip | None = None
        self.quantizer: Quantizer | None = None
        self.integer = False
        """Whether the target runs it on an integer kernel."""

    @property
    def kind(self) -> str:
        return self.op.name.partition(".")[0] if isinstance(self.op, Foreign) else self.op.kind

    def constants(self) -> tuple[Tensor, ...]:
        """What the operator takes after the layer's inputs."""
        return ()

    def compute(self, *inputs: Tensor) -> Tensor:
        if self.training and isinstance(self.op, Dropout):
            return self.op.drop(*inputs)
        return self.op(*inputs, *self.constants())

    def in_float(self, *inputs: Tensor) -> Tensor:
        result = self.compute(*inputs)
        return self.clip(result) if self.clip else result

    @property
    def separate_clip(self) -> Clip | None:
        """The fused clip, unless the quantizer's own clamp already does its work."""
        if self.clip and self.quantizer:
            format = self.quantizer.format
            # A power-of-two range replaces a ReLU6's bound, as in TI's own training.
            capped = format.power_of_two or self.quantizer.ceiling <= self.clip.high
            if self.clip.low == 0 and format.zero_point == format.low and capped:
                return None
        return self.clip

    def simulate(self, *inputs: Tensor | Simulated) -> Tensor:
        return self.compute(*map(real, inputs))

    def simulated(self, *inputs: Tensor | Simulated) -> Tensor | Simulated:
        result = self.simulate(*inputs)
        if isinstance(self.op, Move):
            on_grid = isinstance(inputs[0], Simulated) and not isinstance(self.op, Dropout)
            return Simulated(result, inputs[0].grid) if on_grid else result  # type: ignore[union-attr]
        if clip := self.separate_clip:
            result = clip(result)
        if self.quantizer is None:
            return result
        if self.quantizer.observer:
            self.quantizer.observer(result.detach())
        if self.quantizer.delayed:
            return self.clip(result) if self.clip else result
        owned = result if self.op.overwritable else result.clone()
        return quantize_in_place(owned, self.quantizer.grid())

    def deployed(self, *inputs: Tensor | Coded) -> Tensor:
        """The runtime's float result, before the clip."""
        return self.op.deployed(*map(real, inputs), *self.constants())

    def steps(self, grid: Grid, *inputs: Tensor | Coded) -> Tensor:
        """The runtime's result in steps of `grid`, before it is rounded."""
        coded = [each for each in inputs if isinstance(each, Coded)]
        if self.integer and self.target.runtime == "onnxruntime":
            return self.op.integer(grid, *coded)
        return self.deployed(*inputs) / grid.scale

    def code_bounds(self, grid: Grid) -> Grid:
        """`grid`, cut down to the codes that the fused clip lets through."""
        if clip := self.separate_clip:
            low, high = grid.encode(grid.scale.new_tensor([clip.low, clip.high]))
            return grid._replace(low=low, high=high)
        return grid

    def exact(self, *inputs: Tensor | Coded) -> Tensor | Coded:
        first = inputs[0] if inputs else None
        if isinstance(first, Coded) and isinstance(self.op, Move):
            return Coded(self.op(first.codes), first.grid)
        if isinstance(first, Coded) and isinstance(self.op, Pointwise):
            return self._looked_up(first)
        return self._exact(*inputs)

    def _exact(self, *inputs: Tensor | Coded) -> Tensor | Coded:
        if self.quantizer is None:
            result = self.deployed(*inputs)
            return self.clip(result) if self.clip else result
        grid = self.quantizer.grid()
        return Coded(self.code_bounds(grid).round_(self.steps(grid, *inputs)), grid)

    def _looked_up(self, x: Coded) -> Tensor | Coded:
        """Computes a pointwise function once for each code rather than for each element."""
        every_code = torch.arange(2**x.grid.format.bits, device=x.codes.device) + x.grid.low
        table = self._exact(Coded(every_code, x.grid))
        index = (x.codes - x.grid.low).int()
        return table[index] if isinstance(table, Tensor) else Coded(table.codes[index], table.grid)


class Constant(Layer):
    """A tensor that a float operator reads, such as a norm's gain or a class token."""

    def hold(self, value: Tensor) -> "Constant":
        # Flat, so that optimizers which decay only matrices leave it alone.
        if isinstance(value, nn.Parameter):
            self.value: Tensor = nn.Parameter(value.detach().flatten(), value.requires_grad)
        else:
            self.register_buffer("value", value.flatten())
        return self

    def constants(self) -> tuple[Tensor, ...]:
        return (self.value.view(self.shape),)
