import itertools
import math
from dataclasses import asdict

import pytest
import torch
from nets import Residual, calibrated, images
from torch import nn

import bittrue
from bittrue.calibration.allocation import Allocation
from bittrue.calibration.budget import Budget
from bittrue.calibration.costs import integer_share, multiply_accumulates
from bittrue.calibration.faults import divergence, find_faults
from bittrue.calibration.rescue import widen
from bittrue.graph.scheme import Bits


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Residual().eval()


def prepared(model, **options):
    return bittrue.prepare(model, images(), **options)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        (3.5, Budget("bits", None, 3.5)),
        ("4 MB", Budget("bytes", 4e6)),
        ("1.5GBOPs", Budget("bit operations", 1.5e9)),
        ("2e6bops", Budget("bit operations", 2e6)),
        ("W4A4", Budget("bit operations", None, 4, 4)),
    ],
)
def test_budgets_as_people_write_them(text, parsed):
    assert Budget.parse(text) == parsed


@pytest.mark.parametrize(
    ("budget", "options", "message"),
    [
        ("1", {}, "Unknown budget"),
        ("4000000", {}, "Unknown budget"),
        ("4 MiB", {}, "Unknown budget"),
        ("0.1kB", {}, "needs at least"),
        ("w4a4", {"bits": "binary"}, "needs bits such as"),
        ("300kBOPs", {"target": "tidl"}, "needs at least"),
    ],
)
def test_a_budget_is_refused_before_any_image_is_read(model, budget, options, message):
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.analyze(prepared(model, **options), [], budget)


def test_damage_estimates_the_divergence_of_rounding_one_layer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))
    x = torch.randn(2048, 64)
    first, _ = bittrue.analyze(bittrue.prepare(model, x), x, images=len(x)).layers
    for bits, estimate in (("w4", first.weight_damage[4]), ("w16a4", first.input_damage[4])):
        q = calibrated(model, x, bits="float", layer_bits={"0": bits})
        assert estimate == pytest.approx(divergence(q, model, [x]), rel=0.25)


def test_analysis_changes_nothing_and_ignores_batching(model):
    q, x = prepared(model).train(), images(16)
    before = {key: value.clone() for key, value in q.state_dict().items()}
    with torch.no_grad():
        whole = bittrue.analyze(q, [(x, torch.zeros(16))])
    assert whole == bittrue.analyze(q, [*x.split(8), images(seed=1)], images=16)
    assert q.training and all(parameter.grad is None for parameter in q.parameters())
    assert all(torch.equal(before[key], value) for key, value in q.state_dict().items())


@pytest.mark.parametrize(
    ("budget", "figure"), [(3, "packed_bytes"), ("w4a4", "bit_operations"), ("2kB", None)]
)
def test_the_chosen_bits_fit_and_beat_uniform_ones(model, budget, figure):
    analysis = bittrue.analyze(prepared(model), images(32), budget)
    mixed, uniform = asdict(analysis.mixed), asdict(analysis.uniform)
    assert mixed[figure] <= uniform[figure] if figure else mixed["stored_bytes"] <= 2000
    assert mixed["damage"] < uniform["damage"]
    q = calibrated(model, layer_bits=analysis.layer_bits)
    for layer in q.weighted_layers():
        assert layer.weight_quantizer.format.bits == Bits.parse(mixed["bits"][layer.name]).weights


def test_the_solver_finds_what_trying_everything_finds(model):
    q = prepared(model, layer_bits={"stem": "w8a8", "head": "w6a8", "a": "w4a8"})
    analysis = bittrue.analyze(q, images(), 3.5)
    assert analysis.mixed.bits["head"] == "w6a8" and "head" not in list(analysis.layer_bits)[3:]
    free = [each for each in analysis.layers if each.name not in ("stem.0", "head", "a.0")]
    least = min(
        sum(layer.weight_damage[width] for layer, width in zip(free, widths, strict=True))
        for widths in itertools.product(free[0].weight_damage, repeat=len(free))
        if sum(layer.weights * (width - 3.5) for layer, width in zip(free, widths, strict=True))
        <= 0
    )
    chosen = (
        each.weight_damage[Bits.parse(analysis.mixed.bits[each.name]).weights] for each in free
    )
    assert sum(chosen) == pytest.approx(least)


def test_a_target_limits_the_choices(model):
    allocation = Allocation(prepared(model, target="tidl"), "w4a8")
    assert {bits.activations for each in allocation.choices.values() for bits in each} == {8}


def test_multiply_accumulates_are_counted_for_one_image(model):
    q = prepared(model, layer_bits={"stem": "float"})
    work = {layer.name: multiply_accumulates(layer) for layer in q.weighted_layers()}
    assert (work["stem.0"], work["depthwise.0"], work["head"]) == (27 * 8 * 256, 9 * 16 * 64, 40)
    assert integer_share(q) == pytest.approx(100 - 100 * work["stem.0"] / sum(work.values()))


def spiked(first_width):
    """Layer 2 has an output that nothing reads, and that swamps the others' grid."""
    torch.manual_seed(0)
    widths = (first_width, first_width, 8, 8, 4)
    model = nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))
    with torch.no_grad():
        model[2].bias[0], model[3].weight[:, 0] = 300, 0
        model[3].weight.mul_(30)
    return model, torch.randn(64, first_width)


def widened(model, x, target):
    q = calibrated(model, x, "minmax", target=target)
    return q, widen(q, [x], lambda scheme: bittrue.prepare(q, x, **asdict(scheme)))


@pytest.mark.parametrize(
    ("target", "wider"),
    [("onnxruntime", {"3": "w8a16"}), ("openvino", {"2": "float", "3": "float"}), ("tidl", {})],
)
def test_a_ruinous_tensor_gets_the_bits_that_the_target_has(target, wider):
    model, x = spiked(128)
    q, scheme = widened(model, x, target)
    worst = find_faults(q, [x])[0]
    assert (worst.layer, worst.part) == ("2", "output") and worst.share > 95
    assert scheme.layer_bits == wider
    after = divergence(calibrated(model, x, "minmax", **asdict(scheme)), model, [x])
    before = divergence(q, model, [x])
    assert after < before / 20 if wider else math.isclose(after, before)


def test_no_tensor_is_widened_at_the_cost_of_the_integer_kernels():
    q, scheme = widened(*spiked(8), "onnxruntime")
    assert scheme == q.scheme
