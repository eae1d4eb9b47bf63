"""Writes a model's layers as an ONNX graph. Subclasses say how quantization is spelled."""

import copy

import onnx
from onnx import TensorProto, helper

from bittrue.deploy.metadata import OUTPUT, Metadata
from bittrue.deploy.writers.onnx_graph import OnnxGraph
from bittrue.deploy.writers.translation import translate_foreign
from bittrue.errors import InputError
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.foreign import Foreign
from bittrue.graph.operators.moves import Move
from bittrue.graph.placement import grid_owner
from bittrue.graph.weighted import Deployed, Weighted
from bittrue.numerics.quantizer import Grid


class Writer:
    """By itself it writes the float model. A layer's float result is named after the layer."""

    def __init__(self, q: QuantizedModel, opset: int) -> None:
        self.q, self.layers, self.graph = q, q.named_layers(), OnnxGraph(opset)
        self.emit = self.graph.emit
        self.results: dict[str, str] = {}

    def grid(self, name: str) -> Grid | None:
        quantizer = grid_owner(self.layers, name).quantizer
        return quantizer.grid() if quantizer else None

    def deployed(self, layer: Weighted) -> Deployed:
        return layer.deployed_parameters(self.grid(layer.inputs[0]))

    def read(self, name: str) -> str:
        """A float tensor that holds the result of the layer `name`."""
        return self.results[name]

    def operands(self, layer: Layer) -> list[str]:
        inputs = [self.read(name) for name in layer.inputs] or [layer.name]
        if not layer.inputs and layer.constants():
            inputs = []
        keys = ("weight", "bias")
        named = zip(keys, layer.constants(), strict=False)
        return inputs + [self.graph.constant(value, f"{layer.name}.{key}") for key, value in named]

    def move(self, layer: Layer) -> str:
        return self.graph.named(layer.op.write(self.emit, *self.operands(layer)), layer.name)

    def compute(self, layer: Layer) -> str:
        return layer.write(self.emit, *self.operands(layer))

    def finish(self, layer: Layer, result: str) -> str:
        """Applies the layer's clip and its quantizer."""
        if layer.clip:
            result = layer.clip.write(self.emit, result)
        return self.graph.named(result, layer.name)

    def write(self) -> onnx.ModelProto:
        translated = translate_foreign(self.q, self.graph)
        for layer in self.q.layers:
            self.graph.scope = layer.name
            if isinstance(layer.op, Move):
                self.results[layer.name] = self.move(layer)
            elif isinstance(layer.op, Foreign):
                self.results[layer.name] = self.finish(layer, translated(layer, self.read))
            else:
                self.results[layer.name] = self.finish(layer, self.compute(layer))
        self.graph.scope = OUTPUT
        last = self.read(self.q.layers[-1].name)
        if self.graph.nodes and self.graph.nodes[-1].output[0] == last:
            self.graph.nodes[-1].output[0] = OUTPUT
        else:
            self.graph.named(last, OUTPUT)
        return self._model()

    def _declared(self, name: str, layer: Layer) -> onnx.ValueInfoProto:
        sizes: list[int | str | None] = [abs(size) for size in layer.shape]
        if not self.q.target.static_batch:
            sizes = [n if n >= 0 else "batch" if n == -1 else None for n in layer.shape]
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)

    def _model(self) -> onnx.ModelProto:
        first, last = self.q.layers[0], self.q.layers[-1]
        model = self.graph.model(self._declared(first.name, first), self._declared(OUTPUT, last))
        helper.set_model_props(model, Metadata.of(self.q).entries())
        try:
            onnx.checker.check_model(model)
        except onnx.checker.ValidationError as error:
            cause = str(error).splitlines()[0]
            raise InputError(
                f"The model cannot be written in opset {self.graph.opset}: {cause}"
            ) from None
        if self.q.target.static_batch:
            _add_shapes(model)
        return model


def _add_shapes(model: onnx.ModelProto) -> None:
    """Compilers for fixed shapes want every tensor's size in the file."""
    standard = copy.deepcopy(model)
    for node in standard.graph.node:
        if node.domain:  # Our custom operators only round.
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
    inferred = onnx.shape_inference.infer_shapes(standard, data_prop=True)
    model.graph.value_info.extend(inferred.graph.value_info)
