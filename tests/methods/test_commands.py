"""The methods and the named recipes, from the command line."""

import math

import pytest
import torch
import torchvision
from pipeline.scenes import answer, command, output, python, records, refusal, weights
from safetensors.torch import save_file

import bittrue
from bittrue.pipeline.config import Config, named_recipes, read_recipe
from bittrue.training.objective import label_loss
from bittrue.training.schedules import rate_factor

TOTAL_BATCHES = {
    "aimet-range-learning": 128,
    "cbp": 256,
    "mindspore-resnet50": 256,
    "nvidia-resnet50": 2048,
    "ti-pow2": 64,
}


def recipe(name):
    return Config.of({"data": "photos", **read_recipe(name)})


def test_help_lists_the_recipes():
    printed = output(python("-m", "bittrue", "train", "--help"))
    assert all(name in printed for name in TOTAL_BATCHES)
    assert named_recipes().keys() >= TOTAL_BATCHES.keys()
    for name, batch in TOTAL_BATCHES.items():
        assert recipe(name).training.optimizer_batch_size == batch


@pytest.mark.parametrize("bits", ["w8a8", "w4a4", "w2a2"])
def test_the_imagenet_recipes_run_at_small_scale(scene, tmp_path, bits):
    named = ["--recipe", f"imagenet-{bits}", "--epochs", 1, "-o", tmp_path]
    summary = answer("train", scene.photos, *scene.trained(), *named, "--max-drop", 100)
    assert summary["bits"] == bits and summary["verify"]["ok"]


def test_mindspore_joins_its_cosine_and_smooths_over_the_wrong_classes():
    training = recipe("mindspore-resnet50").training
    rate = training.lr * rate_factor(training, training.start_epoch * 5004, 5004)
    assert rate == pytest.approx(7.32e-4, abs=5e-7)
    logits, labels = 3 * torch.randn(4, 1000), torch.arange(4)
    targets = torch.full((4, 1000), 0.1 / 999).scatter(1, labels[:, None], 0.9)
    expected = -(targets * logits.log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(label_loss(logits, labels, training.label_smoothing), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method cbp", "--bits binary"),
        ("--bits float --oscillations freeze", "quantized weights"),
        ("--period-steps 0", "period_steps"),
        ("--bn-momentum 2", "bn_momentum"),
    ],
)
def test_refusals(scene, tmp_path, flags, message):
    words = ["train", scene.photos, *scene.trained(), *flags.split(), "-o", tmp_path / "run"]
    assert message in refusal(*words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["ste", "cbp"])
def test_the_summary_scores_the_kept_model(scene, tmp_path, method):
    # This rate ruins the model, so the calibrated start is kept.
    flags = f"--bits shift2 --method {method} --epochs 1 -b 10 --lr 1 --calibration mse"
    said = command("train", scene.photos, *scene.trained(), *flags.split(), "-o", tmp_path)
    kept, last = (bittrue.load(tmp_path / f"{name}.safetensors") for name in ("best", "last"))
    logged = records(tmp_path, kind="val")[-1]["constraint_failure"]
    assert logged == bittrue.constraint_failure(last) != bittrue.constraint_failure(kept)
    assert f"Constraint-failure score {bittrue.constraint_failure(kept):.3g}" in said.out
    assert "Ideal size" in said.out
    assert ("The kept model is from epoch 0" in said.out) == (method == "cbp")


@pytest.mark.heavy
def test_aimets_flow(scene, tmp_path):
    first, second = tmp_path / "calibrated", tmp_path / "trained"
    named = ["--recipe", "aimet-range-learning"]
    calibrated = answer("calibrate", scene.photos, *named, *scene.trained(), "-o", first)
    scoring = ["-m", "bittrue", "eval", first, scene.photos, "--devices", 2]
    assert f"top-1 {calibrated['calibrated']['top1']:.2f}" in output(python(*scoring))
    trained = answer("train", scene.photos, *named, "--from", first, "-o", second)
    assert trained["calibrated"] == calibrated["calibrated"] and trained["verify"]["ok"]
    assert any(name.endswith(".encodings") for name in trained["deployed"]["files"])
    start, end = weights(second, "calibrated"), weights(second, "last")
    torch.testing.assert_close(start, weights(first, "best"), rtol=0, atol=0)
    for kind in ("stretch", "weight"):
        assert any(not torch.equal(start[key], end[key]) for key in end if key.endswith(kind))


def trained_weights(arch, path):
    """Random ones whose batch norms have seen images, in place of the download."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(arch.partition(".")[0], num_classes=3)
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, 32, 32)], model)
    save_file(model.state_dict(), path)
    return ["--pretrained", path]


@pytest.mark.heavy
@pytest.mark.parametrize("name", TOTAL_BATCHES)
def test_each_recipe_runs_on_its_own_architecture(scene, tmp_path, name):
    config, out = recipe(name), tmp_path / "run"
    flags = "--image-size 32 --head keep --num-classes 3 -b 4 --optimizer-batch-size 8 -p 1 "
    flags += "--epoch-size 16 --epoch-size-val 4 --run-epochs 1 --calibration-images 8 "
    flags += "--no-checkpoints" + " --bias-calibration 2" * bool(config.methods.bias_calibration)
    start = [] if config.model.pretrained else trained_weights(config.model.arch, tmp_path / "w")
    summary = answer("train", scene.photos, "--recipe", name, *flags.split(), *start, "-o", out)
    steps = records(out, kind="step")
    assert len(steps) == 2 and all(math.isfinite(each["loss"]) for each in steps)
    assert summary["verify"]["ok"] and summary["verify"]["mismatches"] == 0
