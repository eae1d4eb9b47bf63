"""Operators that only move or pick values, so that their output keeps their input's grid."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.graph.operators.base import Bounds, Call, Emit, Operator, Shape

# Numbers that change nothing, like the 0 that `sum` starts from. Runtimes drop such a node.
NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


@dataclass(frozen=True)
class Move(Operator):
    reproducible = True

    def bounds(self, *inputs: Bounds) -> Bounds:
        return inputs[0]


@dataclass(frozen=True)
class Reshape(Move):
    kind = "reshape"
    captures = (
        *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "_unsafe_view"),
        *("contiguous", "clone", "alias", "to", "type_as", "slice", "expand"),
        *NEUTRAL,
    )

    shape: Shape

    @classmethod
    def to(cls, shape: Shape) -> Self:
        return cls(tuple(max(size, -1) for size in shape))

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        if call.name in ("slice", "expand") and call.shape != call.input_shapes[0]:
            return None
        rounds = call.arguments.get("rounding_mode")
        if call.name in NEUTRAL and (rounds or call["other"] != NEUTRAL[call.name]):
            return None
        return cls.to(call.shape) if sum(size < 0 for size in call.shape) <= 1 else None

    def __call__(self, *inputs: Any) -> Tensor:
        return inputs[0].reshape(self.shape)

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Reshape", *inputs, self.shape)


@dataclass(frozen=True)
class Permute(Move):
    kind = "permute"
    captures = ("permute", "transpose")

    order: tuple[int, ...]

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        if call.name == "permute":
            return cls(tuple(axis % len(call.shape) for axis in call["dims"]))
        first, second = call.axis("dim0"), call.axis("dim1")
        swap = {first: second, second: first}
        return cls(tuple(swap.get(axis, axis) for axis in range(len(call.shape))))

    def __call__(self, *inputs: Any) -> Tensor:
        return inputs[0].permute(self.order)

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Transpose", *inputs, perm=self.order)


@dataclass(frozen=True)
class Slice(Move):
    """Capture adds a reshape where the axis is dropped."""

    kind = "slice"
    captures = ("slice", "narrow", "select", "unbind", "chunk", "split", "split_with_sizes")

    axis: int
    start: int
    stop: int
    step: int = 1

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        axis = call.axis("dim")
        size, item = call.input_shapes[0][axis], call.item or 0
        if size < 0:
            return None
        if call.name == "slice":
            return cls(axis, *slice(call["start"], call["end"], call["step"]).indices(size))
        if call.name in ("select", "unbind"):
            start = call.arguments.get("index", item) % size
            return cls(axis, start, start + 1)
        if call.name == "narrow":
            start = call["start"] % size
        elif call.name == "chunk":
            start = item * -(-size // call["chunks"])
        else:
            sizes = call.arguments.get("split_sizes") or call["split_size"]
            start = sum(sizes[:item]) if isinstance(sizes, list) else item * sizes
        return cls(axis, start, start + call.shape[axis])

    def __call__(self, *inputs: Any) -> Tensor:
        return torch.ops.aten.slice(inputs[0], self.axis, self.start, self.stop, self.step)

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Slice", *inputs, [self.start], [self.stop], [self.axis], [self.step])


@dataclass(frozen=True)
class Pad(Move):
    """With zeros, which every grid holds."""

    kind = "pad"
    captures = ("pad", "constant_pad_nd")

    before: tuple[int, ...]
    after: tuple[int, ...]

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        if call.arguments.get("mode", "constant") != "constant" or call["value"]:
            return None
        sizes = call["pad"] + [0] * (2 * len(call.shape) - len(call["pad"]))
        return cls(tuple(sizes[-2::-2]), tuple(sizes[::-2]))

    def __call__(self, *inputs: Any) -> Tensor:
        sides = zip(reversed(self.before), reversed(self.after), strict=True)
        return F.pad(inputs[0], [size for pair in sides for size in pair])

    def bounds(self, *inputs: Bounds) -> Bounds:
        return min(inputs[0][0], 0), max(inputs[0][1], 0)

    def write(self, emit: Emit, *inputs: str) -> str:
        """A second input is the value to pad with."""
        return emit("Pad", inputs[0], self.before + self.after, *inputs[1:])


@dataclass(frozen=True)
class MaxPool(Move):
    kind = "max_pool"
    captures = ("max_pool2d",)

    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    ceil_mode: bool

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        kernel = call.pair("kernel_size")
        stride = call.pair("stride") if call["stride"] else kernel
        pool = cls(kernel, stride, call.pair("padding"), call.pair("dilation"), call["ceil_mode"])
        return pool if len(call.shape) == 4 else None

    def __call__(self, *inputs: Any) -> Tensor:
        geometry = (self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode)
        if inputs[0].requires_grad:
            return _LeanMaxPool.apply(inputs[0], geometry)
        return F.max_pool2d(inputs[0], *geometry)

    def write(self, emit: Emit, *inputs: str) -> str:
        rounding = {"ceil_mode": 1} if self.ceil_mode else {}
        spacing = {"dilations": self.dilation} if self.dilation != (1, 1) else {}
        window = {"kernel_shape": self.kernel, "strides": self.stride, "pads": self.padding * 2}
        return emit("MaxPool", *inputs, **window, **rounding, **spacing)


class _LeanMaxPool(torch.autograd.Function):
    """Keeps narrow indices, where PyTorch keeps the whole input and eight bytes an index."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, geometry: tuple[Any, ...]) -> Tensor:
        pooled, indices = torch.ops.aten.max_pool2d_with_indices(x, *geometry)
        ctx.geometry, ctx.input = geometry, torch.empty_like(x, device="meta")
        small = x.shape[2] * x.shape[3] <= 2**15
        ctx.save_for_backward(indices.to(torch.int16 if small else torch.int32))
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        unread = torch.empty_like(ctx.input, device=grad.device)
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        return backward(grad, unread, *ctx.geometry, ctx.saved_tensors[0].long()), None


@dataclass(frozen=True)
class Dropout(Move):
    """The identity once deployed. Its layer calls `drop` in training."""

    kind = "dropout"
    captures = ("dropout", "feature_dropout", "native_dropout")

    probability: float
    whole_channels: bool

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        return cls(call["p"], call.name == "feature_dropout")

    def __call__(self, *inputs: Any) -> Tensor:
        return inputs[0]

    def drop(self, x: Tensor) -> Tensor:
        drop = torch.feature_dropout if self.whole_channels else torch.dropout
        # Masks are drawn in memory order: this order gives the original model's for equal seeds.
        return drop(x.contiguous(), self.probability, True)

    def write(self, emit: Emit, *inputs: str) -> str:
        return inputs[0]
