"""The reference executor of the `qonnx` package."""

from collections import Counter
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx

from bittrue.deploy.runners.base import PLUMBING, Census, OnnxFile
from bittrue.deploy.runners.onnxruntime import has_known_kernels
from bittrue.deploy.writers.qonnx import DOMAIN
from bittrue.errors import RunError
from bittrue.graph.layer import Layer

# It holds every tensor of a batch, and opens a session for each node of each batch.
AT_ONCE = 4
_QUANTIZERS = ("Quant", "BipolarQuant")
_KEEP_CODES = ("MaxPool", "Pad", "Slice", *PLUMBING)
_INTEGER_KERNELS = (
    *("Conv", "Gemm", "Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool"),
    *_KEEP_CODES,
)
# With a constant, these only apply a scale or a bias, and compilers fold them into thresholds.
_FOLDED = ("Mul", "Div", "Add")


class QonnxExecutor(OnnxFile):
    extra = ("qonnx", "qonnx")
    domains = ("", DOMAIN)
    caveat = "FINN and hls4ml were not run."

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self.name = f"the executor of qonnx {version('qonnx')}"
        # An Identity ends each translated float operator, which has the batch size built in.
        self.at_once = 1 if any(n.op_type == "Identity" for n in model.graph.node) else AT_ONCE
        self._wrappers: dict[int, Any] = {}

    def reproduces(self, layer: Layer) -> bool:
        return layer.integer or (layer.op.reproducible and has_known_kernels())

    def _for_batch(self, count: int) -> Any:
        from qonnx.core.modelwrapper import ModelWrapper

        if count not in self._wrappers:
            wrapper = ModelWrapper(self.model, make_deepcopy=True)
            self._wrappers[count] = wrapper if count == 1 else _resized(wrapper, count)
        return self._wrappers[count]

    def run(self, images: np.ndarray, names: tuple[str, ...]) -> list[np.ndarray]:
        from qonnx.core.onnx_exec import execute_onnx

        feed = {self.model.graph.input[0].name: images}
        try:
            values = execute_onnx(self._for_batch(len(images)), feed, True)
        except Exception as error:  # It raises nothing more specific.
            raise RunError(f"qonnx cannot run the file: {error}") from error
        return [values[name] for name in names]

    def census(self) -> Census:
        """An operator counts as integer if it reads only the results of Quant nodes."""
        stored = {each.name for each in self.model.graph.initializer}
        integer, floating, coded = Counter[str](), Counter[str](), set[str]()
        for node in self.model.graph.node:
            kind, inputs = node.op_type, node.input
            folded = kind in _FOLDED and inputs[1] in stored
            data = inputs[:2] if kind in ("Conv", "Gemm") else set(inputs) - stored
            on_codes = coded.issuperset(data)
            if kind in _QUANTIZERS or (on_codes and (folded or kind in _KEEP_CODES)):
                coded.update(node.output)
            if not (folded or kind in (*_QUANTIZERS, *PLUMBING, "Relu", "Clip")):
                (integer if on_codes and kind in _INTEGER_KERNELS else floating)[kind] += 1
        return Census(integer, floating, integer["Conv"] + integer["Gemm"])


def _resized(wrapper: Any, count: int) -> Any:
    from qonnx.transformation.infer_shapes import InferShapes

    del wrapper.graph.value_info[:]
    for end in (wrapper.graph.input[0], wrapper.graph.output[0]):
        end.type.tensor_type.shape.dim[0].dim_value = count
    return wrapper.transform(InferShapes(), make_deepcopy=False)
