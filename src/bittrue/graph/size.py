"""How small a quantized model could be, with nothing spent on storage types or on a graph."""

import math

from bittrue.graph.model import QuantizedModel
from bittrue.graph.weighted import Weighted
from bittrue.numerics.formats import LEVEL_SETS


def ideal_bytes(q: QuantizedModel) -> int:
    """Each weight in log2 of its number of levels, and every other number in 32 bits."""
    bits = 0.0
    for layer in q.layers:
        sizes = [each.numel() for each in layer.constants()]
        if isinstance(layer, Weighted) and (quantizer := layer.weight_quantizer):
            format = quantizer.format
            levels = LEVEL_SETS[format.levels][0] if format.levels else None
            count = len(levels) if levels else format.high - format.low + 1
            bits += sizes.pop(0) * math.log2(count)
            sizes.append(quantizer.channels or 1)
        bits += 32 * sum(sizes)
    return math.ceil(bits / 8)
