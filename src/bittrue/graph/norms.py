"""Batch norm, as a module in training and as a gain and an offset once deployed."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bittrue.graph.layer import Layer
from bittrue.graph.scheme import BnFold


def make_norm(
    mean: Tensor, variance: Tensor, images: bool, eps: float, momentum: float | None
) -> _BatchNorm:
    """A batch norm on these statistics. Its caller sets `weight` and `bias`, if it has any."""
    norm = (nn.BatchNorm2d if images else nn.BatchNorm1d)(len(mean), eps, momentum, affine=False)
    norm.running_mean, norm.running_var = mean, variance
    return norm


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

    def gain_and_offset(self) -> tuple[Tensor, Tensor]:
        norm = self.norm
        assert norm is not None and norm.running_var is not None and norm.running_mean is not None
        # In float64, so that every processor rounds to the same float32.
        gain = torch.rsqrt(norm.running_var.double() + norm.eps)
        if norm.weight is not None:
            gain = gain * norm.weight
        offset = -norm.running_mean * gain
        return gain.float(), (offset if norm.bias is None else offset + norm.bias).float()


class StandaloneNorm(Normalized):
    def constants(self) -> tuple[Tensor, ...]:
        channel_first = (-1, *[1] * (len(self.shape) - 2))
        return tuple(each.view(channel_first) for each in self.gain_and_offset())

    def compute(self, *inputs: Tensor) -> Tensor:
        norm = self.updating_norm
        return norm(*inputs) if norm else super().compute(*inputs)
