"""Calibration in a run, with the bits that a budget or a ruined 8-bit model calls for."""

from dataclasses import asdict, replace

from torch import nn

from bittrue.calibration.allocation import Allocation
from bittrue.calibration.analysis import analyze
from bittrue.calibration.calibrate import calibrate
from bittrue.calibration.faults import divergence
from bittrue.calibration.fisher import first_images
from bittrue.calibration.rescue import RUINED, WORTHWHILE, is_8_bit, widen
from bittrue.deploy.export import check_deployable
from bittrue.graph.model import QuantizedModel
from bittrue.graph.scheme import Scheme
from bittrue.pipeline.config import Config
from bittrue.pipeline.job import Job
from bittrue.pipeline.methods import refine_start
from bittrue.pipeline.start import Start
from bittrue.report.units import size

CHECKED_IMAGES = 32


def settle_budget(config: Config, start: Start, q: QuantizedModel) -> None:
    """Refuses a budget that can't be met, and tells `start` about how many bits it leaves."""
    if config.precision.budget is not None:
        start.budget_bits = Allocation(q, config.precision.budget).uniform


def calibrated(job: Job, q: QuantizedModel, module: nn.Module) -> QuantizedModel:
    """`q` after calibration, or a model that takes its place. `module` is the float model."""
    settings = job.config.precision
    if settings.budget is not None:
        return _calibrate(job, job.start.prepare(module, _within_budget(job, q)))
    _calibrate(job, q)
    may_rescue = settings.rescue and job.has_accuracy and is_8_bit(q.scheme)
    return _rescued(job, q, module) if may_rescue else q


def widened(job: Job, q: QuantizedModel) -> dict[str, str]:
    """The layers that were given more bits than the user asked for."""
    asked = job.start.scheme.layer_bits
    added = {name: bits for name, bits in q.scheme.layer_bits.items() if name not in asked}
    return added if job.config.precision.budget is None else {}


def _calibrate(job: Job, q: QuantizedModel) -> QuantizedModel:
    settings = job.config.calibration
    job.cluster.place(q)
    calibrate(q, job.sample(settings.calibration_images, "calibrating"), **asdict(settings))
    refine_start(job, q)
    return q


def _within_budget(job: Job, q: QuantizedModel) -> Scheme:
    settings = job.config.precision
    batches = job.sample(settings.analysis_images, "analysing", whole=True)
    analysis = job.agreed(analyze(q, batches, settings.budget, settings.analysis_images))
    assert analysis.mixed is not None
    job.display.say(
        f"The budget gives weights of {size(analysis.mixed.packed_bytes)}, which ONNX's types "
        f"store in {size(analysis.mixed.stored_bytes)}."
    )
    fold = q.scheme.bn_fold or ("live" if (job.start.bits or 8) < 8 else None)
    return replace(q.scheme, layer_bits=analysis.layer_bits, bn_fold=fold)


def _rescued(job: Job, q: QuantizedModel, module: nn.Module) -> QuantizedModel:
    chunks = first_images(q, job.sample(CHECKED_IMAGES, "checking", whole=True), CHECKED_IMAGES)
    before = job.agreed(divergence(q, module, chunks))
    if not before > RUINED:
        return q

    def deployable(scheme: Scheme) -> QuantizedModel:
        trial = job.start.prepare(q, scheme)
        check_deployable(trial, job.config.export)
        return trial

    scheme = job.agreed(widen(q, chunks, deployable))
    if scheme == q.scheme:
        return q
    job.display.say("A few tensors ruin the model, so it is calibrated again with more bits there.")
    wider = _calibrate(job, job.start.prepare(module, scheme))
    if job.agreed(divergence(wider, module, chunks)) <= (1 - WORTHWHILE / 100) * before:
        return wider
    job.display.say("That did not help, so the bits stay as they were.")
    return q
