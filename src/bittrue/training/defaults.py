"""The recipe of each stage and bit width, for whatever the user left unset."""

from dataclasses import replace
from typing import Any

from bittrue.training.settings import Recipe

# Below this many training images, batch statistics are worse than the pretrained ones.
ENOUGH_FOR_BATCH_NORM = 4000

FINE_TUNE = {"epochs": 3, "optimizer": "adamw", "lr": 1e-4, "wd": 0.01}
FROM_SCRATCH = {"epochs": 30, "optimizer": "sgd", "wd": 1e-4}
DISTILLATION, FEATURES = 0.9, 100.0
# Keyed by the narrowest width that each row serves.
QUANTIZED: dict[int, dict[str, Any]] = {
    8: {"epochs": 2, "lr": 1e-5, "range_lr": 1e-3, "warmup": 0.0},
    6: {"epochs": 3, "lr": 5e-5, "range_lr": 1e-3},
    5: {"epochs": 5, "lr": 1e-4, "range_lr": 1e-3},
    4: {"epochs": 5, "lr": 3e-4, "range_lr": 1e-3, "feature_distillation": FEATURES},
    3: {"epochs": 5, "lr": 1e-3, "range_lr": 3e-3, "feature_distillation": FEATURES},
    1: {"epochs": 5, "lr": 4e-3, "range_lr": 1e-2, "feature_distillation": FEATURES},
}
ANY_QUANTIZED = {"optimizer": "adam", "wd": 0.0, "distillation": DISTILLATION}
WARMUP_SHARE = 0.05


def narrowest_bits(*widths: int | None) -> int | None:
    return min((width for width in widths if width), default=None)


def with_defaults(recipe: Recipe, *, bits: int | None, trained: bool) -> Recipe:
    """Fills in `recipe` for a model of `bits` (None if float) that starts `trained` or not."""
    defaults: dict[str, Any] = {"range_lr": 1e-3, "distillation": 0.0, "feature_distillation": 0.0}
    if not trained:
        defaults |= FROM_SCRATCH
    elif bits is None:
        defaults |= FINE_TUNE
    else:
        defaults |= ANY_QUANTIZED | QUANTIZED[max(row for row in QUANTIZED if row <= bits)]
    if recipe.nesterov:
        defaults["optimizer"] = "sgd"

    is_sgd = (recipe.optimizer or defaults["optimizer"]) == "sgd"
    if not trained:
        batch = recipe.optimizer_batch_size or recipe.batch_size
        defaults["lr"] = round(0.1 * (batch / 128) ** 0.5, 4) if is_sgd else 1e-3
    elif is_sgd:
        # The table's rates are Adam's, whose steps don't shrink with the gradient.
        defaults |= {"lr": 10 * defaults["lr"], "wd": min(defaults["wd"], 1e-4)}
        defaults["feature_distillation"] = 0.0
    defaults.setdefault("warmup", round(WARMUP_SHARE * (recipe.epochs or defaults["epochs"]), 4))
    unset = {name: value for name, value in defaults.items() if getattr(recipe, name) is None}
    return replace(recipe, **unset)
