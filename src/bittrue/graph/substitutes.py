"""Rewrites layers that a target has no kernel for, in terms of those that it has."""

import torch
from torch import nn

from bittrue.graph.activation import Activation
from bittrue.graph.layer import Layer
from bittrue.graph.norms import StandaloneNorm
from bittrue.graph.operators.arithmetic import Mul
from bittrue.graph.operators.pointwise import HardSigmoid, HardSwish, Sigmoid, SiLU
from bittrue.graph.operators.weighted import Conv
from bittrue.graph.weighted import Weighted
from bittrue.targets.target import Target

GATES = {SiLU.kind: Sigmoid(), HardSwish.kind: HardSigmoid()}


def substitute(layers: list[Layer], target: Target) -> list[Layer]:
    return [part for layer in layers for part in _parts(layer, target)]


def _parts(layer: Layer, target: Target) -> list[Layer]:
    if layer.op.kind not in target.substituted_operators:
        return [layer]
    if isinstance(layer, StandaloneNorm) and len(layer.shape) == 4:
        parts = [_as_depthwise(layer)]
    elif isinstance(layer, Activation) and not layer.rescales:
        gate = Activation(f"{layer.name}.gate", GATES[layer.op.kind], layer.inputs, layer.shape)
        parts = [gate, Layer(layer.name, Mul(), [*layer.inputs, gate.name], layer.shape)]
    else:
        return [layer]
    parts[-1].clip = layer.clip
    return parts


def _as_depthwise(layer: StandaloneNorm) -> Layer:
    """A convolution that changes nothing, with the batch norm folded into it."""
    channels = layer.shape[1]
    # Qualcomm's HTP fails to compile a depthwise convolution of one pixel.
    op, weight = Conv((3, 3), (1, 1), (1, 1), (1, 1), channels), torch.zeros(channels, 1, 3, 3)
    weight[:, :, 1, 1] = 1
    conv = Weighted(layer.name, op, layer.inputs, layer.shape)
    conv.hold(nn.Parameter(weight, requires_grad=False), None)
    conv.attach(layer.norm, layer.fold)
    return conv
