"""Each operator between convolutions, for the tests of every runtime."""

import onnx
import torch
import torch.nn.functional as F
from nets import Net, calibrated, conv_bn, images
from torch import nn


def squeezed(x):
    return x.mean((2, 3), keepdim=True)


OPERATORS = {
    "add": lambda a, b: a + b,
    "add_relu6": lambda a, b: F.relu6(a + b),
    "add_by_channel": lambda a, b: squeezed(a) + b,
    "add_by_position": lambda a, b: a[:, :1] + b,
    "add_to_position": lambda a, b: a + b[:, :1],
    "mul": lambda a, b: a * b,
    "squeeze_excite": lambda a, b: a * torch.sigmoid(squeezed(b)),
    "concat": lambda a, b: torch.cat((a, b), 1)[:, 3:11],
    "concat_relu": lambda a, b: torch.cat((a, b), -1).relu(),
    "hardtanh": lambda a, b: F.hardtanh(a) + b,
    "average_pool": lambda a, b: F.avg_pool2d(a, 2),
    "padded_average_pool": lambda a, b: F.avg_pool2d(a, 3, 1, 1),
    "uncounted_padding": lambda a, b: F.avg_pool2d(a, 3, 2, 1, count_include_pad=False),
    "adaptive_pool": lambda a, b: F.adaptive_avg_pool2d(a, (3, 2)),
    "whole_average_pool": lambda a, b: F.avg_pool2d(a, (12, 10)),
    "max_pool": lambda a, b: F.max_pool2d(a, 3, 2, ceil_mode=True).relu(),
    "pad_and_slice": lambda a, b: F.pad(a[:, 2:6, ::2, 1:], (1, 0, 0, 2, 1, 3)),
    "shuffle": lambda a, b: a.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2),
    "split": lambda a, b: torch.cat((a.chunk(2, 1)[1], b.split([3, 4, 1], 1)[1]), 1),
    "sigmoid": lambda a, b: a.sigmoid(),
    "silu": lambda a, b: F.silu(a),
    "hardswish": lambda a, b: F.hardswish(a),
    "hardsigmoid": lambda a, b: F.hardsigmoid(a),
    "leaky_relu": lambda a, b: F.leaky_relu(a, 0.1),
}


def around(name, **options):
    """A calibrated network around one operator, and its images."""

    def forward(net, x):
        return net.last(OPERATORS[name](net.a(x), net.b(x)))

    torch.manual_seed(0)
    x = images(6, (12, 10))
    net = Net(forward, a=conv_bn(3, 8), b=conv_bn(3, 8), last=nn.Conv2d(8, 8, 1))
    return calibrated(net, x, **options), x


def replace_constant(path, name, change):
    model = onnx.load(path)
    (tensor,) = [each for each in model.graph.initializer if each.name == name]
    values = change(onnx.numpy_helper.to_array(tensor))
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)


def corrupt(path, name, factor):
    replace_constant(path, name, lambda values: values * factor)
