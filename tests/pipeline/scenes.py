"""A small photo set, a user's model for it, and ways to run commands on them."""

import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from bittrue.cli.main import main
from bittrue.graph.checkpoint import float_state_dict

COLOURS = {"blue": (70, 70, 170), "green": (70, 170, 70), "red": (170, 70, 70)}
MODEL = """
from torch import nn

def net(dropout=0.1):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(),
        nn.Conv2d(8, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(8, 3),
    )

def steady():
    return net(dropout=0.0)
"""
PATIENCE_S = 300


def write_photos(folder: Path, each: int, colours: dict = COLOURS, seed: int = 0) -> Path:
    noise = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels = noise.normal(colour, 30, (16, 16, 3)) + noise.normal(0, 12, 3)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                folder / name / f"{index}.png"
            )
    return folder


@dataclass(frozen=True)
class Said:
    code: int
    out: str
    err: str


def command(*words) -> Said:
    """Runs `bittrue` in this process."""
    out, err = StringIO(), StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = main([str(word) for word in words])
    return Said(code, out.getvalue(), err.getvalue())


def answer(*words):
    """What a command that must succeed prints with --json."""
    said = command(*words, "--json")
    assert said.code == 0, said.err
    return json.loads(said.out)


def refusal(*words) -> str:
    """The message of a command that must refuse its input."""
    said = command(*words)
    assert (said.code, said.out) == (2, ""), said.err
    return said.err


def python(*words, **environment) -> subprocess.Popen:
    """Starts Python in a process of its own, on one thread so that sums have one order."""
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process: subprocess.Popen) -> Said:
    try:
        out, err = process.communicate(timeout=PATIENCE_S)
    finally:
        process.kill()
    return Said(process.returncode, out, err)


def output(process: subprocess.Popen) -> str:
    said = finish(process)
    assert said.code == 0, said.err
    return said.out


def wait_until(condition, process: subprocess.Popen) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(f"The moment never came:\n{finish(process).err}")
        time.sleep(0.002)


def records(run: Path, stage: str | None = None, kind: str | None = None) -> list[dict]:
    file = run / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    found = [json.loads(line) for line in lines]
    return [r for r in found if stage in (None, r["stage"]) and kind in (None, r["kind"])]


def weights(run: Path, name: str = "last") -> dict:
    return load_file(run / f"{name}.safetensors")


@dataclass(frozen=True)
class Scene:
    folder: Path

    @property
    def photos(self) -> Path:
        """60 training and 15 validation photos of three colours."""
        return self.folder / "photos"

    @property
    def other_photos(self) -> Path:
        """Two classes that the model does not know, with no split."""
        return self.folder / "other"

    @property
    def float_run(self) -> Path:
        return self.folder / "float"

    def untrained(self, name: str = "net") -> list:
        return ["-a", f"{self.folder / 'model.py'}:{name}", "--image-size", 16]

    def trained(self, name: str = "net") -> list:
        return [*self.untrained(name), "--pretrained", self.folder / "weights.safetensors"]


@pytest.fixture(scope="session")
def scene(tmp_path_factory) -> Scene:
    scene = Scene(tmp_path_factory.mktemp("scene"))
    (scene.folder / "model.py").write_text(MODEL)
    write_photos(scene.photos / "train", 20)
    write_photos(scene.photos / "val", 5, seed=1)
    write_photos(scene.other_photos, 30, {"cyan": (70, 170, 170), "rust": (170, 90, 40)})
    recipe = ["--bits", "float", "--epochs", 4, "-b", 10]
    answer("train", scene.photos, *scene.untrained(), *recipe, "--out", scene.float_run)
    state = float_state_dict(scene.float_run / "best.safetensors")
    save_file({k: v.contiguous() for k, v in state.items()}, scene.folder / "weights.safetensors")
    return scene
