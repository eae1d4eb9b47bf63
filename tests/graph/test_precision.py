import random

import pytest
import torch
from nets import Residual, calibrated, images

from bittrue.graph.lean import precision, products
from bittrue.graph.operators.weighted import Conv
from bittrue.training.cluster import Cluster
from bittrue.training.settings import Hardware

pytestmark = pytest.mark.skipif(not precision.cpu_has_bfloat16(), reason="needs AVX-512 BF16")


@pytest.fixture(autouse=True)
def small_layers_too(monkeypatch):
    monkeypatch.setattr(precision, "LEAST_WORK", 0)


def errors(found, wanted):
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, wanted, strict=True)]


def some_convolutions(count):
    pick = random.Random(0).choice
    yield Conv((3, 3), (2, 2), (1, 1), (1, 1), 1), (16, 5, 2, 1), 3
    yield Conv((3, 3), (1, 1), (1, 1), (2, 2), 1), (5, 17, 33, 33), 24
    for _ in range(count):
        kernel, stride = pick([(1, 1), (3, 3), (1, 3), (4, 4)]), pick([(1, 1), (2, 2), (4, 4)])
        op = Conv(kernel, stride, pick([(0, 0), (1, 1)]), (1, 1), 1)
        yield op, (pick([2, 5]), pick([3, 8, 17, 32]), pick([4, 7, 14]), pick([4, 7, 14])), 24


def test_gradients_of_any_convolution_are_right_but_for_one_rounding():
    torch.manual_seed(0)
    for op, shape, outputs in some_convolutions(100):
        x, weight = (
            torch.randint(-100, 100, each).float().to(memory_format=torch.channels_last)
            for each in (shape, (outputs, shape[1], *op.kernel))
        )
        inputs = x.requires_grad_(), weight.requires_grad_()
        exact = op(x.double(), weight.double())
        grad = torch.randint_like(exact, -100, 100)
        found = torch.autograd.grad(products.product(op, x, weight, None), inputs, grad.float())
        assert all(each < 2**-8 for each in errors(found, torch.autograd.grad(exact, inputs, grad)))


@pytest.mark.parametrize("bits", ["w8a8", "ternary"])
def test_float32_can_be_asked_for_and_the_forward_pass_is_the_same(bits):
    torch.manual_seed(0)
    q = calibrated(Residual(), bits=bits, bn_fold="static").train()
    weights = [layer.weight for layer in q.weighted_layers()]
    narrow = q(images())
    with Cluster(Hardware(accelerator="cpu", precision="float32")).autocast():
        wide = q(images())
    assert torch.equal(narrow, wide)
    gradients = (torch.autograd.grad(y.square().sum(), weights) for y in (narrow, wide))
    assert 0 < max(errors(*gradients)) < 2**-6  # Each of a few layers rounds to 8 bits.
