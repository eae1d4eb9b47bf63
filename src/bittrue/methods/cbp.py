"""Constrained backpropagation (Kim and Jeong 2021, arXiv 2110.02550)."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from bittrue.errors import InputError
from bittrue.graph.model import QuantizedModel
from bittrue.graph.weighted import Weighted
from bittrue.methods.blocks import agreed_grids, blocks_of, grids_of, quantizer_of
from bittrue.methods.constraint import ConstraintScore, constraint, level_layers
from bittrue.methods.settings import MethodSettings
from bittrue.methods.shared import copy_into, mean_over_ranks
from bittrue.numerics.compiled import kernel
from bittrue.training.methods import Timeline

# By default the window stays open for this share of the run, and the rest has so many periods.
# A late, strong pull costs less accuracy than an early, weak one.
OPEN_SHARE, PERIODS_IN_A_RUN = 0.4, 16
# The least that lets a stalled Lagrangian cut a period short: the first check only sets the mark.
CHECKS_IN_A_PERIOD = 3
DROP_AT = 20
# The multipliers' default rate, times the steps of the run, in units of a typical gradient.
PULL = 1000.0


@kernel
def _pull(
    gradients: Tensor,
    weights: Tensor,
    multipliers: Tensor,
    grid: Tensor,
    share: Tensor,
    levels: str,
) -> Tensor:
    """Adds the constraint's gradient and clips the sum. Returns its part of the Lagrangian."""
    value, slope = constraint(weights, grid, levels, share)
    gradients.copy_((gradients + multipliers * slope).clamp(-1, 1))
    return (multipliers * value).sum(1)


def ascend(state: list[Tensor], gradient: Tensor, rate: float, count: int) -> None:
    """Adam's step number `count`, uphill. `state` is the values and their two moments."""
    values, mean, square = state
    mean.lerp_(gradient, 0.1)
    square.lerp_(gradient.square(), 0.001)
    deviation = (square / (1 - 0.999**count)).sqrt_().add_(1e-8)
    values.addcdiv_(mean, deviation, value=rate / (1 - 0.9**count))


@dataclass
class Window:
    """The free window is a gap between levels, divided by `divisor`: the paper's g."""

    divisor: int = 1
    updates: int = 0
    waited: int = 0
    """Steps since the last update. It is negative until the first period begins."""
    previous: float | None = None
    """The Lagrangian at the last check."""

    def shrinks(self, lagrangian: float, period: int) -> bool:
        """Shrinks it, if the Lagrangian has stopped falling or the period is over."""
        if self.waited < period and (self.previous is None or lagrangian < self.previous):
            self.previous = lagrangian
            return False
        self.divisor += 1 if self.divisor < 10 else 10
        self.waited, self.previous = 0, None
        return True


