"""Rounds a layer's weights so that its output, not each weight, stays close to the float one.

Each column's rounding error is pushed into the columns still to come (GPTQ, Frantar et al. 2022).
Before that, the weights are refitted to undo what they can of the error in their input.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.calibration.ranges import weight_grid
from bittrue.graph.operators.weighted import Conv
from bittrue.graph.weighted import Weighted, by_output, split_gain
from bittrue.numerics.quantizer import Grid

BLOCK = 128
MIN_PATCHES, PATCHES_PER_WEIGHT = 2**14, 8


def _patches(layer: Weighted, x: Tensor, count: int, seed: int) -> Tensor:
    """Some of the inputs that one output value sums over, as (groups, count, weights)."""
    op = layer.op
    if not isinstance(op, Conv):
        x = x[:, None, None]
    else:
        x = F.pad(x, (op.padding[1], op.padding[1], op.padding[0], op.padding[0]))
        for axis, size, stride, gap in zip((2, 3), op.kernel, op.stride, op.dilation, strict=True):
            x = x.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
        x = x.movedim(1, 3)
    order = torch.randperm(x.shape[:3].numel(), generator=torch.Generator().manual_seed(seed))
    chosen = x[torch.unravel_index(order[:count].to(x.device), x.shape[:3])]
    return chosen.reshape(len(chosen), -1, layer.weight[0].numel()).transpose(0, 1)


def round_weights(layer: Weighted, exact: Sequence[Tensor], rounded: Sequence[Tensor]) -> None:
    """`exact` and `rounded` are the layer's input in the float and the quantized model."""
    quantizer, width = layer.weight_quantizer, layer.weight[0].numel()
    assert quantizer is not None
    count = -(-max(MIN_PATCHES, PATCHES_PER_WEIGHT * width) // len(exact))
    given, ideal = (
        torch.cat([_patches(layer, x, count, seed) for seed, x in enumerate(chunks)], 1)
        for chunks in (rounded, exact)
    )
    groups, rows, _ = given.shape
    weight = layer.weight_on_grid().reshape(groups, -1, width)
    missed = ideal.sub_(given) @ weight.mT
    # The bias takes care of the mean.
    given -= given.mean(1, keepdim=True)
    hessian = (given.mT @ given).double()

    # The most important columns go first, while there are others left to make up for them.
    energy = hessian.diagonal(dim1=1, dim2=2)
    importance = energy.clone()
    order = importance.sum(0).argsort(stable=True)
    # Few patches for each weight give an estimate that deserves less trust.
    energy += (0.01 + 0.1 * width / rows) * energy + 0.01 * energy.mean(1, keepdim=True) + 1e-20
    factor = torch.linalg.cholesky(hessian[:, order][:, :, order])
    refit = torch.cholesky_solve((given.mT @ missed).double()[:, order], factor).mT
    weight = weight[..., order] + refit.float()

    by_row = importance[:, None, order].float().expand_as(weight)
    shape = (quantizer.channels or 1, -1)
    quantizer.start_at(
        weight_grid(weight.reshape(shape), quantizer.format, True, by_row.reshape(shape))
    )
    grid = quantizer.grid()
    scale, low, high = (each.view(groups, -1) if each.ndim else each for each in grid[:3])
    _spread_errors(weight, factor, Grid(scale, low, high, grid.format))

    before, _ = split_gain(layer.folding()[0], layer.gain_scales_grid)
    before = by_output(before, layer.weight)
    found = weight[..., order.argsort()].view(layer.weight.shape) / before
    # A channel without gain has nothing on the grid, and keeps its weights.
    layer.weight.copy_(torch.where(before.abs() > 2**-40, found, layer.weight))


def _spread_errors(weight: Tensor, factor: Tensor, grid: Grid) -> None:
    """From the last column to the first, moves each by the errors of those already rounded."""
    feedback = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).float()
    columns = weight.permute(2, 0, 1).contiguous()
    errors = columns.clone()
    for stop in range(len(columns), 0, -BLOCK):
        start = max(stop - BLOCK, 0)
        for k in reversed(range(start, stop)):
            errors[k] -= grid.encode(columns[k]) * grid.scale
            columns[start:k].addcmul_(feedback[:, k, start:k].T[..., None], errors[k])
        columns[:start] += torch.einsum(
            "gkj,kgo->jgo", feedback[:, start:stop, :start], errors[start:stop]
        )
    weight.copy_(columns.permute(1, 2, 0))
