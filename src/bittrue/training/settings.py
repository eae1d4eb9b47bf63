"""What the user asks of training. Nothing here imports torch, so that help is quick."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from bittrue.errors import InputError


def require_at_least(least: float, settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not least <= value < math.inf:
            raise InputError(f"{name} must be a number from {least} up, not {value}.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. What is left unset is chosen from the stage and the bit width."""

    epochs: int | None = None
    """Length of the schedule."""
    batch_size: int = 32
    """Images in one pass on each device."""
    optimizer_batch_size: int | None = None
    """Images in one optimizer step over all devices, reached by adding up gradients."""
    optimizer: Literal["sgd", "adam", "adamw"] | None = None
    """SGD from scratch, and a kind of Adam otherwise."""
    lr: float | None = None
    """Peak learning rate."""
    range_lr: float | None = None
    """Peak learning rate of the quantizers' ranges."""
    momentum: float = 0.9
    """Momentum of SGD, and the first beta of Adam."""
    nesterov: bool = False
    """Nesterov momentum, with SGD."""
    wd: float | None = None
    """Weight decay. It spares norms, biases and ranges."""
    bn_weight_decay: bool = False
    """Decay norms and biases too."""
    lr_schedule: Literal["cosine", "linear", "polynomial", "step", "constant"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup: float | None = None
    """Epochs over which the rate first rises to its peak."""
    lr_step_size: float | None = None
    """Epochs between the step schedule's tenfold drops. Unset, it drops at 30, 60 and 80%."""
    lr_power: float = 2.0
    """Exponent of the polynomial schedule."""
    label_smoothing: float = 0.0
    """Share of each label that is spread evenly over all classes."""
    mixup: float = 0.0
    """Alpha of mixup, which blends pairs of images and their labels. 0 is off."""
    clip_grad: float | None = None
    """Largest norm of the whole gradient."""
    ema: float = 0.0
    """Decay of a moving average of the weights, which is then what gets validated and kept."""
    freeze_norms: bool | None = None
    """Batch norm keeps its statistics in training. By default it does when a command fine-tunes a
    float model on few images."""
    distillation: float | None = None
    """Share of the loss that comes from the float model's answers. 0 is off."""
    feature_distillation: float | None = None
    """Weight of the error in the last feature map, against the float model's. 0 is off."""
    temperature: float = 2.0
    """Softens both models' answers in distillation."""
    epoch_size: float = 0.0
    """Training images an epoch: a share of the set up to 1, a count above. 0 is all."""
    epoch_size_val: float = 0.0
    """Score a fixed subset of the images: a share up to 1, a count above. 0 is all."""
    start_epoch: int = 0
    """Join the schedule after this many epochs."""
    run_epochs: int | None = None
    """Pause after this many epochs. Resuming does the rest."""
    prof: int | None = None
    """Cut every epoch to this many steps, for profiling."""
    training_only: bool = False
    """Skip validation, and keep the last weights instead of the best."""
    seed: int = 0
    """Fixes initial weights, held-out images, order, augmentation and dropout."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "batch_size", "optimizer_batch_size", "run_epochs", "prof")
        require_at_least(0, self, "epochs", "lr", "range_lr", "wd", "warmup", "mixup", "seed")
        require_at_least(0, self, "epoch_size", "epoch_size_val", "start_epoch", "lr_power")
        require_at_least(0, self, "feature_distillation")
        require_at_least(1e-6, self, "lr_step_size", "clip_grad", "temperature")
        for name in ("momentum", "label_smoothing", "ema"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name} must be from 0 to below 1, not {getattr(self, name)}.")
        if not 0 <= (self.distillation or 0) <= 1:
            raise InputError(f"distillation must be from 0 to 1, not {self.distillation}.")
        if self.nesterov and (self.optimizer not in (None, "sgd") or not self.momentum):
            raise InputError("nesterov needs the sgd optimizer and a momentum above 0.")
        if self.epochs is not None and self.start_epoch >= max(self.epochs, 1):
            raise InputError(
                f"start_epoch {self.start_epoch} leaves none of the {self.epochs} epochs to run. "
                "If a recipe set it, add --start-epoch 0."
            )


def portion(size: float, total: int) -> int:
    """How many of `total` images an epoch size stands for."""
    if size > 1:
        return min(int(size), total)
    return max(1, round(size * total)) if size else total


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Where and in what precision to train."""

    devices: str | None = None
    """How many processes to start on this machine (4), or which GPUs to use (0,2 or 1,). By
    default one, or what torchrun or SLURM started."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes GPUs where there are any."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of training passes; weights, ranges and evaluation stay float32. auto is float32 on a CPU,
    with large quantized layers' gradients in bfloat16 where it has that; bfloat16 on GPUs that
    have it, and float16 on the others."""
    loss_scale: float | None = None
    """A static loss scale for float16. Unset, it is dynamic."""
    memory_format: Literal["nhwc", "nchw"] = "nhwc"
    """Channels last or first."""
    sync_bn: bool = False
    """Batch norm takes its statistics over all GPUs."""
    cuda_graphs: bool = False
    """Replay quantized steps as CUDA graphs, on one GPU. This has never been run."""
    deterministic: bool = False
    """Use only algorithms that repeat bit for bit on a GPU, at some cost in speed."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "loss_scale")
        self.device_choice()

    def device_choice(self) -> int | list[int] | None:
        """`devices` as a count or a list of GPU ids."""
        if self.devices is None:
            return None
        text = re.sub(r"\s", "", str(self.devices))
        if re.fullmatch(r"[1-9]\d*", text):
            return int(text)
        if re.fullmatch(r"\[?\d+(,\d+)*,?\]?", text):
            return sorted({int(number) for number in re.findall(r"\d+", text)})
        raise InputError(f"devices must be a count such as 4, or GPU ids such as 0,2: {text!r}.")


@dataclass(frozen=True, kw_only=True)
class Saving:
    """When checkpoints are written, and which are kept."""

    checkpoint_minutes: float = 10.0
    """Save this often within an epoch, besides at its end."""
    keep_last: int = 0
    """Also keep the models of the newest N epochs."""
    keep_every: int = 0
    """Also keep the model of every Nth epoch."""
    no_checkpoints: bool = False
    """Write no checkpoints and no resume state, only logs and exported files."""

    def __post_init__(self) -> None:
        require_at_least(0, self, "checkpoint_minutes", "keep_last", "keep_every")


@dataclass(frozen=True, kw_only=True)
class Logging:
    """What is recorded while training."""

    print_freq: int = 50
    """Steps between log records."""
    tensorboard: bool = False
    """Also write TensorBoard events into the run folder."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "print_freq")
