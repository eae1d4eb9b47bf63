"""Turns a plain tensor function into a fused kernel that serves every shape."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_settings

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
        # Sizes that are equal by chance on the first call must not be taken to stay so.
        fused = shape_settings.patch(use_duck_shape=False)(fused)  # type: ignore[attr-defined]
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
