import onnx
import pytest
import torch
from nets import Residual, calibrated, conv_bn, exported, images
from operator_nets import corrupt

import bittrue
from bittrue.deploy.runners.base import Runtime
from bittrue.deploy.runtime import open_file


@pytest.mark.parametrize(
    ("options", "scale", "factor", "layer"),
    [
        ({}, "expand.0.scale", 1.01, "expand.0"),
        ({}, "b.0.weight.scale", 1.01, "b.0"),
        ({}, "add.scale", 1.01, "add"),
        ({}, "images.scale", 1.01, "images"),
        ({}, "head.weight.scale", 1.01, "head"),
        ({"bits": "w4"}, "b.0.weight.scale", 1.01, "b.0"),
        # Here no code moves by more than one step.
        ({"target": "tidl"}, "a.0.scale", 1.002, "a.0"),
        ({"target": "tidl"}, "b.0.bias.scale", 1.01, "b.0"),
    ],
)
def test_a_corrupted_scale_fails_and_names_its_layer(options, scale, factor, layer, tmp_path):
    torch.manual_seed(0)
    q = calibrated(Residual(), **options)
    path = exported(q, tmp_path)
    corrupt(path, scale, factor)
    result = bittrue.verify(q, path, [images()])
    assert not result.ok and result.mismatches > 0
    assert result.first_mismatch.name == layer and f"is {layer}:" in str(result)


def test_right_codes_that_become_wrong_logits_fail(tmp_path):
    q = calibrated(Residual(), target="tidl")
    model = onnx.load(path := exported(q, tmp_path))
    model.graph.node[-1].input[1] = "images.scale"
    onnx.save(model, path)
    assert bittrue.verify(q, path, [images()]).first_mismatch.name == "logits"


def test_logits_that_change_once_the_layers_are_hidden_fail(monkeypatch, tmp_path):
    q, call = calibrated(Residual(), target="tidl"), Runtime.__call__
    monkeypatch.setattr(Runtime, "__call__", lambda self, x: -call(self, x))
    result = bittrue.verify(q, exported(q, tmp_path), [images()])
    assert not result.ok and "The logits differ" in str(result)


def test_narrow_activations_never_reach_the_lowest_code(tmp_path):
    q = calibrated(Residual(), target="tidl", narrow_range=True)
    codes = open_file(exported(q, tmp_path)).inspect(9 * images(), ["images.codes"])
    assert codes["images.codes"].min() == -127


def test_a_silent_fall_back_to_float_fails(tmp_path):
    q = calibrated(Residual())
    path = exported(q, tmp_path)
    model = onnx.load(path)
    index, conv = next((i, n) for i, n in enumerate(model.graph.node) if n.op_type == "Conv")
    barrier = onnx.helper.make_node("Sum", [conv.input[0]], ["barred"])
    conv.input[0] = "barred"
    model.graph.node.insert(index, barrier)
    onnx.save(model, path)
    result = bittrue.verify(q, path, [images()])
    assert not result.ok and result.float_ops and "where 7 should" in str(result)


def test_it_never_passes_by_comparing_nothing(tmp_path):
    q = calibrated(Residual())
    with pytest.raises(bittrue.InputError, match="at least one image"):
        bittrue.verify(q, exported(q, tmp_path), [])


def test_files_of_other_models_are_told_apart(tmp_path):
    path = exported(calibrated(Residual()), tmp_path)
    assert not bittrue.verify(calibrated(Residual()), path, [images()]).ok
    for other in (Residual(width=4), conv_bn(3, 4)):
        with pytest.raises(bittrue.InputError, match="another model's"):
            bittrue.verify(calibrated(other), path, [images()])
    with pytest.raises(bittrue.InputError, match="another model's"):
        bittrue.verify(calibrated(Residual(), images(size=20)), path, [images(size=20)])
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(bittrue.InputError, match="truncated"):
        bittrue.verify(calibrated(Residual()), path, [images()])


def test_a_file_that_names_a_module_is_not_opened(tmp_path):
    model = onnx.load(path := exported(calibrated(Residual()), tmp_path))
    model.graph.node[0].domain = "this"
    onnx.save(model, path)
    with pytest.raises(bittrue.InputError, match="elsewhere"):
        open_file(path)
