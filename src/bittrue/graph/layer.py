"""A layer is one call site: an operator, the ReLU fused into it, and its output's quantizer."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from bittrue.graph.operators.arithmetic import Add
from bittrue.graph.operators.base import Emit, Operator, Shape
from bittrue.graph.operators.foreign import Foreign
from bittrue.graph.operators.moves import Dropout, Move
from bittrue.graph.operators.pointwise import Clip
from bittrue.numerics.activations import Simulated
from bittrue.numerics.quantizer import Coded, Grid, Quantizer
from bittrue.numerics.tables import MAX_BITS, every_code, look_up
from bittrue.targets.target import Target

Value = TypeVar("Value")
Signal = Tensor | Simulated | Coded


def real(signal: Signal) -> Tensor:
    return signal if isinstance(signal, Tensor) else signal.real()


def by_channel(vector: Tensor, rank: int) -> Tensor:
    """`vector` shaped to broadcast along the second axis of a tensor with `rank` axes."""
    return vector.view(-1, *[1] * (rank - 2))


class Layer(nn.Module):
    """Runs `in_float`, or `exact`ly as the runtime does. Training is in `simulation.py`."""

    target: Target

    def __init__(self, name: str, op: Operator, inputs: Sequence[str], shape: Shape) -> None:
        super().__init__()
        self.name, self.op, self.inputs, self.shape = name, op, tuple(inputs), tuple(shape)
        self.clip: Clip | None = None
        self.quantizer: Quantizer | None = None
        self.integer = False
        """Whether the target runs it on an integer kernel."""
        self._memory: tuple[list[Tensor], Any] | None = None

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
        if self.clip and self.op.overwritable and not result.requires_grad:
            return result.clamp_(self.clip.low, self.clip.high)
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

    def deployed(self, *inputs: Tensor | Coded) -> Tensor:
        """The runtime's float result, before the clip."""
        if isinstance(self.op, Foreign) and isinstance(inputs[0], Coded):
            inputs = (inputs[0].codes, *inputs[1:])  # Of the images, it reads only the shape.
        return self.op.deployed(*map(real, inputs), *self.constants())

    def steps(self, grid: Grid, *inputs: Tensor | Coded) -> Tensor:
        """The runtime's result in steps of `grid`, before it is rounded."""
        coded = [each for each in inputs if isinstance(each, Coded)]
        if self.integer and len(coded) == len(inputs):
            return self.op.integer_kernel(self.target.arithmetic)(grid, *coded)
        if self.target.arithmetic == "fixed_point":
            return self.deployed(*inputs) * grid.scale.reciprocal()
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
        coded = [x for x in inputs if isinstance(x, Coded) and x.grid.format.bits <= MAX_BITS]
        alike = len(coded) == 2 and coded[0].codes.shape == coded[1].codes.shape
        if isinstance(self.op, Add) and alike and coded[0].codes.numel() > 2 ** (2 * MAX_BITS):
            return self._add_by_table(*coded)
        return self._computed(*inputs)

    def _add_by_table(self, a: Coded, b: Coded) -> Tensor | Coded:
        def make() -> Tensor | Coded:
            pairs = torch.meshgrid(every_code(a.grid), every_code(b.grid), indexing="ij")
            return self._computed(Coded(pairs[0], a.grid), Coded(pairs[1], b.grid))

        table = self.remembered(make, a.grid, b.grid)
        return look_up(table, a.codes, b.codes, a.grid.low, b.grid.low)

    def _computed(self, *inputs: Tensor | Coded) -> Tensor | Coded:
        if self.quantizer is None:
            result = self.deployed(*inputs)
            return self.clip(result) if self.clip else result
        grid = self.quantizer.grid()
        return Coded(self.codes(self.code_bounds(grid), *inputs), grid)

    def codes(self, grid: Grid, *inputs: Tensor | Coded) -> Tensor:
        return grid.round_(self.steps(grid, *inputs))

    def remembered(self, make: Callable[[], Value], *inputs: Grid) -> Value:
        """`make()`, kept for as long as the layer's state and its inputs' grids stay the same."""
        state = [*self.parameters(), *self.buffers(), *(end for grid in inputs for end in grid[:2])]
        # Compared by value, because not every way to change a tensor leaves a trace.
        if self._memory is None or not _all_equal(self._memory[0], state):
            self._memory = [each.detach().clone() for each in state], make()
        return self._memory[1]

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._memory = None
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_memory": None}

    def write(self, emit: Emit, *inputs: str) -> str:
        return self.op.write(emit, *inputs)


def _all_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    if len(first) != len(second) or first[0].device != second[0].device:
        return False
    if first[0].is_cpu:
        return all(map(torch.equal, first, second))
    # One wait for the device, not one for each tensor.
    return bool(torch.stack([(a == b).all() for a, b in zip(first, second, strict=True)]).all())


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
