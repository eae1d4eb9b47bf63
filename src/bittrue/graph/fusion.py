"""Merges batch norms and ReLUs into the layer before them, as runtimes do."""

from collections import defaultdict
from collections.abc import Iterable

from bittrue.graph.activation import Activation
from bittrue.graph.layer import Constant, Layer
from bittrue.graph.norms import StandaloneNorm
from bittrue.graph.operators.foreign import Foreign
from bittrue.graph.operators.moves import MaxPool, Move, Reshape
from bittrue.graph.operators.pointwise import Clip, Identity, Pointwise
from bittrue.graph.weighted import Weighted


def operands(layer: Layer) -> tuple[str, ...]:
    """The inputs whose values a layer reads."""
    return layer.inputs[1:] if isinstance(layer.op, Foreign) else layer.inputs


def find_readers(layers: Iterable[Layer]) -> dict[str, list[Layer]]:
    readers = defaultdict(list)
    for layer in layers:
        for name in operands(layer):
            readers[name].append(layer)
    return readers


def fuse(layers: list[Layer]) -> list[Layer]:
    readers = find_readers(layers)
    kept: dict[str, Layer] = {}
    merged_into: dict[str, str] = {}

    def private_source(layer: Layer) -> Layer | None:
        """The layer that feeds this one and nothing else, if it has no clip yet."""
        source = kept[layer.inputs[0]]
        return source if len(readers[source.name]) == 1 and not source.clip else None

    def absorbed(layer: Layer) -> bool:
        if isinstance(layer, StandaloneNorm):
            source = private_source(layer)
            if isinstance(source, Weighted) and source.norm is None:
                source.attach(layer.norm)
                return True
        elif isinstance(layer.op, Clip):
            source = private_source(layer)
            # Clipping commutes with these.
            while source and isinstance(source.op, Reshape | MaxPool):
                source = private_source(source)
            if source and not isinstance(source, Constant):
                source.clip = None if isinstance(source.op, Move | Identity) else layer.op
                return source.clip is not None
        return False

    for layer in layers:
        layer.inputs = tuple(merged_into.get(name, name) for name in layer.inputs)
        if absorbed(layer):
            merged_into[layer.name] = layer.inputs[0]
            readers[layer.inputs[0]] = readers[layer.name]
        else:
            kept[layer.name] = Activation.of(layer) if isinstance(layer.op, Pointwise) else layer
    return list(kept.values())