class ConstrainedBackprop(ConstraintScore):
    """Pulls each weight onto a level, with a Lagrange multiplier that grows while it is off one.

    It stops those weights' ranges from learning, so make it before any optimizer or DDP wrapper.
    The arguments are those of `MethodSettings`; `period_steps` wins over `period`.
    """

    def __init__(
        self,
        q: QuantizedModel,
        *,
        lr_lambda: float | None = None,
        period: int | None = None,
        period_steps: int | None = None,
        rate_drop: float = MethodSettings.rate_drop,
    ) -> None:
        super().__init__(q)
        self.settings = MethodSettings(
            lr_lambda=lr_lambda, period=period, period_steps=period_steps, rate_drop=rate_drop
        )
        self.layers = level_layers(q)
        if not self.layers:
            raise InputError("cbp needs layers with the bits binary, ternary, shift1 or shift2.")
        q.require_calibration()
        for layer in self.layers:
            quantizer_of(layer).requires_grad_(False)
        self.blocks = blocks_of(self.layers)
        pulled = {layer.weight for layer in self.layers}
        self._others = [each for each in q.parameters() if each not in pulled]
        self._grids_move = any(each.norm and not each.gain_scales_grid for each in self.layers)

    def begin(self, timeline: Timeline, step: int) -> None:
        idle, self.period, self.interval = self._pace(timeline)
        self.lr_lambda, self._steps = self.settings.lr_lambda, max(1, timeline.steps)
        self._power = torch.zeros(2, device=self.q.device)
        """The sum of squares and the count of the first period's gradients."""
        self.window, self._grids = Window(waited=-idle), agreed_grids(self.blocks)
        self.multipliers = [[torch.zeros_like(b.weights()) for _ in range(3)] for b in self.blocks]
        """For each block: the multipliers, and Adam's two moments."""
        self.lagrangian = torch.zeros((), dtype=torch.float64, device=self.q.device)
        self._share = torch.zeros((), device=self.q.device)
        # The paper clamps at 1, which must not keep a weight from a level beyond that.
        self._limits = [max(1.0, _top_level(layer)) for layer in self.layers]
        self._update_multipliers()

    def _pace(self, timeline: Timeline) -> tuple[int, int, int]:
        """Steps before the first period, in a period, and between checks of the Lagrangian."""
        epochs, steps = self.settings.period, self.settings.period_steps
        if epochs and not steps:
            return 0, epochs * timeline.steps_per_epoch, timeline.steps_per_epoch
        idle = 0 if steps else int(OPEN_SHARE * timeline.steps)
        steps = steps or max(1, (timeline.steps - idle) // PERIODS_IN_A_RUN)
        return idle, steps, math.ceil(steps / CHECKS_IN_A_PERIOD)

    @property
    def rate_factor(self) -> float:
        return self.settings.rate_drop if self.window.divisor >= DROP_AT else 1.0

    @torch.no_grad()
    def before_step(self, loss: Tensor) -> None:
        if self._grids_move:
            self._grids = agreed_grids(self.blocks)
        terms = [loss.detach().float().view(1)]
        for block, grid, state in zip(self.blocks, self._grids, self.multipliers, strict=True):
            gradients, levels = block.gradients(), str(block.format.levels)
            if self.lr_lambda is None and self.window.waited >= 0:
                self._power[0] += gradients.square().sum().nan_to_num(0, 0)
                self._power[1] += gradients.numel()
            terms.append(_pull(gradients, block.weights(), state[0], grid, self._share, levels))
            block.set_gradients(gradients)
        # At every step, so that the one process that saves holds the state of all.
        self.lagrangian += mean_over_ranks(torch.cat(terms).sum())
        if others := [each for each in self._others if each.grad is not None]:
            torch.nn.utils.clip_grad_value_(others, 1.0)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        for layer, limit in zip(self.layers, self._limits, strict=True):
            layer.weight.clamp_(-limit, limit)
        self.window.waited += 1
        if self.window.waited <= 0:
            self.lagrangian.zero_()
        elif self.window.waited % self.interval == 0 or self.window.waited >= self.period:
            # The only wait for the device: about 50 times in a run, by default.
            if self.window.shrinks(float(self.lagrangian), self.period):
                self._settle_rate()
                self._update_multipliers()
            self.lagrangian.zero_()

    def _settle_rate(self) -> None:
        if self.lr_lambda is None:
            squares, count = self._power.tolist()
            self.lr_lambda = PULL * math.sqrt(squares / count) / self._steps

    def _update_multipliers(self) -> None:
        self.window.updates += 1
        self._share.fill_(1 - 1 / self.window.divisor)
        for block, grid, state in zip(self.blocks, self._grids, self.multipliers, strict=True):
            value, _ = constraint(block.weights(), grid, str(block.format.levels), self._share)
            ascend(state, value, self.lr_lambda or 0.0, self.window.updates)

    def after_epoch(self, epoch: int) -> dict[str, float]:
        return super().after_epoch(epoch) | {"window": 1 / self.window.divisor}

    def state_dict(self) -> dict[str, Any]:
        tensors = [self.multipliers, self._grids, self.lagrangian, self._share, self._power]
        plain = {"window": asdict(self.window), "limits": self._limits, "rate": self.lr_lambda}
        return plain | {"tensors": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.window, self._limits = Window(**state["window"]), state["limits"]
        self.lr_lambda = state["rate"]
        copy_into(self.state_dict()["tensors"], state["tensors"])


def _top_level(layer: Weighted) -> float:
    grid = grids_of(blocks_of([layer]))[0]
    return float((grid[:, 1] * grid[:, 3]).abs().max())
