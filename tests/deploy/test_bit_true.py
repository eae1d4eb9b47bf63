"""`eval()` against onnxruntime itself, with default options."""

import numpy as np
import onnx
import pytest
import torch
from nets import Residual, calibrated, conv_bn, exported, images, run_file, train_steps
from operator_nets import OPERATORS, around
from torch import nn

import bittrue
from bittrue.deploy.runners.onnxruntime import OnnxRuntime, open_session
from bittrue.numerics.quantizer import Grid

pytestmark = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx2"), reason="Only x86 kernels are reproduced"
)


@pytest.mark.parametrize("bits", ["w8a8", "w4a8", "w7a6", "w4a4", "w2a2", "binary-a8", "shift2-a4"])
@pytest.mark.parametrize("options", [{}, {"per_tensor": True, "symmetric": True}])
def test_a_residual_network_before_and_after_training(bits, options, tmp_path):
    torch.manual_seed(0)
    q, x = calibrated(Residual(), bits=bits, **options), images(32, seed=1)
    for _ in range(2):
        path = exported(q, tmp_path)
        assert torch.equal(run_file(path, x), q(x))
        train_steps(q)
    result = bittrue.verify(q, exported(q, tmp_path), [x])
    assert result.ok and result.bit_true and result.float_ops == 0
    assert [result.integer_operators[op] for op in ("QLinearConv", "QLinearAdd", "QGemm")] == [
        6,
        2,
        1,
    ]


RUN_IN_FLOAT = ("silu", "hardswish", "hardsigmoid", "concat_relu")


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_over_random_grids(name, tmp_path):
    q, x = around(name)
    for attempt in range(12):
        for parameter in q.range_parameters():
            parameter.data.normal_(0, 0.15)
        result = bittrue.verify(q, exported(q, tmp_path), [x])
        assert result.ok and result.bit_true, str(result)
        assert result.float_ops == 0 or name in RUN_IN_FLOAT
        if attempt == 5:  # From here on, ties are everywhere.
            for quantizer in q.quantizers():
                quantizer.start_scale.copy_(quantizer.start_scale.log2().round().exp2())
                quantizer.stretch = None


def test_a_standalone_batch_norm_and_grouped_dilated_convolutions(tmp_path):
    grouped = nn.Conv2d(8, 4, (3, 5), padding="same", dilation=2, groups=2)
    net = nn.Sequential(conv_bn(1, 8), nn.ReLU(), conv_bn(8, 8)[1], nn.ReLU(), grouped)
    x = images(4, (9, 14), channels=1)
    q = calibrated(net, x)
    assert torch.equal(run_file(exported(q, tmp_path), x), q(x))


def test_half_steps_round_to_even_before_an_odd_zero_point_is_added(tmp_path):
    x = (torch.arange(-8, 8) + 0.5).view(1, 1, 4, 4) / 4
    q = calibrated(nn.Sequential(nn.Conv2d(1, 1, 1)), x)
    quantizer = q.layers[0].quantizer
    quantizer.start_at(Grid(*torch.tensor([0.25, -101, 154]), quantizer.format))
    expected = [-8, -6, -6, -4, -4, -2, -2, 0, 0, 2, 2, 4, 4, 6, 6, 8]
    assert q.layers[0].exact(x).codes.flatten().tolist() == expected
    result = bittrue.verify(q, exported(q, tmp_path), [x])
    assert result.ok and result.layers[0].name == "images" and result.layers[0].values == 16


def saturating(channels):
    conv = nn.Conv2d(channels, 2, 3, bias=False)
    nn.init.ones_(conv.weight)
    x = torch.ones(2, channels, 6, 6)
    x[1] = torch.rand(channels, 6, 6)
    return calibrated(nn.Sequential(conv), x), x


@pytest.mark.parametrize("channels", [4, 512])
def test_the_largest_codes_do_not_saturate(channels, tmp_path):
    q, x = saturating(channels)
    path = exported(q, tmp_path)
    assert torch.equal(run_file(path, x), q(x))
    assert torch.equal(run_file(path, x, optimize=False)[0], q(x)[0])
    assert "VNNI" in bittrue.verify(q, path, [x]).processor


def test_int8_storage_is_exact_or_blamed_on_saturation(tmp_path):
    q, x = saturating(64)
    result = bittrue.verify(q, exported(q, tmp_path, weight_storage="int8"), [x])
    assert result.ok or ("without VNNI" in result.processor and "saturat" in str(result))


@pytest.mark.parametrize(("storage", "blamed"), [("int8", True), ("uint8", False)])
def test_kernels_that_saturate_are_named_as_the_cause(storage, blamed, monkeypatch, tmp_path):
    def run(self, images, names):
        """As without VNNI, where two products of 255 and 127 add up to only 2 * 255 * 64."""
        model = onnx.load_from_string(self.exposing(names))
        for each in model.graph.initializer:
            if len(each.dims) == 4:
                each.raw_data = np.minimum(onnx.numpy_helper.to_array(each), 64).tobytes()
        return open_session(model.SerializeToString()).run(None, {"images": images})

    q, x = saturating(64)
    path = exported(q, tmp_path, weight_storage=storage)
    monkeypatch.setattr(OnnxRuntime, "run", run)
    result = bittrue.verify(q, path, [x])
    assert not result.ok and ("saturation" in str(result)) == blamed


@pytest.mark.parametrize("target", ["onnxruntime", "tidl-pow2"])
def test_a_long_evaluation_compiles_its_kernels_and_stays_exact(target, monkeypatch):
    model = nn.Sequential(conv_bn(3, 3), nn.SiLU(), Residual(), nn.Hardswish())
    x = images(9, 67)
    q = calibrated(model, x, calibration="full", target=target)
    as_written = q(x)
    monkeypatch.setattr("bittrue.numerics.compiled.LONG_EVALUATION", 0)
    assert torch.equal(q(x), as_written)
