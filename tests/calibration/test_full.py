import pytest
import torch
import torch.nn.functional as F
from nets import Net, Residual, calibrated, conv_bn, exported, images, run_file
from torch import nn

import bittrue
from bittrue.calibration.sample import draw_sample

STEPS = ("equalization", "output_ranges", "rounding", "bias_correction")


def noise(model, only=(), **options):
    """The error in the logits on new images, as a share of their spread."""
    q = bittrue.prepare(model.eval(), images(), **options)
    bittrue.calibrate(q, [images(128)], calibration_skip=tuple(set(STEPS) - set(only)))
    x = images(64, seed=1)
    with torch.no_grad():
        expected = model(x)
    return float((q(x) - expected).norm() / (expected - expected.mean(0)).norm())


def uneven(activation):
    """Channels a hundredfold apart on both sides of a depthwise convolution, and a gate."""

    def forward(net, x):
        x = activation(net.depthwise(activation(net.expand(x))))
        return net.project(x * net.gate(x.mean((2, 3), keepdim=True)).sigmoid())

    torch.manual_seed(0)
    parts = {"expand": conv_bn(3, 8, 1), "depthwise": conv_bn(8, 8, groups=8)}
    net = Net(forward, gate=nn.Conv2d(8, 8, 1), project=conv_bn(8, 4, 1), **parts)
    strength = torch.logspace(-2, 0, 8)
    for tensor in (net.expand[1].weight, net.expand[1].bias):
        tensor.data *= strength
    net.depthwise[0].weight.data /= strength[:, None, None, None]
    return net.eval()


@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.silu, F.hardswish])
@pytest.mark.parametrize("per_tensor", [False, True])
def test_equalization_rescues_weak_channels(activation, per_tensor):
    model = uneven(activation)
    without, found = (noise(model, only, per_tensor=per_tensor) for only in ((), STEPS[:2]))
    assert found < without / 3


@pytest.mark.parametrize(
    "model", [uneven(F.silu), uneven(F.hardswish), uneven(F.relu6), Residual()]
)
def test_equalization_keeps_the_float_function_and_stays_bit_true(model, tmp_path):
    q, x = bittrue.prepare(model.eval(), images()), images(32)
    before = [each.clone() for each in q.parameters()]
    bittrue.calibrate(q, [x], calibration_skip=("rounding", "bias_correction"))
    assert not all(map(torch.equal, before, q.parameters()))
    bittrue.save(q, tmp_path / "q.safetensors")
    q = bittrue.load(tmp_path / "q.safetensors")
    assert torch.equal(run_file(exported(q, tmp_path), images(64)), q(images(64)))
    torch.testing.assert_close(q.float_copy()(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bits", ["w3a8", "w2", "ternary"])
def test_careful_rounding_and_bias_correction_each_help(bits):
    torch.manual_seed(0)
    model = Residual(width=16)
    plain, corrected, rounded = (noise(model, STEPS[start:], bits=bits) for start in (4, 3, 2))
    assert rounded < 0.9 * corrected and corrected < 0.9 * plain
    assert noise(model, ["rounding"], bits=bits) == rounded


def test_the_float_model_is_remembered_as_it_was():
    model = Residual()
    q = calibrated(model, calibration="full", bits="w2a2")
    torch.testing.assert_close(q.float_copy()(images()), model(images()), rtol=1e-4, atol=1e-5)


def test_constants_and_float_operators_are_passed_through(tmp_path):
    model = nn.Sequential(Residual(), nn.LayerNorm(5), nn.Linear(5, 3))
    q = calibrated(model, calibration="full")
    assert (q(images()) - model(images())).abs().max() < 0.1
    assert bittrue.verify(q, exported(q, tmp_path), [images()]).ok


def test_the_sample_is_bounded_and_independent_of_order_and_batching():
    x = images(50, 4)
    sample = torch.stack(draw_sample(x.split(7), 10))
    assert torch.equal(sample, torch.stack(draw_sample(x.flip(0).split(16), 10)))
    assert len(sample.unique(dim=0)) == 10
    assert not torch.isin(sample, x[:25]).all() and torch.isin(sample, x).all()
