"""onnxruntime's CPU provider: with its integer kernels, or node by node as ONNX defines them."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch

from bittrue.deploy.metadata import OUTPUT
from bittrue.deploy.runners.base import PLUMBING, Census, OnnxFile
from bittrue.deploy.runners.saturation import saturates
from bittrue.errors import RunError
from bittrue.graph.layer import Layer


def open_session(model: bytes, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    providers = None if options and options.has_providers() else ["CPUExecutionProvider"]
    try:
        return ort.InferenceSession(model, options, providers, enable_fallback=False)
    except Exception as error:  # Its error types have no base class of their own.
        raise RunError(f"onnxruntime cannot load the file: {error}") from error


def has_known_kernels() -> bool:
    """Other processors' kernels round differently from those that bittrue reproduces."""
    return bool(torch.cpu.get_capabilities().get("avx2"))


class OnnxRuntime(OnnxFile):
    """With default options."""

    name = f"onnxruntime {ort.__version__}"

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self._sessions: dict[tuple[str, ...], ort.InferenceSession] = {}

    def options(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = 3  # It warns of each constant that it leaves unfolded.
        return options

    def reproduces(self, layer: Layer) -> bool:
        return has_known_kernels() and (layer.integer or layer.op.reproducible)

    def saturates(self, layer: str) -> bool:
        return saturates(self, layer)

    def session(self, names: tuple[str, ...] = (OUTPUT,)) -> ort.InferenceSession:
        if names not in self._sessions:
            self._sessions[names] = open_session(self.exposing(names), self.options())
        return self._sessions[names]

    def run(self, images: np.ndarray, names: tuple[str, ...]) -> list[np.ndarray]:
        return self.session(names).run(None, {self.model.graph.input[0].name: images})

    def census(self) -> Census:
        options = self.options()
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder) / "optimized.onnx")
            open_session(self.model.SerializeToString(), options)
            graph = onnx.load(options.optimized_model_filepath).graph
        integer, floating = Counter[str](), Counter[str]()
        coded: set[str] = set()
        for node in graph.node:
            on_codes = node.op_type.startswith("QLinear") or coded.intersection(node.input[:1])
            # QGemm writes floats unless its eighth input gives it an output scale.
            writes_floats = node.op_type == "DequantizeLinear" or (
                node.op_type == "QGemm" and not any(node.input[7:])
            )
            if node.op_type == "QuantizeLinear" or (on_codes and not writes_floats):
                coded.update(node.output)
            if node.op_type not in PLUMBING:
                (integer if on_codes else floating)[node.op_type] += 1
        return Census(integer, floating, integer["QLinearConv"] + integer["QGemm"])


class Reference(OnnxRuntime):
    """Stands in where the target's own runtime is not at hand."""

    name = f"onnxruntime {ort.__version__} with its optimizer off"
    caveat = "The target's own runtime was not run, and this one computes in float."

    def options(self) -> ort.SessionOptions:
        options = super().options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    def reproduces(self, layer: Layer) -> bool:
        return False

    def census(self) -> Census:
        return Census(Counter(), self.operators(), None)
