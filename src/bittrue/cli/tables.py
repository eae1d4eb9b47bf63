"""Results as plain text, which reads the same in a terminal, a log and a pipe."""

from collections.abc import Sequence
from typing import Any

STAGES = ("start", "float", "calibrated", "trained", "deployed")
SHOWN_NAMES = 5


def table(rows: Sequence[Sequence[str]]) -> str:
    """Names to the left and figures to the right. A column with no figures is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return "\n".join("   ".join(row).rstrip() for row in zip(*padded, strict=True))


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def run_table(summary: dict[str, Any], verdict: str) -> str:
    title = "{bits} for {target}, on {images} {split} images".format(**summary)
    lines = ["", title, "", table(_stage_rows(summary)), "", verdict, *summary["notes"]]
    lines += damage(summary["damaged"])
    if summary["verify"]["integer_ops"] and summary["float_layers"]:
        lines.append(f"In float: {_some(summary['float_layers'])}.")
    if "constraint_failure" in summary:
        ideal, score = size(summary["deployed"]["ideal_bytes"]), summary["constraint_failure"]
        lines.append(f"Ideal size {ideal}. Constraint-failure score {score:.3g}.")
    if not summary["finished"]:
        lines.append(f"Training is paused. Continue with: bittrue train --resume {summary['out']}")
    lines.append(f"Wrote {', '.join(summary['deployed']['files'])} in {summary['out']}.")
    return "\n".join(lines)


def _stage_rows(summary: dict[str, Any]) -> list[list[str]]:
    deployed = summary["deployed"]
    float_ms, deployed_ms = deployed["float_ms"], deployed["deployed_ms"]
    costs = {
        "float": [size(deployed["float_bytes"]), f"{float_ms:.2f} ms", "", ""],
        "deployed": [
            size(deployed["bytes"]),
            f"{deployed_ms:.2f} ms",
            f"{float_ms / deployed_ms:.1f}x",
            str(summary["verify"]["mismatches"]),
        ],
    }
    rows = [["", "top-1", "top-5", "same as float", "size", "latency", "speed", "mismatches"]]
    # A float run's trained model is its float model.
    repeated = "trained" if summary["bits"] == "float" and "float" in summary else None
    for stage in STAGES:
        if stage in summary and stage != repeated:
            shares = [summary[stage].get(name) for name in ("top1", "top5", "agreement")]
            cells = ["" if share is None else f"{share:.2f}" for share in shares]
            rows.append([stage, *cells, *costs.get(stage, [""] * 4)])
    return rows


def score_line(figures: dict[str, Any]) -> str:
    line = "{images} images  top-1 {top1:.2f}  top-5 {top5:.2f}  loss {loss:.4f}".format(**figures)
    return "\n".join([line, *damage(figures["damaged"])])


def prediction_lines(results: Sequence[dict[str, Any]]) -> str:
    lines = []
    for result in results:
        lines.append(result["image"])
        for guess in result["predictions"]:
            also = f" ({guess['class']})" if guess["class"] != guess["name"] else ""
            lines.append(f"  {guess['score']:6.1%}  {guess['name']}{also}")
    return "\n".join(lines)


def layer_table(layers: Sequence[dict[str, Any]]) -> str:
    rows = [
        (each["name"], str(each["values"]), str(each["mismatches"]), f"{each['largest_gap']:.3g}")
        for each in layers
    ]
    return table([("layer", "values", "mismatches", "largest gap in steps"), *rows])


def damage(damaged: dict[str, str]) -> list[str]:
    return [f"Skipped {len(damaged)} damaged images: {_some(list(damaged))}."] if damaged else []


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - SHOWN_NAMES} more" if len(names) > SHOWN_NAMES else ""
    return ", ".join(names[:SHOWN_NAMES]) + more
