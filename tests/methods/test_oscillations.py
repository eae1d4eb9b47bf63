import pytest
import torch
from methods.setups import one_row, stepper
from nets import Residual, calibrated

import bittrue


def follow(remedy, paths, **options):
    """Moves each weight along its path, on a grid whose step is 1."""
    q, layer = one_row([float(path[0]) for path in paths], "w4", 7, ranges="fixed")
    method = bittrue.Oscillations(q, remedy, **options)
    driver = stepper(q, [method], steps=len(paths[0]) - 1)
    for weights in list(zip(*paths, strict=True))[1:]:
        layer.weight.data.copy_(torch.tensor(weights))
        driver.step(torch.zeros(()))
    return layer.weight.flatten().tolist(), driver.figures


PATHS = [
    [2.4, 2.4, 2.6] * 20,  # Flips, and is mostly at 2.
    [index / 10 for index in range(60)],  # Crosses many levels, in one direction.
    [1.1, 0.9] * 30,  # Turns within one level.
    [0.25] * 60,
]


def test_only_reversals_between_levels_count():
    weights, figures = follow("track", PATHS)
    assert figures == {"oscillating": 25, "frozen": 0}
    assert weights == pytest.approx([path[-1] for path in PATHS])


def test_freezing_pins_a_weight_to_its_usual_level():
    weights, figures = follow("freeze", PATHS)
    assert figures == {"oscillating": 0, "frozen": 25}
    assert weights == pytest.approx([2, *(path[-1] for path in PATHS[1:])])


def test_dampening_rises_and_spares_clipped_weights():
    q, layer = one_row([0.25, 1.75, 9.0], "w4", 7, ranges="fixed")
    driver = stepper(q, [bittrue.Oscillations(q, "dampen", dampening=0.5)], steps=2)
    for strength in (0, 0.25, 0.5):
        layer.weight.grad = torch.ones(1, 3)
        driver.step(torch.zeros(()))
        expected = [1 + 2 * strength * error for error in (0.25, -0.25, 0)]
        assert layer.weight.grad.flatten().tolist() == pytest.approx(expected)


def test_bad_input():
    with pytest.raises(bittrue.InputError, match="Did you mean dampen"):
        bittrue.Oscillations(calibrated(Residual()), "dampem")
    with pytest.raises(bittrue.InputError, match="quantized weights"):
        bittrue.Oscillations(calibrated(Residual(), bits="float"))
