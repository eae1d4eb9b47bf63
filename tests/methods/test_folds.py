"""Batch-norm folds, ranges and delay, against MindSpore's and TI's formulas."""

import copy

import pytest
import torch
import torch.nn.functional as F
from methods.setups import step_on, stepper
from nets import Residual, calibrated, conv_bn, images
from torch import nn

import bittrue
from bittrue.numerics.formats import Format
from bittrue.numerics.quantizer import covering_grid, straight_through


def column(vector):
    return vector.view(-1, 1, 1)


def by_formula(fold, conv, norm, x, scale):
    """`scale` is that of the folded weights."""
    deviation = (norm.running_var + norm.eps).sqrt()
    gain = norm.weight / deviation
    folded = conv.weight * gain.view(-1, 1, 1, 1)
    rounded = straight_through(folded, (folded / scale).round() * scale)
    product = F.conv2d(x, rounded, padding=1)
    frozen = product + column(norm.bias - gain * norm.running_mean)
    if fold == "static":
        return frozen
    if fold == "one-conv":
        return norm(product / column(gain))
    plain = conv(x)
    normalised = norm(plain)
    if fold == "ti":
        return straight_through(normalised, frozen)
    variance, mean = torch.var_mean(plain, (0, 2, 3), correction=0)
    batch = (variance + norm.eps).sqrt()
    return product * column(deviation / batch) + column(norm.bias - norm.weight * mean / batch)


def block_and_model(fold, per_tensor):
    torch.manual_seed(0)
    block = conv_bn(3, 4)
    # None so small that its channel rounds to zeros: ours would spare it, and the formula not.
    block[1].weight.data = torch.tensor([1.0, -0.7, 0.9, 1.2])
    options = {"bits": "w4", "layer_bits": {"0": "w4"}, "ranges": "fixed", "per_tensor": per_tensor}
    model = nn.Sequential(block, nn.Flatten())
    q = calibrated(model, images(size=4), "minmax", bn_fold=fold, **options)
    (layer,) = q.weighted_layers()
    scale = layer.deployed_parameters(None).grid.scale.detach().view(-1, 1, 1, 1)
    return block.train(), q.train(), layer, scale


@pytest.mark.parametrize("per_tensor", [True, False])
@pytest.mark.parametrize("fold", ["static", "two-conv", "one-conv", "ti"])
def test_values_gradients_and_statistics(fold, per_tensor):
    (conv, norm), q, layer, scale = block_and_model(fold, per_tensor)
    x, direction = images(size=4, seed=1), torch.randn(8, 64) / 8
    ours, theirs = q(x), by_formula(fold, conv, norm, x, scale).flatten(1)
    torch.testing.assert_close(ours, theirs)
    for result in (ours, theirs):
        result.backward(direction)
    torch.testing.assert_close(layer.weight.grad, conv.weight.grad)
    torch.testing.assert_close(layer.norm.bias.grad, norm.bias.grad)
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(getattr(layer.norm, name), getattr(norm, name))


def test_after_the_freeze_step_the_fold_is_the_deployed_one():
    _, q, layer, _ = block_and_model("two-conv", per_tensor=True)
    driver, x = stepper(q, [bittrue.Freezing(q, norms=2)]), images(size=4)
    for _ in range(4):
        step_on(q, driver, x)
    assert layer.norm.num_batches_tracked == 2
    torch.testing.assert_close(q(x), q.eval()(x))


@pytest.mark.parametrize(("narrow", "expected"), [(False, 0.9882353), (True, 21 * 12 / 254)])
def test_published_nudging(narrow, expected):
    format = Format(bits=8, low=int(narrow), high=255, zero_point=None, signed=False)
    grid = covering_grid(format, torch.tensor(-6.0), torch.tensor(6.0))
    assert grid.zero_point == 128
    assert float(grid.encode(torch.tensor(1.0)) * grid.scale) == pytest.approx(expected)


def test_bounds_move_a_thousandth_of_the_way_before_they_are_used():
    q, x = calibrated(Residual(), calibration="minmax"), 1000 * images()
    tracking = bittrue.RangeTracking(q, "minmax")
    stepper(q, [tracking])
    low, high = 0.999 * tracking.bounds[0] + 0.001 * torch.stack(x.aminmax())
    q.train()(x)
    grid = q.layers[0].quantizer.grid()
    torch.testing.assert_close(grid.scale, (high - low) / 255)
    assert grid.zero_point == (-low / grid.scale).round()
    before = grid.scale.clone()
    q.eval()(1000 * x)
    assert q.layers[0].quantizer.grid().scale == before


def test_a_shared_range_covers_all_its_writers():
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.head = nn.Conv2d(3, 2, 1), nn.Conv2d(3, 2, 1), nn.Conv2d(4, 2, 16)
            self.a.weight.data *= 100

        def forward(self, x):
            return self.head(torch.cat([self.a(x), self.b(x)], 1)).flatten(1)

    q = calibrated(Joined(), calibration="minmax", target="qnn")
    wide, narrow = (layer.quantizer for layer in q.weighted_layers()[:2])
    before, driver = wide.grid().scale.detach(), stepper(q, [bittrue.RangeTracking(q)])
    for _ in range(3):
        step_on(q, driver, images(8).sign() * images().abs().max() / 2)
    assert wide is narrow and wide.grid().scale > before / 2


def test_weights_and_activations_are_delayed_apart():
    torch.manual_seed(0)
    model, x = Residual(), images()
    options = {"calibration": "minmax", "bn_fold": "static"}
    q = calibrated(model, bits="w4a4", **options)
    ends = dict.fromkeys(("stem", "head"), "w8")
    weights_only = calibrated(model, bits="w4", layer_bits=ends, **options).train()
    rounded = copy.deepcopy(q).train()
    driver = stepper(q, [bittrue.Delay(q, weights=1, activations=2)])
    for expected in (model, weights_only, rounded):
        torch.testing.assert_close(q.train()(x), expected(x))
        assert torch.equal(q.eval()(x), copy.deepcopy(rounded).eval()(x))
        step_on(q, driver, x)
