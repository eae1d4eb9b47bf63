"""One safetensors file that holds a whole model: its graph as JSON, and its tensors."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from bittrue.errors import InputError
from bittrue.files import atomic
from bittrue.graph.activation import Activation
from bittrue.graph.layer import Constant, Layer
from bittrue.graph.model import QuantizedModel, require_prepared
from bittrue.graph.norms import Normalized, StandaloneNorm, make_norm
from bittrue.graph.operators import OPERATORS
from bittrue.graph.operators.pointwise import Clip, Pointwise
from bittrue.graph.operators.weighted import BatchNorm, Product, Stored
from bittrue.graph.scheme import Scheme
from bittrue.graph.weighted import Weighted
from bittrue.numerics.formats import Format
from bittrue.numerics.quantizer import Quantizer
from bittrue.options import from_keywords
from bittrue.preprocessing import Preprocessing
from bittrue.targets.target import Target

VERSION = 1
KEY = "bittrue"
# The parts of a layer that another layer may share.
TIEABLE = ("weight", "bias", "norm", "quantizer")


def save(q: QuantizedModel, path: str | Path) -> None:
    """Writes `q` to `path`, replacing an earlier file only once the new one is whole."""
    require_prepared(q)
    first_holder: dict[int, tuple[int, str]] = {}
    layers = []
    for index, layer in enumerate(q.layers):
        parts = {
            name: id(part) for name in TIEABLE if (part := getattr(layer, name, None)) is not None
        }
        holders = {name: first_holder.setdefault(key, (index, name)) for name, key in parts.items()}
        tied = {name: holder for name, holder in holders.items() if holder != (index, name)}
        layers.append(_describe(layer) | {"tied": tied})
    header = {
        "version": VERSION,
        "scheme": asdict(q.scheme),
        "target": asdict(q.target),
        "classes": q.classes,
        "preprocessing": q.preprocessing and asdict(q.preprocessing),
        "layers": layers,
        "frozen": [name for name, each in q.named_parameters() if not each.requires_grad],
        "origins": q.origins,
    }
    contiguous = torch.contiguous_format
    tensors = {
        k: v.to("cpu", copy=True, memory_format=contiguous) for k, v in q.state_dict().items()
    }
    with atomic(path) as scratch:
        save_file(tensors, scratch, {KEY: json.dumps(header)})


def load(path: str | Path) -> QuantizedModel:
    """The saved model, on the CPU and in `eval()`. It needs and runs no code from elsewhere."""
    header, tensors = _read(path)
    try:
        layers: list[Layer] = []
        for index, entry in enumerate(header["layers"]):
            layers.append(_rebuild(entry, f"layers.{index}.", tensors))
            for name, (holder, part) in entry["tied"].items():
                if name not in TIEABLE or part not in TIEABLE:
                    raise ValueError(f"{name} cannot be shared")
                setattr(layers[-1], name, getattr(layers[holder], part))
        _check_order(layers)
        preprocessing = header["preprocessing"] and Preprocessing(**header["preprocessing"])
        scheme, target = Scheme(**header["scheme"]), from_keywords(Target, header["target"])
        q = QuantizedModel(layers, scheme, target, header["classes"], preprocessing)
        q.load_state_dict(tensors, strict=True)
        q.origins = {name: (key, shape) for name, (key, shape) in header["origins"].items()}
        for name in header["frozen"]:
            q.get_parameter(name).requires_grad_(False)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or was not written by bittrue: {error}") from error
    return q.eval()


def float_state_dict(path: str | Path) -> dict[str, Tensor]:
    """A checkpoint's weights under the names and shapes that the float model gave them."""
    q = load(path)
    # Equalization may put gains on activations, and move a ReLU6's bound to a power of two.
    gains = any(isinstance(layer, Activation) and layer.rescales for layer in q.layers)
    bounded = any(layer.clip and layer.clip.high < math.inf for layer in q.layers)
    if gains or (bounded and q.target.power_of_two):
        raise InputError(f"The weights in {path} were rescaled for quantization. Use --from.")
    state = q.state_dict()
    return {name: state[key].reshape(shape) for name, (key, shape) in q.origins.items()}


def _read(path: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not Path(path).is_file():
        raise InputError(f"The checkpoint {path} does not exist.")
    try:
        with safe_open(path, "pt") as file:
            if KEY not in (file.metadata() or {}):
                raise InputError(
                    f"{path} holds weights but no model. Give it as --pretrained, with --arch."
                )
            header = json.loads(file.metadata()[KEY])
            if header["version"] > VERSION:
                raise InputError(f"{path} was written by a newer bittrue. Upgrade to read it.")
            return header, {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is truncated or is not a bittrue checkpoint: {error}") from error


def _describe(layer: Layer) -> dict[str, Any]:
    entry = {
        "name": layer.name,
        "operator": layer.op.kind,
        "fields": asdict(layer.op),
        "inputs": layer.inputs,
        "shape": layer.shape,
        "integer": layer.integer,
        "clip": layer.clip and asdict(layer.clip),
    }
    for name, each in layer.named_children():
        if isinstance(each, Quantizer):
            entry[name] = {
                "format": asdict(each.format),
                "per_channel": bool(each.channels),
                "learned": each.learned,
                "ceiling": each.ceiling,
            }
    if isinstance(layer, Normalized) and layer.norm is not None:
        entry["norm"] = {"eps": layer.norm.eps, "momentum": layer.norm.momentum, "fold": layer.fold}
    if isinstance(layer, Constant):
        entry["trained"] = isinstance(layer.value, nn.Parameter)
    return entry


def _rebuild(entry: dict[str, Any], prefix: str, tensors: dict[str, Tensor]) -> Layer:
    def parameter(key: str) -> Any:
        return nn.Parameter(tensors[prefix + key]) if prefix + key in tensors else None

    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in entry["fields"].items()}
    op = OPERATORS[entry["operator"]](**fields)
    site = (entry["name"], op, entry["inputs"], entry["shape"])
    layer: Layer
    if isinstance(op, Product):
        layer = Weighted(*site).hold(parameter("weight"), parameter("bias"))
    elif isinstance(op, Stored):
        value = parameter("value") if entry["trained"] else tensors[prefix + "value"]
        layer = Constant(*site).hold(value)
    elif isinstance(op, Pointwise):
        layer = Activation(*site)
    else:
        layer = StandaloneNorm(*site) if isinstance(op, BatchNorm) else Layer(*site)
    layer.integer, layer.clip = entry["integer"], entry["clip"] and Clip(**entry["clip"])
    for name in ("quantizer", "weight_quantizer"):
        if saved := entry.get(name):
            channels = len(tensors[prefix + "weight"]) if saved["per_channel"] else None
            format = Format(**saved["format"])
            setattr(layer, name, Quantizer(format, channels, saved["learned"], saved["ceiling"]))
    if isinstance(layer, Normalized) and (saved := entry.get("norm")):
        statistics = tensors[prefix + "norm.running_mean"], tensors[prefix + "norm.running_var"]
        norm = make_norm(*statistics, len(layer.shape) == 4, saved["eps"], saved["momentum"])
        norm.weight, norm.bias = parameter("norm.weight"), parameter("norm.bias")
        layer.attach(norm, saved["fold"])
    return layer


def _check_order(layers: list[Layer]) -> None:
    seen: set[str] = set()
    for layer in layers:
        if layer.name in seen or not seen.issuperset(layer.inputs):
            raise ValueError(f"the layer {layer.name} is out of order")
        seen.add(layer.name)
    if not seen:
        raise ValueError("it has no layers")
