"""Running an exported file on the runtime that its target names."""

import json
import tempfile
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime as ort
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from bittrue.deploy.writer import METADATA_VERSION
from bittrue.errors import InputError, RunError
from bittrue.preprocessing import Preprocessing

# These compute nothing, whatever their type.
_PLUMBING = {
    *("QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Constant", "Shape"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "ReorderInput", "ReorderOutput"),
}


class Census(NamedTuple):
    """How many operators of each type the runtime really runs."""

    integer: Counter[str]
    floating: Counter[str]
    integer_products: int
    """Convolutions and linear layers on integer kernels."""


def session(model: bytes, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    try:
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its error types have no base class of their own.
        raise RunError(f"onnxruntime cannot load the file: {error}") from error


def feed(session: ort.InferenceSession, images: Tensor) -> dict[str, Any]:
    (expected,) = session.get_inputs()
    if list(images.shape[1:]) != expected.shape[1:]:
        sizes = f"{expected.shape[1:]}, not {list(images.shape[1:])}"
        raise InputError(f"The file takes images of shape {sizes}: it is another model's.")
    return {expected.name: images.detach().float().cpu().contiguous().numpy()}


class OnnxRuntime:
    """onnxruntime's CPU provider, with default options."""

    name = f"onnxruntime {ort.__version__}"

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        metadata = {each.key: each.value for each in model.metadata_props}
        self.classes: list[str] | None = json.loads(metadata.get("classes", "null"))
        preprocessing = json.loads(metadata.get("preprocessing", "null"))
        self.preprocessing = Preprocessing(**preprocessing) if preprocessing else None
        self._exposing: ort.InferenceSession | None = None

    def options(self) -> ort.SessionOptions:
        return ort.SessionOptions()

    @cached_property
    def session(self) -> ort.InferenceSession:
        return session(self.model.SerializeToString(), self.options())

    def __call__(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, feed(self.session, images))[0])

    def tensor_names(self) -> set[str]:
        return {name for node in self.model.graph.node for name in node.output}

    def inspect(self, images: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """The values of inner tensors. Every call must ask for the same ones."""
        if self._exposing is None:
            model = onnx.ModelProto()
            model.CopyFrom(self.model)
            del model.graph.output[:]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
            self._exposing = session(model.SerializeToString(), self.options())
        values = self._exposing.run(list(names), feed(self._exposing, images))
        return {name: torch.from_numpy(value) for name, value in zip(names, values, strict=True)}

    def census(self) -> Census:
        options = self.options()
        options.log_severity_level = 3
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder) / "optimized.onnx")
            session(self.model.SerializeToString(), options)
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
            if node.op_type not in _PLUMBING:
                (integer if on_codes else floating)[node.op_type] += 1
        return Census(integer, floating, integer["QLinearConv"] + integer["QGemm"])


class Reference(OnnxRuntime):
    """Runs each node as ONNX defines it, where the target's own runtime is not at hand."""

    name = f"onnxruntime {ort.__version__} with its optimizer off"

    def options(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options


RUNTIMES = {"onnxruntime": OnnxRuntime, "reference": Reference}


def open_file(path: str | Path) -> OnnxRuntime:
    """An exported file, ready to be called on normalised images."""
    if not Path(path).is_file():
        raise InputError(f"The file {path} does not exist.")
    try:
        model = onnx.load_model_from_string(Path(path).read_bytes())
        ours = json.loads({each.key: each.value for each in model.metadata_props}["bittrue"])
        if ours["version"] > METADATA_VERSION:
            raise InputError(f"{path} was written by a newer bittrue. Upgrade to read it.")
        return RUNTIMES[ours["target"]["runtime"]](model)
    except (DecodeError, LookupError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is truncated or was not exported by bittrue.") from error
