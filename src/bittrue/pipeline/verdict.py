"""Whether a run is good, and if not, which layers are at fault and what to try."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from shlex import quote
from typing import Any

from bittrue.calibration.faults import Fault, find_faults
from bittrue.calibration.fisher import first_images
from bittrue.calibration.rescue import remedy
from bittrue.graph.model import QuantizedModel
from bittrue.pipeline.job import Job

# A model has collapsed when it loses this share of float's right answers or, without labels,
# changes this share of all its answers; and on more than a few images, which may be bad luck.
COLLAPSE = {"top1": 1 / 5, "agreement": 1 / 3}
FEW_IMAGES = 4
MEASURES = {"top1": "top-1", "agreement": "agreement with float"}
INSPECTED_IMAGES, NAMED_FAULTS = 32, 5


@dataclass(frozen=True)
class Loss:
    """Of the exported file against the float model."""

    measure: str
    before: float
    after: float
    images: int

    @staticmethod
    def of(summary: dict[str, Any]) -> "Loss | None":
        if "float" not in summary:
            return None
        measure = "top1" if "top1" in summary["float"] else "agreement"
        before, after = (summary[stage][measure] for stage in ("float", "deployed"))
        return Loss(measure, before, after, summary["images"])

    @property
    def points(self) -> float:
        return round(self.before - self.after, 6)

    @property
    def is_collapse(self) -> bool:
        images_lost = round(self.points * self.images / 100)
        return self.points > COLLAPSE[self.measure] * self.before and images_lost > FEW_IMAGES

    def __str__(self) -> str:
        if not self.points:
            return f"keeps {self.after:.2f}% {MEASURES[self.measure]}, with nothing lost"
        change = f"{'loses' if self.points > 0 else 'gains'} {abs(self.points):.2f} points of"
        return f"{change} {MEASURES[self.measure]} ({self.before:.2f} to {self.after:.2f})"


def judge(job: Job, q: QuantizedModel, summary: dict[str, Any]) -> dict[str, Any]:
    loss, most = Loss.of(summary), job.config.verdict.max_drop
    collapsed = bool(loss and job.has_accuracy and loss.is_collapse)
    too_lossy = collapsed if most is None or loss is None else loss.points > most
    faults = []
    if collapsed or too_lossy:
        batches = job.sample(INSPECTED_IMAGES, "finding faults", whole=True)
        faults = find_faults(q, first_images(q, batches, INSPECTED_IMAGES))[:NAMED_FAULTS]
        faults = faults[:1] + [each for each in faults[1:] if each.share >= 1]
    verified = summary["verify"]["ok"]
    return {
        "ok": verified and not too_lossy,
        "drop": loss and loss.points,
        "collapsed": collapsed,
        "text": _sentence(loss, most, verified, collapsed, too_lossy),
        "faults": [asdict(fault) for fault in faults],
        "advice": _advice(job, q, faults) if faults else [],
    }


def _sentence(
    loss: Loss | None, most: float | None, verified: bool, collapsed: bool, too_lossy: bool
) -> str:
    if not verified:
        return "Failed: the exported file does not compute what the model does."
    if loss is None:
        return "The exported file is verified. There is no float score to compare it with."
    limit = "" if most is None else f", {'beyond' if too_lossy else 'within'} --max-drop {most:g}"
    if collapsed or too_lossy:
        return f"{'Collapsed' if collapsed else 'Failed'}: the exported file {loss}{limit}."
    return f"The exported file is verified, and {loss}{limit}."


def _advice(job: Job, q: QuantizedModel, faults: Sequence[Fault]) -> list[str]:
    config, narrowest = job.config, min(q.weight_bits or 16, q.activation_bits or 16)
    named = ", ".join(f"the {each.part} of {_module(each)} ({each.share:.0f}%)" for each in faults)
    trained = "quantized" in job.outcomes
    steps = {
        "--calibration full, with no step skipped": config.calibration.calibration != "full"
        or bool(config.calibration.calibration_skip),
        "bittrue train, which wins back much of what calibration loses": not trained,
        "more --epochs, or another --lr": trained,
        "ranges for each channel, without --per-tensor": q.scheme.per_tensor,
        f"more {'--budget' if config.precision.budget else '--bits'}": narrowest < 8,
    }
    lines = [f"Most at fault, by share of the damage: {named}."]
    if more := remedy(q, faults[0]):
        where = "there" if faults[0].layer in more else "in what reads the first"
        flags = " ".join(f"--layer-bits {quote(f'{name}={bits}')}" for name, bits in more.items())
        lines.append(f"Try more bits {where}: {flags}.")
    return [*lines, *(f"Try {step}." for step, applies in steps.items() if applies)]


def _module(fault: Fault) -> str:
    """A tensor that is rounded again for a narrower reader goes by its writer's name."""
    return fault.layer.removesuffix(f".a{fault.bits}") if fault.part == "output" else fault.layer
