import copy

import pytest
import torch
from methods.setups import batches, one_row, setup, step_on, stepper
from nets import Net, Residual, calibrated, conv_bn, images
from torch import nn

import bittrue
from bittrue.graph.size import ideal_bytes
from bittrue.methods.blocks import blocks_of, grids_of
from bittrue.methods.cbp import Window, ascend
from bittrue.methods.constraint import constraint, level_layers

# By level set, top level and g: weights, and the authors' values for the constraint and its slope.
EXAMPLES = {
    ("binary", 0.5, 1): ([-0.75, -0.375, 0, 0.5], [0.5, 0, 0, 0], [-2, 0, 0, 2]),
    ("binary", 0.5, 2): ([-0.5, -0.375, -0.25, 0, 0.25], [0, 0.25, 0.5, 0, 0.5], [2, 2, 0, 0, -2]),
    ("ternary", 0.5, 2): (
        [-0.625, -0.4375, -0.25, -0.0625, 0, 0.1875],
        [0.25, 0.125, 0, 0.125, 0, 0],
        [-2, 2, 0, -2, 2, 0],
    ),
    ("shift1", 1, 4): (
        [-0.875, -0.625, 0.0625, 0.3125],
        [0.25, 0.25, 0.125, 0.375],
        [2, -2, 2, -2],
    ),
    ("shift2", 1, 2): (
        [-0.6875, -0.3125, 0.03125, 0.1875, 0.9375, 1.25],
        [0, 0.125, 0.0625, 0.125, 0.125, 0.5],
        [0, -2, 2, -2, -2, 2],
    ),
}
# On a boundary, the authors' code returns the boundary. These are levels.
ROUNDED = [
    [-0.5, -0.5, 0.5, 0.5],
    [-0.5, -0.5, -0.5, 0.5, 0.5],
    [-0.5, -0.5, 0, 0, 0, 0],
    [-1, -0.5, 0, 0.5],
    [-0.5, -0.25, 0, 0.25, 1, 1],
]


@pytest.mark.parametrize(("case", "rounded"), list(zip(EXAMPLES, ROUNDED, strict=True)))
def test_published_constraints(case, rounded):
    (bits, top, g), (weights, values, slopes) = case, EXAMPLES[case]
    q, layer = one_row(weights, bits, top)
    (grid,) = grids_of(blocks_of([layer]))
    found = constraint(layer.weight, grid, bits, 1 - 1 / g)
    assert [each.flatten().tolist() for each in found] == [values, slopes]
    for mode in (q.train, q.eval):
        assert mode()(torch.eye(len(weights))).flatten().tolist() == rounded


@pytest.mark.parametrize(
    ("case", "score"), [(("ternary", 0.5, 2), 0.2291667), (("shift2", 1, 2), 0.21875)]
)
def test_published_scores(case, score):
    q, _ = one_row(EXAMPLES[case][0], *case[:2])
    assert bittrue.constraint_failure(q) == pytest.approx(score)


def test_published_multipliers():
    state = [torch.zeros(2) for _ in range(3)]
    steps = {(0.5, 0): (1, 0), (0.5, 0.25): (2, 0.74414), (0, 0.25): (2.773, 1.6026)}
    for count, (value, expected) in enumerate(steps.items(), 1):
        ascend(state, torch.tensor(value), 1e-4, count)
        assert (1e4 * state[0]).tolist() == pytest.approx(expected, abs=5e-6)


def test_the_window_shrinks_on_a_stall_or_when_the_period_ends():
    window, shrunk = Window(), []
    for lagrangian in (5, 4, 4, 9, 8, 7, 6, 1):
        window.waited += 1
        shrunk.append(window.shrinks(lagrangian, period=4))
    assert shrunk == [False, False, True, False, False, False, True, False]


def test_the_rate_drops_once_and_leaves_the_optimizer_alone():
    q, layer = one_row([0.1, -0.3], "binary", 0.5)
    cbp = bittrue.ConstrainedBackprop(q, period_steps=1, lr_lambda=0, rate_drop=0.1)
    driver, divisors, moves = stepper(q, [cbp], lr=0.01), [], []
    for _ in range(12):
        divisors.append(cbp.window.divisor)
        before, layer.weight.grad = layer.weight.detach().clone(), torch.ones(1, 2)
        driver.step(torch.zeros(()))
        moves.append(float((before - layer.weight.detach())[0, 0]))
    assert divisors == [*range(1, 11), 20, 30]
    assert moves == pytest.approx([0.01] * 10 + [0.001] * 2, abs=1e-7)
    assert driver.optimizer.param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("name", ["cbp", "cbp-folded"])
