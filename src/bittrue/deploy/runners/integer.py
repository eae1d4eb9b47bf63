"""Executes a Clip graph as a fixed-point accelerator would, from the file alone."""

from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from bittrue.deploy.runners import shifts
from bittrue.deploy.runners.base import PLUMBING, Census, OnnxFile
from bittrue.deploy.runners.onnxruntime import has_known_kernels, open_session
from bittrue.deploy.runners.shifts import Fixed
from bittrue.errors import RunError
from bittrue.graph.layer import Layer

BITS = 8
Value = Fixed | np.ndarray
# The names of the inputs that older opsets have as attributes.
_ARGUMENTS = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Reshape": ("shape",),
    "Slice": ("starts", "ends", "axes", "steps"),
}


class IntegerExecutor(OnnxFile):
    """What has no integer form, such as a sigmoid, runs in onnxruntime and counts as float."""

    name = "bittrue's integer-only executor"
    caveat = "TI's own compiler was not run."

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self.stored = self.constants()
        self._parameters: dict[str, list[Fixed] | None] = {}
        self._sessions: dict[str, Any] = {}
        self._in_float: set[str] = set()

    def reproduces(self, layer: Layer) -> bool:
        return layer.integer or (layer.op.reproducible and has_known_kernels())

    def run(self, images: np.ndarray, names: tuple[str, ...]) -> list[np.ndarray]:
        values: dict[str, Value] = {self.model.graph.input[0].name: images, **self.stored}
        for node in self.model.graph.node:
            inputs = [values[name] for name in node.input if name]
            if (result := self._on_integers(node, inputs)) is not None:
                values[node.output[0]] = result
            else:
                values.update(zip(node.output, self._on_floats(node, inputs), strict=True))
        return [_real(values[name]) for name in names]

    def census(self) -> Census:
        self.run(np.zeros((1, *self.image_shape), np.float32), ())
        integer, floating = Counter[str](), Counter[str]()
        for node in self.model.graph.node:
            if node.op_type not in PLUMBING and not _is_range(node):
                (floating if node.name in self._in_float else integer)[node.op_type] += 1
        return Census(integer, floating, integer["Conv"] + integer["Gemm"])

    def _on_floats(self, node: NodeProto, inputs: list[Value]) -> list[np.ndarray]:
        feed = dict(zip(filter(None, node.input), map(_real, inputs), strict=True))
        if node.name not in self._sessions:
            types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feed.items()}
            sources = [helper.make_tensor_value_info(*each, None) for each in types.items()]
            results = [onnx.ValueInfoProto(name=name) for name in node.output]
            alone = helper.make_model(
                helper.make_graph([node], node.name, sources, results),
                opset_imports=self.model.opset_import,
                ir_version=self.model.ir_version,
            )
            self._sessions[node.name] = open_session(alone.SerializeToString())
            self._in_float.add(node.name)
        return self._sessions[node.name].run(None, feed)

    def _on_integers(self, node: NodeProto, inputs: list[Value]) -> Fixed | None:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        given |= dict(zip(_ARGUMENTS.get(node.op_type, ()), inputs[1:], strict=False))
        if _is_range(node):
            return _rounded(node, inputs[0], given)
        fixed = [each for each in inputs if isinstance(each, Fixed)]
        if not fixed or fixed[0] is not inputs[0]:
            return None
        x = fixed[0]
        if node.op_type in ("Relu", "Identity"):
            return x._replace(codes=np.maximum(x.codes, 0)) if node.op_type == "Relu" else x
        # Every other kernel reads bytes, never another kernel's accumulators.
        if any(each.codes.dtype != np.int32 for each in fixed):
            return None
        if node.op_type in ("Conv", "Gemm"):
            return self._product(node, x, given)
        if (moved := _moved(node.op_type, x.codes, given)) is not None:
            return x._replace(codes=moved)
        return _combined(node.op_type, fixed, given) if len(fixed) == len(inputs) else None

    def _product(self, node: NodeProto, x: Fixed, given: dict[str, Any]) -> Fixed | None:
        if node.name not in self._parameters:
            self._parameters[node.name] = self._whole_parameters(node, given.get("group", 1))
        if not (parameters := self._parameters[node.name]):
            return None
        weight, *bias = parameters
        if node.op_type == "Conv":
            geometry = (given[key] for key in ("kernel_shape", "strides", "pads", "dilations"))
            sums = shifts.convolve(shifts.windows(x.codes, *geometry), weight.codes, given["group"])
        else:
            sums = np.einsum("nk,ok->no", x.codes, weight.codes)
        channels = (-1, *[1] * (sums.ndim - 2))
        total = Fixed(sums.astype(np.int64), x.exponent + weight.exponent.reshape(channels))
        for each in bias:
            total = shifts.add(total, Fixed(each.codes.reshape(channels), each.exponent))
        return total

    def _whole_parameters(self, node: NodeProto, groups: int) -> list[Fixed] | None:
        """The weights and the bias, if the weights fit in bytes on the grids of the target."""
        if not all(name in self.stored for name in node.input[1:]):
            return None
        values, *bias = (self.stored[name] for name in node.input[1:])
        kind = "depthwise" if groups > 1 and values.shape[1] == 1 else "conv"
        per_channel = (kind if values.ndim > 2 else "linear") in self.target.weights.per_channel
        weight = shifts.parameter(values, per_channel)
        if not np.array_equal(weight.codes, weight.codes.astype(np.int8)):
            return None
        weight = weight._replace(codes=weight.codes.astype(np.int32))
        return [weight, *(shifts.parameter(each, by_channel=False) for each in bias)]


