"""Finds the sets of tensors whose channels can be rescaled without changing the float model."""

import math
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from bittrue.graph.activation import Activation
from bittrue.graph.fusion import operands
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.norms import Normalized
from bittrue.graph.operators.arithmetic import Add, AveragePool, GlobalPool, Mul
from bittrue.graph.operators.moves import Dropout, MaxPool, Pad, Reshape, Slice
from bittrue.graph.operators.pointwise import Identity
from bittrue.graph.weighted import Weighted, by_output


@dataclass(eq=False)
class Group:
    """Dividing these tensors by a factor for each channel is undone in their consumers."""

    tensors: list[Layer] = field(default_factory=list)
    producers: list[Layer] = field(default_factory=list)
    consumers: list[Weighted | Activation] = field(default_factory=list)
    blocked: bool = False

    def divide(self, factors: Tensor) -> None:
        for layer in self.producers:
            for tensor in _output_gains(layer):
                tensor /= by_output(factors, tensor)
        for layer in self.consumers:
            if isinstance(layer, Activation):
                layer.gains[0] *= factors
            else:
                weight = layer.weight
                groups = factors.view(-1, weight.shape[1])
                columns = groups.repeat_interleave(len(weight) // len(groups), 0)
                weight.mul_(columns.view(*columns.shape, *[1] * (weight.ndim - 2)))


def _output_gains(layer: Layer) -> list[Tensor]:
    """The tensors that together scale a layer's output channels."""
    if isinstance(layer, Activation):
        return [layer.gains[1]]
    if isinstance(layer, Normalized) and layer.norm is not None:
        return [] if layer.norm.weight is None else [layer.norm.weight, layer.norm.bias]
    if isinstance(layer, Weighted):
        return [each for each in (layer.weight, layer.bias, layer.correction) if each is not None]
    return []


def _carried(layer: Layer, sources: list[Layer]) -> list[Layer]:
    """The inputs whose channel factors pass through to the layer's output."""
    op = layer.op
    if any(each.shape[:2] != layer.shape[:2] or len(each.shape) not in (2, 4) for each in sources):
        return []
    if isinstance(op, Mul):
        return [] if sources[0] is sources[1] else [max(sources, key=_size)]
    by_position = isinstance(op, Pad) and not (op.before[1] or op.after[1])
    keeps = Add | AveragePool | GlobalPool | MaxPool | Dropout | Identity | Reshape | Slice
    return sources if by_position or isinstance(op, keeps) else []


def _size(layer: Layer) -> int:
    return math.prod(layer.shape[1:])


def shared_layers(q: QuantizedModel) -> set[Layer]:
    """Those that cannot be changed without changing another."""
    parts = {
        layer: [id(each) for each in (*layer.parameters(), *layer.buffers())]
        for layer in q.layers
        if isinstance(layer, Normalized)
    }
    ranges = {id(each) for quantizer in q.quantizers() for each in quantizer.state()}
    uses = Counter(part for each in parts.values() for part in each if part not in ranges)
    return {layer for layer, each in parts.items() if any(uses[part] > 1 for part in each)}


def find_groups(q: QuantizedModel) -> list[Group]:
    layers, shared = q.named_layers(), shared_layers(q)

    def adjustable(layer: Layer) -> bool:
        if isinstance(layer, Activation):
            # Gains are float multiplications, which would take an integer kernel's place.
            return q.target.channel_gains and layer.has_channels and not layer.integer
        return layer not in shared

    group_of: dict[Layer, Group] = {}
    for layer in q.layers:
        sources = [layers[name] for name in operands(layer)]
        carried = _carried(layer, sources)
        group = group_of[layer] = Group(tensors=[layer])
        if not carried:
            group.producers.append(layer)
            group.blocked = not (_output_gains(layer) and adjustable(layer))
        group.blocked |= len(layer.shape) not in (2, 4) or bool(layer.clip and layer.clip.low)
        for source in sources:
            if source in carried:
                _merge(group, group_of[source], group_of)
            elif isinstance(layer, Weighted | Activation) and adjustable(layer):
                group_of[source].consumers.append(layer)
            else:
                group_of[source].blocked = True
    # Distillation compares these two with the float model's.
    for layer in filter(None, (q.layers[-1], q.last_map)):
        group_of[layer].blocked = True
    return [group for group in dict.fromkeys(group_of.values()) if not group.blocked]


def _merge(group: Group, other: Group, group_of: dict[Layer, Group]) -> None:
    if other is not group:
        group.tensors += other.tensors
        group.producers += other.producers
        group.consumers += other.consumers
        group.blocked |= other.blocked
        group_of |= dict.fromkeys(other.tensors, group)
