import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from nets import Residual, calibrated, images
from PIL import Image
from pipeline.scenes import COLOURS, answer, command, refusal, write_photos

import bittrue
from bittrue.data.images import Files, ImageSet
from bittrue.data.loader import Loader
from bittrue.report.answers import Answers
from bittrue.report.runs import interval
from bittrue.report.snippet import snippet
from bittrue.report.tensors import inspect_layers

NAMES = ["<img src=x onerror=alert(1)>", "a\"'&amp;\x1b", "é {{ 7 * 7 }}"]
SHOWN = [name.replace("\x1b", "\\x1b") for name in NAMES]
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def assert_inert(self):
        assert not {"script", "link", "iframe", "a"} & set(self.tags)
        assert not [name for name, _ in self.attributes if name.startswith("on")]
        sources = [value for name, value in self.attributes if name == "src"]
        assert sources and all(each.startswith("data:image/jpeg;base64,") for each in sources)


@pytest.fixture(scope="module")
def run(scene, tmp_path_factory):
    """Too few bits to tell apart some faint classes, which have hostile names."""
    folder = tmp_path_factory.mktemp("report")
    faint = [np.add(colour, (103, 103, 103)) / 2 for colour in COLOURS.values()]
    for split in ("train", "val"):
        write_photos(folder / "data" / split, 20, dict(zip(NAMES, faint, strict=True)))
    flags = ["--bits", "binary-a2", "--layer-bits", "*=binary-a2", "--calibration", "minmax"]
    flags += ["--epochs", 1, "--max-drop", 100]
    answer("train", folder / "data", *scene.trained(), *flags, "--out", folder / "<b>run")
    return folder / "<b>run"


def test_a_run_has_its_whole_report_and_names_stay_text(run):
    page, summary = (
        Page((run / "report.html").read_text()),
        json.loads((run / "summary.json").read_text()),
    )
    page.assert_inert()
    wanted = [
        summary["verdict"]["text"],
        "{:.1f} to {:.1f}".format(*interval(summary["deployed"]["top1"], 60)),
        *("Latency", "Verification", "Loss", "Constraint-failure score", "binary", "By class"),
        *("The photos", "onnxruntime.InferenceSession", "<b>run"),
    ]
    assert [text for text in wanted if text not in page.text] == []
    assert sum(name in page.text for name in SHOWN) >= 2


def test_report_redraws_from_the_folder_alone_with_any_further_figure(run, tmp_path):
    for name in ("summary.json", "report.json", "metrics.jsonl"):
        shutil.copy(run / name, tmp_path)
    record = {"version": 1, "stage": "quantized", "kind": "val", "epoch": 2, "step": 9}
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write(json.dumps(record | {"new_<i>": 0.5, "loss": float("nan")}) + '\n{"cut off')
    page = Page((tmp_path / answer("report", tmp_path)["path"]).read_text())
    assert "New <i>" in page.text and "i" not in page.tags


def test_runs_side_by_side(scene, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("report", run, scene.float_run).out == "Wrote comparison.html.\n"
    page = Page((tmp_path / "comparison.html").read_text())
    assert all(text in page.text for text in ("<b>run", "against size", "not all scored"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "not a finished run"),
        ("[", "damaged"),
        ('{"version": 2}', "newer"),
        ('{"version": 1}', "not as"),
    ],
)
def test_other_folders_are_refused(tmp_path, content, message):
    if content:
        (tmp_path / "summary.json").write_text(content)
    assert message in refusal("report", tmp_path)
    assert not (tmp_path / "report.html").exists()


