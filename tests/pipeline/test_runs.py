import json
import shutil

import pytest
import torch
import yaml
from pipeline.scenes import COLOURS, answer, command, records, refusal, weights, write_photos
from training.toys import assert_identical

import bittrue
from bittrue.models.imagenet import imagenet_wordnet_ids
from bittrue.pipeline import run as runs
from bittrue.training import scores


@pytest.fixture
def train(scene, tmp_path):
    """Trains the scene's model into tmp_path/OUT, and gives the summary."""

    def train(*flags, data=scene.photos, out="run"):
        return answer("train", data, *scene.trained(), "-b", 10, *flags, "--out", tmp_path / out)

    return train


def test_the_main_job(train, tmp_path):
    summary, run = train("--epochs", 1), tmp_path / "run"
    assert summary == json.loads((run / "summary.json").read_text())
    assert summary["images"] == 15 and summary["finished"]
    for stage in ("float", "calibrated", "trained", "deployed"):
        assert summary[stage]["top1"] == summary[stage]["agreement"] == 100
    assert summary["verify"]["ok"] and summary["verify"]["mismatches"] == 0
    assert summary["deployed"]["bytes"] == (run / "model.onnx").stat().st_size
    best = bittrue.load(run / "best.safetensors")
    assert best.classes == list(COLOURS) and best.scheme.bn_fold == "static"
    wanted = {"loss", "top1", "top5", "images_per_s", "compute_images_per_s", "latency_p99_ms"}
    assert wanted | {"lr"} <= records(run, "quantized", "train")[0].keys()
    assert wanted <= records(run, "quantized", "val")[-1].keys()


