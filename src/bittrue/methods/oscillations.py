"""Weights that flip back and forth between two levels (Nagel et al. 2022, arXiv 2203.11086)."""

import math
from typing import Any, get_args

import torch
from torch import Tensor

from bittrue.errors import InputError, unknown
from bittrue.graph.model import QuantizedModel
from bittrue.methods.blocks import Block, agreed_grids, blocks_of
from bittrue.methods.settings import MethodSettings, Remedy
from bittrue.methods.shared import copy_into
from bittrue.numerics.compiled import kernel
from bittrue.numerics.formats import to_codes
from bittrue.training.methods import Method, Timeline

MOMENTUM = 0.01
# A weight oscillates if it reverses more often than this, a step.
OSCILLATING = 0.005


def _codes(weights: Tensor, grid: Tensor, rounding: str) -> Tensor:
    to_steps, _, low, high = grid.split(1, 1)
    return to_codes(weights * to_steps, low, high, rounding)


@kernel
def _track(weights: Tensor, grid: Tensor, rounding: str, threshold: Tensor, *state: Tensor) -> None:
    """Counts reversals, and pins a weight with too many to the level it mostly had."""
    last, direction, frequency, usual, frozen = state
    _, to_weights, low, high = grid.split(1, 1)
    codes = torch.where(frozen, last, _codes(weights, grid, rounding))
    move = (codes - last).sign()
    frequency.lerp_((move * direction < 0).float(), MOMENTUM)
    direction.copy_(torch.where(move == 0, direction, move))
    frozen |= frequency > threshold
    last.copy_(torch.where(frozen, to_codes(usual, low, high, rounding), codes))
    usual.lerp_(last, MOMENTUM)
    weights.copy_(torch.where(frozen, last * to_weights, weights))


@kernel
def _dampen(
    gradients: Tensor, weights: Tensor, grid: Tensor, rounding: str, strength: Tensor
) -> None:
    """Adds the gradient of each row's squared rounding error. Clipped weights have none."""
    to_steps, to_weights, low, high = grid.split(1, 1)
    steps = weights * to_steps
    error = (steps - _codes(weights, grid, rounding)) * to_weights
    gradients += torch.where((steps >= low) & (steps <= high), 2 * strength * error, 0.0)


class Oscillations(Method):
    """Logs the share of weights that oscillate, and with a `remedy` dampens or freezes them.

    The other arguments are those of `MethodSettings`. Both follow a cosine over the run.
    """

    def __init__(
        self,
        q: QuantizedModel,
        remedy: Remedy = "track",
        *,
        dampening: float = MethodSettings.dampening,
        flip_threshold: float = MethodSettings.flip_threshold,
    ) -> None:
        if remedy not in get_args(Remedy):
            raise unknown("remedy", remedy, get_args(Remedy))
        self.settings = MethodSettings(dampening=dampening, flip_threshold=flip_threshold)
        self.q, self.remedy = q, remedy
        # The first and last layers, kept wider, flip by steps too small to matter.
        self.blocks = blocks_of(
            layer
            for layer in q.weighted_layers()
            if (own := layer.weight_quantizer) and own.format.bits <= max(4, q.weight_bits or 0)
        )
        if not self.blocks:
            raise InputError("Only quantized weights oscillate, and this model has none.")

    def begin(self, timeline: Timeline, step: int) -> None:
        self.timeline, self._step = timeline, step
        self._threshold = torch.full((), math.inf, device=self.q.device)
        self._channel_shares = [_channel_shares(block) for block in self.blocks]
        self.states = []
        """For each block: code, last move, reversals a step, mean code, and whether frozen."""
        for block, grid in zip(self.blocks, agreed_grids(self.blocks), strict=True):
            codes = _codes(block.weights(), grid, block.format.rounding)
            zeros = [torch.zeros_like(codes) for _ in range(2)]
            self.states.append([codes, *zeros, codes.clone(), zeros[0].bool()])

    @property
    def _ramp(self) -> float:
        return (1 - math.cos(math.pi * self.timeline.progress(self._step))) / 2

    @torch.no_grad()
    def before_step(self, loss: Tensor) -> None:
        if self.remedy != "dampen":
            return
        grids = agreed_grids(self.blocks)
        for block, grid, shares in zip(self.blocks, grids, self._channel_shares, strict=True):
            gradients, strength = block.gradients(), shares * (self.settings.dampening * self._ramp)
            _dampen(gradients, block.weights(), grid, block.format.rounding, strength)
            block.set_gradients(gradients)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        self._step = step
        if self.remedy == "freeze":
            self._threshold.fill_(self.settings.flip_threshold * (10 - 9 * self._ramp))
        for block, grid, state in zip(
            self.blocks, agreed_grids(self.blocks), self.states, strict=True
        ):
            weights = block.weights()
            _track(weights, grid, block.format.rounding, self._threshold, *state)
            if self.remedy == "freeze":
                block.set_weights(weights)

    def after_epoch(self, epoch: int) -> dict[str, float]:
        total = sum(state[0].numel() for state in self.states)
        counts = {
            "oscillating": sum(((s[2] > OSCILLATING) & ~s[4]).sum() for s in self.states),
            "frozen": sum(s[4].sum() for s in self.states),
        }
        return {name: 100 * int(count) / total for name, count in counts.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": self.states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        copy_into(self.states, state["tensors"])


def _channel_shares(block: Block) -> Tensor:
    """The penalty is a mean over each layer's output channels."""
    weights = (layer.weight for layer in block.layers)
    return torch.cat([each.new_full((len(each), 1), 1 / len(each)) for each in weights])
