"""What an operator says about itself: how it is captured, computed and written."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from torch import Tensor

from bittrue.numerics.quantizer import Coded, Grid

Shape = tuple[int, ...]
"""Sizes, where -k stands for k times the batch size."""

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)

OPERATORS: dict[str, type["Operator"]] = {}


@dataclass(frozen=True)
class Call:
    """One call of an ATen operator in the captured graph."""

    name: str
    """Without namespace and overload, and never the in-place form: "relu"."""
    arguments: dict[str, Any]
    """By their names in the schema, with defaults filled in."""
    input_shapes: list[Shape]
    shape: Shape
    item: int | None
    """Which of several results is meant."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def pair(self, name: str) -> tuple[int, int]:
        sizes = self[name] if isinstance(self[name], list) else [self[name]]
        return sizes[0], sizes[-1]

    def axis(self, name: str) -> int:
        return self[name] % len(self.input_shapes[0])


class Emit(Protocol):
    """Adds an ONNX node and returns its output's name. Other inputs than names are constants."""

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str: ...


@dataclass(frozen=True)
class Operator:
    """Stateless. Its fields are all that a checkpoint stores of it."""

    kind: ClassVar[str]
    """Its name in checkpoints and in targets."""
    captures: ClassVar[tuple[str, ...]] = ()
    """The ATen operators that `lift` is offered."""
    has_integer_kernel: ClassVar[bool] = False
    reproducible: ClassVar[bool] = False
    """Whether `deployed` gives onnxruntime's floats bit for bit."""
    overwritable: ClassVar[bool] = True
    """Whether its result is new memory that its own backward pass does not read."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            OPERATORS[cls.kind] = cls

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        """This operator, if it can stand for the call."""
        return cls()

    def __call__(self, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def deployed(self, *inputs: Tensor) -> Tensor:
        """The same as calling it, but rounded as the runtime's float kernel rounds."""
        return self(*inputs)

    def integer_kernel(self, arithmetic: str) -> Callable[..., Tensor]:
        """The integer kernel of a target with this arithmetic."""
        return {"float32": self.integer, "fixed_point": self.fixed_point}.get(
            arithmetic, self.plain
        )

    def plain(self, grid: Grid, *inputs: Coded) -> Tensor:
        """An integer kernel's result in steps of `grid`, still to be rounded and clamped."""
        return self.deployed(*(each.real() for each in inputs)) / grid.scale

    def integer(self, grid: Grid, *inputs: Coded) -> Tensor:
        """The same, rescaled in float32 as onnxruntime does it."""
        return self.plain(grid, *inputs)

    def fixed_point(self, grid: Grid, *inputs: Coded) -> Tensor:
        """The same, as XNNPACK does it."""
        return self.integer(grid, *inputs)

    def bounds(self, *inputs: Bounds) -> Bounds:
        """What is known of the output's range, whatever the weights."""
        return UNBOUNDED

    def write(self, emit: Emit, *inputs: str) -> str:
        raise NotImplementedError
