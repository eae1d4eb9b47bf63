"""What layers cost at given bits: in size, and in work for one image."""

import math
from collections.abc import Mapping

from bittrue.calibration.budget import Unit
from bittrue.graph.model import QuantizedModel
from bittrue.graph.scheme import Bits
from bittrue.graph.weighted import Weighted

FLOAT_BITS = 32
# A channel's scale and zero point, its bias, and the scale of that.
CHANNEL_BYTES = 13


def multiply_accumulates(layer: Weighted) -> int:
    return layer.weight[0].numel() * abs(math.prod(layer.shape))


def integer_share(q: QuantizedModel) -> float:
    """The percentage of multiply-accumulates that run on integer kernels."""
    work = [(multiply_accumulates(layer), layer.integer) for layer in q.weighted_layers()]
    total = sum(count for count, _ in work)
    return 100 * sum(count for count, is_integer in work if is_integer) / (total or 1)


def cost(layer: Weighted, bits: Bits, unit: Unit) -> float:
    width = bits.weights or FLOAT_BITS
    if unit == "bit operations":
        return multiply_accumulates(layer) * width * (bits.activations or FLOAT_BITS)
    if unit == "bits":
        return layer.weight.numel() * width
    # ONNX has integer types of 2, 4, 8 and 16 bits.
    stored = max(2 ** math.ceil(math.log2(width)), 2 if layer.target.weights.packed else 8)
    return layer.weight.numel() * stored / 8 + CHANNEL_BYTES * len(layer.weight)


def total_cost(q: QuantizedModel, bits: Mapping[str, Bits], unit: Unit) -> float:
    return sum(cost(layer, bits[layer.name], unit) for layer in q.weighted_layers())
