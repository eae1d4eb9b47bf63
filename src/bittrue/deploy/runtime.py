"""Opening an exported file on the runtime that its target names."""

import json
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bittrue.deploy.runners import tensorrt
from bittrue.deploy.runners.base import OnnxFile, Runtime, metadata_of
from bittrue.deploy.runners.executorch import MAGIC, ExecuTorch
from bittrue.deploy.runners.integer import IntegerExecutor
from bittrue.deploy.runners.onnxruntime import OnnxRuntime, Reference
from bittrue.deploy.runners.openvino import OpenVino
from bittrue.deploy.runners.qnn import Htp
from bittrue.deploy.runners.qonnx import QonnxExecutor
from bittrue.deploy.runners.rules import TensorRtRules, TidlRules
from bittrue.errors import InputError
from bittrue.targets.target import Target

SUFFIXES = (".onnx", ".pte")
_FOR_ONNX: dict[str, type[OnnxFile]] = {
    "reference": Reference,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "qnn": Htp,
    "tensorrt": TensorRtRules,
    "tidl": TidlRules,
    "integer": IntegerExecutor,
    "qonnx": QonnxExecutor,
}


def require_runtime(target: Target) -> None:
    """Raises, with the install line, if the target's runtime is missing."""
    _FOR_ONNX.get(target.runtime, ExecuTorch).require(target.name)


def open_file(path: str | Path) -> Runtime:
    """An exported file, ready to be called on normalised images."""
    if not Path(path).is_file():
        raise InputError(f"The file {path} does not exist.")
    if str(path).endswith(".float.onnx") and Path(path).with_suffix(".encodings").is_file():
        quantized = str(path).removesuffix(".float.onnx") + ".onnx"
        raise InputError(f"{path} is for converters that read its encodings. Use {quantized}.")
    try:
        return open_content(Path(path).read_bytes())
    except (DecodeError, LookupError, RuntimeError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is truncated or was not exported by bittrue.") from error


def open_content(content: bytes) -> Runtime:
    if content.startswith(MAGIC, 4):
        return ExecuTorch(content)
    model = onnx.load_model_from_string(content)
    runtime = metadata_of(model).target.runtime
    if runtime == "tensorrt" and tensorrt.is_present():
        return tensorrt.TensorRt(model)
    return _FOR_ONNX[runtime](model)
