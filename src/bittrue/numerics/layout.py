"""Tensors seen as the vectors and matrices that kernels take, without copying them."""

import torch
from torch import Tensor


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
