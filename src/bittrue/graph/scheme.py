"""What the user asks of quantization."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from bittrue.errors import InputError

LEVEL_SETS = ("binary", "ternary", "shift1", "shift2")
BnFold = Literal["static", "live", "one-conv", "two-conv", "ti"]


@dataclass(frozen=True)
class Bits:
    """A parsed `--bits` value. None means float."""

    weights: int | None
    activations: int | None
    levels: str | None = None

    @staticmethod
    def parse(text: str) -> "Bits":
        match = re.fullmatch(
            rf"float|(?:w(\d+)|({'|'.join(LEVEL_SETS)}))(?:-?a(\d+))?", str(text).strip().lower()
        )
        if not match:
            raise InputError(
                f"Unknown bits {text!r}. Write w8a8, w4a4 and so on, w4 for weights only, "
                f"{', '.join(LEVEL_SETS)} (alone, or as in ternary-a2) or float."
            )
        weights, levels, activations = match.groups()
        if not all(1 <= int(bits) <= 16 for bits in (weights, activations) if bits):
            raise InputError(f"Bits {text!r}: widths go from 1 to 16.")
        if weights and int(weights) == 1:
            weights, levels = None, "binary"
        level_bits = {"binary": 1, "ternary": 2, "shift1": 3, "shift2": 3}.get(levels)
        return Bits(
            int(weights) if weights else level_bits,
            int(activations) if activations else None,
            levels,
        )


@dataclass(frozen=True, kw_only=True)
class Scheme:
    target: str = "onnxruntime"
    """The runtime that the model will be deployed on: onnxruntime, openvino, tensorrt, qnn, tidl,
    tidl-pow2, executorch, qonnx, or a YAML file that declares your own."""
    bits: str = "w8a8"
    """w8a8, w4a8, w4a4, w2a2...; w4 for weights only; binary, ternary, shift1 or shift2, for
    weights only or as in ternary-a2; float."""
    layer_bits: dict[str, str] = field(default_factory=dict)
    """Other bits for the layers whose module name matches a pattern: {"layer4.*": "w8a8"}."""
    bn_fold: BnFold | None = None
    """Batch norm in training: static keeps its statistics. live, which is MindSpore's
    one-conv fold, updates them. two-conv and ti take them from a second, float convolution, as
    MindSpore and TI do. By default static at 8 bits and live below."""
    ranges: Literal["learned", "fixed"] = "learned"
    """Whether training moves the ranges that calibration found."""
    per_tensor: bool = False
    """One range for all of a layer's weights, instead of one for each channel."""
    per_channel_depthwise: bool = False
    """One range for each channel of depthwise weights, on targets where that is a choice."""
    narrow_range: bool | None = None
    """Whether to leave out the lowest code. By default only weights from 8 bits up do."""
    symmetric: bool = False
    """Activation ranges without a zero point, even where the target allows one."""

    def __post_init__(self) -> None:
        for bits in (self.bits, *self.layer_bits.values()):
            Bits.parse(bits)

    def with_layer_bits(self, added: dict[str, str]) -> "Scheme":
        """With more patterns, which come last so that they win."""
        kept = {pattern: bits for pattern, bits in self.layer_bits.items() if pattern not in added}
        return replace(self, layer_bits=kept | added)
