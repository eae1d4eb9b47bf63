"""Ten times the images must cost no more than ten times the work, and hardly more memory."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc")]

SIDE, FEW = 96, 300
# Calls of Python functions stand for the work, because they don't depend on the machine's load.
COUNTED = """
import re, sys
from bittrue.cli.main import main
import bittrue.pipeline.run, bittrue.pipeline.inference
calls = 0
def count(frame, event, argument):
    global calls
    calls += "/bittrue/" in frame.f_code.co_filename
sys.settrace(count)
assert main(sys.argv[1:]) == 0
print(calls, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_photos(folder, count):
    noise = np.random.default_rng(0)
    for index in range(count):
        file = folder / "abc"[index % 3] / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise.integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(file)


def cost(folder, *words):
    """Calls, and bytes at the peak."""
    command = [sys.executable, "-c", COUNTED, *map(str, words), "--workers", "0"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    calls, kib = done.stdout.splitlines()[-1].split()
    return int(calls), 1024 * int(kib)


def test_train_eval_verify_and_pack(scene, tmp_path):
    model = ["-a", f"{scene.folder / 'model.py'}:net", "--pretrained", "none", "--image-size", SIDE]
    commands = {
        "train": ["photos", *model, "--epochs", 1, "--cache-mb", 0, "--out", "run"],
        "eval": ["run", "photos"],
        "verify": ["run", "run/model.onnx", "photos"],
        "pack": ["photos"],
    }
    for name, count in (("warm", 64), ("few", FEW), ("many", 10 * FEW)):
        write_photos(tmp_path / name / "photos", count)
    cost(tmp_path / "warm", "train", *commands["train"])  # Fills the cache of compiled kernels.
    for name, words in commands.items():
        few, many = (cost(tmp_path / size, name, *words) for size in ("few", "many"))
        assert few[0] < many[0] <= 10 * few[0], name
        # Holding on to the added images, even as bytes, would take twice this.
        assert many[1] - few[1] < 9 * FEW * SIDE**2 * 3 / 2, name
