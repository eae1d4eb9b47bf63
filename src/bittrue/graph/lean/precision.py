"""The type in which a layer's gradients are computed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from bittrue.graph.operators.weighted import Conv, Product

# With fewer multiply-accumulates, changing a layer's type costs more than it saves.
LEAST_WORK = 2**24

_may_narrow = ContextVar("may_narrow", default=True)


@contextmanager
def float32_gradients() -> Iterator[None]:
    """Forward passes in here get no bfloat16 gradients that autocast did not ask for."""
    token = _may_narrow.set(False)
    try:
        yield
    finally:
        _may_narrow.reset(token)


@cache
def cpu_has_bfloat16() -> bool:
    """In its instructions, and not only emulated."""
    is_native = torch.cpu._is_avx512_bf16_supported()
    return is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_ordinary(op: Product, x: Tensor) -> bool:
    """oneDNN's bfloat16 weight gradients can be garbage with dilation, or on a very narrow map."""
    if not isinstance(op, Conv):
        return True
    axes = zip(x.shape[2:], op.kernel, op.stride, op.padding, strict=True)
    return (op.groups, op.dilation) == (1, (1, 1)) and all(
        side >= max(kernel, 4) and padding <= kernel // 2 and (stride <= 2 or not padding)
        for side, kernel, stride, padding in axes
    )


def gradient_type(op: Product, x: Tensor, weight: Tensor, result: Tensor) -> torch.dtype:
    """bfloat16 halves the time of a dense layer's gradients on a CPU, and changes no code."""
    if not x.is_cpu:
        return weight.dtype
    if not is_ordinary(op, x):
        return torch.float32
    is_large = result.numel() * (weight.numel() // len(weight)) >= LEAST_WORK
    return torch.bfloat16 if is_large and _may_narrow.get() and cpu_has_bfloat16() else weight.dtype
