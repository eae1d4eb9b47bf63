import json
import subprocess
import sys
from pathlib import Path

import pytest

STEP = Path(__file__).parents[1] / "benchmarks" / "step.py"


@pytest.mark.heavy
def test_step_benchmark_reports_every_tool(tmp_path: Path) -> None:
    model, figures = "timm/test_resnet", tmp_path / "figures.json"
    options = "--batch-size 2 --image-size 64 --steps 1 --flat 2 --tools float bittrue torchao"
    command = [sys.executable, STEP, model, *options.split(), "--json", figures]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    results = json.loads(figures.read_text())
    table = results["models"][model]
    assert {*table, *results["absent"]} == {"float", "bittrue", "torchao"}
    for tool, row in table.items():
        assert "error" not in row, row
        for ratio in ("step_vs_float", "kept_vs_float", "peak_vs_float"):
            assert results["geometric_mean"][tool][ratio] == pytest.approx(row[ratio])
    assert ("step_vs_peer" in table["bittrue"]) == ("torchao" in table)
    assert results["flat"][model].keys() == {"time", "memory"}
    assert all(each in run.stdout for each in (model, "Geometric mean", "bittrue", "torchao"))
