"""Runs one small elementwise function for many layers in a single pass.

A step derives a few numbers for each channel of each layer. Done layer by layer, that is thousands
of tiny operations, which on a GPU would take longer than the convolutions.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)


def together(
    function: Callable[..., tuple[Tensor | None, ...]], calls: Mapping[Key, tuple[Any, ...]]
) -> dict[Key, tuple[Any, ...]]:
    """`{key: function(*arguments)}`, where a call's tensors are all scalars or of one length."""
    groups: dict[Any, dict[Key, tuple[Any, ...]]] = defaultdict(dict)
    for key, arguments in calls.items():
        kinds = tuple((each.ndim,) if isinstance(each, Tensor) else each for each in arguments)
        groups[kinds][key] = arguments
    results: dict[Key, tuple[Any, ...]] = {}
    for group in groups.values():
        columns = list(zip(*group.values(), strict=True))
        tensors = next(column for column in columns if isinstance(column[0], Tensor))
        sizes = [len(each) for each in tensors] if tensors[0].ndim else None
        join = torch.cat if sizes else torch.stack
        joined = (join(each) if isinstance(each[0], Tensor) else each[0] for each in columns)
        parts = [
            [None] * len(group) if each is None else each.split(sizes) if sizes else each.unbind()
            for each in function(*joined)
        ]
        results.update(zip(group, zip(*parts, strict=True), strict=True))
    return results
