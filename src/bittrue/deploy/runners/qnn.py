"""Qualcomm's HTP through onnxruntime's QNN provider: an emulator, unless the chip is present."""

from collections import Counter
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any

import onnx
import onnxruntime as ort

from bittrue.deploy.metadata import OUTPUT
from bittrue.deploy.quiet import silenced
from bittrue.deploy.runners.base import PLUMBING, Census
from bittrue.deploy.runners.grids import Grids
from bittrue.deploy.runners.onnxruntime import OnnxRuntime
from bittrue.graph.layer import Layer


@cache
def _registered() -> Any:
    qnn = import_module("onnxruntime_qnn")
    if not any(device.ep_name == qnn.get_ep_name() for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    return qnn


class Htp(OnnxRuntime):
    extra = ("onnxruntime_qnn", "qnn")
    strays = 0.01  # Its products now and then err by half a step.
    float_rounding = 2**-8  # It has no wider float than float16.

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self.name = f"the HTP backend of onnxruntime-qnn {version('onnxruntime-qnn')}"

    def options(self) -> ort.SessionOptions:
        qnn, options = _registered(), super().options()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        devices = [each for each in ort.get_ep_devices() if each.ep_name == qnn.get_ep_name()]
        options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path()})
        return options

    def session(self, names: tuple[str, ...] = (OUTPUT,)) -> ort.InferenceSession:
        with silenced(1):
            return super().session(names)

    def reproduces(self, layer: Layer) -> bool:
        return False

    def slack(self, bits: int) -> float:
        """It rescales with about float16's digits, so 16 bits are held to one step of 8."""
        return 0.375 if bits <= 8 else 2.0 ** (bits - 8)

    def saturates(self, layer: str) -> bool:
        return False

    def census(self) -> Census:
        """With no fallback all of the file is on the HTP, whose types are those of the file."""
        self.session()
        grids, integer, floating = Grids(self), Counter[str](), Counter[str]()
        for node in self.model.graph.node:
            if node.op_type not in PLUMBING and not grids.is_fused_clip(node):
                (integer if grids.surround(node) else floating)[node.op_type] += 1
        return Census(integer, floating, integer["Conv"] + integer["Gemm"])
