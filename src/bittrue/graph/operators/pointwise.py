"""Functions of one value. Between two quantizers, each is a table of at most 256 entries."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.graph.operators.base import UNBOUNDED, Bounds, Call, Emit, Operator
from bittrue.numerics.integer import fma


@dataclass(frozen=True)
class Pointwise(Operator):
    reproducible = True
    varies: ClassVar[Bounds] = UNBOUNDED
    """Outside these inputs the function is as good as constant."""

    def slope(self, x: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Identity(Operator):
    """The model's input, and the place where a tensor moves to another grid."""

    kind = "quantize"
    reproducible = True
    overwritable = False

    def __call__(self, *inputs: Any) -> Tensor:
        return inputs[0]

    def bounds(self, *inputs: Bounds) -> Bounds:
        return inputs[0] if inputs else super().bounds()

    def write(self, emit: Emit, *inputs: str) -> str:
        return inputs[0]


@dataclass(frozen=True)
class Clip(Pointwise):
    """ReLU, ReLU6 and their kin. Most are fused into the layer before."""

    kind = "clip"
    captures = ("relu", "relu6", "hardtanh", "clamp", "clip", "clamp_min")

    low: float
    high: float

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        if call.name in ("relu", "relu6"):
            return cls(0.0, 6.0 if call.name == "relu6" else math.inf)
        if len(call.input_shapes) > 1:
            return None
        low, high = (
            call.arguments.get(key, call.arguments.get(f"{key}_val")) for key in ("min", "max")
        )
        clip = cls(-math.inf if low is None else low, math.inf if high is None else high)
        return clip if clip.low <= 0 < clip.high else None

    def __call__(self, *inputs: Any) -> Tensor:
        return F.hardtanh(inputs[0], self.low, self.high)

    def slope(self, x: Tensor) -> Tensor:
        return ((x > self.low) & (x < self.high)).float()

    def bounds(self, *inputs: Bounds) -> Bounds:
        return self.low, self.high

    def write(self, emit: Emit, *inputs: str) -> str:
        if (self.low, self.high) == (0, math.inf):
            return emit("Relu", *inputs)
        return emit("Clip", *inputs, float(self.low), float(self.high))


def _float32(*numbers: float) -> list[float]:
    return torch.tensor(numbers).tolist()


# onnxruntime approximates the logistic function by this ratio of polynomials in x squared.
_NUMERATOR = _float32(
    4.37031012579801e-11,
    1.15627324459942e-07,
    6.08574864600143e-05,
    8.51377133304701e-03,
    2.48287947061529e-01,
)
_DENOMINATOR = _float32(
    6.10247389755681e-13,
    5.76102136993427e-09,
    6.29106785017040e-06,
    1.70198817374094e-03,
    1.16817656904453e-01,
    9.93151921023180e-01,
)


def _polynomial(x: Tensor, coefficients: list[float]) -> Tensor:
    total = torch.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _logistic(x: Tensor) -> Tensor:
    x = x.clamp(-18, 18)
    square = x * x
    ratio = x * _polynomial(square, _NUMERATOR) / _polynomial(square, _DENOMINATOR)
    return (ratio + 0.5).clamp(0, 1)


@dataclass(frozen=True)
class Sigmoid(Pointwise):
    kind = "sigmoid"
    captures = ("sigmoid",)
    varies = (-8, 8)
    overwritable = False
    has_integer_kernel = True

    def __call__(self, *inputs: Any) -> Tensor:
        return torch.sigmoid(inputs[0])

    def slope(self, x: Tensor) -> Tensor:
        return self(x) * (1 - self(x))

    def deployed(self, *inputs: Tensor) -> Tensor:
        return _logistic(inputs[0])

    def bounds(self, *inputs: Bounds) -> Bounds:
        return 0, 1

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Sigmoid", *inputs)


@dataclass(frozen=True)
class SiLU(Pointwise):
    kind = "silu"
    captures = ("silu",)
    varies = (-8, math.inf)

    def __call__(self, *inputs: Any) -> Tensor:
        return F.silu(inputs[0])

    def slope(self, x: Tensor) -> Tensor:
        gate = torch.sigmoid(x)
        return gate * (1 + x * (1 - gate))

    def deployed(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * _logistic(inputs[0])

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Mul", *inputs, emit("Sigmoid", *inputs))


@dataclass(frozen=True)
class HardSigmoid(Pointwise):
    kind = "hardsigmoid"
    captures = ("hardsigmoid",)
    varies = (-3, 3)

    def __call__(self, *inputs: Any) -> Tensor:
        return F.hardsigmoid(inputs[0])

    def slope(self, x: Tensor) -> Tensor:
        return (x.abs() < 3) / 6

    def deployed(self, *inputs: Tensor) -> Tensor:
        return (inputs[0] * (1 / 6) + 0.5).clamp(0, 1)

    def bounds(self, *inputs: Bounds) -> Bounds:
        return 0, 1

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("HardSigmoid", *inputs, alpha=1 / 6, beta=0.5)


@dataclass(frozen=True)
class HardSwish(Pointwise):
    kind = "hardswish"
    captures = ("hardswish",)
    varies = (-3, math.inf)

    def __call__(self, *inputs: Any) -> Tensor:
        return F.hardswish(inputs[0])

    def slope(self, x: Tensor) -> Tensor:
        return torch.where(x.abs() < 3, x / 3 + 0.5, (x > 0).float())

    def deployed(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * HardSigmoid().deployed(*inputs)

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Mul", *inputs, HardSigmoid().write(emit, *inputs))


@dataclass(frozen=True)
class LeakyReLU(Pointwise):
    kind = "leaky_relu"
    captures = ("leaky_relu",)
    has_integer_kernel = True

    leak: float

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        return cls(float(call["negative_slope"]))

    def __call__(self, *inputs: Any) -> Tensor:
        return F.leaky_relu(inputs[0], self.leak)

    def slope(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, 1.0, self.leak)

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("LeakyRelu", *inputs, alpha=self.leak)
