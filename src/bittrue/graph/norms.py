"""Batch norm, as a module in training and as a gain and an offset once deployed."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bittrue.graph.layer import Layer, by_channel
from bittrue.graph.scheme import BnFold


def make_norm(
    mean: Tensor, variance: Tensor, images: bool, eps: float, momentum: float | None
) -> _BatchNorm:
    """A batch norm on these statistics. Its caller sets `weight` and `bias`, if it has any."""
    norm = (nn.BatchNorm2d if images else nn.BatchNorm1d)(len(mean), eps, momentum, affine=False)
    norm.running_mean, norm.running_var = mean, variance
    return norm


def gain_and_offset(
    eps: float, mean: Tensor, variance: Tensor, gamma: Tensor | None, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    # In float64, so that every processor rounds to the same float32.
    gain = torch.rsqrt(variance.double() + eps)
    if gamma is not None:
        gain = gain * gamma
    offset = -mean * gain
    return gain.float(), (offset if beta is None else offset + beta).float()


class Normalized(Layer):
    """A layer that may have a batch norm. Only a live one updates its statistics in `train()`."""

    norm: _BatchNorm | None
    fold: BnFold

    def attach(self, norm: _BatchNorm | None, fold: BnFold = "static") -> None:
        self.norm, self.fold = norm, fold

    @property
    def live(self) -> bool:
        return self.fold != "static"

    @property
    def updating_norm(self) -> _BatchNorm | None:
        return self.norm if self.live and self.norm is not None and self.norm.training else None

    def statistics(self) -> tuple[Any, ...]:
        """The arguments of `gain_and_offset`."""
        norm = self.norm
        if norm is None:
            return (None,) * 5
        return norm.eps, norm.running_mean, norm.running_var, norm.weight, norm.bias


class StandaloneNorm(Normalized):
    def constants(self) -> tuple[Tensor, ...]:
        return tuple(by_channel(x, len(self.shape)) for x in gain_and_offset(*self.statistics()))

    def compute(self, *inputs: Tensor) -> Tensor:
        norm = self.updating_norm
        return norm(*inputs) if norm else super().compute(*inputs)
