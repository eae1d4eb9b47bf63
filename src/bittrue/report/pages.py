"""Writes each page as one file that needs no network and runs no script."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, TemplateError

from bittrue.errors import InputError
from bittrue.files import atomic
from bittrue.report import charts, figures, runs
from bittrue.report.runs import Run
from bittrue.report.units import operations, size

REPORT_FILE = "report.html"


def write_report(folders: Sequence[str | Path], out: Path) -> None:
    """The page of one run, or several runs side by side."""
    found = [Run.read(folder) for folder in folders]
    if len({run.name for run in found}) < len(found):
        found = [replace(run, name=str(path)) for run, path in zip(found, folders, strict=True)]
    try:
        if len(found) == 1:
            _write("run.html", out, run=found[0])
        else:
            _write("comparison.html", out, runs=found)
    except (TemplateError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        names = ", ".join(map(str, folders))
        raise InputError(f"The files in {names} are not as a run leaves them: {error}") from error


def write_analysis(analysis: dict[str, Any], out: Path) -> None:
    _write("analysis.html", out, analysis=analysis)


def _write(template: str, out: Path, **content: Any) -> None:
    environment = Environment(
        loader=PackageLoader("bittrue.report"),
        autoescape=True,
        finalize=charts.as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": size, "operations": operations}
    environment.globals |= {
        "figures": figures,
        "histogram": charts.histogram,
        **{each.__name__: each for each in (runs.interval, runs.bits_label, runs.stages_of)},
    }
    page = environment.get_template(template).render(content)
    with atomic(out) as scratch:
        scratch.write_text(page, encoding="utf-8")
