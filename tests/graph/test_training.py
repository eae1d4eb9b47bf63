import copy
import random

import pytest
import torch
import torch.nn.functional as F
from nets import (
    Net,
    Residual,
    calibrated,
    constants,
    conv_bn,
    exported,
    images,
    run_file,
    train_steps,
)
from torch import nn

from bittrue.graph.activation import Activation
from bittrue.graph.layer import real
from bittrue.graph.lean import functions, norms, products
from bittrue.graph.operators.moves import MaxPool
from bittrue.graph.operators.weighted import Conv
from bittrue.numerics import activations
from bittrue.numerics.activations import Site, quantize
from bittrue.numerics.formats import Format


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("bn_fold", ["static", "live", "two-conv"])
def test_gradients_on_fine_grids_are_the_float_ones(bn_fold, per_tensor):
    torch.manual_seed(0)
    x = images(16)
    q = calibrated(Residual(), x, bits="w16", bn_fold=bn_fold, per_tensor=per_tensor).train()
    reference = copy.deepcopy(q)
    reference.quantizing = False
    for model in (q, reference):
        F.cross_entropy(model(x), torch.arange(16) % 5).backward()
    for ours, theirs in zip(q.parameters(), reference.parameters(), strict=True):
        assert ours.grad is not None
        if theirs.grad is not None:
            # A few values cross a ReLU's corner, and the rest agree to about 2**-15.
            assert (ours.grad - theirs.grad).norm() < 0.03 * theirs.grad.norm() + 1e-6


