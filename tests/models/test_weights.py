import argparse
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import bittrue
from bittrue.errors import InputError
from bittrue.models.build import build_model
from bittrue.models.settings import ModelSettings


@pytest.fixture
def build(networks):
    def build(pretrained, seed=0, **settings):
        arch = f"{networks}:tiny"
        settings = ModelSettings(arch=arch, pretrained=str(pretrained), image_size=8, **settings)
        return build_model(settings, seed=seed)

    return build


@pytest.fixture
def weights(build):
    return dict(build("none", seed=5, num_classes=6).module.state_dict())


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


SAVERS = {
    "bare.pth": torch.save,
    "bare.safetensors": save_file,
    "ddp.pth.tar": lambda w, path: torch.save(
        {"epoch": 3, "args": argparse.Namespace(lr=1), "state_dict": prefixed("module.", w)}, path
    ),
    "timm.pth.tar": lambda w, path: torch.save(
        {
            "args": argparse.Namespace(out=path),
            "metric": np.float64(1),
            "curve": np.ones(2),
            "state_dict": w,
        },
        path,
    ),
    "own.pt": lambda w, path: torch.save(
        {"top1": torch.ones(()), "model_state": prefixed("net.", w)}, path
    ),
    "compiled.pt": lambda w, path: torch.save({"model": prefixed("module._orig_mod.", w)}, path),
    "old.pth": lambda w, path: torch.save(
        {key: value for key, value in w.items() if "tracked" not in key},
        path,
        _use_new_zipfile_serialization=False,
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_weights_as_people_save_them(tmp_path, build, weights, name):
    SAVERS[name](weights, tmp_path / name)
    model = build(tmp_path / name)
    assert (model.trained, model.outputs, model.new_head) == (True, 6, False)
    torch.testing.assert_close(dict(model.module.state_dict()), weights, rtol=0, atol=0)


def test_a_url_is_fetched_once(tmp_path, build, weights, monkeypatch):
    torch.save(weights, tmp_path / "served")
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda _, to, **__: shutil.move(tmp_path / "served", to)
    )
    assert [build("https://example.invalid/w.pth").outputs for _ in range(2)] == [6, 6]


def test_weights_that_do_not_fit_are_named(tmp_path, build, weights):
    weights["extra"] = weights.pop("1.bias")
    weights["0.weight"] = torch.zeros(8, 1, 3, 3)
    weights["4.bias"][0] = torch.nan
    torch.save(weights, tmp_path / "w.pth")
    with pytest.raises(InputError) as error:
        build(tmp_path / "w.pth")
    for part in ("missing: 1.bias", "unexpected: extra", "0.weight is (8, 1,", "finite: 4.bias"):
        assert part in str(error.value)


def test_other_files_are_refused(tmp_path, build, weights):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module")
    torch.save({"student": weights, "teacher": weights}, tmp_path / "two")
    torch.save({"epoch": 3}, tmp_path / "no-tensors")
    for name, save in (("cut.pth", torch.save), ("cut.safetensors", save_file)):
        save(weights, tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    for name, message in {
        "module": "linear.Linear, and reading that could run code",
        "two": "several sets of weights: student, teacher",
        "no-tensors": "holds no weights",
        "cut.pth": "not a whole",
        "cut.safetensors": "not a whole",
        "gone": "no weights file",
    }.items():
        with pytest.raises(InputError, match=message):
            build(tmp_path / name)


def test_a_bittrue_checkpoint_gives_its_float_weights(tmp_path, build):
    model, images = build("none", seed=5, num_classes=6).module, torch.randn(4, 3, 8, 8)
    q = bittrue.prepare(model, images)
    bittrue.calibrate(q, [images], calibration="mse")  # Full calibration changes weights.
    bittrue.save(q, tmp_path / "q.safetensors")
    torch.testing.assert_close(build(tmp_path / "q.safetensors").module(images), model(images))
