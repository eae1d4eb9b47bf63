"""`bittrue.analyze`: each layer's sensitivity, and the bits that fit a budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bittrue.calibration.allocation import Allocation, spelled
from bittrue.calibration.budget import MixedPrecision
from bittrue.calibration.costs import total_cost
from bittrue.calibration.fisher import first_images
from bittrue.calibration.sensitivity import Sensitivity, measure
from bittrue.graph.model import QuantizedModel
from bittrue.graph.scheme import Scheme
from bittrue.graph.widths import assign_bits


@dataclass(frozen=True)
class Estimate:
    """What a choice of bits costs, and what it is expected to lose."""

    name: str
    bits: dict[str, str]
    """Of each convolution and linear layer."""
    packed_bytes: int
    """The weights at their exact widths."""
    stored_bytes: int
    """The weights in the types that ONNX has, with their scales and biases."""
    bit_operations: int
    damage: float


@dataclass(frozen=True)
class Analysis:
    images: int
    layers: list[Sensitivity]
    layer_bits: dict[str, str]
    """For `prepare`: the model's own patterns, and then those that the budget chose."""
    uniform: Estimate
    """The model's own bits or, given a budget, the widest uniform ones that fit it."""
    mixed: Estimate | None


def analyze(
    q: QuantizedModel,
    batches: Iterable[Any],
    budget: str | float | None = None,
    images: int = MixedPrecision.analysis_images,
) -> Analysis:
    """Measures `q`'s float weights on the first `images` of `batches`, and changes nothing.

    `q` need not be calibrated. Its scheme gives the target, the bits of activations unless the
    budget is of bit operations, and the layers whose bits are already settled.
    """
    allocation = None if budget is None else Allocation(q, budget)
    chunks = first_images(q, batches, images)
    count, scheme = sum(map(len, chunks)), q.scheme
    layers = measure(q.float_copy(), chunks)
    if allocation is None:
        uniform = _estimate(q, layers, scheme.bits, scheme)
        return Analysis(count, layers, dict(scheme.layer_bits), uniform, None)
    layer_bits, even = scheme.layer_bits | allocation.solve(layers), allocation.uniform
    uniform = _estimate(q, layers, even, replace(scheme, bits=even))
    mixed = _estimate(q, layers, "mixed", replace(scheme, layer_bits=layer_bits))
    return Analysis(count, layers, layer_bits, uniform, mixed)


def _estimate(
    q: QuantizedModel, layers: Sequence[Sensitivity], name: str, scheme: Scheme
) -> Estimate:
    assigned = assign_bits(list(q.layers), scheme)
    bits = {each.name: assigned[each.name] for each in layers}
    return Estimate(
        name,
        {
            layer: each.levels or spelled(each.weights, each.activations)
            for layer, each in bits.items()
        },
        packed_bytes=round(total_cost(q, bits, "bits") / 8),
        stored_bytes=round(total_cost(q, bits, "bytes")),
        bit_operations=round(total_cost(q, bits, "bit operations")),
        damage=sum(each.damage(bits[each.name]) for each in layers),
    )
