import numpy as np
import pytest
import torch
from nets import Residual, calibrated, images

import bittrue
from bittrue.calibration.histogram import Histogram
from bittrue.calibration.ranges import activation_grid
from bittrue.calibration.settings import CalibrationSettings
from bittrue.numerics.formats import Format
from bittrue.numerics.quantizer import covering_grid


def grid_for(values, bits, **settings):
    seen = Histogram(values.device)
    for part in values.chunk(7):
        seen.add(part, 1)
    format = Format(bits=bits, low=0, high=2**bits - 1, zero_point=None)
    return activation_grid(seen, format, CalibrationSettings(**settings))


def heavy_tailed(seed):
    torch.manual_seed(seed)
    return torch.randn(50_000) * torch.randn(50_000) + seed / 2


def test_minmax_spans_the_extremes():
    values = heavy_tailed(0)
    scale = grid_for(values, 8, calibration="minmax").scale
    assert scale == pytest.approx(float(values.max() - values.min()) / 255)


def test_percentile_matches_sorting():
    values = heavy_tailed(1)
    low, high = values.quantile(torch.tensor([0.01, 0.99]))
    scale = grid_for(values, 8, calibration="percentile", percentile=99).scale
    assert scale == pytest.approx(float(high - low) / 255, rel=2**-6)  # A bin at either end.


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("seed", range(3))
def test_least_squares_is_as_good_as_a_search_over_the_values(bits, seed):
    values = heavy_tailed(seed)

    def error(grid):
        return (grid.encode(values) * grid.scale - values).square().mean()

    found, shares = grid_for(values, bits), torch.linspace(0.05, 1, 20)
    ranges = ((values.min() * below, values.max() * above) for below in shares for above in shares)
    assert error(found) <= 1.03 * min(error(covering_grid(found.format, *each)) for each in ranges)


def test_batching_does_not_change_the_histogram():
    values, whole, parts = heavy_tailed(2), Histogram("cpu"), Histogram("cpu")
    whole.add(values, 1)
    for part in reversed(values.chunk(9)):
        parts.add(part, 1)
    assert torch.equal(whole.counts, parts.counts) and whole.counts.sum() == len(values)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("calibration", ["full", "mse", "minmax"])
def test_a_non_finite_value_is_named_and_changes_nothing(bad, calibration):
    q = calibrated(Residual())
    before = {key: value.clone() for key, value in q.state_dict().items()}
    spoiled = images() * 3
    spoiled[2, 0, 0, 0] = bad
    with pytest.raises(bittrue.InputError, match="not finite in images"):
        bittrue.calibrate(q, [images(), spoiled], calibration=calibration)
    assert all(torch.equal(value, before[key]) for key, value in q.state_dict().items())


def test_calibration_needs_images_and_running_needs_calibration():
    q = bittrue.prepare(Residual(), images())
    with pytest.raises(bittrue.InputError, match="at least one image"):
        bittrue.calibrate(q, [])
    for mode in (True, False):
        with pytest.raises(RuntimeError, match="calibrate"):
            q.train(mode)(images())


def test_labels_and_generators_are_taken_and_the_mode_is_kept():
    q = bittrue.prepare(Residual().train(), images())
    bittrue.calibrate(q, ((images(seed=seed), torch.zeros(8)) for seed in range(2)))
    assert q.calibrated and q.training
    bittrue.calibrate(q, [{"image": images(), "label": torch.zeros(8)}], calibration="minmax")
    assert q.layers[0].quantizer.grid().scale.item() * 255 == pytest.approx(
        np.ptp(images().numpy())
    )
