"""Collects ONNX nodes and constants under names that come from the layers."""

from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from bittrue import __version__

# Inputs that were attributes in older opsets: the first opset with inputs, and the names before.
_ONCE_ATTRIBUTES = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes", "steps")),
}


def to_array(value: Any, dtype: Any = None) -> np.ndarray:
    array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
    return array.astype(dtype or (np.float32 if array.dtype == np.float64 else array.dtype))


class OnnxGraph:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.scope = ""
        """The layer being written."""
        self._counts: Counter[str] = Counter()

    def _fresh(self, stem: str) -> str:
        name = f"{self.scope}/{stem}"
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}_{self._counts[name]}"

    def constant(self, value: Any, name: str | None = None, dtype: Any = None) -> str:
        name = name or self._fresh("constant")
        self.constants[name] = numpy_helper.from_array(to_array(value, dtype), name)
        return name

    def emit(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        since, keys = _ONCE_ATTRIBUTES.get(op_type, (0, ()))
        if self.opset < since:
            attributes |= dict(zip(keys, inputs[1:], strict=False))
            inputs = inputs[:1]
            if attributes.get("steps") == [1]:
                del attributes["steps"]
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = self._fresh(op_type)
        self.nodes.append(helper.make_node(op_type, names, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def named(self, tensor: str, name: str) -> str:
        """Gives `tensor`, which nothing has read yet if it is the newest, a lasting name."""
        if tensor != name:
            if not (tensor.endswith(".out") and self.nodes[-1].output[0] == tensor):
                self.emit("Identity", tensor)
            self.nodes[-1].output[0] = name
        return name

    def model(self, images: onnx.ValueInfoProto, logits: onnx.ValueInfoProto) -> onnx.ModelProto:
        used = {name for node in self.nodes for name in node.input}
        constants = [each for name, each in self.constants.items() if name in used]
        standard = [helper.make_opsetid("", self.opset)]
        custom = [helper.make_opsetid(name, 1) for name in {n.domain for n in self.nodes} if name]
        return helper.make_model(
            helper.make_graph(self.nodes, "bittrue", [images], [logits], constants),
            opset_imports=standard + custom,
            ir_version=max(helper.find_min_ir_version_for(standard), 4),
            producer_name="bittrue",
            producer_version=__version__,
        )
