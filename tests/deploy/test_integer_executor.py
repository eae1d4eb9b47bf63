"""The target tidl-pow2: its Clip graph, and the executor that only sums and shifts."""

import json

import numpy as np
import onnx
import pytest
import torch
from nets import Residual, calibrated, constants, exported, images, train_steps
from operator_nets import OPERATORS, around, corrupt

import bittrue
from bittrue.deploy.runners import shifts
from bittrue.deploy.runtime import open_file


@pytest.mark.parametrize(
    ("options", "opset"),
    [({}, 9), ({"per_channel_depthwise": True}, 11), ({"bits": "w4a8"}, None)],
)
def test_a_trained_network_has_no_mismatches(options, opset, tmp_path):
    torch.manual_seed(0)
    q, x = calibrated(Residual(), target="tidl-pow2", **options), images(8, seed=1)
    train_steps(q)
    path = exported(q, tmp_path, opset_version=opset)
    assert torch.equal(open_file(path)(x), q(x))
    result = bittrue.verify(q, path, [x])
    assert result.ok and result.bit_true and result.float_ops == 0
    assert "TI's own compiler was not run" in str(result)
    assert all((each.grid().scale.frexp().mantissa == 0.5).all() for each in q.quantizers())


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator(name, tmp_path):
    q, x = around(name, target="tidl-pow2")
    result = bittrue.verify(q, exported(q, tmp_path), [x])
    assert result.ok and result.differing_logits == 0, str(result)
    has_no_integer_form = name.startswith(("hard", "si", "leaky", "squeeze"))
    assert bool(result.float_ops) == has_no_integer_form


def test_the_file_is_a_clip_graph_with_import_settings_beside_it(tmp_path):
    q = calibrated(Residual(), target="tidl-pow2")
    path, settings = bittrue.export(q, tmp_path / "model.onnx", opset_version=9)
    model = onnx.load(path)
    assert not any("Quantize" in node.op_type for node in model.graph.node)
    clips = [{a.name: a.f for a in n.attribute} for n in model.graph.node if n.op_type == "Clip"]
    assert len(clips) == 11
    assert all(np.log2(c["max"]) % 1 == 0 and c["min"] in (0, -c["max"]) for c in clips)
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    options = json.loads(settings.read_text())["compile_options"]
    assert options["accuracy_level"] == 0
    assert options["advanced_options:quantization_scale_type"] == 1


def test_halves_round_up_in_activations():
    grid = shifts.range_of(-0.5, 0.5, 8)
    values = np.array([0.3, -0.3, -0.005859375, 0.5], np.float32)
    assert grid.quantize(values).codes.tolist() == [77, -77, -1, 127]
    sums = shifts.Fixed(np.array([-3, -1, 1, 3, 999]), np.array(-9))
    assert grid.requantize(sums).codes.tolist() == [-1, 0, 1, 2, 127]


def test_a_wrong_range_or_a_weight_off_its_grid_fails(tmp_path):
    q = calibrated(Residual(), target="tidl-pow2")
    path = exported(q, tmp_path)
    corrupt(path, "a.0.weight", 1.001)
    assert "where 7 should" in str(bittrue.verify(q, path, [images()]))
    top = max(name for name in constants(exported(q, tmp_path)) if name.startswith("a.0/"))
    corrupt(path, top, 0.5)
    assert bittrue.verify(q, path, [images()]).first_mismatch.name == "a.0"
    corrupt(path, top, 1.1)
    with pytest.raises(bittrue.RunError, match="no power-of-two range"):
        bittrue.verify(q, path, [images()])
