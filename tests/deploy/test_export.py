import json

import onnx
import pytest
import torch
from nets import Residual, calibrated, constants, exported, images, run_file
from onnx import TensorProto

import bittrue
from bittrue.deploy.latency import latency
from bittrue.deploy.runtime import open_file


def test_the_batch_is_dynamic_even_from_an_example_of_one(tmp_path):
    q = bittrue.prepare(Residual().eval(), images(1))
    bittrue.calibrate(q, [images()])
    path = exported(q, tmp_path)
    for count in (1, 2, 7):
        torch.testing.assert_close(
            run_file(path, images(count)), q(images(count)), rtol=0, atol=0.1
        )
        assert q.train()(images(count)).shape == (count, 5)
        q.eval()
    onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize(
    ("bits", "options", "dtype", "size"),
    [
        ("w8a8", {}, TensorProto.UINT8, 576),
        ("w8a8", {"weight_storage": "int8"}, TensorProto.INT8, 576),
        ("w4a8", {}, TensorProto.INT4, 288),
        ("w4a8", {"opset_version": 13}, TensorProto.INT8, 576),
        ("w2a2", {}, TensorProto.INT2, 144),
        ("binary", {}, TensorProto.INT2, 144),
        ("shift2", {}, TensorProto.INT4, 288),
        ("w16a16", {}, TensorProto.INT16, 1152),
        ("float", {}, TensorProto.FLOAT, 2304),
    ],
)
def test_weights_are_stored_in_the_narrowest_type(bits, options, dtype, size, tmp_path):
    q = calibrated(Residual(), bits=bits)
    path = exported(q, tmp_path, **options)
    (weight,) = [each for each in onnx.load(path).graph.initializer if each.name == "a.0.weight"]
    assert (weight.data_type, len(weight.raw_data)) == (dtype, size)
    assert options or bittrue.verify(q, path, [images()]).ok


@pytest.mark.parametrize(("bits", "levels"), [("binary", {-1, 1}), ("ternary", {-1, 0, 1})])
def test_level_sets_are_what_the_file_holds(bits, levels, tmp_path):
    model = Residual()
    model.a[0].weight.data[0, 0, 0, 0] = 0
    stored = constants(exported(calibrated(model, bits=bits), tmp_path))["a.0.weight"].astype(int)
    assert set(stored.flat) == levels
    assert stored[0, 0, 0, 0] == (bits == "binary")


def test_class_names_and_preprocessing_are_in_the_metadata(tmp_path):
    preprocessing = bittrue.Preprocessing(size=(16, 16), crop_pct=1.0)
    q = calibrated(Residual(), classes=list("abcdé"), preprocessing=preprocessing)
    path = exported(q, tmp_path)
    metadata = {each.key: json.loads(each.value) for each in onnx.load(path).metadata_props}
    assert metadata["classes"] == list("abcdé") and metadata["preprocessing"]["size"] == [16, 16]
    assert open_file(path).preprocessing == preprocessing
    assert latency(q, path)["float_bytes"] > 4 * 576


def test_tensorrt_gets_signed_codes_no_zero_points_and_float_biases(tmp_path):
    q = calibrated(Residual(), target="tensorrt")
    path = exported(q, tmp_path)
    stored = constants(path)
    zero_points = [value for name, value in stored.items() if name.endswith("zero_point")]
    assert len(zero_points) > 10
    assert all(each.dtype == "int8" and not each.any() for each in zero_points)
    assert stored["a.0.bias"].dtype == "float32"
    result = bittrue.verify(q, path, [images()])
    assert result.ok and not result.bit_true and "optimizer off" in result.runtime
