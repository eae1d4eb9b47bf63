import re
from pathlib import Path

import pytest
from pipeline.scenes import output, python

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.heavy
@pytest.mark.parametrize("words", [["plain_loop.py"], ["lightning_module.py", 2]])
def test_example(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    printed = output(python(EXAMPLES / words[0], *words[1:]))
    assert float(re.search(r"top-1 ([\d.]+)", printed)[1]) > 95
    assert "Verified" in printed
