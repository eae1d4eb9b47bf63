"""Goes through the float and the quantized model side by side, and mends each layer in turn."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from bittrue.calibration.channels import shared_layers
from bittrue.calibration.rounding import round_weights
from bittrue.graph.layer import Layer, real
from bittrue.graph.model import QuantizedModel
from bittrue.graph.weighted import Weighted, by_output
from bittrue.numerics.quantizer import Coded

MEMORY = 2**31
# At 8 bits, the gain from rounding wider layers with care isn't worth its time.
MAX_8_BIT_WIDTH = 1024

Pair = tuple[list[Tensor], list[Tensor | Coded]]
"""A tensor in the float and in the quantized model, a chunk of images at a time."""


def mend_layers(q: QuantizedModel, chunks: list[Tensor], skip: Collection[str]) -> None:
    shared = shared_layers(q)

    def step(layer: Layer, *inputs: Pair) -> Pair:
        if not inputs:
            return [layer.in_float()] * len(chunks), [layer.exact()] * len(chunks)
        exact, rounded = zip(*inputs, strict=True)
        in_float = [layer.in_float(*each) for each in zip(*exact, strict=True)]
        if isinstance(layer, Weighted) and layer.weight_quantizer and layer not in shared:
            _mend(layer, exact[0], [real(each) for each in rounded[0]], skip)
        return in_float, [layer.exact(*each) for each in zip(*rounded, strict=True)]

    largest = max(abs(math.prod(layer.shape)) for layer in q.layers)
    # An input and an output in each of the two models, in float32.
    chunks = chunks[: max(1, MEMORY // (16 * largest * len(chunks[0])))]
    q.walk((chunks, chunks), step)


def _mend(
    layer: Weighted, exact: list[Tensor], rounded: list[Tensor], skip: Collection[str]
) -> None:
    assert layer.weight_quantizer is not None
    wanted = _mean_output(layer, exact, *layer.constants())
    coarse = layer.weight_quantizer.format.bits < 8 or not layer.weight_quantizer.channels
    refits = "rounding" not in skip and (coarse or layer.weight[0].numel() <= MAX_8_BIT_WIDTH)
    if refits:
        round_weights(layer, exact, rounded)
    # A refit leaves the mean to the bias, and would ruin the layer without it.
    if refits or "bias_correction" not in skip:
        codes, grid, bias, _ = layer.deployed_parameters(None)
        found = _mean_output(layer, rounded, codes * by_output(grid.scale, codes), bias)
        shift_output(layer, wanted - found)


def _mean_output(layer: Weighted, chunks: list[Tensor], *parameters: Tensor | None) -> Tensor:
    """The layer is linear, so the mean of its output follows from the mean image."""
    total = torch.stack([each.sum(0, keepdim=True) for each in chunks]).sum(0)
    output = layer.op(total / sum(map(len, chunks)), *parameters)
    return output.movedim(1, -1).flatten(0, -2).mean(0)


def shift_output(layer: Weighted, shift: Tensor) -> None:
    if layer.norm is None or layer.norm.running_mean is None:
        layer.correction += shift
    else:
        # Not into beta: a live norm measures its mean afresh, and would count the shift twice.
        gain = layer.folding()[0]
        layer.norm.running_mean -= torch.where(gain.abs() > 2**-40, shift / gain, 0.0)