def _real(value: Value) -> np.ndarray:
    return value.real() if isinstance(value, Fixed) else value


def _is_range(node: NodeProto) -> bool:
    """Other Clips are the model's own functions, such as a hardtanh."""
    return node.op_type == "Clip" and node.name.endswith("/range")


def _rounded(node: NodeProto, x: Value, given: dict[str, Any]) -> Fixed:
    low, high = float(given["min"]), float(given["max"])
    if not (grid := shifts.range_of(low, high, BITS)):
        raise RunError(f"{node.name} is {low:g} to {high:g}, which is no power-of-two range.")
    return grid.requantize(x) if isinstance(x, Fixed) else grid.quantize(x)


def _moved(operator: str, codes: np.ndarray, given: dict[str, Any]) -> np.ndarray | None:
    match operator:
        case "Reshape" if 0 not in given["shape"]:
            return codes.reshape(given["shape"])
        case "Transpose":
            return codes.transpose(given["perm"])
        case "Slice" if len(given.get("axes", ())) == 1:
            part = slice(given["starts"][0], given["ends"][0], given.get("steps", [1])[0])
            return codes.take(np.arange(codes.shape[given["axes"][0]])[part], given["axes"][0])
        case "Pad" if min(given["pads"]) >= 0 and not given.keys() & {"mode", "value"}:
            return np.pad(codes, np.reshape(given["pads"], (2, -1)).T)
        case "MaxPool":
            return _max_pool(codes, given)
    return None


def _max_pool(codes: np.ndarray, given: dict[str, Any]) -> np.ndarray:
    kernel, strides, pads = given["kernel_shape"], given["strides"], np.array(given["pads"])
    dilations = given.get("dilations", (1, 1))
    if given.get("ceil_mode"):
        # A last window may hang over the end, if it starts before the padding there.
        spans = (np.array(kernel) - 1) * dilations + 1
        pads[2:] = np.minimum(pads[2:] + strides - 1, spans - 1)
    return shifts.windows(codes, kernel, strides, list(pads), dilations, -(2**BITS)).max((2, 3))


def _combined(operator: str, inputs: list[Fixed], given: dict[str, Any]) -> Fixed | None:
    x = inputs[0]
    match operator:
        case "Add":
            return shifts.add(*inputs)
        case "Mul":
            return Fixed(
                x.codes.astype(np.int64) * inputs[1].codes, x.exponent + inputs[1].exponent
            )
        case "Concat":
            parts, exponent = shifts.aligned(inputs)
            return Fixed(np.concatenate(parts, given["axis"]), exponent)
        case "GlobalAveragePool":
            return Fixed(
                x.codes.sum((2, 3), np.int64, keepdims=True), x.exponent, x.codes[0, 0].size
            )
        case "AveragePool" if "pads" in given and not given.get("ceil_mode"):
            geometry = given["kernel_shape"], given["strides"], given["pads"]
            sums = shifts.windows(x.codes, *geometry).sum((2, 3), np.int64)
            ones, fill = np.ones_like(x.codes[:1, :1]), given["count_include_pad"]
            return Fixed(sums, x.exponent, shifts.windows(ones, *geometry, fill=fill).sum((2, 3)))
    return None
