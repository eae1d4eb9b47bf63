"""Which methods the user asks for. Nothing here imports torch, so that help is quick."""

from dataclasses import dataclass
from typing import Literal

from bittrue.errors import InputError
from bittrue.training.settings import require_at_least

Tracking = Literal["histogram", "minmax"]
Remedy = Literal["track", "dampen", "freeze"]


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    method: Literal["ste", "cbp"] = "ste"
    """ste passes gradients straight through rounding. cbp, constrained backpropagation, also pulls
    binary, ternary and shift weights onto their levels."""
    lr_lambda: float | None = None
    """Adam's rate for the multipliers of cbp. By default it follows the size of the gradients, and
    the shorter the run, the higher it is."""
    period: int | None = None
    """The most epochs that cbp waits between updates of its multipliers."""
    period_steps: int | None = None
    """The same in steps. By default 16 periods fill the last 60% of the run."""
    rate_drop: float = 1.0
    """What cbp multiplies the learning rate by, once its window is a twentieth of a gap. The paper
    has 0.1, on a rate that is otherwise constant."""
    level_scale: Literal["calibrated", "mean"] = "calibrated"
    """mean starts a level set as the CBP paper does: the top level of all a layer's channels is
    the mean magnitude of its weights."""
    track_ranges: Tracking | None = None
    """Ranges follow the tensors instead of learning: by TI's histogram, or by MindSpore's moving
    average of the extremes."""
    weight_constraint: bool = False
    """Start as TI does: clamp outlying weights that share one range, and put them on its grid."""
    bias_calibration: int = 0
    """Batches of TI's bias calibration before training."""
    freeze_bn_step: int | None = None
    """Batch norm keeps its statistics after this many steps."""
    freeze_ranges_step: int | None = None
    """Ranges stop moving after this many steps."""
    freeze_halfway: bool = False
    """TI's schedule: freeze batch norm an epoch before the middle, and ranges an epoch after it."""
    bn_momentum: float | None = None
    """A batch's share in batch norm's running statistics. By default the model's own."""
    weight_delay: int = 0
    """Steps in which training leaves the weights unrounded."""
    activation_delay: int = 0
    """Steps in which training leaves the activations unrounded."""
    oscillations: Remedy | None = None
    """Log the share of weights that flip back and forth between levels. dampen also pulls weights
    towards their level, and freeze pins those that flip too often."""
    dampening: float = 0.1
    """The weight that the dampening penalty rises to."""
    flip_threshold: float = 0.01
    """Reversals a step above which a weight is frozen. It falls to this from ten times as much."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "period", "period_steps")
        require_at_least(0, self, "lr_lambda", "rate_drop", "bias_calibration", "bn_momentum")
        require_at_least(0, self, "freeze_bn_step", "freeze_ranges_step", "dampening")
        require_at_least(0, self, "weight_delay", "activation_delay", "flip_threshold")
        if (self.bn_momentum or 0) > 1:
            raise InputError(f"bn_momentum must be from 0 to 1, not {self.bn_momentum}.")
