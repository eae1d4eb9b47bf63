"""Results as plain text, which reads the same in a terminal, a log and a pipe."""

from collections.abc import Sequence
from typing import Any

from bittrue.report.runs import bits_label, stages_of
from bittrue.report.units import operations, size

SHOWN_NAMES = 5
SHOWN_WIDTHS = (2, 3, 4, 8)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Names to the left and figures to the right. A column with no figures is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return "\n".join("   ".join(row).rstrip() for row in zip(*padded, strict=True))


def run_table(summary: dict[str, Any], verification: str, has_report: bool) -> str:
    title = bits_label(summary) + " for {target}, on {images} {split} images".format(**summary)
    lines = ["", title, "", table(_stage_rows(summary)), "", verification]
    if summary["verify"]["integer_ops"]:
        share = summary["integer_share"]
        lines.append(f"{share:.1f}% of multiply-accumulates are on integer kernels.")
    if wider := [f"{name} ({bits})" for name, bits in summary["widened"].items()]:
        lines.append(f"These would have ruined the model, and got more bits: {', '.join(wider)}.")
    lines += summary["notes"]
    lines += damage(summary["damaged"])
    if summary["verify"]["integer_ops"] and summary["float_layers"]:
        lines.append(f"In float: {_some(summary['float_layers'])}.")
    if "constraint_failure" in summary:
        ideal, score = size(summary["deployed"]["ideal_bytes"]), summary["constraint_failure"]
        lines.append(f"Ideal size {ideal}. Constraint-failure score {score:.3g}.")
    if not summary["finished"]:
        lines.append(f"Training is paused. Continue with: bittrue train --resume {summary['out']}")
    files = [*summary["deployed"]["files"], *["report.html"] * has_report]
    lines.append(f"Wrote {', '.join(files)} in {summary['out']}.")
    return "\n".join([*lines, "", summary["verdict"]["text"], *summary["verdict"]["advice"]])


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
    for stage in stages_of(summary):
        shares = [summary[stage].get(name) for name in ("top1", "top5", "agreement")]
        cells = ["" if share is None else f"{share:.2f}" for share in shares]
        rows.append([stage, *cells, *costs.get(stage, [""] * 4)])
    return rows


def analysis_tables(analysis: dict[str, Any]) -> str:
    estimates = [each for each in (analysis["uniform"], analysis["mixed"]) if each]
    totals = [("", "weights, packed", "as ONNX stores them", "bit operations", "damage")]
    for each in estimates:
        sizes = size(each["packed_bytes"]), size(each["stored_bytes"])
        work = operations(each["bit_operations"])
        totals.append((each["name"], sizes[0], sizes[1], work, f"{each['damage']:.3g}"))
    recipe = ", and bits.yaml for --recipe," * bool(analysis["mixed"])
    paragraphs = [
        "Damage: the divergence from float's answers, in nats, if a layer's weights (w) or its "
        "input (a) alone were rounded.",
        table(_sensitivity_rows(analysis["layers"], estimates[-1]["bits"])),
        table(totals),
        "ONNX stores 3-bit weights in 4 bits, and 5 to 7 in 8.\n"
        f"Wrote the plots in analysis.html{recipe} in {analysis['out']}.",
    ]
    return "\n\n".join(paragraphs)


def _sensitivity_rows(layers: Sequence[dict[str, Any]], bits: dict[str, str]) -> list[list[str]]:
    parts = {"w": "weight_damage", "a": "input_damage"}
    columns = [(x, n) for x, key in parts.items() for n in layers[0][key] if n in SHOWN_WIDTHS]
    rows = [["layer", "weights", *(f"{letter}{width}" for letter, width in columns), "bits"]]
    for layer in layers:
        damages = (f"{layer[parts[letter]][width]:.1e}" for letter, width in columns)
        rows.append([layer["name"], str(layer["weights"]), *damages, bits[layer["name"]]])
    return rows


def score_line(figures: dict[str, Any]) -> str:
    line = "{images} images  top-1 {top1:.2f}  top-5 {top5:.2f}  loss {loss:.4f}".format(**figures)
    return "\n".join([line, *damage(figures["damaged"])])


def prediction_lines(results: Sequence[dict[str, Any]]) -> str:
    lines = []
    for result in results:
        lines.append(result["image"])
        if "damaged" in result:
            lines.append(f"  Skipped as damaged: {result['damaged']}.")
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
