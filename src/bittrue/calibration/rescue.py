"""More bits for the few tensors that ruin an 8-bit model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from bittrue.calibration.allocation import as_patterns, pinned, spelled
from bittrue.calibration.costs import integer_share
from bittrue.calibration.faults import Fault, find_faults
from bittrue.errors import InputError
from bittrue.graph.fusion import find_readers
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.moves import Move
from bittrue.graph.operators.pointwise import Identity
from bittrue.graph.scheme import Bits, Scheme

# A divergence from float's answers, in nats, at which points of top-1 are being lost.
RUINED = 0.1
MOST_TENSORS, LEAST_DAMAGE = 12, RUINED / 20
# The percentage of the damage that wider tensors must undo, to be worth their cost.
WORTHWHILE = 20.0
INTEGER_SHARE = 90.0
WIDE = 16


def is_8_bit(scheme: Scheme) -> bool:
    asked = [Bits.parse(bits) for bits in (scheme.bits, *scheme.layer_bits.values())]
    widths = (width for bits in asked for width in (bits.weights, bits.activations))
    return asked[0].activations == 8 and all(width >= 8 for width in widths if width)


def widen(
    q: QuantizedModel, chunks: Sequence[Tensor], prepare: Callable[[Scheme], QuantizedModel]
) -> Scheme:
    """`q`'s scheme, with more bits for its worst tensors while enough stays on integer kernels.

    `prepare` shows what a scheme would give, and raises `InputError` if it can't be deployed.
    """
    scheme, settled, floor = q.scheme, pinned(q), min(INTEGER_SHARE, integer_share(q))
    chosen: dict[str, str] = {}
    undone = 0.0
    for fault in find_faults(q, chunks)[:MOST_TENSORS]:
        if fault.damage < LEAST_DAMAGE:
            break
        more = {name: bits for name, bits in remedy(q, fault).items() if name not in settled}
        # A remedy for weights includes that for the layer's input.
        tried = chosen | more if fault.part == "weights" else more | chosen
        wider = replace(q.scheme, layer_bits=q.scheme.layer_bits | as_patterns(tried))
        try:
            if more and integer_share(prepare(wider)) >= floor:
                chosen, scheme, undone = tried, wider, undone + fault.share
        except InputError:
            continue
    return scheme if undone >= WORTHWHILE else q.scheme


def remedy(q: QuantizedModel, fault: Fault) -> dict[str, str]:
    """More bits for each layer that has a say in the width of the faulty tensor, if any can."""
    target, layer = q.target, q.named_layers()[fault.layer]
    base, has_wide = Bits.parse(q.scheme.bits), WIDE in target.activations.bits
    if fault.bits < 7:
        choosers = [layer] if fault.part == "weights" else _readers(q, layer)
        return {each.name: spelled(8, base.activations and 8) for each in choosers}
    if fault.part == "weights" and has_wide and WIDE in target.weights.bits:
        return {layer.name: spelled(WIDE, base.activations and WIDE)}
    readers = _readers(q, layer)
    writers = [] if isinstance(layer.op, Identity) else [layer]
    if fault.part == "output" and has_wide:
        # Those that read a tensor choose its width. If they read floats, its writer does.
        choosers = [each for each in readers if each.op.kind in _quantized_kinds(q)] or writers
        return {each.name: spelled(max(base.weights or 8, 8), WIDE) for each in choosers}
    if target.runtime in ("integer", "tidl"):
        return {}  # TI's accelerators have no float layers.
    return {each.name: "float" for each in writers + readers * (fault.part == "output")}


def _quantized_kinds(q: QuantizedModel) -> set[str]:
    return {*q.target.quantized_operators, *(layer.op.kind for layer in q.weighted_layers())}


def _readers(q: QuantizedModel, layer: Layer) -> list[Layer]:
    """The layers that compute on a tensor, past those that only move it or round it again."""
    return [
        each
        for reader in find_readers(q.layers)[layer.name]
        for each in (_readers(q, reader) if isinstance(reader.op, Move | Identity) else [reader])
    ]
