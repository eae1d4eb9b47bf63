import json
import random
import subprocess
import sys

import pytest
import torch
from nets import Net, Residual, calibrated, exported, images, train_steps
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import bittrue
from bittrue.graph.checkpoint import float_state_dict

ONE_MORE_STEP = """
import sys, torch, bittrue
from safetensors.torch import load_file, save_file
folder = sys.argv[1]
q, x = bittrue.load(f"{folder}/q.safetensors"), load_file(f"{folder}/x.safetensors")["x"]
logits = q(x)
q.train()(x).square().mean().backward()
torch.optim.SGD(q.parameters(), 0.01).step()
save_file({"logits": logits, "after": q.eval()(x)}, f"{folder}/out.safetensors")
"""


def test_a_fresh_process_continues_exactly(tmp_path):
    q, x = calibrated(Residual(), bits="w4a4"), images()
    train_steps(q)
    q.layers[1].quantizer.requires_grad_(False)
    bittrue.save(q, tmp_path / "q.safetensors")
    save_file({"x": x}, tmp_path / "x.safetensors")
    subprocess.run([sys.executable, "-c", ONE_MORE_STEP, tmp_path], check=True, cwd=tmp_path)
    theirs = load_file(tmp_path / "out.safetensors")
    assert torch.equal(theirs["logits"], q(x))
    exported(q, tmp_path)
    q.zero_grad()
    q.train()(x).square().mean().backward()
    torch.optim.SGD(q.parameters(), 0.01).step()
    assert torch.equal(theirs["after"], q.eval()(x))


def test_names_and_preprocessing_travel_even_before_calibration(tmp_path):
    extras = {"classes": list("abcdé"), "preprocessing": bittrue.Preprocessing(size=(16, 16))}
    model = Residual()
    bittrue.save(bittrue.prepare(model, images(), **extras), tmp_path / "q.safetensors")
    q = bittrue.load(tmp_path / "q.safetensors")
    assert (q.classes, q.preprocessing) == tuple(extras.values()) and not q.calibrated
    bittrue.calibrate(q, [images()])
    assert torch.equal(q(images()), calibrated(model, calibration="full")(images()))


def test_the_state_dict_alone_restores_a_fresh_model():
    q, fresh = calibrated(Residual()), bittrue.prepare(Residual(), images())
    fresh.load_state_dict(q.state_dict())
    assert torch.equal(fresh.eval()(images()), q(images()))


def test_float_weights_come_back_under_their_own_names(tmp_path):
    model = Net(lambda net, x: net.norm(net.body(x)), body=Residual(), norm=nn.LayerNorm(5))
    bittrue.save(bittrue.prepare(model, images(), bits="float"), tmp_path / "q.safetensors")
    expected = {k: v for k, v in model.state_dict().items() if "num_batches" not in k}
    torch.testing.assert_close(
        float_state_dict(tmp_path / "q.safetensors"), expected, rtol=0, atol=0
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "q.safetensors"
    bittrue.save(calibrated(nn.Sequential(Residual(), nn.Tanh())), path)
    return path


def rewritten(saved, folder, change):
    with safe_open(saved, "pt") as file:
        header, tensors = json.loads(file.metadata()["bittrue"]), load_file(saved)
    change(header, tensors)
    save_file(tensors, folder / "changed.safetensors", {"bittrue": json.dumps(header)})
    return folder / "changed.safetensors"


@pytest.mark.parametrize(
    "name",
    ["from_file.default", "save.default", "_print.default", "tanh_.default", "as_strided.default"],
)
def test_only_pure_operators_can_be_named(saved, tmp_path, name):
    def change(header, tensors):
        header["layers"][-1]["fields"]["name"] = name

    with pytest.raises(bittrue.InputError, match="not a pure tensor operator"):
        bittrue.load(rewritten(saved, tmp_path, change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, tensors: header.update(version=99), "newer bittrue"),
        (lambda header, tensors: tensors.pop("layers.1.quantizer.stretch"), "Missing key"),
        (lambda header, tensors: tensors.update(extra=torch.ones(1)), "Unexpected key"),
        (lambda header, tensors: header["layers"][2].update(inputs=["head"]), "out of order"),
    ],
)
def test_loading_is_strict(saved, tmp_path, change, message):
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.load(rewritten(saved, tmp_path, change))


def test_foreign_and_truncated_files_are_named(saved, tmp_path):
    path = tmp_path / "other.safetensors"
    with pytest.raises(bittrue.InputError, match="does not exist"):
        bittrue.load(path)
    save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(bittrue.InputError, match="weights but no model"):
        bittrue.load(path)
    path.write_bytes(saved.read_bytes()[:-9])
    with pytest.raises(bittrue.InputError, match="truncated"):
        bittrue.load(path)


def test_a_fuzzed_header_loads_or_is_refused(saved, tmp_path):
    whole, chance, refused = saved.read_bytes(), random.Random(0), 0
    header_end = 8 + int.from_bytes(whole[:8], "little")
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[chance.randrange(header_end)] = chance.choice(b'09az-"[}\\\x00\xff')
        (tmp_path / "fuzzed").write_bytes(damaged)
        try:
            bittrue.load(tmp_path / "fuzzed")
        except bittrue.InputError:
            refused += 1
    assert refused > 100


def test_checkpoints_are_as_readable_as_any_new_file(saved):
    (plain := saved.with_name("plain")).touch()
    assert saved.stat().st_mode == plain.stat().st_mode
