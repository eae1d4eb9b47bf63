"""Turns a plain tensor function into a fused kernel that serves every shape."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# On a CPU, tensors smaller than this stay in cache and gain nothing from fusion.
MIN_FUSED_SIZE = 2**15
MAX_VARIANTS = 256
# Loading the compiler takes seconds, which only an evaluation of this many values may win back.
LONG_EVALUATION = 2**29
OPTIONS: dict[str, Any] = {
    # Otherwise the first size seen would decide for all whether to use threads.
    "cpp.dynamic_threads": True,
    # Otherwise a long formula is split into two passes, with a tensor between them.
    "realize_reads_threshold": 100,
    "realize_acc_reads_threshold": 100,
    "realize_opcount_threshold": 1000,
    # Evaluation must round as the formula is written.
    "cpp.enable_floating_point_contract_flag": "off",
}

_can_compile, _evaluated = True, 0


def kernel(function: Function) -> Function:
    """Compiles `function` on first use. It runs as written where that cannot pay or work."""

    @cache
    def compiled() -> Callable[..., Any]:
        # It warns that CUDA is missing, also when it compiles for the CPU.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        fused = torch.compile(function, dynamic=True, fullgraph=True, options=OPTIONS)
        # Each rounding and type is a variant, and PyTorch gives up after eight.
        return torch._dynamo.config.patch(recompile_limit=MAX_VARIANTS)(fused)

    @wraps(function)
    def run(first: Tensor, *rest: Any) -> Any:
        global _can_compile
        small = first.is_cpu and first.numel() < MIN_FUSED_SIZE
        if _can_compile and not small and not torch.compiler.is_compiling():
            # Whether an argument is a view or a parameter must not cause another compilation.
            plain = [each.detach() if isinstance(each, Tensor) else each for each in (first, *rest)]
            try:
                with torch.autocast(first.device.type, enabled=False):
                    return compiled()(*plain)
            except torch._dynamo.exc.ShortenTraceback as error:
                _can_compile = False
                logging.getLogger("bittrue").warning(
                    "bittrue runs unfused, which is slower, because its kernels could not be "
                    "compiled. Is a C++ compiler installed? (%s)",
                    str(error).strip().splitlines()[0],
                )
        return function(first, *rest)

    return cast(Function, run)


def is_worth_compiling(values: Tensor) -> bool:
    """Counts the values of an evaluation. Never on a GPU, whose compiler would round otherwise."""
    global _evaluated
    _evaluated += values.numel()
    large = values.numel() >= MIN_FUSED_SIZE and _evaluated > LONG_EVALUATION
    return large and values.is_cpu and _can_compile


def dense(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if its memory has gaps or overlaps."""
    packed = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor if packed else tensor.clone()


def channels_innermost(tensor: Tensor) -> Tensor:
    layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
    return tensor.contiguous(memory_format=layout)


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's memory as a vector, whatever the order of its axes."""
    return tensor.as_strided((tensor.numel(),), (1,))


def pixel_rows(tensor: Tensor) -> Tensor:
    """A tensor that has its `channels_innermost`, as a matrix with a column for each of them."""
    return flat(tensor).view(-1, tensor.shape[1])


def shaped(vector: Tensor, like: Tensor) -> Tensor:
    """The inverse of `flat(like)`. It is no view to autograd, so it may be changed in place."""
    return vector.as_strided(like.shape, like.stride()).detach()


def laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` with its elements in the same order in memory as those of `like`."""
    strides = zip(like.shape, tensor.stride(), like.stride(), strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in strides):
        return tensor
    return torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
