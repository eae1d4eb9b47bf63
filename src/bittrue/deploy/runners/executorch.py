"""ExecuTorch's runtime, with its XNNPACK backend."""

import copy
import json
from collections import Counter
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from bittrue.deploy.metadata import OUTPUT, Metadata
from bittrue.deploy.quiet import quiet, silenced
from bittrue.deploy.runners.base import Census, Runtime
from bittrue.deploy.runners.onnxruntime import has_known_kernels
from bittrue.deploy.writers.pte import DESCRIPTION, write_program
from bittrue.errors import RunError
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.moves import Move
from bittrue.graph.operators.pointwise import Identity

MAGIC = b"ET"
"""What a program holds from its fifth byte on."""


class ExecuTorch(Runtime):
    extra = ("executorch", "executorch")
    hides_layers = True

    def __init__(self, content: bytes, names: tuple[str, ...] = (OUTPUT,)) -> None:
        self.require("executorch")
        self.name, self.names = f"ExecuTorch {version('executorch')} with XNNPACK", names
        with quiet(), silenced(2):
            from executorch import runtime

            self.program = runtime.Runtime.get().load_program(content)
        self.description = json.loads(self.program.load_method(DESCRIPTION).execute([])[0])
        shapes = self.program.metadata("forward")
        super().__init__(
            Metadata.read(self.description),
            tuple(shapes.input_tensor_meta(0).sizes()[1:]),
            shapes.output_tensor_meta(names.index(OUTPUT)).sizes()[1],
        )

    @cached_property
    def method(self) -> Any:
        with silenced(2):
            return self.program.load_method("forward")

    def reproduces(self, layer: Layer) -> bool:
        return has_known_kernels() and (layer.integer or isinstance(layer.op, Move | Identity))

    def run(self, images: np.ndarray, names: tuple[str, ...]) -> list[np.ndarray]:
        try:
            results = self.method.execute([torch.from_numpy(images)])
        except RuntimeError as error:
            raise RunError(f"ExecuTorch cannot run the file: {error}") from error
        return [results[self.names.index(name)].numpy().copy() for name in names]

    def tensor_names(self) -> set[str]:
        return set(self.names)

    def census(self) -> Census:
        """As lowering left it: a loaded program does not list its delegates' operators."""
        integer, floating = (
            Counter(self.description["census"][k]) for k in ("integer", "floating")
        )
        return Census(integer, floating, integer["convolution"] + integer["linear"])

    def opened_up(self, q: QuantizedModel) -> Runtime:
        """A program hides its inner tensors, so they come from a twin that is lowered from `q`."""
        layers = [each for each in q.layers if each.inputs and not isinstance(each.op, Move)]
        names = (*(layer.name for layer in layers), OUTPUT)
        return ExecuTorch(write_program(copy.deepcopy(q).cpu().eval(), names), names)
