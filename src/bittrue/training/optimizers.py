"""Parameter groups, and the optimizer step with its loss scale, clipping and rate."""

from typing import Any

import torch
from torch import Tensor, nn

from bittrue.training.settings import Recipe


def param_groups(
    model: nn.Module,
    *,
    range_lr: float = 1e-3,
    weight_decay: float | None = None,
    decay_all: bool = False,
) -> list[dict[str, Any]]:
    """Groups for any `torch.optim` optimizer: weights, norms and biases, and ranges.

    Ranges get `range_lr` and never decay. Weights decay by `weight_decay`, or else as the
    optimizer says; norms and biases do only with `decay_all`.
    """
    ranges = {id(parameter) for parameter in getattr(model, "range_parameters", list)()}
    decay = {} if weight_decay is None else {"weight_decay": weight_decay}
    no_decay = {"weight_decay": 0.0}
    weights: dict[str, Any] = {"name": "weights", "params": [], **decay}
    others: dict[str, Any] = {"name": "others", "params": [], **(decay if decay_all else no_decay)}
    learned: dict[str, Any] = {"name": "ranges", "params": [], "lr": range_lr, **no_decay}
    for parameter in model.parameters():
        if parameter.requires_grad:
            group = (
                learned if id(parameter) in ranges else weights if parameter.ndim > 1 else others
            )
            group["params"].append(parameter)
    return [group for group in (weights, others, learned) if group["params"]]


def build_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Fused, because only those skip an overflowed step without waiting for the GPU."""
    assert recipe.lr is not None and recipe.range_lr is not None, "needs `with_defaults`"
    groups = param_groups(
        model, range_lr=recipe.range_lr, weight_decay=recipe.wd, decay_all=recipe.bn_weight_decay
    )
    if recipe.optimizer != "sgd":
        adam = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
        return adam(groups, recipe.lr, betas=(recipe.momentum, 0.999), fused=True)
    sgd = torch.optim.SGD(groups, recipe.lr, recipe.momentum, nesterov=recipe.nesterov, fused=True)
    # Fused SGD leaves its momentum uninitialised when the very first step overflows.
    for group in groups if recipe.momentum else ():
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


class Updater:
    """Turns losses into changes of the weights."""

    def __init__(
        self, model: nn.Module, recipe: Recipe, dtype: torch.dtype, loss_scale: float | None
    ) -> None:
        self.optimizer = build_optimizer(model, recipe)
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.clip_grad = recipe.clip_grad
        self.static_scale = float(loss_scale) if loss_scale else None
        self.scaler = torch.amp.GradScaler(
            self.parameters[0].device.type,
            init_scale=self.static_scale or 2.0**16,
            enabled=dtype == torch.float16,
        )
        self.optimizer.zero_grad()

    @property
    def rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def unscale(self) -> None:
        self.scaler.unscale_(self.optimizer)

    def step(self, rate_factor: float) -> None:
        """Follows `unscale`."""
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * rate_factor
        if self.clip_grad:
            nn.utils.clip_grad_norm_(self.parameters, self.clip_grad)
        self.scaler.step(self.optimizer)
        self.scaler.update(self.static_scale)
        self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        moments = [self.optimizer.state.get(parameter, {}) for parameter in self.parameters]
        return {"moments": moments, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameter, moments in zip(self.parameters, state["moments"], strict=True):
            # Fused kernels walk memory in order, so moments must be laid out as their weights.
            self.optimizer.state[parameter] = {
                name: value.to(parameter.device)
                if name == "step"
                else torch.empty_like(parameter).copy_(value)
                for name, value in moments.items()
            }
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
