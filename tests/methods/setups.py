"""Every method on a small network, as several tests need them."""

import torch
from nets import Residual, calibrated, images
from torch import nn

import bittrue
from bittrue.numerics.quantizer import Grid

# For each: what `prepare` takes, and the methods.
SETUPS = {
    "cbp": (
        {"bits": "ternary"},
        lambda q: [bittrue.ConstrainedBackprop(q, period_steps=5, lr_lambda=1e-2)],
    ),
    "cbp-folded": (
        {"bits": "shift2-a8", "per_tensor": True},
        lambda q: [bittrue.ConstrainedBackprop(q, period=1)],
    ),
    "ti": (
        {"target": "tidl-pow2", "bn_fold": "ti"},
        lambda q: [bittrue.RangeTracking(q), bittrue.Freezing(q, norms=2, ranges=5)],
    ),
    "mindspore": (
        {"bn_fold": "two-conv"},
        lambda q: [bittrue.RangeTracking(q, "minmax"), bittrue.Freezing(q, norms=6)],
    ),
    "delay": ({"bits": "w4a4"}, lambda q: [bittrue.Delay(q, weights=2, activations=5)]),
    "dampen": ({"bits": "w2a4"}, lambda q: [bittrue.Oscillations(q, "dampen")]),
    "freeze": (
        {"bits": "w2a4", "per_tensor": True},
        lambda q: [bittrue.Oscillations(q, "freeze", flip_threshold=5e-4)],
    ),
}


def setup(name, zero_gamma=False):
    options, methods = SETUPS[name]
    torch.manual_seed(0)
    model = Residual()
    if zero_gamma:
        model.a[1].weight.data[0] = 0
        model.b[1].weight.data.zero_()
    q = calibrated(model, calibration="minmax", **options)
    return q, methods(q)


def batches(count=4, seed=0):
    return [(images(4, seed=seed + index), torch.arange(4)) for index in range(count)]


def one_row(weights, bits, top, **options):
    """A linear layer of these weights, whose highest code stands for `top`, and its model."""
    linear = nn.Linear(len(weights), 1, bias=False)
    linear.weight.data = torch.tensor([weights])
    x = torch.ones(2, len(weights))
    q = calibrated(nn.Sequential(linear), x, "minmax", bits=bits, layer_bits={"0": bits}, **options)
    (layer,) = q.weighted_layers()
    scale, low, high, format = layer.weight_quantizer.grid()
    layer.weight_quantizer.start_at(
        Grid(torch.full_like(scale, top / format.high), low, high, format)
    )
    return q, layer


def stepper(q, methods, lr=0.0, epochs=1, steps=100):
    optimizer = torch.optim.SGD(q.parameters(), lr)
    return bittrue.Stepper(optimizer, methods, epochs=epochs, steps_per_epoch=steps)


def step_on(q, driver, x):
    q.train().zero_grad()
    loss = q(x).square().mean()
    loss.backward()
    driver.step(loss)
