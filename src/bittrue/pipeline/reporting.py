"""A run's report, which comes last and whose failure costs nothing else."""

import logging
from typing import Any

import numpy as np
import torch

from bittrue.calibration.fisher import first_images
from bittrue.graph.model import QuantizedModel
from bittrue.pipeline.classes import imagenet_classes
from bittrue.pipeline.job import Job
from bittrue.report.answers import Answers
from bittrue.report.pages import REPORT_FILE, write_report
from bittrue.report.runs import DETAILS_FILE, write_details
from bittrue.report.snippet import snippet
from bittrue.report.tensors import images_to_inspect, inspect_layers
from bittrue.training.scores import Score

log = logging.getLogger(__name__)


def report_run(job: Job, q: QuantizedModel, deployed: Score, file: str) -> bool:
    """Whether the page was written."""
    folder = job.folder.path
    try:
        # Those from before a resume describe another model.
        for name in (DETAILS_FILE, REPORT_FILE):
            (folder / name).unlink(missing_ok=True)
        details = {"layers": _layers(job, q), "changes": _changes(job, deployed)}
        write_details(folder, details | {"snippet": snippet(q, file)})
        write_report([folder], folder / REPORT_FILE)
    except Exception as error:
        log.warning("The report could not be drawn (%r). All else is in %s.", error, folder)
        return False
    return True


def _layers(job: Job, q: QuantizedModel) -> list[dict[str, Any]]:
    if not any(q.quantizers()):
        return []
    count = images_to_inspect(q)
    chunks = first_images(q, job.sample(count, "reporting", whole=True), count)
    return inspect_layers(q, torch.cat(chunks))


def _changes(job: Job, deployed: Score) -> dict[str, Any] | None:
    if job.scoring.reference is None or deployed.answers is None:
        return None
    classes = job.start.classes or [str(index) for index in range(job.start.outputs)]
    readable = imagenet_classes(classes)
    return Answers(
        job.scored_images.take(np.concatenate(job.scored_order)),
        [readable.get(name, name) for name in classes],
        job.scoring.reference.numpy(),
        deployed.answers.numpy(),
    ).changes()
