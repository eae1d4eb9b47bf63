"""Learning-rate schedules, as functions of the step alone so that they need no saved state."""

import math

from bittrue.training.settings import Recipe


def rate_factor(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    """The share of the peak rate at `step`, counted from 0."""
    total = (recipe.epochs or 0) * steps_per_epoch
    warmup = round((recipe.warmup or 0) * steps_per_epoch)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / (total - warmup)
    match recipe.lr_schedule:
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return 1 - progress
        case "polynomial":
            return (1 - progress) ** recipe.lr_power
        case "step" if recipe.lr_step_size:
            return 0.1 ** (step // (recipe.lr_step_size * steps_per_epoch))
        case "step":
            return 0.1 ** sum(step / total >= share for share in (0.3, 0.6, 0.8))
        case "constant":
            return 1.0
