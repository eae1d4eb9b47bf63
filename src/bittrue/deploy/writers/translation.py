"""Has PyTorch's exporter translate the float operators that bittrue does not know."""

from collections.abc import Callable

import onnx
import torch
from torch import Tensor, nn

from bittrue.deploy.quiet import quiet
from bittrue.deploy.writers.onnx_graph import OnnxGraph
from bittrue.errors import InputError, RunError
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.foreign import Foreign

MIN_OPSET = 18
# Later opsets only add types to these operators, and fused ones that few runtimes have.
MAX_OPSET = 22

Read = Callable[[str], str]


def check_translatable(q: QuantizedModel, opset: int) -> None:
    for layer in q.layers:
        if isinstance(layer.op, Foreign) and opset < MIN_OPSET:
            raise InputError(f"{layer.name} needs opset {MIN_OPSET} or later.")


def translate_foreign(q: QuantizedModel, graph: OnnxGraph) -> Callable[[Layer, Read], str]:
    """A function that adds one foreign layer's nodes to `graph`, and returns their result."""
    foreign = [layer for layer in q.layers if isinstance(layer.op, Foreign)]
    source = _export(q, foreign, min(graph.opset, MAX_OPSET)) if foreign else onnx.GraphProto()
    producers = {name: node for node in source.node for name in node.output}
    constants = {each.name: each for each in source.initializer}
    results = {layer.name: each.name for layer, each in zip(foreign, source.output, strict=True)}
    copied = {"": "", **{each.name: q.layers[0].name for each in source.input}}

    def copy(name: str, read: Read) -> str:
        if name in copied:
            return copied[name]
        if name in constants:
            copied[name] = graph.constant(onnx.numpy_helper.to_array(constants[name]))
            return copied[name]
        node = producers[name]
        if node.domain == "bittrue":
            return read(node.attribute[0].s.decode())
        inputs = [copy(each, read) for each in node.input]
        first = graph.emit(node.op_type, *inputs)
        added = graph.nodes[-1]
        added.attribute.extend(node.attribute)
        added.output.extend(f"{first}{index}" for index in range(1, len(node.output)))
        copied.update(zip(node.output, added.output, strict=True))
        return copied[name]

    def translated(layer: Layer, read: Read) -> str:
        # A node of its own takes the layer's name, since others may share the copied ones.
        return graph.emit("Identity", copy(results[layer.name], read))

    return translated


class _ForeignLayers(nn.Module):
    """Computes the foreign layers alone, each on placeholders that name its inputs."""

    def __init__(self, q: QuantizedModel, foreign: list[Layer]) -> None:
        super().__init__()
        self.sites = [(layer.op, layer.inputs[1:]) for layer in foreign]
        self.kinds: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}

        def note(layer: Layer, *inputs: Tensor) -> Tensor:
            result = layer.in_float(*inputs)
            self.kinds[layer.name] = layer.shape, result.dtype
            return result

        self.example = torch.zeros(1 if q.target.static_batch else 2, *q.layers[0].shape[1:])
        q.walk(self.example, note)

    def forward(self, images: Tensor) -> list[Tensor]:
        def placeholder(name: str) -> Tensor:
            shape, dtype = self.kinds[name]
            sizes = [size if size >= 0 else -size * images.shape[0] for size in shape]
            return torch.onnx.ops.symbolic(
                "bittrue::Read", (images,), {"layer": name}, dtype=dtype, shape=sizes, version=1
            )

        return [op(images, *map(placeholder, inputs)) for op, inputs in self.sites]


def _export(q: QuantizedModel, foreign: list[Layer], opset: int) -> onnx.GraphProto:
    module = _ForeignLayers(q, foreign).eval()
    try:
        with quiet():
            program = torch.onnx.export(
                module,
                (module.example,),
                dynamic_shapes=None if q.target.static_batch else ({0: torch.export.Dim.DYNAMIC},),
                opset_version=opset,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise RunError(
            f"A float operator has no ONNX form: {str(cause).splitlines()[0]}"
        ) from error
    assert program is not None
    return program.model_proto.graph
