"""Integer and fused arithmetic, reproduced exactly with float tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from bittrue.numerics.compiled import is_worth_compiling, kernel
from bittrue.numerics.layout import channels_innermost, pixel_rows
from bittrue.numerics.quantizer import Grid

EXACT_IN_FLOAT32 = 2**24

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """`a * b + c` with one rounding to float32, as a processor's fused multiply-add gives it."""
    if torch.compiler.is_compiling():
        from torch._inductor import inductor_prims

        return inductor_prims.fma(a, torch.as_tensor(b), torch.as_tensor(c))
    return (a.double() * b + c).float()


def _rescale(sums: Tensor, multiplier: Tensor, grid: Grid) -> None:
    sums.copy_(grid.round_(sums.mul_(multiplier)))


_rescale_fused = kernel(_rescale)


def requantized(sums: Tensor, multiplier: Tensor, grid: Grid) -> Tensor:
    """The codes nearest to `sums` times a multiplier by channel. It may overwrite `sums`."""
    sums = channels_innermost(sums)
    rescale = _rescale_fused if is_worth_compiling(sums) else _rescale
    rescale(pixel_rows(sums), multiplier.flatten(), grid)
    return sums


def _largest_sum(weight: Tensor, low: float, high: float) -> float:
    """A bound on every partial sum of products with codes from `low` <= 0 to `high` >= 0."""
    axes = tuple(range(1, weight.ndim))
    magnitude, total = torch.linalg.vector_norm(weight, 1, axes), weight.sum(axes)
    # At the extremes, positive weights meet one end of the codes and negative ones the other.
    return float((magnitude * (high - low) + (total * (high + low)).abs()).max()) / 2


def count_pieces(weight: Tensor, bias: Tensor | None, low: float, high: float) -> int:
    """Into how many runs of input channels to split a layer so that float32 sums stay exact.

    0 means that no split will do.
    """
    largest_bias = 0 if bias is None else float(bias.abs().max())
    if _largest_sum(weight, low, high) + largest_bias < EXACT_IN_FLOAT32:
        return 1
    for pieces in (2, 4, 8, 16, 32):
        parts = weight.chunk(pieces, 1)
        if all(_largest_sum(part, low, high) < EXACT_IN_FLOAT32 for part in parts):
            return pieces
    return 0


def exact_sums(
    product: Product, codes: Tensor, weight: Tensor, bias: Tensor | None, pieces: int
) -> Tensor:
    """An integer convolution or matrix product plus its integer bias, rounded once to float32."""
    if not (codes.is_cpu and pieces):
        # GPU libraries may choose Winograd or FFT algorithms, whose error float64 makes harmless.
        wide_bias = None if bias is None else bias.double()
        return product(codes.double(), weight.double(), wide_bias).round_().float()
    # NNPACK convolves by Winograd's algorithm too.
    with torch.backends.nnpack.flags(enabled=False):
        if pieces == 1:
            return product(codes, weight, None if bias is None else bias.float())
        by_group = codes.unflatten(1, (-1, weight.shape[1]))
        parts = zip(by_group.chunk(pieces, 2), weight.chunk(pieces, 1), strict=True)
        total, *rest = (product(x.flatten(1, 2), w, None).double() for x, w in parts)
    if bias is not None:
        rest.append(bias.view(-1, *[1] * (total.ndim - 2)))
    for part in rest:
        total += part
    return total.float()
