"""Which stages a run has and the recipe of each, settled before any long work."""

from dataclasses import dataclass, replace

from bittrue.errors import InputError
from bittrue.pipeline.config import Config, FloatStage
from bittrue.pipeline.start import Start, quantizes_from_scratch
from bittrue.training.defaults import DISTILLATION, with_defaults
from bittrue.training.feeds import total_batch
from bittrue.training.settings import Recipe, portion

# In images seen.
LONG_TRAINING = 20_000


@dataclass(frozen=True)
class Plan:
    config: Config
    """With every default filled in, so that it reruns the run."""
    float_recipe: Recipe | None
    """Of the float training that comes before quantization, if there is any."""
    from_scratch: bool
    """Whether the main stage starts from untrained weights."""


def check_start(config: Config, start: Start, may_train: bool) -> None:
    """Refuses a model and images that the command can do nothing with."""
    train, is_float = start.splits.train, start.bits is None
    needs_labels = bool(start.new_head) or not (start.trained or quantizes_from_scratch(config))
    if not may_train and start.new_head:
        raise InputError(
            f"The model's head does not fit these {start.outputs} classes, and calibrate does not "
            "train. Use `bittrue train`, which fits a new head, or name the outputs in --classes."
        )
    if (
        needs_labels
        and not start.trained
        and (not may_train or config.float_stage.float_epochs == 0)
    ):
        raise InputError(
            f"{config.model.arch} has no trained weights. Give them with --pretrained FILE, or "
            "say --pretrained none to quantize random ones."
        )
    has_no_float = config.training.training_only or (
        not is_float and not start.trained and quantizes_from_scratch(config)
    )
    if config.verdict.max_drop is not None and has_no_float:
        raise InputError("--max-drop needs a float score to compare with, and this run has none.")
    if is_float and config.float_stage != FloatStage():
        raise InputError("With --bits float there is one stage: use --epochs and --lr.")
    if is_float and config.training.distillation:
        raise InputError("Distillation teaches a quantized model; it has no use with --bits float.")
    if config.training.epochs == 0 and not needs_labels and not config.float_stage.float_epochs:
        return
    if train is None:
        raise InputError(f"{config.run.data!r} has no training images: it has no train/ split.")
    if not train.classes and (is_float or not start.trained or config.float_stage.float_epochs):
        raise InputError("Only a quantized model with trained weights can learn without labels.")
    if not train.classes and config.training.distillation not in (None, 1):
        raise InputError("Without labels, distillation is the whole loss: leave it unset.")


def make_plan(config: Config, start: Start, world_size: int) -> Plan:
    recipe, train = config.training, start.splits.train
    if train:
        recipe = replace(recipe, optimizer_batch_size=total_batch(recipe, len(train), world_size))
    if train and not train.classes:
        recipe = replace(recipe, distillation=1.0)
    if start.bits is None and recipe.freeze_norms is None:
        recipe = replace(recipe, freeze_norms=start.trained and start.has_few_images)
    from_scratch = not start.trained and (start.bits is None or quantizes_from_scratch(config))
    if config.teaching.teacher and recipe.distillation is None and start.bits:
        recipe = replace(recipe, distillation=DISTILLATION)
    if from_scratch and recipe.distillation and not config.teaching.teacher:
        raise InputError("An untrained float model has nothing to teach: leave distillation unset.")
    float_recipe = None if from_scratch else _float_recipe(config.float_stage, recipe, start)
    config = replace(
        config,
        quantization=start.scheme,
        training=with_defaults(recipe, bits=start.bits, trained=not from_scratch),
    )
    if train and _relearns(config, start, len(train)):
        config = replace(
            config, calibration=replace(config.calibration, calibration_skip=("rounding",))
        )
    if float_recipe:
        stage = FloatStage(float_epochs=float_recipe.epochs, float_lr=float_recipe.lr)
        config = replace(config, float_stage=stage)
    return Plan(config, float_recipe, from_scratch)


def _relearns(config: Config, start: Start, images: int) -> bool:
    """Whether training will undo error-compensating rounding, and do better without its start."""
    recipe = config.training
    seen = (recipe.epochs or 0) * portion(recipe.epoch_size, images)
    is_long = seen >= LONG_TRAINING and not (start.has_few_images or recipe.prof)
    return is_long and (start.bits or 8) <= 2 and not config.calibration.calibration_skip


def _float_recipe(stage: FloatStage, recipe: Recipe, start: Start) -> Recipe | None:
    is_needed = start.new_head or not start.trained
    if start.bits is None or stage.float_epochs == 0 or not (is_needed or stage.float_epochs):
        return None
    shared = ("batch_size", "optimizer_batch_size", "epoch_size", "prof", "training_only", "seed")
    own = Recipe(
        epochs=stage.float_epochs,
        lr=stage.float_lr,
        freeze_norms=start.trained and start.has_few_images,
        **{name: getattr(recipe, name) for name in shared},
    )
    return with_defaults(own, bits=None, trained=start.trained)
