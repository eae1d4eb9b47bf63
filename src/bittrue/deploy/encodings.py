"""AIMET's encodings: the grids of a float ONNX file, by tensor name, for Qualcomm's converters."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from bittrue.deploy.metadata import OUTPUT
from bittrue.deploy.writers.clips import OnGridWriter
from bittrue.errors import InputError
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.moves import Move
from bittrue.graph.placement import grid_owner
from bittrue.graph.weighted import Weighted
from bittrue.numerics.formats import Format
from bittrue.numerics.quantizer import Grid

WIDTHS = {"0.6.1": range(4, 17), "1.0.0": range(2, 17), "2.0.0": (2, 4, 8, 16)}


@dataclass(frozen=True)
class Encoding:
    name: str
    is_weight: bool
    bits: int
    symmetric: bool
    per_channel: bool
    scales: list[float]
    offsets: list[int]
    """The lowest centred code of all `2**bits`, which is minus the unsigned zero point."""

    @staticmethod
    def of(name: str, grid: Grid, is_weight: bool, version: str) -> "Encoding":
        format, scales = grid.format, grid.scale.flatten().tolist()
        bits = _width(format, is_weight, version)
        symmetric = format.signed and format.zero_point == 0
        lowest = [int(low) for low in grid.low.flatten()]
        if not symmetric and format.high - format.low < 2**format.bits - 1:
            lowest = [low - 1 for low in lowest]
        offsets = [-(2 ** (bits - 1))] * len(scales) if symmetric else lowest
        return Encoding(name, is_weight, bits, symmetric, grid.scale.ndim > 0, scales, offsets)

    def channels(self) -> list[dict[str, Any]]:
        """As in version 0.6.1."""
        shared = {"dtype": "int", "bitwidth": self.bits, "is_symmetric": str(self.symmetric)}
        top = 2**self.bits - 1
        return [
            shared | {"min": s * offset, "max": s * (offset + top), "scale": s, "offset": offset}
            for s, offset in zip(self.scales, self.offsets, strict=True)
        ]

    def entry(self) -> dict[str, Any]:
        """As in version 1.0.0."""
        return {
            "name": self.name,
            "enc_type": "PER_CHANNEL" if self.per_channel else "PER_TENSOR",
            "dtype": "INT",
            "bw": self.bits,
            "is_sym": self.symmetric,
            "scale": self.scales,
            "offset": self.offsets,
        }

    def quantize_linear(self) -> dict[str, Any]:
        """As in version 2.0.0, which has the fields of ONNX's operator."""
        fields: dict[str, Any] = {"y_scale": self.scales}
        if not self.symmetric and any(self.offsets):
            fields["y_zero_point"] = [-offset for offset in self.offsets]
        fields = fields | {"axis": 0} if self.per_channel else {k: v[0] for k, v in fields.items()}
        dtype = f"{'int' if self.symmetric else 'uint'}{self.bits}"
        return {"name": self.name, "output_dtype": dtype, **fields}


def _width(format: Format, is_weight: bool, version: str) -> int:
    """Weights lie on their grid already, so a wider type gives the same codes."""
    if is_weight:
        needed = format.high.bit_length() + 1
        return next(bits for bits in WIDTHS[version] if bits >= max(needed, format.bits))
    lacks_lowest = format.high - format.low == 2**format.bits - 2
    if format.bits not in WIDTHS[version] or lacks_lowest:
        kind = "narrow" if lacks_lowest else f"{format.bits}-bit"
        raise InputError(f"Encodings of version {version} cannot describe {kind} activations.")
    return format.bits


def check_encodable(q: QuantizedModel, version: str) -> None:
    for layer in q.layers:
        if layer.quantizer:
            _width(layer.quantizer.format, False, version)


def _tensor(q: QuantizedModel, layer: Layer) -> str:
    return OUTPUT if layer is q.layers[-1] else layer.name


def encodings_of(q: QuantizedModel, version: str) -> list[Encoding]:
    """Tensors that are only moved inherit their input's, unless they are the file's output."""
    found, layers = [], q.named_layers()
    for layer in q.layers:
        owner = grid_owner(layers, layer.name)
        if owner.quantizer and (layer is q.layers[-1] or not isinstance(layer.op, Move)):
            found.append(Encoding.of(_tensor(q, layer), owner.quantizer.grid(), False, version))
        if isinstance(layer, Weighted) and layer.weight_quantizer:
            source = grid_owner(layers, layer.inputs[0]).quantizer
            grid = layer.deployed_parameters(source.grid() if source else None).grid
            found.append(Encoding.of(f"{layer.name}.weight", grid, True, version))
    return found


def document(q: QuantizedModel, version: str) -> dict[str, Any]:
    encodings = encodings_of(q, version)
    if version == "2.0.0":
        return {"version": version, "encodings": [each.quantize_linear() for each in encodings]}

    def listed(weights: bool) -> Any:
        chosen = [each for each in encodings if each.is_weight == weights]
        if version == "0.6.1":
            return {each.name: each.channels() for each in chosen}
        return [each.entry() for each in chosen]

    def widest(weights: bool) -> int:
        return max((each.bits for each in encodings if each.is_weight == weights), default=32)

    return {
        "version": version,
        "activation_encodings": listed(weights=False),
        "param_encodings": listed(weights=True),
        "quantizer_args": {
            "activation_bitwidth": widest(weights=False),
            "param_bitwidth": widest(weights=True),
            "dtype": "int",
            "is_symmetric": q.target.weights.symmetric,
            "per_channel_quantization": any(each.per_channel for each in encodings),
            "quant_scheme": "post_training_tf",
        },
        "excluded_layers": [],
    }


def paths_beside(path: Path) -> tuple[Path, Path]:
    return path.with_suffix(".float.onnx"), path.with_suffix(".float.encodings")


def files_beside(q: QuantizedModel, path: Path, opset: int, version: str) -> dict[Path, bytes]:
    model, encodings = OnGridWriter(q, opset).write(), document(q, version)
    # It is not what `verify` and `eval` run, and must not pass for that.
    del model.metadata_props[0]
    contents = model.SerializeToString(), json.dumps(encodings, indent=1).encode()
    return dict(zip(paths_beside(path), contents, strict=True))


def _by_name(encodings: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key in ("encodings", "activation_encodings", "param_encodings"):
        entries = encodings.get(key, {})
        found |= entries if isinstance(entries, dict) else {each["name"]: each for each in entries}
    return found


def check_beside(q: QuantizedModel, path: Path) -> list[str]:
    """What is wrong with the encodings beside `path`, if there are any.

    A converter silently calibrates every tensor that has no encoding under its exact name.
    """
    float_file, encodings_file = paths_beside(path)
    if not encodings_file.is_file():
        return []
    try:
        written = json.loads(encodings_file.read_bytes())
        theirs, ours = _by_name(written), _by_name(document(q, written["version"]))
        graph = onnx.load(float_file, load_external_data=False).graph
    except (AttributeError, DecodeError, LookupError, OSError, TypeError, ValueError) as error:
        return [f"{encodings_file.name} and {float_file.name} cannot be read: {error}"]
    tensors = {name for node in graph.node for name in (*node.input, *node.output)}
    faults = {
        "lacks": ours.keys() - theirs.keys(),
        f"names tensors that {float_file.name} lacks:": theirs.keys() - tensors,
        "differs from the model in": {
            k for k in theirs.keys() & tensors if theirs[k] != ours.get(k)
        },
    }
    return [
        f"{encodings_file.name} {fault} {', '.join(sorted(names)[:3])}{', ...' * (len(names) > 3)}."
        for fault, names in faults.items()
        if names
    ]
