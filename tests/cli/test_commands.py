import json
import shutil

import pytest
from pipeline.scenes import COLOURS, answer, command, output, python, refusal, write_photos

from bittrue.cli.commands import COMMANDS
from bittrue.cli.parser import parse
from bittrue.pipeline.config import Config


@pytest.fixture(scope="module")
def run(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("commands") / "run"
    said = command("train", scene.photos, *scene.trained(), "--epochs", 1, "--out", out)
    assert said.code == 0, said.err
    (out.parent / "printed.txt").write_text(said.out + said.err)
    return out


def test_help_needs_no_torch():
    script = """
import contextlib, sys
from bittrue.cli.main import COMMANDS, main
for words in (["--help"], *([name, "--help"] for name in COMMANDS)):
    with contextlib.suppress(SystemExit):
        main(words)
assert main(["train", "photos", "--epochs", "two"]) == 2
assert not {"torch", "numpy"} & sys.modules.keys()
"""
    text = output(python("-c", script))
    assert all(f"usage: bittrue {name}" in text for name in COMMANDS)
    assert "--no-flip" in text and "Peak learning rate." in text


def test_flags_as_people_type_them():
    line = (
        "train --mean 0.5 0.4 0.3 my_photos -b8 --learning_rate=1e-4 --no_flip --no-checkpoints "
        "--layer-bits layer_4.*=w4a8 --layer-bits fc=float --from old_run "
        "--calibration-skip rounding,equalization --calibration-skip bias_correction"
    )
    _, given = parse(COMMANDS, line.split())
    del given["json"]
    config = Config.of(given)
    assert (config.run.data, config.run.from_) == ("my_photos", "old_run")
    assert config.model.mean == (0.5, 0.4, 0.3)
    assert (config.training.batch_size, config.training.lr) == (8, 1e-4)
    assert config.quantization.layer_bits == {"layer_4.*": "w4a8", "fc": "float"}
    assert config.calibration.calibration_skip == ("rounding", "equalization", "bias_correction")
    assert config.saving.no_checkpoints and not config.loading.flip


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian photos", "Did you mean train"),
        ("train photos --epocs 2", "Did you mean --epochs"),
        ("train photos more", "'more'"),
        ("train", "DATA is missing"),
        ("train nowhere", "nowhere"),
        ("train photos --bits w9x", "w9x"),
        ("train photos --target onnxrt", "onnxruntime"),
        ("train photos --recipe none.yaml", "none.yaml"),
        ("train --resume nowhere", "not a run folder"),
        ("eval model.onnx", "DATA"),
        ("eval model.onnx photos", "does not exist"),
        ("predict model.onnx cat.jpg", "cat.jpg"),
        ("export nothing.safetensors", "does not exist"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    said = refusal(*line.split())
    assert message in said and said.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_flags_override_a_recipe(scene, tmp_path):
    (tmp_path / "recipe.yaml").write_text("bits: w4a8\nepoch_size_val: 4\n")
    flags = ["--recipe", tmp_path / "recipe.yaml", "--bits", "w6a8", "--out", tmp_path / "run"]
    summary = answer("calibrate", scene.photos, *scene.trained(), *flags)
    assert (summary["bits"], summary["images"]) == ("w6a8", 4)


def test_a_run_ends_with_its_table_in_plain_lines(run):
    text = (run.parent / "printed.txt").read_text()
    rows = {
        line.split()[0]: line.split() for line in text.split("Verified")[0].splitlines() if line
    }
    assert {"float", "calibrated", "trained", "deployed"} <= rows.keys()
    assert rows["deployed"][1] == "100.00" and rows["deployed"][-1] == "0"
    assert "quantized 1/1 step 1" in text and "\x1b" not in text


@pytest.mark.parametrize("file", ["best.safetensors", "model.onnx", ""])
def test_eval_gives_the_runs_score(scene, run, file):
    figures = answer("eval", run / file, scene.photos, "-b", 4)
    deployed = json.loads((run / "summary.json").read_text())["deployed"]
    for name in ("images", "top1", "top5", "loss"):
        assert figures[name] == pytest.approx(deployed[name])


def test_eval_labels_follow_names(scene, run, tmp_path):
    shutil.copytree(scene.photos / "val/red", tmp_path / "red")
    assert answer("eval", run, tmp_path)["top1"] == 100
    shutil.copytree(scene.photos / "val/red", tmp_path / "pink")
    assert "pink" in refusal("eval", run, tmp_path)


def test_predict_takes_photos_and_folders(scene, run):
    red, blues = scene.photos / "val/red/0.png", scene.photos / "val/blue"
    results = answer("predict", run / "model.onnx", red, blues, "--top", 2)
    assert [result["predictions"][0]["class"] for result in results] == ["red"] + ["blue"] * 5
    assert [result["image"] for result in results[:2]] == [str(red), str(blues / "0.png")]
    assert len(results[0]["predictions"]) == 2


def test_predict_goes_on_past_a_damaged_photo(scene, run, tmp_path):
    shutil.copy(scene.photos / "val/red/0.png", tmp_path / "good.png")
    (tmp_path / "bad.png").write_bytes(b"not a picture")
    good, bad = answer("predict", run, tmp_path)
    assert good["predictions"][0]["class"] == "red"
    assert bad["image"] == str(tmp_path / "bad.png") and bad["damaged"]
    assert "bad.png\n  Skipped as damaged" in command("predict", run, tmp_path).out
    assert "bad.png" in refusal("predict", run, tmp_path / "bad.png")


@pytest.mark.parametrize("out", ["k.safetensors", "k.pte"])
def test_export_refuses_another_ending(run, tmp_path, out):
    checkpoint = shutil.copy(run / "best.safetensors", tmp_path / "k.safetensors")
    assert ".onnx" in refusal("export", checkpoint, "--out", tmp_path / out, "--overwrite")
    assert list(tmp_path.iterdir()) == [checkpoint]
    assert checkpoint.read_bytes() == (run / "best.safetensors").read_bytes()


def test_an_exported_file_is_no_checkpoint(scene, run):
    file = run / "model.onnx"
    assert "is an exported file" in refusal("train", scene.photos, "--from", file)
    assert "is an exported file" in refusal("verify", file, run, scene.photos)


def test_names_stay_text_in_the_terminal(scene, tmp_path):
    names = ["[bold]a", "b\x1b[2J", "é {c}"]
    data = write_photos(tmp_path / "data", 4, dict(zip(names, COLOURS.values(), strict=True)))
    answer("calibrate", data, *scene.trained(), "--out", tmp_path / "run")
    text = command("predict", tmp_path / "run", data).out
    assert "[bold]a" in text and "é {c}" in text and "b\\x1b[2J" in text and "\x1b" not in text


def test_export_then_verify(scene, run, tmp_path):
    file = tmp_path / "again.onnx"
    assert answer("export", run, "--out", file)["verify"]["ok"]
    assert file.read_bytes() == (run / "model.onnx").read_bytes()
    assert "--overwrite" in refusal("export", run, "--out", file)
    result = answer("verify", run, file, scene.photos)
    assert result["ok"] and result["images"] == 15 and result["layers"]


def test_verify_fails_on_another_models_file(scene, run, tmp_path):
    answer("calibrate", scene.photos, *scene.trained(), "--bits", "w4a8", "--out", tmp_path / "run")
    said = command("verify", run, tmp_path / "run/model.onnx", scene.photos)
    assert said.code == 1 and "first layer that differs" in said.out


def test_a_pack_scores_like_its_folder(scene, run, tmp_path):
    assert answer("pack", scene.photos, "--out", tmp_path / "photos.pack")["images"] == 75
    packed, loose = (answer("eval", run, data) for data in (tmp_path / "photos.pack", scene.photos))
    assert packed["loss"] == loose["loss"]


@pytest.mark.heavy
def test_the_demo_runs_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [json.loads(output(python("-m", "bittrue", "demo", "--json"))) for _ in range(2)]
    assert [summary["out"] for summary in runs] == ["runs/demo", "runs/demo-2"]
    assert all(s["deployed"]["top1"] > 97 and s["verify"]["mismatches"] == 0 for s in runs)
