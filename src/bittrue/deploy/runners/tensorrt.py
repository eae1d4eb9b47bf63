"""TensorRT itself, where it and a GPU are present."""

import json
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx
import torch

from bittrue.deploy.metadata import OUTPUT
from bittrue.deploy.runners.base import Census, OnnxFile
from bittrue.deploy.runners.rules import tensorrt_rules, worded
from bittrue.errors import RunError

LARGEST_BATCH = 16
_PLUMBING = ("Reformat", "NoOp", "Constant", "Shuffle")


def is_present() -> bool:
    return find_spec("tensorrt") is not None and torch.cuda.is_available()


class TensorRt(OnnxFile):
    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self.trt = import_module("tensorrt")
        self.name = f"TensorRT {self.trt.__version__} on {torch.cuda.get_device_name()}"
        self.at_once = self.at_once or LARGEST_BATCH
        self.logger = self.trt.Logger(self.trt.Logger.ERROR)
        self.loader = self.trt.Runtime(self.logger)
        self._contexts: dict[tuple[str, ...], tuple[Any, Any]] = {}

    def broken_rules(self) -> list[str]:
        return worded("TensorRT", tensorrt_rules(self))

    def _built(self, names: tuple[str, ...]) -> tuple[Any, Any]:
        """The engine with these outputs, and its execution context."""
        if names not in self._contexts:
            trt, builder = self.trt, self.trt.Builder(self.logger)
            flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
            network = builder.create_network(flags)
            parser = trt.OnnxParser(network, self.logger)
            if not parser.parse(self.exposing(names)):
                raise RunError(f"TensorRT cannot read the file: {parser.get_error(0)}")
            if not (plan := builder.build_serialized_network(network, self._config(builder))):
                raise RunError("TensorRT cannot build an engine from the file.")
            engine = self.loader.deserialize_cuda_engine(plan)
            self._contexts[names] = engine, engine.create_execution_context()
        return self._contexts[names]

    def _config(self, builder: Any) -> Any:
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        config.clear_flag(self.trt.BuilderFlag.TF32)
        config.profiling_verbosity = self.trt.ProfilingVerbosity.DETAILED
        shapes = [(count, *self.image_shape) for count in (1, self.at_once, self.at_once)]
        profile.set_shape(self.model.graph.input[0].name, *shapes)
        config.add_optimization_profile(profile)
        return config

    def run(self, images: np.ndarray, names: tuple[str, ...]) -> list[np.ndarray]:
        (engine, context), source = self._built(names), self.model.graph.input[0].name
        context.set_input_shape(source, images.shape)
        buffers = {source: torch.from_numpy(images).cuda()}
        for name in names:
            dtype = self.trt.nptype(engine.get_tensor_dtype(name))
            shape = tuple(context.get_tensor_shape(name))
            buffers[name] = torch.from_numpy(np.empty(shape, dtype)).cuda()
        for name, buffer in buffers.items():
            context.set_tensor_address(name, buffer.data_ptr())
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RunError("TensorRT failed to run the file.")
        return [buffers[name].cpu().numpy() for name in names]

    def census(self) -> Census:
        inspector = self._built((OUTPUT,))[0].create_engine_inspector()
        described = inspector.get_engine_information(self.trt.LayerInformationFormat.JSON)
        integer, floating = Counter[str](), Counter[str]()
        for layer in json.loads(described)["Layers"]:
            if (kind := layer.get("LayerType", "unknown")) not in _PLUMBING:
                (integer if "Int8" in json.dumps(layer.get("Inputs")) else floating)[kind] += 1
        # It merges convolutions that share an input, so their number says nothing.
        return Census(integer, floating, None)
