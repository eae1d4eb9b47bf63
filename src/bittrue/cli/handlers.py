"""One function for each command. Each imports its work late, once its settings have been read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.cli import tables
from bittrue.data.settings import DataSettings
from bittrue.deploy.settings import ExportSettings
from bittrue.errors import InputError
from bittrue.graph.scheme import Bits, Scheme
from bittrue.options import build
from bittrue.pipeline.config import Config, overridden, read_recipe, resumed
from bittrue.pipeline.requests import Exporting, Packing, Predicting, Reporting, Scoring
from bittrue.report.units import size
from bittrue.training.settings import Hardware

Given = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    data: Any
    """What --json prints."""
    text: str
    ok: bool = True


def train(given: Given, may_train: bool = True) -> Answer | None:
    recipe, folder = given.pop("recipe", None), given.pop("resume", None)
    settings = overridden(read_recipe(recipe) if recipe else {}, given)
    if folder:
        settings = resumed(folder, settings)
    Config.of(settings)  # A mistake is reported before the seconds that imports take.
    from bittrue.pipeline.run import run

    result = run(settings, may_train=may_train, resume=bool(folder))
    if result is None:
        return None
    text = tables.run_table(result.summary, str(result.verification), result.has_report)
    return Answer(result.summary, text, result.summary["verdict"]["ok"])


def calibrate(given: Given) -> Answer | None:
    return train(given, may_train=False)


def demo(given: Given) -> Answer | None:
    if Bits.parse(build(Scheme, given).bits).weights is None:
        raise InputError("The demo is about quantization: choose bits such as w8a8 or w4a4.")
    from bittrue.pipeline.demo import demo_settings

    return train(demo_settings(given))


def evaluate(given: Given) -> Answer | None:
    settings = build(Scoring, given), build(DataSettings, given), build(Hardware, given)
    from bittrue.pipeline.inference import evaluate_saved

    figures = evaluate_saved(given["model"], given["data"], *settings)
    return Answer(figures, tables.score_line(figures)) if figures else None


def predict(given: Given) -> Answer:
    settings = build(Predicting, given), build(Scoring, given)
    from bittrue.pipeline import inference

    results = inference.predict(given["model"], given["image"], *settings)
    return Answer(results, tables.prediction_lines(results))


def export(given: Given) -> Answer:
    settings = build(Exporting, given), build(ExportSettings, given)
    from bittrue.pipeline.inference import export_saved

    files, verification = export_saved(given["checkpoint"], *settings)
    lines = [f"Wrote {file} ({size(file.stat().st_size)})." for file in files]
    lines += [str(verification), "Those images were noise; `bittrue verify` uses your own."]
    data = {"files": list(map(str, files)), "verify": verification.summary()}
    return Answer(data, "\n".join(lines), verification.ok)


def verify(given: Given) -> Answer:
    settings = build(Scoring, given), build(DataSettings, given)
    from bittrue.pipeline.inference import verify_saved

    verification = verify_saved(given["checkpoint"], given["file"], given["data"], *settings)
    layers = [vars(layer) for layer in verification.layers]
    text = f"{tables.layer_table(layers)}\n\n{verification}"
    return Answer(verification.summary() | {"layers": layers}, text, verification.ok)


def analyze(given: Given) -> Answer:
    Config.of(given)
    from bittrue.pipeline.analysis import analyze_data

    analysis = analyze_data(given)
    return Answer(analysis, tables.analysis_tables(analysis))


def report(given: Given) -> Answer:
    folders, chosen = given["run"], build(Reporting, given).out
    from bittrue.report.pages import REPORT_FILE, write_report

    usual = Path(folders[0], REPORT_FILE) if len(folders) == 1 else Path("comparison.html")
    out = Path(chosen or usual).expanduser()
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out names the page, so it must end in .html: {chosen!r}.")
    write_report(folders, out)
    return Answer({"path": str(out)}, f"Wrote {out}.")


def pack(given: Given) -> Answer:
    packing, loading = build(Packing, given), build(DataSettings, given)
    out = Path(packing.out or f"{Path(given['data']).absolute().stem}.pack").expanduser()
    from bittrue.data import pack as packs
    from bittrue.training.display import Display

    with Display().counting("packing") as progress:
        done = packs.pack(
            given["data"], out, size=packing.size, workers=loading.workers, progress=progress
        )
    lines = [f"Packed {done.images} images into {done.path} ({size(done.bytes)})."]
    lines += tables.damage(done.damaged)
    return Answer(vars(done) | {"path": str(done.path)}, "\n".join(lines))


HANDLERS: dict[str, Callable[[Given], Answer | None]] = {
    "demo": demo,
    "train": train,
    "calibrate": calibrate,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "verify": verify,
    "analyze": analyze,
    "report": report,
    "pack": pack,
}
