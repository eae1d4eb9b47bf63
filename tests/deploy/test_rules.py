"""Targets that are checked against their documented rules, and what is refused beforehand."""

import numpy as np
import pytest
from nets import Residual, calibrated, exported, images
from operator_nets import around, replace_constant

import bittrue
from bittrue.deploy.export import check_deployable
from bittrue.deploy.runners import base, tensorrt
from bittrue.deploy.settings import ExportSettings


@pytest.fixture
def without_tensorrt(monkeypatch):
    monkeypatch.setattr(tensorrt, "is_present", lambda: False)


@pytest.mark.parametrize("name", ["squeeze_excite", "max_pool", "split", "hardtanh", "silu"])
@pytest.mark.parametrize(
    ("target", "tool"), [("tidl", "TI's own compiler"), ("tensorrt", "TensorRT")]
)
def test_files_keep_the_rules_and_the_result_says_what_ran(
    target, tool, name, without_tensorrt, tmp_path
):
    q, x = around(name, target=target, bits="w4a8")
    result = bittrue.verify(q, exported(q, tmp_path), [x])
    assert result.ok and result.integer_ops == 0, str(result)
    assert f"{tool} was not run" in result.summary()["caveat"]


@pytest.mark.parametrize(
    ("target", "tensor", "value", "rule"),
    [
        ("tensorrt", "a.0.zero_point", np.int8(3), "int8 with zero point 0"),
        ("tensorrt", "a.0.zero_point", np.uint8(0), "int8 with zero point 0"),
        ("tensorrt", "a.0.scale", np.float32(-1), "scales are positive"),
        ("tidl", "images.zero_point", np.int8(3), "the input is symmetric"),
        ("tidl", "add_2.zero_point", np.int8(3), "GlobalAveragePool reads and writes symmetric"),
        ("tidl", "a.0.weight.zero_point", np.ones(8, np.int8), "weights are symmetric"),
    ],
)
def test_a_broken_rule_is_named(target, tensor, value, rule, without_tensorrt, tmp_path):
    q = calibrated(Residual(), target=target)
    replace_constant(path := exported(q, tmp_path), tensor, lambda _: value)
    result = bittrue.verify(q, path, [images(2)])
    assert not result.ok and rule in str(result)


def test_tidl_has_zero_points_only_where_its_layers_allow_them():
    layers = calibrated(Residual(), target="tidl").named_layers()
    free = {
        name for name, x in layers.items() if x.quantizer and x.quantizer.format.zero_point is None
    }
    assert free == {"b.0", "project.0", "head"}


@pytest.mark.parametrize("target", ["openvino", "qnn", "executorch", "qonnx"])
def test_a_missing_runtime_gives_its_install_line_before_calibration(target, monkeypatch):
    monkeypatch.setattr(base, "find_spec", lambda _: None)
    with pytest.raises(bittrue.InputError, match=rf"pip install 'bittrue\[{target}\]'"):
        check_deployable(bittrue.prepare(Residual(), images(), target), ExportSettings())


@pytest.mark.parametrize(
    ("scheme", "settings", "message"),
    [
        ({"target": "qnn", "bits": "w4"}, {}, "need quantized activations"),
        ({"target": "executorch", "bits": "w8a16"}, {}, "cannot run w8a16"),
        ({"target": "tidl-pow2", "narrow_range": True}, {}, "with all their codes"),
        ({"target": "tidl"}, {"opset_version": 21}, "up to opset 19"),
        ({"target": "tensorrt"}, {"weight_storage": "uint8"}, "stored as uint8"),
        ({}, {"opset_version": 11}, "opset 13 or later"),
    ],
)
def test_what_a_target_cannot_run_is_refused_before_calibration(scheme, settings, message):
    with pytest.raises(bittrue.InputError, match=message):
        q = bittrue.prepare(Residual(), images(), **scheme)
        check_deployable(q, ExportSettings(**settings))


@pytest.mark.gpu
@pytest.mark.skipif(not tensorrt.is_present(), reason="Needs TensorRT and a GPU")
def test_tensorrt_itself(tmp_path):
    q = calibrated(Residual(), target="tensorrt")
    result = bittrue.verify(q, exported(q, tmp_path), [images()])
    assert result.ok and result.runtime.startswith("TensorRT") and result.integer_ops
