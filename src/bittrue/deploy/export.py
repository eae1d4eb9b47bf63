"""Writing the files that a target's runtime loads."""

import copy
from pathlib import Path
from typing import Any

import torch

from bittrue.deploy.qdq import QdqWriter, needed_opset
from bittrue.deploy.settings import ExportSettings
from bittrue.errors import InputError
from bittrue.files import atomic
from bittrue.graph.model import QuantizedModel

DEFAULT_OPSET = 18
OPSETS = range(9, 26)


def file_name(q: QuantizedModel) -> str:
    return "model.onnx"


def frozen_copy(q: QuantizedModel) -> QuantizedModel:
    """`q` on the CPU and in `eval()`, so that writing it disturbs no training."""
    q.require_calibration()
    return copy.deepcopy(q).cpu().eval()


@torch.no_grad()
def export(q: QuantizedModel, path: str | Path, **options: Any) -> list[Path]:
    """Writes `q` for its target and returns the files. `options` are `ExportSettings` fields."""
    settings, q = ExportSettings(**options), frozen_copy(q)
    opset = settings.opset_version or max(DEFAULT_OPSET, needed_opset(q))
    if opset not in OPSETS:
        raise InputError(f"opset_version must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    storage = settings.weight_storage or ("int8" if q.target.weights.signed else "uint8")
    model = QdqWriter(q, opset, storage == "int8").write()
    with atomic(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
    return [Path(path)]