@pytest.mark.parametrize(
    "activation", [F.silu, F.hardswish, F.hardsigmoid, torch.sigmoid, F.leaky_relu, F.relu]
)
def test_inputs_rebuilt_from_bytes_give_plain_autograds_gradients(activation, monkeypatch):
    def forward(net, x):
        x = net.first(x)
        x = activation(x) + x
        x = x * net.gate(x.mean((2, 3), keepdim=True))
        return net.head(net.grouped(x).flatten(1))

    torch.manual_seed(0)
    parts = {"first": conv_bn(3, 4), "gate": nn.Conv2d(4, 4, 1), "head": nn.Linear(672, 5)}
    q = calibrated(Net(forward, grouped=nn.Conv2d(4, 6, 3, (2, 1), (0, 1), groups=2), **parts))
    for layer in q.layers:
        if isinstance(layer, Activation):
            layer.gains.uniform_(0.5, 2)

    def gradients():
        return torch.autograd.grad(q.train()(images()).square().sum(), list(q.parameters()))

    found = gradients()
    monkeypatch.setattr(products, "fits_bytes", lambda x: False)
    monkeypatch.setattr(products, "product", lambda op, x, *rest: op(real(x), *rest))
    torch.testing.assert_close(found, gradients(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_wide_depthwise_gradients_are_autograds(seed):
    pick = random.Random(seed).choice
    kernel, channels = pick([(5, 5), (7, 7), (1, 5), (4, 4)]), pick([1, 6, 40])
    stride, dilation = pick([(1, 1), (2, 2), (1, 3)]), pick([(1, 1), (2, 1)])
    op = Conv(kernel, stride, pick([(0, 0), (2, 2), (0, 3)]), dilation, channels)
    shapes = (3, channels, pick([13, 16]), pick([7, 14])), (channels, 1, *kernel), (channels,)
    x, weight, bias = (torch.randint(-9, 9, each).float().requires_grad_() for each in shapes)
    result = op(x, weight, bias)
    grad = torch.randint_like(result, -9, 9)
    found = op.gradients(grad, x.to(memory_format=torch.channels_last), weight, [True] * 3)
    assert all(map(torch.equal, found, torch.autograd.grad(result, (x, weight, bias), grad)))


@pytest.mark.parametrize("size", [8, 47])  # The second is large enough to be compiled.
def test_a_norm_fused_with_its_quantizer_is_the_plain_one(size):
    site = Site(torch.tensor([0.25, 0, 15, 0], requires_grad=True), Format(bits=4, low=0, high=15))
    x, upstream = torch.randn(2, 3, 6, size, size) * 3 + 1
    x.requires_grad_()
    plain = nn.BatchNorm2d(6, eps=1e-3, momentum=0.3)
    nn.init.normal_(plain.weight)
    nn.init.normal_(plain.bias)
    ours = copy.deepcopy(plain)

    expected, found = quantize(plain(x), site).values, norms.normalize(ours, x * 1, site).values
    assert (found != expected).sum() <= 2  # Only on a tie.
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    wanted, got = (
        torch.autograd.grad(values, (x, site.limits, *norm.parameters()), upstream)
        for values, norm in ((expected, plain), (found, ours))
    )
    for theirs, own in zip(wanted, got, strict=True):
        assert (own - theirs).norm() < 2**-10 * theirs.norm()  # The precision of float16.


@pytest.mark.parametrize("bits", ["w8a8", "w4a4"])
def test_overwriting_never_touches_what_another_layer_reads(bits, monkeypatch):
    def forward(net, x):
        x, y = net.first(x), net.second(x)
        x = F.silu(x) + x + F.hardswish(y)
        return net.head((x + net.third(x)).mean((2, 3)))

    parts = {"first": conv_bn(3, 4), "second": conv_bn(3, 4), "third": conv_bn(4, 4)}
    q = calibrated(Net(forward, head=nn.Linear(4, 5), **parts), bits=bits).train()

    def gradients():
        return torch.autograd.grad(q(images()).square().sum(), list(q.parameters()))

    found = gradients()
    for module in (activations, functions, norms):
        monkeypatch.setattr(module, "stored", lambda result, source, overwrite: result)
    torch.testing.assert_close(found, gradients(), rtol=0, atol=0)


def test_lean_max_pooling_has_the_usual_gradient():
    x, y = (images().requires_grad_() for _ in range(2))
    MaxPool((3, 3), (2, 2), (1, 1), (1, 1), True)(x).square().sum().backward()
    F.max_pool2d(y, 3, 2, 1, 1, True).square().sum().backward()
    assert torch.equal(x.grad, y.grad)


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("bn_fold", ["static", "live", "two-conv", "ti"])
@pytest.mark.parametrize("bits", ["w8a8", "w4a4"])
def test_degenerate_batch_norms_train_and_export(bits, bn_fold, per_tensor, tmp_path):
    torch.manual_seed(0)
    model = Residual()
    norm = model.b[1]
    norm.weight.data[:3] = torch.tensor([0, 1e-12, -1])
    norm.running_var[3] = 0
    q = calibrated(model, calibration="full", bits=bits, bn_fold=bn_fold, per_tensor=per_tensor)
    for trained in (False, True):
        path = exported(q, tmp_path)
        assert all((value > 0).all() for name, value in constants(path).items() if "scale" in name)
        assert torch.equal(run_file(path, images()), q(images()))
        if not trained:
            assert train_steps(q, steps=1).isfinite()
            assert all(each.grad.isfinite().all() for each in q.parameters())
            assert q.named_layers()["b.0"].norm.weight[0] != 0


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("calibration", ["full", "mse"])
def test_a_bias_survives_nearly_dead_weights(calibration, per_tensor, tmp_path):
    conv = nn.Conv2d(3, 2, 3)
    conv.weight.data[: 1 + per_tensor] *= 1e-8
    conv.bias.data[0] = 5
    q = calibrated(nn.Sequential(conv), calibration=calibration, per_tensor=per_tensor)
    path = exported(q, tmp_path)
    deployed = run_file(path, images())
    assert torch.equal(deployed, q(images()))
    assert (deployed[:, 0] - 5).abs().max() < 0.05
    assert abs(constants(path)["0.bias"]).max() <= 2**30


@pytest.mark.parametrize("rate", [1e3, 1e12])
def test_a_huge_rate_and_a_dead_branch_leave_ranges_valid(rate, tmp_path):
    dead = nn.Conv2d(3, 4, 1, bias=False)
    nn.init.zeros_(dead.weight)
    q = calibrated(
        Net(lambda net, x: net.live(x) + net.dead(x), live=conv_bn(3, 4), dead=dead),
        calibration="full",
    )
    train_steps(q, steps=5, optimizer=torch.optim.SGD(q.range_parameters(), rate))
    for each in q.quantizers():
        assert (each.grid().scale > 0).all() and each.grid().scale.isfinite().all()
    assert torch.equal(run_file(exported(q, tmp_path), images()), q(images()))


@pytest.mark.parametrize("bits", ["binary", "ternary", "shift2"])
def test_weights_beyond_their_levels_learn_but_do_not_drag_the_scale(bits):
    """Behind a live norm, a scale that changes no code changes nothing."""
    q = calibrated(Residual(), bits=bits, bn_fold="live").train()
    layer = q.named_layers()["b.0"]
    layer.weight.data = 100 * layer.weight.sign() * (1 + torch.rand_like(layer.weight))
    F.cross_entropy(q(images()), torch.arange(8) % 5).backward()
    assert layer.weight.grad.all()
    assert layer.weight_quantizer.stretch.grad.abs().max() < 1e-2 * layer.weight.grad.abs().max()


@pytest.mark.parametrize(("ranges", "moved"), [("learned", True), ("fixed", False)])
def test_ranges_learn_only_when_asked(ranges, moved):
    q = calibrated(Residual(), ranges=ranges)
    before = [each.grid().scale.clone() for each in q.quantizers()]
    train_steps(q)
    same = [torch.equal(a, b.grid().scale) for a, b in zip(before, q.quantizers(), strict=True)]
    shifts = [each for name, each in q.named_parameters() if name.endswith("shift")]
    assert any(shifts) == moved  # Only a range that clips something has a reason to shift.
    assert same[0], "The images' range is never learned"
    assert sum(same[1:]) <= 2 if moved else all(same)  # A ReLU6's range may rest at 6.


def test_evaluation_keeps_no_graph_and_changes_nothing():
    q = calibrated(Residual(), bits="w4a4")
    before = copy.deepcopy(q.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = q(images())
    assert not under_autocast.requires_grad and torch.equal(under_autocast, q(images()))
    assert all(torch.equal(value, before[key]) for key, value in q.state_dict().items())


def test_evaluation_follows_every_change_of_the_weights():
    q = calibrated(Residual())
    before = q(images())
    q.weighted_layers()[1].weight.data.mul_(-1)
    assert not torch.equal(q(images()), before)
    q.weighted_layers()[1].weight.data.mul_(-1)
    assert torch.equal(q(images()), before)
