"""What a run's folder holds for its report, so that drawing needs neither model nor photos."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.errors import InputError
from bittrue.files import atomic

VERSION = 1
DETAILS_FILE = "report.json"
STAGES = ("start", "float", "calibrated", "trained", "deployed")
Z_95 = 1.96


def write_details(folder: Path, details: dict[str, Any]) -> None:
    with atomic(folder / DETAILS_FILE) as scratch:
        scratch.write_text(json.dumps({"version": VERSION, **details}), encoding="utf-8")


def interval(percent: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share of `images`, in percent."""
    share, prior = percent / 100, Z_95**2 / images
    reach = math.sqrt(prior * share * (1 - share) + prior**2 / 4)
    low, high = ((share + prior / 2 + side * reach) / (1 + prior) for side in (-1, 1))
    return 100 * max(low, 0), 100 * min(high, 1)


def bits_label(summary: dict[str, Any]) -> str:
    if summary["budget"]:
        return f"budget {summary['budget']}"
    return summary["bits"] + " (mixed)" * bool(summary["layer_bits"])


def stages_of(summary: dict[str, Any]) -> list[str]:
    # A float run's trained model is its float model.
    repeated = "trained" if summary["bits"] == "float" and "float" in summary else None
    return [stage for stage in STAGES if stage in summary and stage != repeated]


@dataclass(frozen=True)
class Run:
    name: str
    summary: dict[str, Any]
    records: list[dict[str, Any]]
    details: dict[str, Any]
    """Empty if the run could not write them."""

    @staticmethod
    def read(folder: str | Path) -> "Run":
        path = Path(folder).expanduser()
        if not (path / "summary.json").is_file():
            raise InputError(f"{str(folder)!r} is not a finished run: it has no summary.json.")
        (summary,) = _read(path / "summary.json") or [{}]
        (details,) = _read(path / DETAILS_FILE) or [{}]
        return Run(path.resolve().name, summary, _read(path / "metrics.jsonl"), details)

    @property
    def measure(self) -> str | None:
        """The figure that the run is judged by."""
        return next((key for key in ("top1", "agreement") if key in self.summary["deployed"]), None)

    @property
    def drop_margin(self) -> float | None:
        """Of the points lost, at 95%. Both models saw the same images, so only changes count."""
        if not (changes := self.details.get("changes")):
            return None
        lost, gained, images = changes["lost"], changes["gained"], self.summary["images"]
        # One image more, so that a run with no change does not look certain.
        return 100 * Z_95 * math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / images) / images


def _read(file: Path) -> list[dict[str, Any]]:
    if not file.exists():
        return []
    try:
        text = file.read_text(encoding="utf-8")
        # What follows the last line break of a log was cut off by a crash.
        parts = text.split("\n")[:-1] if file.suffix == ".jsonl" else [text]
        found = [json.loads(part) for part in parts]
        is_newer = any(each["version"] > VERSION for each in found)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file} is damaged, or was not written by bittrue.") from error
    if is_newer:
        raise InputError(f"{file} was written by a newer bittrue. Upgrade to read it.")
    return found
