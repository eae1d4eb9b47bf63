"""Cross-layer equalization: rescales channels so that one range suits them all.

A weak channel loses its signal on a grid that spans a strong one. Amplifying it weakens the next
layer's weights for it instead, so the factors minimise the rounding noise of both together.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.calibration.channels import Group, find_groups
from bittrue.graph.activation import Activation
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.pointwise import Clip
from bittrue.graph.weighted import Weighted

# A channel that was silent on the sample may not be so on other images.
WEAKEST = 2.0**-7
# How far an amplified channel stays below a ReLU6's bound, for the same reason.
HEADROOM = 1.25

Noise = Callable[[Tensor], Tensor]
"""A noise power, as a function of the factors."""


@dataclass
class Channels:
    """What was seen in each channel of a tensor."""

    low: Tensor
    high: Tensor
    energy: Tensor
    count: int

    @staticmethod
    def of(values: Tensor, earlier: "Channels | None") -> "Channels":
        rows = values.movedim(1, -1).flatten(0, -2)
        seen = Channels(rows.amin(0), rows.amax(0), rows.square().sum(0).double(), len(rows))
        if earlier is None:
            return seen
        ends = seen.low.minimum(earlier.low), seen.high.maximum(earlier.high)
        return Channels(*ends, seen.energy + earlier.energy, seen.count + earlier.count)

    @property
    def power(self) -> Tensor:
        power = self.energy.cpu() / self.count
        return power + power.mean() * WEAKEST**2 + 1e-30

    def extents(self) -> tuple[Tensor, Tensor]:
        """How far each channel reaches below and above zero."""
        below, above = (each.cpu().double().clamp(min=0) for each in (-self.low, self.high))
        floor = torch.maximum(below, above).max() * WEAKEST + 1e-15
        return below, above.clamp(min=floor)

    def divide(self, factors: Tensor) -> None:
        self.low, self.high = self.low / factors, self.high / factors
        self.energy = self.energy / factors.square()


def equalize(q: QuantizedModel, seen: dict[str, Channels]) -> None:
    groups = [group for group in find_groups(q) if any(each.quantizer for each in group.tensors)]
    # A per-tensor grid ties the factors of a layer's inputs to those of its outputs.
    for group in groups * (3 if any(map(_per_tensor, q.layers)) else 1):
        factors = _limited(group, seen, _best_factors(group, seen)).float().to(q.device)
        group.divide(factors)
        for layer in group.tensors:
            seen[layer.name].divide(factors)


def _per_tensor(layer: Layer) -> bool:
    quantizer = layer.weight_quantizer if isinstance(layer, Weighted) else None
    return quantizer is not None and not quantizer.channels


def _soft_max(values: Tensor) -> Tensor:
    """Of the last axis. Smooth, so that all near the top feel the gradient."""
    top = values.detach().amax(-1, keepdim=True) + 1e-30
    sixteenth_powers = (values / top).square().square().square().square()
    return (sixteenth_powers.sum(-1) + 1e-30) ** (1 / 16) * top[..., 0]


def _activation_noise(layer: Layer, channels: Channels) -> Noise:
    assert layer.quantizer is not None
    format, (below, above) = layer.quantizer.format, channels.extents()
    steps = format.high - format.low
    if format.zero_point is None:
        return lambda s: ((_soft_max(below / s) + _soft_max(above / s)) / steps) ** 2
    return lambda s: (_soft_max(below.maximum(above) / s) / format.reach) ** 2


def _folded_weight(layer: Weighted) -> Tensor:
    """As (output channels, input channels, taps)."""
    return layer.constants()[0].cpu().double().reshape(*layer.weight.shape[:2], -1)


def _producer_noise(layer: Weighted, source: Channels | None) -> Noise:
    """What a per-tensor weight grid adds to each of the layer's output channels."""
    assert layer.weight_quantizer is not None
    weight, reach = _folded_weight(layer), layer.weight_quantizer.format.reach
    largest = weight.abs().amax((1, 2))
    input_power = weight[0].numel() * (source.power.mean() if source else 1)
    return lambda s: (_soft_max(largest / s) / reach) ** 2 * input_power


