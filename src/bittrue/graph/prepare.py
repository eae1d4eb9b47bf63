"""From a float model to one that can be calibrated, trained and exported."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from bittrue.errors import InputError
from bittrue.graph.capture import Origins, capture
from bittrue.graph.fusion import fuse
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.norms import Normalized
from bittrue.graph.operators.pointwise import Identity
from bittrue.graph.placement import place
from bittrue.graph.scheme import Bits, BnFold, Scheme
from bittrue.graph.tracing import trace
from bittrue.graph.widths import check_bits, check_operators
from bittrue.options import from_keywords
from bittrue.preprocessing import Preprocessing
from bittrue.targets.load import load_target
from bittrue.targets.target import Target


def check_scheme(scheme: Scheme) -> Target:
    """The target as this scheme uses it. Raises if the target cannot run the scheme."""
    target = load_target(scheme.target)
    check_operators(target)
    for bits in (scheme.bits, *scheme.layer_bits.values()):
        check_bits(bits, target)
    weights, activations = target.weights, target.activations
    if scheme.per_tensor:
        weights = replace(weights, per_channel=())
    if scheme.per_channel_depthwise and "depthwise" not in weights.per_channel:
        weights = replace(weights, per_channel=(*weights.per_channel, "depthwise"))
    if scheme.narrow_range is not None:
        weights = replace(weights, narrow="always" if scheme.narrow_range else "never")
        activations = replace(activations, narrow=scheme.narrow_range)
    if scheme.symmetric:
        activations = replace(activations, symmetric=True)
    return replace(target, weights=weights, activations=activations)


def prepare(
    model: nn.Module,
    example: Tensor,
    target: str = "onnxruntime",
    bits: str = "w8a8",
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | dict[str, Any] | None = None,
    **options: Any,
) -> QuantizedModel:
    """A quantized copy of `model`, which is left untouched.

    `example` is a batch of any size. `options` are the other fields of `Scheme`. A model that was
    prepared before keeps its weights and gets new quantizers.
    """
    scheme = from_keywords(Scheme, {"target": target, "bits": bits, **options})
    rules = check_scheme(scheme)
    if not isinstance(example, Tensor) or example.ndim < 2 or not example.is_floating_point():
        raise InputError("The example must be one batch of normalised float images.")
    if isinstance(preprocessing, dict):
        preprocessing = Preprocessing(**preprocessing)
    if isinstance(model, QuantizedModel):
        layers, origins = _without_quantizers(model)
        classes, preprocessing = classes or model.classes, preprocessing or model.preprocessing
    else:
        layers, origins = capture(trace(model, example))
        layers = fuse(layers)
    if classes is not None and len(classes) != layers[-1].shape[1]:
        raise InputError(f"{len(classes)} class names for {layers[-1].shape[1]} outputs.")

    for layer in layers:
        if isinstance(layer, Normalized):
            layer.fold = _bn_fold(scheme)
    q = QuantizedModel(place(layers, scheme, rules), scheme, rules, classes, preprocessing)
    for key, tensor in q.state_dict(keep_vars=True).items():
        for name, shape in origins.get(id(tensor), ()):
            q.origins[name] = (key, shape)
    device = next(model.parameters(), example).device
    return q.to(device).train(model.training)


def _bn_fold(scheme: Scheme) -> BnFold:
    asked = [Bits.parse(text) for text in (scheme.bits, *scheme.layer_bits.values())]
    widths = [width for bits in asked for width in (bits.weights, bits.activations) if width]
    eight_or_more = widths and min(widths) >= 8
    return scheme.bn_fold or ("static" if eight_or_more else "live")


def _without_quantizers(q: QuantizedModel) -> tuple[list[Layer], Origins]:
    q = copy.deepcopy(q).cpu()
    added = {
        layer.name: layer.inputs[0]
        for layer in q.layers[1:-1]
        if isinstance(layer.op, Identity) and layer.quantizer
    }
    layers = [layer for layer in q.layers if layer.name not in added]
    for layer in layers:
        layer.inputs = tuple(added.get(name, name) for name in layer.inputs)
    state, origins = q.state_dict(keep_vars=True), Origins()
    for name, (key, shape) in q.origins.items():
        origins.setdefault(id(state[key]), []).append((name, shape))
    return layers, origins
