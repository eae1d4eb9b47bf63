"""Real processes on this machine, talking over Gloo."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest
import torch
from pipeline.scenes import finish, output, python, records, wait_until, weights

pytestmark = pytest.mark.heavy

# SGD, because Adam turns rounding in a gradient near zero into a whole step.
RECIPE = "--optimizer sgd --lr 1e-3 --epochs 2 --optimizer-batch-size 12 -p 1 --json"
TORCHRUN = ["-m", "torch.distributed.run"]


def train(scene, out, *flags):
    return [
        "-m",
        "bittrue",
        "train",
        scene.photos,
        *scene.trained("steady"),
        *RECIPE.split(),
        *flags,
        "-o",
        out,
    ]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def alone(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("distributed") / "alone"
    output(python(*train(scene, out)))
    return out


def assert_matches(run, alone, printed):
    summary = json.loads(printed)  # Fails if more than one process printed.
    assert summary["images"] == 15 and summary["verify"]["ok"]
    assert summary["deployed"]["agreement"] == 100
    for name in ("calibrated", "last"):
        torch.testing.assert_close(weights(run, name), weights(alone, name))
    assert [r["images"] for r in records(run, kind="step")] == [12] * 10
    start, end = weights(alone, "calibrated"), weights(alone)
    assert max(float((end[key] - start[key]).abs().max()) for key in end if "weight" in key) > 1e-4


def test_two_devices_match_one(scene, alone, tmp_path):
    printed = output(python(*train(scene, tmp_path / "run", "--devices", 2, "-b", 3)))
    assert_matches(tmp_path / "run", alone, printed)


def test_two_torchrun_nodes_match_one(scene, alone, tmp_path):
    job = [*TORCHRUN, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    nodes = [python(*job, "--node-rank", rank, *train(scene, tmp_path / "run")) for rank in (0, 1)]
    assert_matches(tmp_path / "run", alone, "".join(map(output, nodes)))


def test_two_slurm_tasks_match_one(scene, alone, tmp_path):
    """The variables that srun sets, without SLURM itself."""
    job = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "1"}
    job |= {"SLURM_LOCALID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = train(scene, tmp_path / "run")
    tasks = [python(*words, **job, SLURM_PROCID=rank, SLURM_NODEID=rank) for rank in "01"]
    assert_matches(tmp_path / "run", alone, "".join(map(output, tasks)))


def test_resuming_on_more_devices_keeps_the_total_batch(scene, alone, tmp_path):
    run = tmp_path / "run"
    output(python(*train(scene, run, "--run-epochs", 1)))
    printed = output(python("-m", "bittrue", "train", "--resume", run, "--devices", 2, "--json"))
    assert_matches(run, alone, printed)


@pytest.mark.parametrize(("images", "devices"), [(11, 1), (11, 2), (11, 3), (1, 2)])
def test_each_image_counts_once(scene, alone, tmp_path, images, devices):
    photos = sorted((scene.photos / "val").rglob("*.png"))[:images]
    # The first photo has a wrong label, so that counting any one twice would change the score.
    labels = ["red", *(photo.parent.name for photo in photos[1:])]
    rows = [f"{photo},{label}" for photo, label in zip(photos, labels, strict=True)]
    (tmp_path / "photos.csv").write_text("\n".join(["path,label", *rows]))
    words = ["eval", alone, tmp_path / "photos.csv", "-b", 2, "--devices", devices, "--json"]
    figures = json.loads(output(python("-m", "bittrue", *words)))
    assert (figures["images"], figures["top1"]) == (images, 100 * (images - 1) / images)


@pytest.mark.parametrize("fate", ["dead rank", "sigterm"])
def test_the_job_ends_as_one(scene, tmp_path, fate):
    run = tmp_path / "run"
    main = python(*train(scene, run, "--devices", 2, "--epochs", 10_000))
    wait_until(lambda: records(run, kind="step"), main)
    if fate == "sigterm":
        main.terminate()
    else:
        (child,) = Path(f"/proc/{main.pid}/task/{main.pid}/children").read_text().split()
        os.kill(int(child), signal.SIGKILL)
    said = finish(main)  # Returns only when both have closed their output.
    assert said.code != 0 and "Traceback" not in said.err
    assert ("--resume" in said.err) == (fate == "sigterm")


def test_ranks_agree_on_ranges(tmp_path):
    job = [*TORCHRUN, "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    script = Path(__file__).with_name("two_ranks.py")
    output(python(*job, "--master-port", free_port(), script, tmp_path))
    names = ("alone", "calibrated-0", "calibrated-1", "trained-0", "trained-1")
    alone, calibrated, other, trained, other_trained = (weights(tmp_path, name) for name in names)
    torch.testing.assert_close(calibrated, alone)
    torch.testing.assert_close(calibrated, other, rtol=0, atol=0)
    torch.testing.assert_close(trained, other_trained, rtol=0, atol=0)
    assert not all(torch.equal(trained[key], calibrated[key]) for key in trained)
