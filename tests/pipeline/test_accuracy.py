"""Budgets, wider tensors, teachers and the verdict."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from pipeline.scenes import (
    COLOURS,
    MODEL,
    answer,
    command,
    output,
    python,
    refusal,
    weights,
    write_photos,
)
from safetensors.torch import load_file, save_file
from torch import nn
from training.toys import assert_identical

import bittrue
from bittrue.data.transforms import normalise
from bittrue.pipeline.config import read_recipe
from bittrue.pipeline.teacher import Teacher
from bittrue.pipeline.verdict import Loss
from bittrue.preprocessing import Preprocessing

SPIKED = """
def spiked():
    return nn.Sequential(*net()[:-1], nn.Linear(8, 9), nn.Linear(9, 3))
"""


@pytest.fixture(scope="module")
def spiked(scene, tmp_path_factory):
    """The scene's model, with an unused feature that swamps the grid of layer 9's output."""
    folder, state = (
        tmp_path_factory.mktemp("spiked"),
        load_file(scene.folder / "weights.safetensors"),
    )
    state["10.weight"] = torch.cat([state["9.weight"], torch.zeros(3, 1)], 1)
    state["10.bias"] = state["9.bias"]
    state["9.weight"], state["9.bias"] = torch.eye(9, 8), 1e4 * torch.eye(9)[8].clone()
    save_file(state, folder / "weights.safetensors")
    (folder / "model.py").write_text(MODEL + SPIKED)
    model = ["-a", f"{folder / 'model.py'}:spiked", "--pretrained", folder / "weights.safetensors"]
    return [*model, "--image-size", 16, "--calibration", "minmax"]


@pytest.mark.parametrize(
    ("bits", "epochs", "skipped"), [("w2a2", 2, ["rounding"]), ("w2a2", 1, []), ("w4a4", 2, [])]
)
def test_long_training_at_two_bits_starts_from_unrounded_weights(
    scene, tmp_path, monkeypatch, bits, epochs, skipped
):
    monkeypatch.setattr("bittrue.pipeline.plan.LONG_TRAINING", 100)
    monkeypatch.setattr("bittrue.pipeline.start.ENOUGH_FOR_BATCH_NORM", 10)
    flags = ["--bits", bits, "--epochs", epochs, "--max-drop", 100, "--out", tmp_path]
    answer("train", scene.photos, *scene.trained(), *flags)
    assert read_recipe(str(tmp_path / "config.yaml"))["calibration_skip"] == skipped


def test_a_ruinous_tensor_is_widened_and_listed(scene, spiked, tmp_path):
    said = command("calibrate", scene.photos, *spiked, "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert said.code == 0 and "got more bits: 10 (w8a16)" in said.out
    assert summary["widened"] == {"10": "w8a16"} and 90 <= summary["integer_share"] < 100
    assert summary["deployed"]["top1"] == 100 and summary["verify"]["ok"]


def test_a_collapse_fails_and_its_advice_works(scene, spiked, tmp_path):
    words = ["calibrate", scene.photos, *spiked, "--no-rescue"]
    said = command(*words, "--out", tmp_path / "bad")
    verdict = json.loads((tmp_path / "bad/summary.json").read_text())["verdict"]
    assert said.code == 1 and verdict["collapsed"] and not verdict["ok"]
    assert (verdict["faults"][0]["layer"], verdict["faults"][0]["part"]) == ("9", "output")
    assert "Collapsed" in said.out and "what reads the first: --layer-bits 10=w8a16" in said.out
    assert "Collapsed" in (tmp_path / "bad/report.html").read_text()
    assert answer(*words, "--layer-bits", "10=w8a16", "--out", tmp_path / "good")["verdict"]["ok"]


@pytest.mark.parametrize(("most", "code"), [(66, 1), (67, 0)])
def test_max_drop_decides(scene, spiked, tmp_path, most, code):
    flags = ["--no-rescue", "--max-drop", most, "--out", tmp_path, "--json"]
    said = command("calibrate", scene.photos, *spiked, *flags)
    verdict = json.loads(said.out)["verdict"]
    assert said.code == code and verdict["drop"] == pytest.approx(200 / 3)
    assert verdict["text"].startswith("Collapsed")


def test_a_few_unlucky_images_are_no_collapse():
    assert not Loss("top1", 100, 60, images=10).is_collapse
    assert Loss("top1", 100, 60, images=100).is_collapse
    assert not Loss("agreement", 100, 75, images=1000).is_collapse


def test_a_sound_model_is_calibrated_once(scene, tmp_path, monkeypatch):
    monkeypatch.setattr("bittrue.pipeline.precision.widen", lambda *_: pytest.fail("widened"))
    summary = answer("calibrate", scene.photos, *scene.trained(), "--max-drop", 0, "-o", tmp_path)
    assert (summary["widened"], summary["integer_share"]) == ({}, 100)


def test_analyze_needs_no_labels_and_chooses_what_a_run_does(scene, tmp_path):
    flags = [*scene.trained(), "--budget", 3]
    said = command("analyze", scene.other_photos, *flags, "--out", tmp_path / "other")
    assert said.code == 0 and "ONNX stores 3-bit weights in 4" in said.out
    assert "<svg" in (tmp_path / "other/analysis.html").read_text()

    analysis = answer("analyze", scene.photos, *flags, "--out", tmp_path / "analysis")
    summary = answer("train", scene.photos, *flags, "--epochs", 1, "--out", tmp_path / "run")
    assert summary["layer_bits"] == analysis["layer_bits"] and not summary["widened"]
    recipe = ["--recipe", tmp_path / "analysis/bits.yaml", "--out", tmp_path / "again"]
    answer("calibrate", scene.photos, *scene.trained(), *recipe)
    assert_identical(*(weights(tmp_path / run, "calibrated") for run in ("run", "again")))

    # The saved patterns give way to new bits.
    answer(
        "calibrate",
        scene.photos,
        "--from",
        tmp_path / "run",
        "--bits",
        "w7a8",
        "-o",
        tmp_path / "w7",
    )
    assert bittrue.load(tmp_path / "w7/best.safetensors").weight_bits == 7


def test_a_budget_quantizes_a_float_checkpoint(scene, tmp_path):
    answer("calibrate", scene.photos, "--from", scene.float_run, "--budget", 4, "-o", tmp_path)
    q = bittrue.load(tmp_path / "best.safetensors")
    first, middle, last = layers = q.weighted_layers()
    used = sum(each.weight.numel() * each.weight_quantizer.format.bits for each in layers)
    assert used <= 8 * (first.weight.numel() + last.weight.numel()) + 4 * middle.weight.numel()
    assert q.activation_bits == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget", "10B"], "needs at least"),
        (["--max-drop", 1, "--training-only"], "float score"),
        (["--teacher", "resnet18", "--distillation", 0], "no use"),
        (["--teacher", "nowhere.safetensors"], "does not exist"),
        (["--teacher-pretrained", "weights.pt"], "needs --teacher"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(scene, tmp_path, flags, message):
    assert message in refusal(
        "train", scene.photos, *scene.trained(), *flags, "-o", tmp_path / "no"
    )
    assert not (tmp_path / "no").exists()


def test_a_teacher_may_be_a_checkpoint_with_classes_in_another_order(scene, tmp_path):
    teacher = bittrue.load(scene.float_run / "best.safetensors")
    teacher.classes = ["green", "red", "blue"]  # So it calls each colour by the next one's name.
    bittrue.save(teacher, tmp_path / "teacher.safetensors")
    flags = ["--teacher", tmp_path / "teacher.safetensors", "--distillation", 1, "--lr", 0.05]
    answer(
        "train",
        scene.photos,
        *scene.trained(),
        *flags,
        "--epochs",
        6,
        "-b",
        10,
        "-o",
        tmp_path / "run",
    )
    results = answer("predict", tmp_path / "run/last.safetensors", scene.photos / "val/blue")
    assert {result["predictions"][0]["class"] for result in results} == {"green"}
    message = refusal("train", scene.other_photos, *scene.trained(), *flags, "-o", tmp_path / "no")
    assert "'cyan'" in message


def test_a_teacher_may_be_an_architecture_and_needs_no_labels(scene, tmp_path):
    (tmp_path / "loose").mkdir()
    for index, photo in enumerate(sorted(scene.photos.rglob("*.png"))):
        shutil.copy(photo, tmp_path / f"loose/{index}.png")
    _, arch, *_, pretrained = scene.trained()
    words = ["train", tmp_path / "loose", *scene.trained(), "--epochs", 1, "--teacher", arch]
    assert "--teacher-pretrained" in refusal(*words, "-o", tmp_path / "no")
    summary = answer(*words, "--teacher-pretrained", pretrained, "-o", tmp_path / "run")
    assert summary["verdict"]["drop"] == 0 and "agreement with float" in summary["verdict"]["text"]
    assert "Same answer as float" in (tmp_path / "run/report.html").read_text()


def test_a_teacher_sees_images_as_it_was_trained_to():
    pixels = torch.randint(256, (2, 1, 1, 3), dtype=torch.uint8)
    students = Preprocessing(size=(4, 4))
    own = Preprocessing(size=(8, 8), mean=(0.1, 0.2, 0.3), std=(1, 2, 3), channel_order="bgr")
    given, wanted = (normalise(pixels.repeat(1, *p.size, 1), p) for p in (students, own))
    torch.testing.assert_close(Teacher(nn.Identity(), own, students, [0, 1, 2])(given), wanted)


@pytest.mark.heavy
def test_two_ranks_widen_alike_and_report_each_photo_under_its_own_name(scene, spiked, tmp_path):
    data = write_photos(tmp_path / "data/val", 7).parent
    words = ["-m", "bittrue", "calibrate", data, *spiked, "--devices", 2, "-b", 4, "--json"]
    assert json.loads(output(python(*words, "-o", tmp_path / "wide")))["widened"] == {"10": "w8a16"}
    output(python(*words, "--no-rescue", "--max-drop", 100, "-o", tmp_path / "run"))
    photos = json.loads((tmp_path / "run/report.json").read_text())["changes"]["photos"]
    assert len(photos) == 7 * (len(COLOURS) - 1)
    assert all(Path(each["file"]).parent.name == each["label"] == each["float"] for each in photos)
