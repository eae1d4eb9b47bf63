"""A whole run: from the settings to a verified file and its summary."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from torch import Tensor

from bittrue.calibration.costs import integer_share
from bittrue.deploy.export import check_deployable, export, file_name
from bittrue.deploy.latency import latency
from bittrue.deploy.verify import Verification, verify
from bittrue.errors import InputError
from bittrue.graph.model import QuantizedModel
from bittrue.graph.size import ideal_bytes
from bittrue.methods.constraint import constraint_failure, level_layers
from bittrue.pipeline.config import Config
from bittrue.pipeline.folder import RunFolder, claim, require_free, require_resumable
from bittrue.pipeline.job import Job
from bittrue.pipeline.methods import check_methods
from bittrue.pipeline.plan import check_start, make_plan
from bittrue.pipeline.precision import settle_budget, widened
from bittrue.pipeline.reporting import report_run
from bittrue.pipeline.stages import Stages
from bittrue.pipeline.start import open_start
from bittrue.pipeline.teacher import open_teacher
from bittrue.pipeline.verdict import judge
from bittrue.training.cluster import Cluster
from bittrue.training.history import check_tensorboard
from bittrue.training.scores import Score, Scorer
from bittrue.training.signals import Interrupted

SUMMARY_VERSION = 1


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    """As in `summary.json`."""
    verification: Verification
    has_report: bool


def run(
    settings: Mapping[str, Any], *, may_train: bool = True, resume: bool = False
) -> Result | None:
    """Does a run from flat `settings`. Of several processes, only the main one gets the result."""
    began = perf_counter()
    config = Config.of(settings if may_train else {**settings, "epochs": 0, "float_epochs": None})
    # Whatever can be refused is refused before other processes start and a folder is made.
    if not resume:
        require_free(config.run.out)
    if config.logging.tensorboard:
        check_tensorboard()
    start = open_start(config, settings.keys())
    if resume:
        require_resumable(config, "float" if start.bits is None else "quantized")
    check_start(config, start, may_train)
    prepared = start.saved or start.prepare(start.module, start.scheme)
    check_deployable(prepared, config.export)
    check_methods(config.methods, prepared)
    settle_budget(config, start, prepared)
    teacher = open_teacher(config, start)

    cluster = Cluster(config.hardware)
    plan = make_plan(config, start, cluster.world_size)
    folder = _open_folder(plan.config, cluster, resume)
    job = Job(plan.config, start, cluster, folder)
    job.display.say(_opening(job))
    stages = Stages(job, plan, teacher)
    try:
        with cluster.running():
            q = stages.run(prepared)
            damaged = {
                name: why for each in cluster.gather(job.damaged()) for name, why in each.items()
            }
    except InputError:
        if not resume:
            folder.release()
        raise
    except Interrupted as stop:
        if not cluster.is_main:
            return None  # A failing exit would have the main process killed while it saves.
        raise Interrupted(f"{stop} Continue with: bittrue train --resume {folder.path}") from None
    return _finish(job, q, stages.scores, damaged, resume, began) if cluster.is_main else None


def _finish(
    job: Job,
    q: QuantizedModel,
    scores: dict[str, Score],
    damaged: dict[str, str],
    resume: bool,
    began: float,
) -> Result:
    """What the main process does alone."""
    job.folder.save(q, "best")
    verification, deployed = _deploy(job, q, scores)
    summary = _summary(job, q, scores, resume)
    summary["deployed"] |= deployed
    summary["verify"] = verification.summary()
    summary["verdict"] = judge(job, q, summary)
    summary["damaged"] = damaged | job.damaged()
    summary["seconds"] = round(perf_counter() - began, 1)
    job.folder.write_summary(summary)
    has_report = report_run(job, q, scores["deployed"], deployed["files"][0])
    return Result(summary, verification, has_report)


def _open_folder(config: Config, cluster: Cluster, resume: bool) -> RunFolder:
    path = config.run.out if resume or not cluster.is_main else str(claim(config))
    folder = RunFolder(Path(str(cluster.gather(path)[0])), config.saving, cluster.is_main)
    folder.sweep()
    return folder


def _opening(job: Job) -> str:
    sizes = [f"{len(images)} {name}" for name, images in vars(job.start.splits).items() if images]
    where = f"{job.cluster.world_size} x {job.cluster.device.type}"
    return f"{job.folder.path}: {', '.join(sizes)} images, {job.start.outputs} classes, on {where}."


def _deploy(
    job: Job, q: QuantizedModel, scores: dict[str, Score]
) -> tuple[Verification, dict[str, Any]]:
    """Exports and verifies. The same pass scores the file and, if it is still unscored, `q`."""
    job.display.say("Exporting and verifying.")
    files = export(q, job.folder.path / file_name(q), **asdict(job.config.export))
    ours, theirs = Scorer(job.scoring.reference), Scorer(job.scoring.reference)
    latest: list[Tensor] = []

    def score_both(deployed_logits: Tensor, batch: Any) -> None:
        theirs.add(deployed_logits, batch)
        ours.add(latest.pop(), batch)

    with q.register_forward_hook(lambda _, __, logits: latest.append(logits)):
        verification = verify(q, files[0], job.all_scored_batches("verifying"), score_both)
    if job.config.training.epochs:
        scores.setdefault("trained", ours.score())
    scores["deployed"] = theirs.score()
    return verification, {
        "files": [file.name for file in files],
        "bytes": files[0].stat().st_size,
        "ideal_bytes": ideal_bytes(q),
        **latency(q, files[0]),
    }


def _summary(job: Job, q: QuantizedModel, scores: dict[str, Score], resume: bool) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "version": SUMMARY_VERSION,
        "out": str(job.folder.path),
        "target": q.scheme.target,
        "bits": q.scheme.bits,
        "budget": job.config.precision.budget,
        "layer_bits": q.scheme.layer_bits,
        "widened": widened(job, q),
        "classes": job.start.outputs,
        "split": job.split,
        "images": scores["deployed"].images,
        **{stage: score.figures() for stage, score in scores.items()},
        "finished": all(outcome.finished for outcome in job.outcomes.values()),
        "float_layers": q.float_operators(),
        "integer_share": integer_share(q),
        "notes": [*job.notes, *q.notes],
    }
    if job.outcomes and "trained" in summary:
        summary["trained"]["epoch"] = list(job.outcomes.values())[-1].best_epoch
    if level_layers(q):
        summary["constraint_failure"] = constraint_failure(q)
    if resume:
        summary["resumed_at_step"] = 0
    for stage, outcome in job.outcomes.items():
        if outcome.resumed_at_step is not None:
            summary |= {"resumed_at_step": outcome.resumed_at_step, "resumed_in": stage}
    return summary
