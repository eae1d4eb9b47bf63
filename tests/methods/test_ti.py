import pytest
import torch
from methods.setups import batches, step_on, stepper
from nets import Residual, calibrated, conv_bn, images
from torch import nn

import bittrue
from bittrue.methods.ti import without_outliers
from bittrue.methods.tracking import histogram_bounds
from bittrue.numerics.bias import narrow_bias
from bittrue.numerics.formats import Format
from bittrue.numerics.quantizer import covering_grid

WEIGHTS = Format(bits=8, low=-128, high=127, rounding="half_away", power_of_two=True)
SIGNED = Format(bits=8, low=-128, high=127, rounding="half_up", power_of_two=True)
UNSIGNED = Format(bits=8, low=0, high=255, signed=False, rounding="half_up", power_of_two=True)


def for_ti(model=None, **options):
    torch.manual_seed(0)
    return calibrated(model or Residual(), calibration="minmax", target="tidl-pow2", **options)


@pytest.mark.parametrize(("format", "third"), [(WEIGHTS, -2), (SIGNED, -1)])
def test_published_grid(format, third):
    values = torch.tensor([0.3, -0.3, -0.005859375, 0.5])
    grid = covering_grid(format, *values.aminmax())
    assert (256 * grid.encode(values) * grid.scale).tolist() == [77, -77, third, 127]


@pytest.mark.parametrize(
    ("inputs", "step", "expected"),
    [
        # The bias's own step is 1/128, on which it is 90 and -38.
        (SIGNED, 2**-10, [720, -304]),
        (SIGNED, 2**-5, [22, -9]),
        (UNSIGNED, 2**-14, [11520, -4864]),
        # A constant of 128 is no signed input, so 11469 and -4915 become multiples of 127.
        (SIGNED, 2**-14, [90 * 127, -38 * 127]),
        # Both overflow int16, and then an int8.
        (UNSIGNED, 2**-20, [127 * 255, -128 * 255]),
    ],
)
def test_narrow_bias(inputs, step, expected):
    codes = narrow_bias(torch.tensor([0.7, -0.3]), torch.tensor(step), WEIGHTS, inputs)
    assert codes.tolist() == expected


def test_the_histogram_drops_a_negligible_tail():
    values = torch.cat([torch.linspace(10, 100, 50_000), torch.tensor([0.0, 255.0])])
    assert histogram_bounds(values).tolist() == [9, 101]
    assert histogram_bounds(values[-100:]).tolist() == [0, 255]
    assert histogram_bounds(torch.full((9,), 3.0)).tolist() == [3, 3]


def test_the_histogram_sees_every_second_row_and_column_of_large_maps():
    torch.manual_seed(0)
    phases = torch.tensor([[0.0, 1], [2, 3]])
    seen = {tuple(histogram_bounds(phases.repeat(1, 1, 3, 3)).tolist()) for _ in range(40)}
    assert seen == {(0, 0), (1, 1), (2, 2), (3, 3)}
    assert histogram_bounds(phases.repeat(1, 1, 2, 2)).tolist() == [0, 3]


def test_bounds_are_a_plain_mean_from_the_second_batch_on():
    q = for_ti()
    tracking = bittrue.RangeTracking(q)
    driver, scales = stepper(q, [tracking]), []
    for size in (100, 1, 5, 9):
        step_on(q, driver, size * images().sign())
        scales.append(float(q.layers[0].quantizer.grid().scale))
    assert tracking.bounds[0].tolist() == pytest.approx([-5, 5])
    assert scales == [128 / 128, 1 / 128, 4 / 128, 8 / 128]


def test_a_range_that_stands_in_for_a_relu6_stays_near_6():
    q = for_ti()
    step_on(q, stepper(q, [bittrue.RangeTracking(q)]), 1000 * images())
    assert q.named_layers()["expand.0"].quantizer.grid().scale == 8 / 256


def test_weight_ranges_follow_the_folded_weights():
    q = for_ti(per_channel_depthwise=True)
    layers = {layer.kind: layer for layer in q.weighted_layers()}
    layers["conv"].weight.data *= 8
    layers["depthwise"].weight.data[0] *= 1e-6
    before = layers["conv"].weight_quantizer.grid().scale.detach()
    step_on(q, stepper(q, [bittrue.RangeTracking(q)]), images())
    assert layers["conv"].weight_quantizer.grid().scale == 8 * before
    scales = layers["depthwise"].weight_quantizer.grid().scale
    assert scales[0] == scales.max() / 256


@pytest.mark.parametrize(
    ("largest", "median", "limit"), [(40, 0.3, 7.5), (15, 0.3, 15), (40, 3, 40)]
)
def test_outliers_are_clamped_only_if_large_in_both_ways(largest, median, limit):
    weights = torch.tensor([-largest, median, -median, 0.01, largest])
    assert without_outliers(weights)[[0, -1]].tolist() == [-limit, limit]


def test_the_weight_constraint_leaves_weights_on_a_finer_grid():
    model = nn.Sequential(conv_bn(3, 4), nn.Flatten(), nn.Linear(1024, 2))
    model[0][1].weight.data = torch.tensor([1.0, 1, 0, -1])
    model[0][0].weight.data[0, 0, 0, 0] = 100
    q = for_ti(model)
    layer = q.weighted_layers()[0]
    coarse, dead = layer.weight_quantizer.grid().scale.detach(), layer.weight[2].clone()
    in_float = q.float_copy()(images())
    bittrue.constrain_weights(q)
    grid = layer.weight_quantizer.grid()
    steps = layer.weight_on_grid() / grid.scale
    assert grid.scale <= coarse / 16 and steps.max().round() == 120
    torch.testing.assert_close(steps, steps.round())
    assert torch.equal(layer.weight[2], dead)
    assert torch.equal(q.float_copy()(images()), in_float)


def test_bias_calibration_closes_a_twentieth_of_the_gap_a_batch():
    torch.manual_seed(0)
    model, x = nn.Sequential(conv_bn(3, 4)).eval(), images() + 1
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    q = calibrated(model, x, bits="w2", layer_bits={"0": "w2"})
    gap = (q(x) - model(x)).mean(0)
    bittrue.calibrate_biases(q, [x] * 10)
    assert gap.abs().max() > 0.1
    torch.testing.assert_close((q(x) - model(x)).mean(0), 0.95**10 * gap)


def test_bias_calibration_tracks_ranges():
    q = for_ti()
    before = q.layers[0].quantizer.grid().scale.clone()
    bittrue.calibrate_biases(q, [4 * images()] * 2)
    assert q.layers[0].quantizer.grid().scale > before
    assert not any(each.observer for each in q.quantizers())


@pytest.mark.parametrize("tracks", [True, False])
def test_halfway_freezes_norms_and_then_ranges(tracks):
    q = for_ti(bn_fold="ti")
    methods = [bittrue.RangeTracking(q)] if tracks else []
    methods.append(bittrue.Freezing(q, halfway=True))
    driver, moved = stepper(q, methods, lr=1e-3, epochs=6, steps=1), []
    mean = q.live_norms()[0].running_mean
    ranges = methods[0].bounds if tracks else q.layers[1].quantizer.stretch
    for x, _ in batches(6):
        before = mean.clone(), ranges.detach().clone()
        step_on(q, driver, x)
        moved.append([not torch.equal(*pair) for pair in zip(before, (mean, ranges), strict=True)])
    assert moved == [[True, True]] * 2 + [[False, True]] * 2 + [[False, False]] * 2
    assert q.live_norms()
