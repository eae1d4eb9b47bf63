"""Puts quantizers where the target's declaration says, one for each call site."""

import math
from dataclasses import replace

from bittrue.graph.fusion import find_readers, operands
from bittrue.graph.layer import Layer
from bittrue.graph.operators.arithmetic import Add, Concat
from bittrue.graph.operators.base import Bounds
from bittrue.graph.operators.moves import Move
from bittrue.graph.operators.pointwise import Identity, Sigmoid
from bittrue.graph.operators.weighted import Linear
from bittrue.graph.scheme import Scheme
from bittrue.graph.substitutes import substitute
from bittrue.graph.weighted import Weighted
from bittrue.graph.widths import activation_format, assign_bits, weight_format
from bittrue.numerics.quantizer import Quantizer
from bittrue.targets.target import Target


def place(layers: list[Layer], scheme: Scheme, target: Target) -> list[Layer]:
    """Gives `layers` their quantizers, and adds layers where a reader needs another grid."""
    return _Placement(substitute(layers, target), scheme, target).run()


def grid_owner(layers: dict[str, Layer], name: str) -> Layer:
    """The layer whose quantizer, if it has one, made the values of `name`."""
    while isinstance(layers[name].op, Move):
        name = layers[name].inputs[0]
    return layers[name]


class _Placement:
    def __init__(self, layers: list[Layer], scheme: Scheme, target: Target) -> None:
        self.layers, self.target = layers, target
        self.learned = scheme.ranges == "learned"
        self.bits = assign_bits(layers, scheme)
        self.readers = find_readers(layers)
        self.by_name = {layer.name: layer for layer in layers}
        self.placed: dict[str, Layer] = {}
        self.bounds: dict[str, Bounds] = {}
        self.quantized: set[str] = set()
        """The layers that compute on quantized tensors."""
        for layer in layers:
            if self.reads_quantized(layer):
                self.quantized.add(layer.name)

    def reads_quantized(self, layer: Layer) -> bool:
        if isinstance(layer.op, Move):
            return layer.inputs[0] in self.quantized
        if self.bits[layer.name].activations is None:
            return False
        if isinstance(layer, Weighted):
            return True
        # Where nothing else rounds a tensor, as in a transformer's residual stream, these don't.
        return layer.op.kind in self.target.quantized_operators and all(
            name in self.quantized or self.feeds_weighted(name) for name in operands(layer)
        )

    def feeds_weighted(self, name: str) -> bool:
        return any(
            self.feeds_weighted(reader.name)
            if isinstance(reader.op, Move)
            else isinstance(reader, Weighted) and self.bits[reader.name].activations
            for reader in self.readers[name]
        )

    def wide_bits(self, layer: Layer) -> int:
        """Only what convolutions and linear layers read goes below 8 bits."""
        return max(self.bits[layer.name].activations or 8, 8)

    def wanted(self, reader: Layer, name: str) -> int | None:
        """The bits in which `reader` would have its input `name`. None is float."""
        if reader.name not in self.quantized or isinstance(reader.op, Move):
            return None
        if isinstance(reader, Weighted):
            return self.bits[reader.name].activations
        if isinstance(reader.op, Add) and self.target.residual == "shortcut":
            private = [each for each in reader.inputs if len(self.readers[each]) == 1]
            branches = [each for each in private if isinstance(self.by_name[each], Weighted)]
            if name in branches[:1]:
                return None
        return self.wide_bits(reader)

    def demands(self, name: str) -> set[int | None]:
        found: set[int | None] = set()
        for reader in self.readers[name]:
            moves = isinstance(reader.op, Move)
            found |= self.demands(reader.name) if moves else {self.wanted(reader, name)}
        return found or {None}

    def output_bits(self, layer: Layer) -> int | None:
        if isinstance(layer.op, Move):
            return None
        demands = self.demands(layer.name)
        if self.shares_range(layer):
            demands.add(self.wide_bits(layer))
        writes_floats = isinstance(layer.op, Linear) and self.target.float_linear_output
        kernel = layer.name in self.quantized and layer.op.has_integer_kernel
        if None in demands and not (kernel and self.target.quantized_outputs and not writes_floats):
            return None
        return max(bits or self.wide_bits(layer) for bits in demands)

    def shares_range(self, layer: Layer) -> bool:
        joins = isinstance(layer.op, Concat) and layer.name in self.quantized
        return joins and self.target.shared_concat

    def forbids_zero_point(self, layer: Layer) -> bool:
        """A reader can force symmetry on the layer that it reads."""
        readers, kinds = self.readers[layer.name], self.target.symmetric_operators
        return any(each.op.kind in kinds for each in (layer, *readers)) or any(
            self.forbids_zero_point(each) for each in readers if isinstance(each.op, Move)
        )

    def quantizer(self, bits: int, bounds: Bounds, *writers: Layer) -> Quantizer:
        symmetric = any(map(self.forbids_zero_point, writers))
        format = activation_format(bits, bounds[0] >= 0, self.target, symmetric)
        if self.target.fixed_sigmoid and all(isinstance(each.op, Sigmoid) for each in writers):
            return Quantizer(replace(format, scale=1 / (format.reach + 1)), learned=False)
        capped = bounds[0] >= 0 and not format.power_of_two
        # Learning the images' range would cost the first layer a gradient for its whole input.
        learned = self.learned and any(each.inputs for each in writers)
        return Quantizer(format, learned=learned, ceiling=bounds[1] if capped else math.inf)

    def keep(self, layer: Layer, bits: int | None) -> None:
        op = layer.clip or layer.op
        self.bounds[layer.name] = op.bounds(*(self.bounds[name] for name in layer.inputs))
        layer.quantizer = self.quantizer(bits, self.bounds[layer.name], layer) if bits else None
        self.placed[layer.name] = layer

    def on_wanted_grid(self, reader: Layer, name: str) -> str:
        bits, present = self.wanted(reader, name), grid_owner(self.placed, name).quantizer
        fits = present and (present.format.bits == bits or not isinstance(reader, Weighted))
        if bits is None or fits:
            return name
        rounded = f"{name}.a{bits}"
        if rounded not in self.placed:
            self.keep(Layer(rounded, Identity(), [name], self.placed[name].shape), bits)
        return rounded

    def share_range(self, concat: Layer) -> None:
        members = [concat, *(grid_owner(self.placed, name) for name in concat.inputs)]
        quantizers = {layer.quantizer for layer in members if layer.quantizer}
        group = [layer for layer in self.placed.values() if layer.quantizer in quantizers]
        lows, highs = zip(*(self.bounds[layer.name] for layer in group), strict=True)
        bits = max(each.format.bits for each in quantizers)
        shared = self.quantizer(bits, (min(lows), max(highs)), *group)
        for layer in group:
            layer.quantizer = shared

    def is_integer(self, layer: Layer) -> bool:
        if layer.name not in self.quantized or not layer.op.has_integer_kernel:
            return False
        quantizers = [grid_owner(self.placed, name).quantizer for name in layer.inputs]
        quantizers += [layer.quantizer, getattr(layer, "weight_quantizer", None)]
        return all(each.format.bits <= self.target.integer_bits for each in quantizers if each)

    def run(self) -> list[Layer]:
        outputs = {layer.name: self.output_bits(layer) for layer in self.layers}
        for layer in self.layers:
            layer.inputs = tuple([self.on_wanted_grid(layer, name) for name in layer.inputs])
            self.keep(layer, outputs[layer.name])
            if self.shares_range(layer):
                self.share_range(layer)
            if isinstance(layer, Weighted):
                self.quantize_weights(layer)
        for layer in self.layers:
            layer.integer = self.is_integer(layer)
        return list(self.placed.values())

    def quantize_weights(self, layer: Weighted) -> None:
        bits, layer.weight_quantizer = self.bits[layer.name], None
        if bits.weights is not None:
            channels = len(layer.weight) if layer.kind in self.target.weights.per_channel else None
            format = weight_format(bits, self.target)
            layer.weight_quantizer = Quantizer(format, channels, self.learned)
