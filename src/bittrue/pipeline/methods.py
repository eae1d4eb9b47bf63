"""The training methods of a run, from its settings."""

from itertools import chain, islice, repeat

from bittrue.errors import InputError
from bittrue.graph.model import QuantizedModel
from bittrue.methods.cbp import ConstrainedBackprop
from bittrue.methods.constraint import (
    ConstraintScore,
    constraint_failure,
    level_layers,
    scale_levels_by_mean,
)
from bittrue.methods.oscillations import Oscillations
from bittrue.methods.phases import Delay, Freezing
from bittrue.methods.settings import MethodSettings
from bittrue.methods.ti import calibrate_biases, constrain_weights
from bittrue.methods.tracking import RangeTracking
from bittrue.pipeline.job import Job
from bittrue.training.loop import Outcome
from bittrue.training.methods import Method


def check_methods(settings: MethodSettings, q: QuantizedModel) -> None:
    """Refuses methods that would have nothing to work on."""
    if settings.method == "cbp" and not level_layers(q):
        raise InputError("--method cbp needs --bits binary, ternary, shift1 or shift2.")
    if settings.oscillations and q.weight_bits is None:
        raise InputError("Only quantized weights oscillate: --oscillations needs other --bits.")


def refine_start(job: Job, q: QuantizedModel) -> None:
    """What the methods add to calibration."""
    settings = job.config.methods
    if settings.level_scale == "mean":
        scale_levels_by_mean(q)
    if settings.weight_constraint:
        constrain_weights(q)
    if count := settings.bias_calibration:
        splits = job.start.splits
        images = splits.train or splits.val or job.scored_images
        chosen = images.subset(count * job.config.training.batch_size, job.config.training.seed)
        # Each batch builds on the one before, so every process goes through them all.
        loader = job.loader(chosen, rank=0, world_size=1)
        batches = islice(chain.from_iterable(repeat(loader, count)), count)
        tracks = settings.track_ranges == "histogram"
        calibrate_biases(q, job.display.track(batches, "calibrating biases", count), tracks)
        job.cluster.share(q.buffers())


def plug_ins(settings: MethodSettings, q: QuantizedModel) -> list[Method]:
    methods: list[Method] = []
    if settings.method == "cbp":
        names = ("lr_lambda", "period", "period_steps", "rate_drop")
        methods.append(ConstrainedBackprop(q, **{name: getattr(settings, name) for name in names}))
    elif level_layers(q):
        methods.append(ConstraintScore(q))
    if settings.track_ranges:
        methods.append(RangeTracking(q, settings.track_ranges))
    if settings.oscillations:
        strengths = {"dampening": settings.dampening, "flip_threshold": settings.flip_threshold}
        methods.append(Oscillations(q, settings.oscillations, **strengths))
    if settings.weight_delay or settings.activation_delay:
        methods.append(
            Delay(q, weights=settings.weight_delay, activations=settings.activation_delay)
        )
    norms, ranges = settings.freeze_bn_step, settings.freeze_ranges_step
    if settings.freeze_halfway or (norms, ranges) != (None, None):
        methods.append(Freezing(q, norms=norms, ranges=ranges, halfway=settings.freeze_halfway))
    for norm in q.live_norms() if settings.bn_momentum is not None else ():
        norm.momentum = settings.bn_momentum
    return methods


def note_early_choice(job: Job, q: QuantizedModel, outcome: Outcome) -> None:
    """Says so if the most accurate epoch is not the one that cbp constrained most."""
    last = outcome.records[-1] if outcome.records else {}
    if "window" in last and last["epoch"] != outcome.best_epoch:
        job.note(
            f"The kept model is from epoch {outcome.best_epoch}, with a constraint-failure score "
            f"of {constraint_failure(q):.3g}. Epoch {last['epoch']}, in last.safetensors, was less "
            f"accurate and scored {last['constraint_failure']:.3g}."
        )