def _consumer_noise(layer: Weighted, power: Tensor) -> tuple[Tensor, Noise]:
    """How much of each input channel's noise passes, and the noise of the layer's own weights.

    Both are shares of the output's power.
    """
    weight = _folded_weight(layer).unflatten(0, (len(power) // layer.weight.shape[1], -1))
    passes, largest = weight.square().sum((1, 3)).flatten(), weight.abs().amax(3)
    output_power = passes @ power + 1e-30
    quantizer, (groups, rows, _, taps) = layer.weight_quantizer, weight.shape
    if quantizer and not quantizer.channels:
        largest = largest.amax(1, keepdim=True)

    def noise(s: Tensor) -> Tensor:
        if quantizer is None:
            return s.new_zeros(())
        tops = _soft_max(largest * s.view(groups, 1, -1))
        squares = tops.square().sum(1) if quantizer.channels else _soft_max(tops[:, 0]) ** 2 * rows
        input_power = taps * (power / s**2).view(groups, -1).sum(1)
        return (squares * input_power).sum() / quantizer.format.reach**2 / output_power

    return passes / output_power, noise


def _best_factors(group: Group, seen: dict[str, Channels]) -> Tensor:
    added = [_activation_noise(each, seen[each.name]) for each in group.tensors if each.quantizer]
    for layer in group.producers:
        if isinstance(layer, Weighted) and _per_tensor(layer):
            added.append(_producer_noise(layer, seen.get(layer.inputs[0])))
    passes = torch.zeros_like(seen[group.tensors[0].name].power)
    own: list[Noise] = []
    for consumer in group.consumers:
        power = seen[consumer.inputs[0]].power
        if isinstance(consumer, Activation):
            passes = passes + 1 / power.sum()
        else:
            share, noise = _consumer_noise(consumer, power)
            passes, own = passes + share, [*own, noise]
    # Every channel counts for something, since later layers may amplify it.
    passes = passes + passes.mean() * 0.01 + 1e-30

    logs = torch.zeros_like(passes, requires_grad=True)
    optimizer = torch.optim.LBFGS([logs], max_iter=30, line_search_fn="strong_wolfe")

    def cost() -> Tensor:
        optimizer.zero_grad()
        s = logs.clamp(-20, 20).exp()
        total = sum(each(s) for each in added) * (passes @ s**2) + sum(each(s) for each in own)
        # The noise has no preference for factors that don't matter to it, so this picks 1.
        value = total.log() + 1e-3 * logs.square().mean()
        value.backward()
        return value

    with torch.enable_grad():
        optimizer.step(cost)
    return logs.detach().sub(logs.detach().mean()).exp()


def _limited(group: Group, seen: dict[str, Channels], factors: Tensor) -> Tensor:
    """The factors, such that a ReLU6 still cuts off just what it did."""
    bounded = [layer for layer in group.tensors if layer.clip and layer.clip.high < math.inf]
    for layer in bounded:
        assert layer.clip is not None
        above = seen[layer.name].extents()[1]
        factors = factors * (above / factors).max() / above.max()
        factors = factors.clamp(min=above * HEADROOM / layer.clip.high)
    # Coarse, so that rounding in the statistics cannot change them.
    factors = ((factors.log2() * 4).round() / 4).exp2()
    if not bounded:
        return factors
    factors = factors.clamp(max=1)
    if len(bounded) == 1 and layer.quantizer and layer.quantizer.format.power_of_two:
        # Such a grid can't end at 6, so the bound moves up to where it can.
        assert layer.clip is not None
        high = 2.0 ** math.ceil(math.log2(layer.clip.high))
        factors, layer.clip = factors * layer.clip.high / high, Clip(0.0, high)
    return factors
