"""Operators with parameters. Their layers hold the parameters and pass them in."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.graph.operators.base import Call, Emit, Operator


@dataclass(frozen=True)
class Product(Operator):
    """Takes an input, a weight whose first axis is the output channel, and perhaps a bias."""

    has_integer_kernel = True

    def gradients(
        self, grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]
    ) -> tuple[Tensor | None, ...]:
        raise NotImplementedError


def corrupts_memory(kernel: tuple[int, ...], stride: tuple[int, ...], x: Tensor) -> bool:
    """oneDNN's channels-last backward pass does, for a strided 1x1 kernel on a few channels."""
    return kernel == (1, 1) and stride != (1, 1) and x.is_cpu and x.shape[1] < 16


@dataclass(frozen=True)
class Conv(Product):
    kind = "conv"
    captures = ("conv2d",)

    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        if len(call.shape) != 4:
            return None
        _, _, height, width = call.input_shapes[1]
        dilation = call.pair("dilation")
        if call["padding"] == "same":
            total = (dilation[0] * (height - 1), dilation[1] * (width - 1))
            if total[0] % 2 or total[1] % 2:
                return None
            padding = (total[0] // 2, total[1] // 2)
        else:
            padding = (0, 0) if call["padding"] == "valid" else call.pair("padding")
        return cls((height, width), call.pair("stride"), padding, dilation, call["groups"])

    def _subsamples(self, x: Tensor) -> bool:
        return self.padding == (0, 0) and corrupts_memory(self.kernel, self.stride, x)

    def __call__(self, *inputs: Any) -> Tensor:
        x, weight, bias = inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None
        if self._subsamples(x):
            rows, columns = self.stride
            return F.conv2d(x[..., ::rows, ::columns], weight, bias, groups=self.groups)
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def gradients(
        self, grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]
    ) -> tuple[Tensor | None, ...]:
        if self._subsamples(x):
            picked: Any = (..., *(slice(None, None, step) for step in self.stride))
            some, *rest = replace(self, stride=(1, 1)).gradients(grad, x[picked], weight, wanted)
            spread = torch.zeros_like(x)
            spread[picked] = 0 if some is None else some
            return spread if wanted[0] else None, *rest
        # oneDNN has a quick weight gradient only for depthwise kernels up to 3 wide.
        if (
            wanted[1]
            and x.is_cpu
            and self.kernel[1] > 3
            and self.groups == len(weight) == x.shape[1]
        ):
            grad_x = self.gradients(grad, x, weight, [True, False, False])[0] if wanted[0] else None
            grad_bias = grad.sum((0, 2, 3)) if wanted[2] else None
            return grad_x, self._depthwise_gradient(grad, x), grad_bias
        geometry = (self.stride, self.padding, self.dilation, False, (0, 0), self.groups)
        grads = torch.ops.aten.convolution_backward(
            grad, x, weight, [len(weight)], *geometry, wanted
        )
        return tuple(each if want else None for each, want in zip(grads, wanted, strict=True))

    def _depthwise_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        """Each image convolved with its gradient, where stride and dilation trade places."""
        geometry = (self.dilation, self.padding, self.stride, self.groups)
        pairs = zip(x.split(1), grad.unsqueeze(2), strict=True)
        total = torch.cat([F.conv2d(image, taps, None, *geometry) for image, taps in pairs]).sum(0)
        return total[:, None, : self.kernel[0], : self.kernel[1]]

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit(
            "Conv",
            *inputs,
            kernel_shape=self.kernel,
            strides=self.stride,
            pads=self.padding * 2,
            dilations=self.dilation,
            group=self.groups,
        )


@dataclass(frozen=True)
class Linear(Product):
    """On matrices. Capture puts reshapes around a linear layer whose input has more axes."""

    kind = "linear"
    captures = ("linear",)

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        return cls() if len(call.input_shapes[1]) == 2 else None

    def __call__(self, *inputs: Any) -> Tensor:
        return F.linear(*inputs)

    def gradients(
        self, grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]
    ) -> tuple[Tensor | None, ...]:
        return (
            grad @ weight if wanted[0] else None,
            grad.T @ x if wanted[1] else None,
            grad.sum(0) if wanted[2] else None,
        )

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Gemm", *inputs, transB=1)


@dataclass(frozen=True)
class BatchNorm(Operator):
    """A batch norm that follows no convolution: it deploys as a gain and an offset."""

    kind = "batch_norm"
    captures = ("batch_norm", "_native_batch_norm_legit_no_training")
    reproducible = True

    @classmethod
    def lift(cls, call: Call) -> Self | None:
        return None if call.arguments.get("training") or call.item else cls()

    def __call__(self, *inputs: Any) -> Tensor:
        x, gain, offset = inputs
        return x * gain + offset

    def write(self, emit: Emit, *inputs: str) -> str:
        x, gain, offset = inputs
        return emit("Add", emit("Mul", x, gain), offset)


@dataclass(frozen=True)
class Stored(Operator):
    """A parameter or buffer that a float operator reads."""

    kind = "constant"
    overwritable = False
    reproducible = True

    def __call__(self, *inputs: Any) -> Tensor:
        return inputs[0]

    def write(self, emit: Emit, *inputs: str) -> str:
        return emit("Identity", *inputs)
