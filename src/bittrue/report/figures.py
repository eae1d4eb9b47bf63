"""Which charts the pages have."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from bittrue.report.charts import Point, Series, chart
from bittrue.report.runs import Run, interval
from bittrue.training.history import PLACE

TITLES = {
    "loss": "Loss",
    "top1": "Top-1, %",
    "agreement": "Same answer as float, %",
    "lr": "Learning rate",
    "constraint_failure": "Constraint-failure score",
    "oscillating": "Oscillating weights, %",
    "frozen": "Frozen weights, %",
}
# Every other figure in the log gets a chart, whatever method wrote it.
UNDRAWN = (*PLACE, "images", "top5", "images_per_s", "compute_images_per_s")
TIMINGS = ("data_wait_s", "compute_s", "latency_")
LAYER_AXIS = "layer, in the order of computing"


def curves(records: Sequence[dict[str, Any]]) -> dict[str, list[Markup]]:
    """For each stage of training, a chart of each figure."""
    stages: dict[str, list[dict[str, Any]]] = {}
    for record in records:
        stages.setdefault(record["stage"], []).append(record)
    return {
        stage: [_curve(own, figure) for figure in _figures(own)] for stage, own in stages.items()
    }


def _figures(records: Sequence[dict[str, Any]]) -> list[str]:
    found = {key: value for record in records for key, value in record.items()}
    numbers = [key for key, value in found.items() if isinstance(value, int | float)]
    further = [key for key in numbers if key not in UNDRAWN and not key.startswith(TIMINGS)]
    return [key for key in dict.fromkeys([*TITLES, *further]) if key in numbers]


def _curve(records: Sequence[dict[str, Any]], figure: str) -> Markup:
    def points(kind: str) -> list[Point]:
        own = (each for each in records if each["kind"] == kind and each.get(figure) is not None)
        return [Point(each["step"], each[figure]) for each in own]

    training = max(points("train"), points("step"), key=len)
    series = [Series("training", training), Series("validation", points("val"))]
    return chart(TITLES.get(figure, figure.replace("_", " ").capitalize()), series, "step")


def noise_by_layer(layers: Sequence[dict[str, Any]]) -> Markup:
    def points(part: str) -> list[Point]:
        rows = ((number, row) for number, row in enumerate(layers, 1) if row[part])
        return [Point(number, row[part]["decibels"], row["name"]) for number, row in rows]

    series = [Series(part, points(part)) for part in ("weights", "output")]
    return chart("Signal over rounding noise, dB", series, LAYER_AXIS, wide=True)


def damage_by_layer(layers: Sequence[dict[str, Any]], key: str, title: str) -> Markup:
    def points(width: int) -> list[Point]:
        return [Point(number, row[key][width], row["name"]) for number, row in enumerate(layers, 1)]

    series = [Series(f"{width} bits", points(width)) for width in layers[0][key]]
    return chart(title, series, LAYER_AXIS, wide=True, log=True)


def accuracy_against_size(runs: Sequence[Run], measure: str) -> Markup:
    def point(run: Run, stage: str, size: str, label: str) -> Point:
        share, megabytes = run.summary[stage][measure], run.summary["deployed"][size] / 1e6
        return Point(megabytes, share, label, interval(share, run.summary["images"]))

    runs = [run for run in runs if run.measure == measure]
    deployed = [point(run, "deployed", "bytes", run.name) for run in runs]
    floats = (point(run, "float", "float_bytes", "float") for run in runs if "float" in run.summary)
    # Runs from one float model share its point, though their graphs differ by some bytes.
    distinct = {(f"{each.x:.2g}", each.y): each for each in floats}
    series = [Series("exported", deployed, False), Series("float", [*distinct.values()], False)]
    return chart(f"{TITLES[measure]}, against size", series, "MB", wide=True)