def test_a_step_follows_the_clipped_gradient_of_the_lagrangian(name, layout):
    q, (cbp,) = setup(name)
    q.to(memory_format=layout)
    stepper(q, [cbp])
    cbp._share.fill_(1)
    for multipliers, *_ in cbp.multipliers:
        multipliers.fill_(0.25)
    loss = 100 * q.train()(images()).square().mean()
    loss.backward()
    expected = {p: p.grad.clone() for p in q.parameters() if p.grad is not None}
    total = float(loss.detach())
    for layer in cbp.layers:
        grid, gain = layer.weight_quantizer.grid(), layer.folding()[0].detach().view(-1, 1, 1, 1)
        scale = grid.scale.view(-1, 1, 1, 1) / (1 if layer.gain_scales_grid else gain)
        nearest = grid._replace(low=grid.low.min(), high=grid.high.max())
        level = nearest.round_(layer.weight.detach() / scale) * scale
        term = 0.25 * 2 * (layer.weight - level).abs().sum()
        pull, off_level = torch.autograd.grad(term, layer.weight)[0], layer.weight != level
        expected[layer.weight] += pull.where(off_level, torch.nan)
        total += float(term.detach())
    cbp.before_step(loss)
    assert any((each.abs() > 1).any() for each in expected.values())
    for parameter, gradient in expected.items():
        known = ~gradient.isnan()
        torch.testing.assert_close(parameter.grad[known], gradient.clamp(-1, 1)[known])
    assert float(cbp.lagrangian) == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize(("top", "limit"), [(0.5, 1), (2, 2)])
def test_weights_are_clamped_but_never_short_of_a_level(top, limit):
    q, layer = one_row([3.0, -3.0, 0.25], "binary", top)
    step_on(q, stepper(q, [bittrue.ConstrainedBackprop(q)]), torch.ones(2, 3))
    assert layer.weight.flatten().tolist() == [limit, -limit, 0.25]


def test_the_papers_scale_is_each_layers_mean_magnitude():
    q = calibrated(Residual(), calibration="minmax", bits="shift2")
    bittrue.scale_levels_by_mean(q)
    assert [layer.name for layer in level_layers(q)] == [
        layer.name for layer in q.weighted_layers()[1:-1]
    ]
    for layer in level_layers(q):
        scale = layer.weight_quantizer.grid().scale
        torch.testing.assert_close(4 * scale, layer.weight.abs().mean().expand_as(scale))


def test_the_default_period_finishes_the_schedule_and_weights_reach_their_levels():
    torch.manual_seed(0)
    model = nn.Sequential(conv_bn(3, 4), nn.ReLU(), conv_bn(4, 4), nn.Flatten(), nn.Linear(1024, 4))
    plain = calibrated(model, bits="binary")
    q = copy.deepcopy(plain)
    # Random labels give noisy gradients, which take a strong pull.
    cbp = bittrue.ConstrainedBackprop(q, lr_lambda=0.1)
    settings = {"epochs": 1, "lr": 0.02, "distillation": 0, "progress": False}
    bittrue.fit(plain, batches(96), **settings)
    bittrue.fit(q, batches(96), methods=[cbp], **settings)
    assert cbp.window.divisor >= 80
    assert bittrue.constraint_failure(q) < bittrue.constraint_failure(plain) / 10


def test_by_default_the_window_opens_the_run_and_ends_narrow():
    q, layer = one_row([0.1, -0.3], "binary", 0.5)
    cbp = bittrue.ConstrainedBackprop(q)
    driver, divisors = stepper(q, [cbp], steps=80), []
    for step in range(80):
        layer.weight.grad = torch.zeros(1, 2)
        driver.step(torch.tensor(-float(step)))  # It never stalls.
        divisors.append(cbp.window.divisor)
    assert (divisors.index(2), divisors[-1]) == (32 + 3 - 1, 80)


def test_ideal_size():
    q, _ = one_row([0.1] * 100, "ternary", 0.5)
    assert ideal_bytes(q) == 20 + 4 + 4  # 100 log2(3) bits, a scale and a bias.


def test_cbp_needs_a_level_set():
    with pytest.raises(bittrue.InputError, match="binary"):
        bittrue.ConstrainedBackprop(calibrated(Residual(), bits="w4"))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["cbp", "dampen", "freeze"])
def test_compiled_passes_on_large_layers_equal_plain_ones(name, monkeypatch):
    torch.manual_seed(0)
    layers = {"a": nn.Conv2d(3, 128, 1), "b": nn.Conv2d(128, 256, 3), "c": nn.Linear(256, 4)}
    model = Net(lambda self, x: self.c(self.b(self.a(x)).mean((2, 3))), **layers)
    start = calibrated(model, images(2, 4), bits="shift2")

    def trained():
        q, noise = copy.deepcopy(start), torch.Generator().manual_seed(0)
        method = (
            bittrue.ConstrainedBackprop(q, period_steps=1, lr_lambda=2**-10)
            if name == "cbp"
            else bittrue.Oscillations(q, name, dampening=100, flip_threshold=5e-4)
        )
        driver, weight = stepper(q, [method], lr=0.01, steps=5), q.weighted_layers()[1].weight
        for _ in range(4):
            weight.grad = torch.empty_like(weight).normal_(generator=noise)
            driver.step(torch.zeros(()))
        return weight.detach()

    compiled = trained()
    monkeypatch.setattr("bittrue.numerics.compiled.MIN_FUSED_SIZE", 2**60)
    torch.testing.assert_close(compiled, trained())
