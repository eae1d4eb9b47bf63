"""Writing the files that a target's runtime loads."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from bittrue.deploy import encodings
from bittrue.deploy.runners.rules import TIDL_OPSET
from bittrue.deploy.runtime import open_content, require_runtime
from bittrue.deploy.settings import ExportSettings
from bittrue.deploy.writers.clips import ClipWriter
from bittrue.deploy.writers.pte import write_program
from bittrue.deploy.writers.qdq import QdqWriter, lowest_opset, narrowest_opset
from bittrue.deploy.writers.qonnx import QonnxWriter
from bittrue.deploy.writers.translation import check_translatable
from bittrue.errors import InputError, RunError
from bittrue.files import atomic
from bittrue.graph.model import QuantizedModel, require_prepared
from bittrue.numerics.quantizer import covering_grid
from bittrue.options import from_keywords

OPSETS = range(9, 26)
_OTHER_WRITERS = {"integer": ClipWriter, "qonnx": QonnxWriter}
# What has TIDL take the ranges from the file, rather than calibrate its own.
IMPORT_SETTINGS = {
    "integer": {
        "compile_options": {
            "tensor_bits": 8,
            "accuracy_level": 0,
            "advanced_options:quantization_scale_type": 1,
        },
        "native_importer": {"quantizationStyle": 3, "calibrationOption": 64},
    },
    "tidl": {
        "compile_options": {
            "tensor_bits": 8,
            "accuracy_level": 0,
            "advanced_options:prequantized_model": 1,
        }
    },
}


def file_name(q: QuantizedModel) -> str:
    return "model.pte" if q.target.runtime == "executorch" else "model.onnx"


def frozen_copy(q: QuantizedModel) -> QuantizedModel:
    """`q` on the CPU and in `eval()`, so that writing it disturbs no training."""
    require_prepared(q)
    q.require_calibration()
    return copy.deepcopy(q).cpu().eval()


def check_deployable(q: QuantizedModel, settings: ExportSettings) -> None:
    """Refuses now what could not be exported or verified once `q` is trained."""
    require_runtime(q.target)
    _check(q, settings)
    # Only trying tells which shapes the HTP takes, and which float operators ExecuTorch does.
    if q.target.runtime == "qnn" or (q.target.runtime == "executorch" and q.float_layers()):
        _rehearse(q, settings)


@torch.no_grad()
def _rehearse(q: QuantizedModel, settings: ExportSettings) -> None:
    """Has the runtime load `q` with made-up ranges."""
    q = copy.deepcopy(q).cpu().eval()
    for quantizer in q.quantizers():
        end = torch.ones_like(quantizer.start_scale)
        quantizer.start_at(covering_grid(quantizer.format, -end, end))
    try:
        open_content(_main_file(q, settings)).census()
    except RunError as error:
        in_float = ", ".join(q.float_operators()[:5])
        clue = in_float and f", whose float layers begin with {in_float}"
        raise InputError(
            f"The target {q.target.name} cannot run this model{clue}. {error}"
        ) from error


@torch.no_grad()
def export(q: QuantizedModel, path: str | Path, **options: Any) -> list[Path]:
    """Writes `q` for its target, and returns the files, `path` first.

    `options` are the fields of `ExportSettings`.
    """
    settings, q, path = from_keywords(ExportSettings, options), frozen_copy(q), Path(path)
    _check(q, settings)
    files = {path: _main_file(q, settings)}
    if for_import := IMPORT_SETTINGS.get(q.target.runtime):
        files[path.with_suffix(".tidl.json")] = json.dumps(for_import, indent=2).encode()
    if version := _encodings_version(q, settings):
        files |= encodings.files_beside(q, path, _opset(q, settings), version)
    elif all(each.is_file() for each in encodings.paths_beside(path)):
        # Those of an earlier export would describe another model.
        for stale in encodings.paths_beside(path):
            stale.unlink()
    for name, content in files.items():
        with atomic(name) as scratch:
            scratch.write_bytes(content)
    return list(files)


def _writes_qdq(q: QuantizedModel) -> bool:
    return q.target.runtime not in (*_OTHER_WRITERS, "executorch")


def _opset(q: QuantizedModel, settings: ExportSettings) -> int:
    if settings.opset_version is not None:
        return settings.opset_version
    return max(q.target.opset, narrowest_opset(q)) if _writes_qdq(q) else q.target.opset


def _encodings_version(q: QuantizedModel, settings: ExportSettings) -> str | None:
    version = settings.encodings or q.target.encodings
    return None if version == "none" else version


def _check(q: QuantizedModel, settings: ExportSettings) -> None:
    opset, target = _opset(q, settings), q.target
    if target.runtime == "executorch" and (settings.opset_version or settings.encodings):
        raise InputError(f"{target.name} writes no ONNX, so it has no opset and no encodings.")
    if opset not in OPSETS:
        raise InputError(f"opset_version must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    if _writes_qdq(q) and opset < (lowest := lowest_opset(q)):
        raise InputError(f"This model's quantizers need opset {lowest} or later, not {opset}.")
    if target.runtime == "tidl" and opset > TIDL_OPSET:
        raise InputError(f"TIDL reads files up to opset {TIDL_OPSET}, not {opset}.")
    check_translatable(q, opset)
    may_choose = target.runtime in ("onnxruntime", "reference", "qnn")
    if settings.weight_storage == "uint8" and not may_choose:
        raise InputError(f"{target.name} cannot run weights that are stored as uint8.")
    if version := _encodings_version(q, settings):
        encodings.check_encodable(q, version)


def _main_file(q: QuantizedModel, settings: ExportSettings) -> bytes:
    opset = _opset(q, settings)
    if q.target.runtime == "executorch":
        require_runtime(q.target)
        return write_program(q)
    if writer := _OTHER_WRITERS.get(q.target.runtime):
        return writer(q, opset).write().SerializeToString()
    storage = settings.weight_storage or ("int8" if q.target.weights.signed else "uint8")
    return QdqWriter(q, opset, storage == "int8").write().SerializeToString()
