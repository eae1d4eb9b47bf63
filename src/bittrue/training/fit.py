"""`bittrue.fit`: the loop, for a model and batches of your own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from bittrue.data.images import UNLABELLED
from bittrue.errors import InputError
from bittrue.options import build, refuse_unknown
from bittrue.training.checkpoints import Checkpoints
from bittrue.training.cluster import Cluster
from bittrue.training.defaults import DISTILLATION, narrowest_bits, with_defaults
from bittrue.training.display import Display
from bittrue.training.distillation import teaching
from bittrue.training.feeds import Batch, any_feed, as_batch, validation_batches
from bittrue.training.history import History
from bittrue.training.loop import Outcome, Trainer
from bittrue.training.methods import Method
from bittrue.training.settings import Hardware, Recipe
from bittrue.training.validation import Validation


def fit(
    model: nn.Module,
    train_batches: Iterable[Any] | Dataset,
    val_batches: Iterable[Any] | Dataset | None = None,
    *,
    teacher: nn.Module | None = None,
    methods: Sequence[Method] = (),
    from_scratch: bool = False,
    state_file: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Outcome:
    """Trains a quantized or float model, and leaves it in eval mode with the best weights.

    Batches are images, (images, labels) or dicts; a Dataset is batched here. `settings` are fields
    of `Recipe` and `Hardware`. A quantized model learns from `teacher`, by default its own float
    copy, unless `distillation=0` or it starts `from_scratch`. With `state_file`, training is saved
    there as it goes, and the same call continues it. The model ends on the device it came from.
    """
    refuse_unknown(settings, Recipe, Hardware)
    recipe, hardware = build(Recipe, settings), build(Hardware, settings)
    if teacher is not None and recipe.distillation is None:
        recipe = replace(recipe, distillation=DISTILLATION)
    cluster = Cluster(hardware)
    display = Display(quiet=not (progress and cluster.is_main))
    home = next(model.parameters()).device
    gpus = [cluster.device] if cluster.device.type == "cuda" else []
    with cluster.running(), torch.random.fork_rng(gpus):
        feed = any_feed(train_batches, recipe, cluster)
        batch = recipe.optimizer_batch_size or feed.batch_images
        bits = narrowest_bits(
            *(getattr(model, f"{x}_bits", None) for x in ("weight", "activation"))
        )
        recipe = replace(recipe, optimizer_batch_size=batch)
        recipe = with_defaults(recipe, bits=bits, trained=not from_scratch)
        if _lacks_labels(feed.read(0, 0, 1)):
            recipe = replace(recipe, distillation=1.0)
        if recipe.distillation:
            teacher = cluster.place(_teacher(model, teacher))
            methods = [*teaching(model, teacher, recipe), *methods]
        validation = None
        if val_batches is not None and not recipe.training_only:
            validation = Validation(
                validation_batches(val_batches, recipe, cluster), cluster, display
            )
            if any(cluster.gather(_lacks_labels(validation.batches))):
                validation.reference = validation(cluster.place(_teacher(model, teacher))).answers
        outcome = Trainer(
            model=model,
            feed=feed,
            validation=validation,
            recipe=recipe,
            cluster=cluster,
            display=display,
            history=History("train"),
            methods=methods,
            checkpoints=Checkpoints(Path(state_file)) if state_file else None,
        ).run()
    model.to(home)
    return outcome


def _lacks_labels(batches: Iterable[Batch]) -> bool:
    first = next(iter(batches), None)
    return first is not None and bool((as_batch(first)[1] == UNLABELLED).all())


def _teacher(model: Any, given: nn.Module | None) -> nn.Module:
    if given is not None:
        return given
    if not hasattr(model, "float_copy"):
        raise InputError("A float model needs a `teacher` to distil from or to go without labels.")
    return model.float_copy()
