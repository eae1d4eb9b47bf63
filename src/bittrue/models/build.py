"""Building the float model that the settings describe, with its preprocessing."""

from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor, nn

from bittrue.errors import InputError
from bittrue.models.head import count_outputs, find_head, replace_head
from bittrue.models.imagenet import IMAGENET_CLASSES
from bittrue.models.settings import ModelSettings
from bittrue.models.sources import create
from bittrue.models.weights import initialise, load_weights, read_weights, unwrapped
from bittrue.preprocessing import SMALL_SIDE, Preprocessing


@dataclass(frozen=True)
class FloatModel:
    module: nn.Module
    """On the CPU, in evaluation mode."""
    preprocessing: Preprocessing
    trained: bool
    """Whether it has trained weights."""
    outputs: int
    """The number of logits."""
    new_head: bool = False
    """Whether `num_classes` gave trained weights an untrained head, which must be fitted."""

    @property
    def imagenet(self) -> bool:
        """Whether its outputs are taken for ImageNet-1k's classes."""
        return self.outputs == IMAGENET_CLASSES and not self.new_head


def build_model(settings: ModelSettings, *, seed: int = 0) -> FloatModel:
    """The same settings and seed give the same weights. torch's random state is left as it was."""
    source = settings.pretrained
    untrained = source is not None and source.lower() == "none"
    weights = None if source is None or untrained else read_weights(source)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        created = create(settings)
        module, trained = created.module.cpu(), created.trained or weights is not None
        if untrained and trained:
            raise InputError(f"{settings.arch} loads weights itself, despite --pretrained none.")
        if settings.init and trained:
            raise InputError("--init would erase trained weights. Add --pretrained none.")
        if settings.init:
            initialise(module, settings.init)
        preprocessing = _preprocessing(created.preprocessing, settings)
        example = torch.zeros(2, len(preprocessing.mean), *preprocessing.size)
        if weights is not None:
            weights = unwrapped(weights, module)
            _fit_head_to(weights, module, example)
            load_weights(module, weights, str(source))
        if getattr(module, "aux_logits", False):
            module.aux_logits = False  # type: ignore[assignment]  # Inceptions train on tuples.
        outputs = count_outputs(module, example)
        resized = settings.num_classes not in (None, outputs)
        if settings.num_classes and resized:
            outputs = settings.num_classes
            replace_head(module, example, outputs)
    return FloatModel(module.eval(), preprocessing, trained, outputs, new_head=trained and resized)


def _fit_head_to(weights: dict[str, Tensor], module: nn.Module, example: Tensor) -> None:
    """A fine-tuned file says itself how many classes it has."""
    head = find_head(module, example)
    if head is None:
        return
    key = next((key for key, weight in module.named_parameters() if weight is head.weight), "")
    saved = weights.get(key, head.weight)
    if saved.shape[1:] == head.weight.shape[1:] and len(saved) != len(head.weight):
        replace_head(module, example, len(saved))


def _preprocessing(own: Preprocessing, settings: ModelSettings) -> Preprocessing:
    """The model's own, with whatever the settings override."""
    size = (settings.image_size, settings.image_size) if settings.image_size else own.size
    mean, std = own.mean, own.std
    if len(settings.mean or settings.std or ()) == 1:
        mean, std = (fmean(mean),), (fmean(std),)
    elif settings.channel_order == "bgr":
        mean, std = mean[::-1], std[::-1]
    crop_pct = 1.0 if max(size) <= SMALL_SIDE else own.crop_pct
    return replace(
        own,
        size=size,
        mean=settings.mean or mean,
        std=settings.std or std,
        crop_pct=crop_pct if settings.crop_pct is None else settings.crop_pct,
        interpolation=settings.interpolation or own.interpolation,
        channel_order=settings.channel_order,
    )
