"""Runs that are really killed, in processes of their own."""

import json
import random
import signal

import pytest
from pipeline.scenes import finish, output, python, records, wait_until, weights
from training.toys import assert_identical

pytestmark = pytest.mark.heavy

# New classes, so that there is every stage; and every source of randomness and state.
RECIPE = (
    "--bits w4a4 --bn-fold live --float-epochs 3 --epochs 6 -b 4 --optimizer-batch-size 8 "
    "--mixup 0.2 --ema 0.9 --print-freq 1 --checkpoint-minutes 0 --json"
)


def start(scene, out):
    return python(
        "-m", "bittrue", "train", scene.other_photos, *scene.trained(), *RECIPE.split(), "-o", out
    )


def resume(out):
    return python("-m", "bittrue", "train", "--resume", out, "--json")


@pytest.fixture(scope="module")
def whole(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("killed") / "whole"
    output(start(scene, out))
    return out


def assert_same_run(run, whole):
    for name in ("last", "best", "float"):
        assert_identical(weights(run, name), weights(whole, name))
    assert (run / "model.onnx").read_bytes() == (whole / "model.onnx").read_bytes()
    steps = [
        [(r["stage"], r["step"], r["loss"]) for r in records(each, kind="step")]
        for each in (run, whole)
    ]
    assert steps[0] == steps[1]
    assert not list(run.rglob("*.partial"))


def test_sigkill_in_every_stage(scene, whole, tmp_path):
    run, chance = tmp_path / "run", random.Random(0)

    def logged(stage, count):
        return lambda: len(records(run, stage)) >= count

    moments = [
        (run / "config.yaml").exists,  # While the head is fitted.
        logged("float", chance.randint(2, 18)),
        (run / "float.safetensors").exists,  # While calibrating.
        logged("quantized", chance.randint(2, 20)),
        logged("quantized", chance.randint(25, 40)),
        (run / "model.onnx").exists,  # While verifying.
    ]
    process = start(scene, run)
    for moment in moments:
        wait_until(moment, process)
        process.kill()
        assert finish(process).code == -signal.SIGKILL
        process = resume(run)
    assert json.loads(output(process))["resumed_at_step"] == 36
    assert_same_run(run, whole)


def test_sigterm_saves_and_says_how_to_continue(scene, whole, tmp_path):
    run = tmp_path / "run"
    process = start(scene, run)
    wait_until(lambda: len(records(run, "quantized")) >= 3, process)
    process.terminate()
    said = finish(process)
    assert said.code == 1 and f"--resume {run}" in said.err and "Traceback" not in said.err
    stopped_at = records(run)[-1]["step"]
    summary = json.loads(output(resume(run)))
    assert (summary["resumed_in"], summary["resumed_at_step"]) == ("quantized", stopped_at)
    assert_same_run(run, whole)
