"""Functions of 8-bit codes as tables, which are quicker to read than the functions to compute."""

from typing import Any

import torch
from torch import Tensor

from bittrue.numerics.layout import dense, flat, shaped
from bittrue.numerics.quantizer import Coded, Grid

MAX_BITS = 8


def every_code(grid: Grid) -> Tensor:
    return torch.arange(grid.format.high - grid.format.low + 1, device=grid.low.device) + grid.low


def look_up(table: Tensor | Coded, rows: Tensor, columns: Tensor, *corner: Tensor | int) -> Any:
    """`table[rows, columns]` for float indices, where `corner` is the first row and column."""
    if isinstance(table, Coded):
        return Coded(look_up(table.codes, rows, columns, *corner), table.grid)
    width = table.shape[1]
    index = (columns - (corner[0] * width + corner[1])).add(rows, alpha=width)
    # An image with a NaN in it must not read outside the table.
    index = dense(index.int()).clamp_(0, table.numel() - 1)
    return shaped(table.flatten().index_select(0, flat(index)), index)