def test_config_reruns_the_run_from_anywhere(scene, tmp_path, monkeypatch):
    monkeypatch.chdir(scene.folder)
    model = ["-a", "model.py:net", "--pretrained", "weights.safetensors", "--image-size", 16]
    answer("train", "other", *model, "--bits", "w4a4", "--epochs", 1, "--out", tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    config = yaml.safe_load((tmp_path / "first/config.yaml").read_text())
    assert None not in (config["lr"], config["float_lr"], config["optimizer_batch_size"])
    again = tmp_path / answer("train", "--recipe", "first/config.yaml")["out"]
    assert_identical(weights(again), weights(tmp_path / "first"))


def test_new_classes_get_a_new_head_and_calibrate_refuses(scene, train, tmp_path):
    summary = train("--epochs", 1, "--float-epochs", 1, data=scene.other_photos)
    assert summary["images"] == 6 and summary["deployed"]["top1"] == 100
    assert records(tmp_path / "run", "float", "val")[0]["top1"] == 100  # The head alone does it.
    assert bittrue.load(tmp_path / "run/float.safetensors").classes == ["cyan", "rust"]
    message = refusal("calibrate", scene.other_photos, *scene.trained(), "--out", tmp_path / "no")
    assert "bittrue train" in message and not (tmp_path / "no").exists()


def test_a_head_near_chance_stops_until_classes_are_named(scene, tmp_path):
    renamed = dict(zip(["b", "c", "a"], COLOURS.values(), strict=True))
    data = write_photos(tmp_path / "renamed", 40, renamed)
    words = ["calibrate", data, *scene.trained(), "--out", tmp_path / "run"]
    assert "--classes" in refusal(*words)
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfb\r\nc\r\n\r\na\r\n")
    summary = answer(*words, "--classes", tmp_path / "classes.txt")
    assert summary["deployed"]["top1"] == 100 and "trained" not in summary


def test_wordnet_folders_keep_an_imagenet_head(scene, tmp_path):
    ids = imagenet_wordnet_ids()
    data = write_photos(tmp_path / "data", 4, {ids[1]: COLOURS["red"], ids[999]: COLOURS["blue"]})
    model = [*scene.untrained(), "--num-classes", 1000, "--pretrained", "none"]
    answer("calibrate", data, *model, "--out", tmp_path / "run")
    assert bittrue.load(tmp_path / "run/best.safetensors").classes == ids
    (result,) = answer("predict", tmp_path / "run", data / ids[1] / "0.png", "--top", 1000)
    assert {guess["class"]: guess["name"] for guess in result["predictions"]}[ids[1]] == "goldfish"


def test_untrained_weights_are_quantized_only_when_asked(scene, tmp_path):
    words = [scene.photos, *scene.untrained(), "-b", 10, "--out", tmp_path / "run"]
    assert "--pretrained" in refusal("calibrate", *words)
    summary = answer("train", *words, "--pretrained", "none", "--epochs", 4)
    assert "float" not in summary and summary["deployed"]["top1"] > 90
    assert not records(tmp_path / "run", "float")


def test_a_float_run_is_saved_and_can_be_quantized_later(scene, tmp_path):
    first = json.loads((scene.float_run / "summary.json").read_text())
    assert first["float"]["top1"] == first["trained"]["top1"] == first["deployed"]["top1"] == 100
    flags = ["--from", scene.float_run, "--bits", "w4a8", "--out", tmp_path / "run"]
    assert answer("calibrate", scene.photos, *flags)["deployed"]["top1"] == 100
    assert bittrue.load(tmp_path / "run/best.safetensors").weight_bits == 4


def test_from_keeps_the_saved_ranges(scene, train, tmp_path):
    train("--epochs", 1, "--bits", "w4a4")
    flags = ["--from", tmp_path / "run/last.safetensors", "--epochs", 1]
    summary = answer("train", scene.photos, *flags, "--out", tmp_path / "more")
    assert summary["bits"] == "w4a4" and summary["verify"]["ok"]
    assert_identical(weights(tmp_path / "more", "calibrated"), weights(tmp_path / "run"))


def test_a_calibration_flag_calibrates_a_saved_model_again(scene, tmp_path):
    answer("calibrate", scene.photos, *scene.trained(), "--bits", "w4a4", "-o", tmp_path / "full")
    flags = ["--from", tmp_path / "full", "--calibration", "minmax", "--max-drop", 100]
    answer("calibrate", scene.photos, *flags, "-o", tmp_path / "minmax")
    answer("calibrate", "--recipe", tmp_path / "minmax/config.yaml", "-o", tmp_path / "rerun")
    full, minmax, rerun = (weights(tmp_path / run, "best") for run in ("full", "minmax", "rerun"))
    assert any(not full[key].equal(minmax[key]) for key in full if key.endswith("start_scale"))
    assert_identical(minmax, rerun)


def test_layer_bits_add_to_those_of_a_recipe_and_a_checkpoint(scene, tmp_path):
    (tmp_path / "bits.yaml").write_text('layer_bits: {"0": w6a8, "3": w5a8}')
    flags = ["--recipe", tmp_path / "bits.yaml", "--layer-bits", "0=w7a8", "-o", tmp_path / "first"]
    first = answer("calibrate", scene.photos, *scene.trained(), *flags)
    assert list(first["layer_bits"].items()) == [("3", "w5a8"), ("0", "w7a8")]
    flags = ["--from", tmp_path / "first", "--layer-bits", "9=w6a8", "-o", tmp_path / "second"]
    assert "w8a8 (mixed) for" in command("calibrate", scene.photos, *flags).out
    second = bittrue.load(tmp_path / "second/best.safetensors")
    assert second.scheme.layer_bits == first["layer_bits"] | {"9": "w6a8"}


def test_side_files_are_not_taken_for_the_model(scene, tmp_path):
    flags = ["--encodings", "1.0.0", "-o", tmp_path]
    summary = answer("calibrate", scene.photos, *scene.trained(), *flags)
    assert summary["deployed"]["bytes"] == (tmp_path / "model.onnx").stat().st_size
    assert "for converters" in refusal("eval", tmp_path / "model.float.onnx", scene.photos)


def test_unlabelled_images_are_scored_by_agreement(scene, train, tmp_path):
    (tmp_path / "loose").mkdir()
    for index, photo in enumerate(sorted(scene.photos.rglob("*.png"))):
        shutil.copy(photo, tmp_path / f"loose/{index}.png")
    summary = train("--epochs", 1, data=tmp_path / "loose")
    assert summary["deployed"]["agreement"] == 100 and "top1" not in summary["deployed"]
    assert records(tmp_path / "run", "quantized", "train")[0]["loss"] > 0


def test_the_test_split_is_scored_once_for_each_model(scene, train, tmp_path, monkeypatch):
    shutil.copytree(scene.photos / "train", tmp_path / "data/train")
    shutil.copytree(scene.photos / "val", tmp_path / "data/test")
    sizes, evaluate = [], scores.evaluate

    def counted(*arguments, **keywords):
        score = evaluate(*arguments, **keywords)
        sizes.append(score.images)
        return score

    monkeypatch.setattr("bittrue.training.validation.evaluate", counted)
    summary = train("--epochs", 2, data=tmp_path / "data")
    # Float and calibrated on test; then the start and each epoch on held-out training photos.
    assert sizes == [15, 15, 6, 6, 6]
    assert (summary["split"], summary["trained"]["images"]) == ("test", 15)


def test_the_calibrated_start_is_kept_when_training_hurts(train, tmp_path):
    summary = train("--epochs", 1, "--lr", 30, "--warmup", 0)
    assert summary["trained"]["epoch"] == 0 and summary["deployed"]["top1"] == 100
    assert_identical(weights(tmp_path / "run", "best"), weights(tmp_path / "run", "calibrated"))


@pytest.mark.parametrize("flags", [["--bits", "w4a4", "--bn-fold", "live"], ["--bits", "float"]])
def test_a_paused_run_resumes_bit_for_bit(train, tmp_path, flags):
    flags = [*flags, "--epochs", 3, "--ema", 0.9, "--mixup", 0.2]
    train(*flags, out="whole")
    assert not train(*flags, "--run-epochs", 1, out="parts")["finished"]
    summary = answer("train", "--resume", tmp_path / "parts")
    assert summary["finished"] and summary["resumed_at_step"] == 6
    for name in ("last", "best"):
        assert_identical(weights(tmp_path / "parts", name), weights(tmp_path / "whole", name))
    assert "--from" in refusal("train", "--resume", tmp_path / "parts", "--lr", 1)


def contents(run):
    return {file: file.read_bytes() for file in run.rglob("*.*")}


@pytest.mark.parametrize("also_lost", [[], ["metrics.jsonl", "summary.json", "last.safetensors"]])
def test_a_trained_run_without_its_state_is_left_alone(scene, tmp_path, also_lost):
    run = shutil.copytree(scene.float_run, tmp_path / "run")
    for name in ("resume/float.safetensors", *also_lost):
        (run / name).unlink()
    before = contents(run)
    assert "--from" in refusal("train", "--resume", run)
    assert contents(run) == before


def test_resuming_runs_that_save_no_state(scene, train, tmp_path):
    train("--epochs", 1, "--no-checkpoints", out="bare")
    assert "--recipe" in refusal("train", "--resume", tmp_path / "bare")
    answer("calibrate", scene.photos, *scene.trained(), "--out", tmp_path / "run")
    assert "--from" in refusal("train", "--resume", tmp_path / "run")
    (tmp_path / "run/summary.json").unlink()  # As if it was killed while verifying.
    assert answer("train", "--resume", tmp_path / "run")["verify"]["ok"]


def test_a_run_that_stopped_within_its_first_save_resumes(scene, tmp_path, monkeypatch):
    def stop_after_writing(folder, q, epoch, is_best):
        folder.save(q, "last")
        raise KeyboardInterrupt

    flags = ["--bits", "float", "--epochs", 1, "--out", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.setattr(runs.RunFolder, "save_progress", stop_after_writing)
        assert command("train", scene.photos, *scene.trained(), *flags).code == 1
    assert answer("train", "--resume", tmp_path / "run")["finished"]


def test_resuming_takes_moved_images_but_not_changed_ones(scene, tmp_path):
    run = shutil.copytree(scene.float_run, tmp_path / "run")
    data = shutil.copytree(scene.photos, tmp_path / "moved")
    assert answer("train", data, "--resume", run)["finished"]
    (data / "train/red/0.png").rename(data / "train/blue/red.png")
    before = contents(run)
    assert "labels have changed" in refusal("train", data, "--resume", run)
    assert contents(run) == before


def test_an_old_run_is_never_overwritten(scene):
    before = {file: file.read_bytes() for file in scene.float_run.rglob("*.*")}
    assert "--resume" in refusal("train", scene.photos, *scene.trained(), "--out", scene.float_run)
    assert before == {file: file.read_bytes() for file in scene.float_run.rglob("*.*")}


def test_which_checkpoints_are_kept(train, tmp_path):
    train("--epochs", 7, "--prof", 1, "--keep-last", 2, "--keep-every", 3)
    kept = sorted(file.stem for file in (tmp_path / "run").glob("epoch-*"))
    assert kept == ["epoch-3", "epoch-6", "epoch-7"]


def test_a_bare_run_writes_no_checkpoints_and_does_not_validate(scene, train, tmp_path):
    flags = ["--no-checkpoints", "--training-only", "--prof", 2, "--epoch-size-val", 20]
    assert train("--epochs", 1, *flags, data="synthetic")["images"] == 20
    assert not list((tmp_path / "run").rglob("*.safetensors"))
    assert [record["kind"] for record in records(tmp_path / "run")] == ["step", "train"]


def test_a_failed_verification_fails_the_run(scene, tmp_path, monkeypatch):
    def export_another(q, path, **fields):
        other = bittrue.load(path.with_name("best.safetensors"))
        with torch.no_grad():
            other.weighted_layers()[0].weight.neg_()
        return bittrue.export(other, path, **fields)

    monkeypatch.setattr(runs, "export", export_another)
    said = command("calibrate", scene.photos, *scene.trained(), "--out", tmp_path / "run")
    assert said.code == 1 and "Verification failed" in said.out
    assert not json.loads((tmp_path / "run/summary.json").read_text())["verify"]["ok"]


def test_tensorboard_gets_the_same_figures(train, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train("--epochs", 1, "--tensorboard")
    read = events.EventAccumulator(str(tmp_path / "run/tensorboard/quantized")).Reload()
    logged = records(tmp_path / "run", "quantized", "train")[0]["loss"]
    assert read.Scalars("train/loss")[0].value == pytest.approx(logged)
