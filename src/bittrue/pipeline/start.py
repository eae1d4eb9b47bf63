"""What a run starts from: its images and its model, checked against each other."""

import logging
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from bittrue.data.images import ImageSet
from bittrue.data.memory import synthetic
from bittrue.data.splits import Splits, open_data
from bittrue.errors import InputError
from bittrue.graph.checkpoint import load
from bittrue.graph.model import QuantizedModel
from bittrue.graph.prepare import check_scheme, prepare
from bittrue.graph.scheme import Bits, Scheme
from bittrue.models.build import build_model
from bittrue.models.head import Head, replace_head
from bittrue.models.settings import ModelSettings
from bittrue.options import names
from bittrue.pipeline.classes import choose_classes, name_outputs, read_classes
from bittrue.pipeline.config import Config
from bittrue.pipeline.saved import checkpoint_path, preprocessing_of, shapes_of
from bittrue.preprocessing import Preprocessing
from bittrue.training.defaults import ENOUGH_FOR_BATCH_NORM, narrowest_bits

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Start:
    module: nn.Module
    """The float model."""
    trained: bool
    new_head: Head | None
    """The last layer, if it was replaced and is still to be fitted."""
    outputs: int
    classes: list[str] | None
    preprocessing: Preprocessing
    scheme: Scheme
    splits: Splits
    saved: QuantizedModel | None = None
    """The model to go on from, if it has its ranges already."""
    budget_bits: str = "float"
    """The uniform bits that a budget comes to, if there is one."""

    @property
    def bits(self) -> int | None:
        """The narrowest width that is asked for. None for a float run."""
        asked = map(
            Bits.parse, (self.scheme.bits, self.budget_bits, *self.scheme.layer_bits.values())
        )
        return narrowest_bits(*(n for bits in asked for n in (bits.weights, bits.activations)))

    @property
    def has_few_images(self) -> bool:
        """So few that batch norm's trained statistics beat any that they would give."""
        return len(self.splits.train or ()) <= ENOUGH_FOR_BATCH_NORM

    def prepare(self, module: nn.Module, scheme: Scheme) -> QuantizedModel:
        example = _example(self.preprocessing).to(next(module.parameters()).device)
        was_training = module.training
        q = prepare(
            module.eval(),
            example,
            classes=self.classes,
            preprocessing=self.preprocessing,
            **asdict(scheme),
        )
        module.train(was_training)
        return q


def open_start(config: Config, given: Collection[str], labels: bool = True) -> Start:
    """`given` are the names of the settings that the user chose."""
    if not config.run.from_:
        check_scheme(config.quantization)
    splits = open_data(str(config.run.data), seed=config.training.seed, settings=config.loading)
    if not labels:
        splits = Splits(*(each and replace(each, classes=[]) for each in vars(splits).values()))
    listed = read_classes(config.run.classes) if config.run.classes else None
    if config.run.from_:
        start = _from_checkpoint(config, given, splits, listed)
    else:
        start = _from_architecture(config, splits, listed)
    if start.classes:
        labelled = (
            each and each.with_classes(start.classes) for each in vars(start.splits).values()
        )
        start.splits = Splits(*labelled)
    if start.bits and not start.saved and not start.scheme.bn_fold:
        start.scheme = _with_fold_for_data(start, config)
    return start


def open_unlabelled(config: Config, given: Collection[str]) -> Start:
    """The model as it is, whatever classes the images have."""
    start = open_start(config, given, labels=False)
    if start.new_head or not (start.trained or quantizes_from_scratch(config)):
        raise InputError(f"{config.model.arch} has no trained weights: give --pretrained FILE.")
    return start


def is_synthetic(config: Config) -> bool:
    return config.run.data == "synthetic" and not Path("synthetic").exists()


def quantizes_from_scratch(config: Config) -> bool:
    """Whether the user asked to quantize untrained weights."""
    return (config.model.pretrained or "").lower() == "none" and not config.float_stage.float_epochs


def _from_architecture(config: Config, splits: Splits, listed: list[str] | None) -> Start:
    model = build_model(config.model, seed=config.training.seed)
    if is_synthetic(config):
        splits = _synthetic_splits(splits, model.outputs)
    found = any_of(splits).classes
    classes, is_kept = choose_classes(
        model, found, listed=listed, head=config.run.head, outputs=config.model.num_classes
    )
    outputs, head = len(classes) if classes else model.outputs, None
    if not is_kept:
        torch.manual_seed(config.training.seed)
        head = replace_head(model.module, _example(model.preprocessing), outputs)
    return Start(
        module=model.module,
        trained=model.trained,
        new_head=head if model.trained else None,
        outputs=outputs,
        classes=classes,
        preprocessing=model.preprocessing,
        scheme=config.quantization,
        splits=splits,
    )


def _from_checkpoint(
    config: Config, given: Collection[str], splits: Splits, listed: list[str] | None
) -> Start:
    if unused := sorted(names(ModelSettings).intersection(given)):
        log.warning("Ignoring %s: --from brings its own model.", ", ".join(unused))
    if config.run.head == "new":
        raise InputError("--from keeps the saved head. For a new one, use --arch and --pretrained.")
    q = load(checkpoint_path(str(config.run.from_)))
    asked = {name: value for name, value in vars(config.quantization).items() if name in given}
    scheme, has_budget = replace(q.scheme, **asked), config.precision.budget is not None
    if has_budget and scheme.bits == "float":
        scheme = replace(scheme, bits=config.quantization.bits)
    # The saved patterns were chosen for the saved bits, and would override new ones.
    is_new = has_budget or (scheme.bits, scheme.target) != (q.scheme.bits, q.scheme.target)
    scheme = replace(scheme, layer_bits={} if is_new else q.scheme.layer_bits)
    scheme = scheme.with_layer_bits(config.quantization.layer_bits)
    is_unchanged = scheme == q.scheme and not (has_budget or config.run.recalibrate)
    if not is_unchanged and "bn_fold" not in given:
        scheme = replace(scheme, bn_fold=None)
    _, outputs = shapes_of(q)
    if is_synthetic(config):
        splits, listed = _synthetic_splits(splits, outputs), None
    own = None if is_synthetic(config) else q.classes
    classes = name_outputs(outputs, listed or own, any_of(splits).classes)
    q.classes, q.preprocessing = classes, preprocessing_of(q)
    return Start(
        module=prepare(q, _example(q.preprocessing), bits="float"),
        trained=True,
        new_head=None,
        outputs=outputs,
        classes=classes,
        preprocessing=q.preprocessing,
        scheme=scheme,
        splits=splits,
        saved=q if is_unchanged and q.calibrated else None,
    )


def _with_fold_for_data(start: Start, config: Config) -> Scheme:
    if not start.trained and quantizes_from_scratch(config):
        return replace(start.scheme, bn_fold="live")
    if start.has_few_images:
        return replace(start.scheme, bn_fold="static")
    return start.scheme


def _synthetic_splits(splits: Splits, classes: int) -> Splits:
    """As many made-up classes as the model has outputs."""
    train, val = len(splits.train or ()), len(splits.val or ())
    return Splits(synthetic(classes, train), synthetic(classes, val, seed=1), None)


def any_of(splits: Splits) -> ImageSet:
    return next(images for images in vars(splits).values() if images)


def _example(preprocessing: Preprocessing) -> Tensor:
    return torch.zeros(2, len(preprocessing.mean), *preprocessing.size)