def test_a_failure_to_draw_loses_nothing(scene, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("bittrue.pipeline.reporting.inspect_layers", lambda *_: 1 / 0)
    said = command("calibrate", scene.photos, *scene.trained(), "--out", tmp_path)
    assert said.code == 0 and "report.html" not in said.out and "ZeroDivision" in caplog.text
    answer("report", tmp_path)
    assert "Accuracy at each stage" in (tmp_path / "report.html").read_text()


def test_wilson_intervals():
    assert interval(50, 100) == pytest.approx((40.38, 59.62), abs=0.01)
    assert interval(100, 10) == pytest.approx((72.25, 100), abs=0.01)


def test_noise_and_histograms_are_those_of_the_grids():
    torch.manual_seed(0)
    q, x = calibrated(Residual(), bits="w4a4"), images()
    rows = {row["name"]: row for row in inspect_layers(q, x)}
    grid = q.layers[0].quantizer.grid()
    ratio = x.square().sum() / (grid.encode(x) * grid.scale - x).square().sum()
    assert rows["images"]["output"]["decibels"] == pytest.approx(
        10 * ratio.log10().item(), abs=0.06
    )
    weights = rows["a.0"]["weights"]
    assert (weights["format"], len(weights["levels"]), sum(weights["counts"])) == (
        "4 bits",
        16,
        576,
    )
    assert rows["head"]["output"] is None


def test_changes_by_class_and_photo(tmp_path):
    write_photos(tmp_path, 2)
    files = [f"{name}/{index}.png" for name in COLOURS for index in range(2)]
    photos = ImageSet.of(Files(tmp_path, files), [0, 0, 1, 1, 2, 2], COLOURS)
    before, after = np.array([0, 0, 0, 1, 2, 0]), np.array([1, 0, 1, 1, 2, 1])
    changes = Answers(photos, list(COLOURS), before, after).changes()
    assert (changes["changed"], changes["lost"], changes["gained"]) == (3, 1, 1)
    assert [tuple(row.values()) for row in changes["classes"]] == [
        ("blue", 2, 2, 1),
        ("green", 2, 1, 2),
    ]
    assert [each["file"] for each in changes["photos"]] == [
        "blue/0.png",
        "red/1.png",
        "green/0.png",
    ]


@pytest.mark.parametrize(
    ("target", "reading"),
    [
        ("onnxruntime", {"channel_order": "bgr", "interpolation": "bicubic"}),
        ("tidl-pow2", {"mean": (0.5,), "std": (0.25,)}),
        pytest.param("executorch", {}, marks=pytest.mark.heavy),
        pytest.param("qonnx", {}, marks=pytest.mark.heavy),
    ],
)
def test_the_snippet_runs_the_file_as_bittrue_does(tmp_path, monkeypatch, capsys, target, reading):
    if target in ("executorch", "qonnx"):
        pytest.importorskip(target)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    preprocessing = bittrue.Preprocessing(size=(14, 21), **reading)
    channels = len(preprocessing.mean)
    model = torch.nn.Sequential(torch.nn.Conv2d(channels, 3, 1), Residual())
    q = calibrated(
        model, images(size=(14, 21), channels=channels), target=target, preprocessing=preprocessing
    )
    (file, *_) = bittrue.export(q, "model.pte" if target == "executorch" else "model.onnx")
    # At the size that preprocessing resizes to, where two libraries' filters can't differ.
    Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)).save(
        "photo.jpg", "PNG"
    )
    code, names = snippet(q, file.name), {}
    exec(code, names)
    ((wanted, _),) = Loader(
        ImageSet.of(Files(tmp_path, ["photo.jpg"])), preprocessing, batch_size=1
    )
    torch.testing.assert_close(torch.from_numpy(names["images"]), wanted)
    assert (
        capsys.readouterr().out.split()[-1] == str(int(q(wanted).argmax()))
        and "bittrue" not in code
    )


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_draws_the_page(run, tmp_path):
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    words = ["chromium", *CHROMIUM_FLAGS.split(), *["--no-sandbox"] * is_root, "--dump-dom"]
    words += [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    words += ["--window-size=1100,3000", "--enable-logging=stderr", (run / "report.html").as_uri()]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True)
    page = Page(done.stdout)
    page.assert_inert()
    assert sum(name in page.text for name in SHOWN) >= 2
    # A blocked request or a malformed chart would be logged to the console.
    assert "CONSOLE" not in done.stderr
    pixels = np.array(Image.open(tmp_path / "page.png").convert("RGB"))
    for line_colour in ((0x2F, 0x6F, 0xD6), (0xD9, 0x74, 0x0D)):
        assert (pixels[400:] == line_colour).all(2).sum() > 100
