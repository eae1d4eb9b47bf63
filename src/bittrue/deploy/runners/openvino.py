"""OpenVINO's CPU plugin."""

import sys
from collections import Counter
from importlib import import_module
from typing import Any

import numpy as np
import onnx

from bittrue.deploy.metadata import OUTPUT
from bittrue.deploy.runners.base import Census, OnnxFile
from bittrue.deploy.runners.saturation import saturates
from bittrue.errors import RunError

_PRODUCTS = ("Convolution", "FullyConnected", "MatMul")
_PLUMBING = {"Input", "Output", "Const", "Reorder", "Reshape", "Transpose", "Convert", "ShapeOf"}


def _import_without_telemetry() -> Any:
    """Its model converter reports every import, and OpenVINO does without it if it is absent."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules["openvino.tools.ovc"]


class OpenVino(OnnxFile):
    extra = ("openvino", "openvino")

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self.openvino = _import_without_telemetry()
        self.name = f"OpenVINO {self.openvino.__version__.partition('-')[0]}"
        self._compiled: dict[tuple[str, ...], Any] = {}

    def compiled(self, names: tuple[str, ...]) -> Any:
        if names not in self._compiled:
            core = self.openvino.Core()
            # Where it can, it would otherwise run the float parts in bfloat16.
            options = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
            try:
                model = core.read_model(self.exposing(names))
                self._compiled[names] = core.compile_model(model, "CPU", options)
            except RuntimeError as error:
                raise RunError(f"OpenVINO cannot load the file: {error}") from error
        return self._compiled[names]

    def run(self, images: np.ndarray, names: tuple[str, ...]) -> list[np.ndarray]:
        return list(self.compiled(names)(images).to_tuple())

    def saturates(self, layer: str) -> bool:
        return saturates(self, layer)

    def census(self) -> Census:
        integer, floating = Counter[str](), Counter[str]()
        for node in self.compiled((OUTPUT,)).get_runtime_model().get_ordered_ops():
            kind, precision = (
                node.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision")
            )
            if kind not in _PLUMBING and kind != "FakeQuantize":
                (integer if precision in ("u8", "i8") else floating)[kind] += 1
        return Census(integer, floating, sum(integer[kind] for kind in _PRODUCTS))
