"""Reads from a QDQ file which grids lie around each node."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from bittrue.deploy.runners.base import OnnxFile

CLIPS = ("Relu", "Clip")


class FileGrid(NamedTuple):
    node: NodeProto
    scale: np.ndarray
    zero_point: np.ndarray
    """In the type of the codes."""


class Grids:
    def __init__(self, file: OnnxFile) -> None:
        self.stored, nodes = file.constants(), file.model.graph.node
        self.producers = {name: node for node in nodes for name in node.output}
        self.readers = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self.readers[name].append(node)
        self.all = [self._grid(node) for node in nodes if node.op_type.endswith("uantizeLinear")]

    def _grid(self, node: NodeProto) -> FileGrid:
        codes, scale, *zero_point = (self.stored.get(name) for name in node.input)
        assert scale is not None
        implied = np.zeros((), np.uint8 if codes is None else codes.dtype)
        return FileGrid(node, scale, next((z for z in zero_point if z is not None), implied))

    def read(self, name: str) -> FileGrid | None:
        """The grid of a tensor that has just been dequantized."""
        node = self.producers.get(name)
        return self._grid(node) if node and node.op_type == "DequantizeLinear" else None

    def written(self, name: str) -> FileGrid | None:
        """The grid of a tensor that is quantized next, perhaps after a ReLU."""
        for node in self.readers[name]:
            if node.op_type == "QuantizeLinear":
                return self._grid(node)
            if node.op_type in CLIPS:
                return self.written(node.output[0])
        return None

    def is_fused_clip(self, node: NodeProto) -> bool:
        return node.op_type in CLIPS and not self.read(node.input[0])

    def surround(self, node: NodeProto) -> bool:
        """Whether the node reads and writes nothing but codes."""
        # Other constants than weights, such as a bias or a shape, have no grid of their own.
        inputs = [name for name in node.input if name not in self.stored]
        inputs += node.input[1:2] if node.op_type in ("Conv", "Gemm") else []
        return all(map(self.read, inputs)) and bool(self.written(node.output[0]))
