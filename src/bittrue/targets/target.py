"""A target declares what a runtime quantizes, on which grids, and which tensors share a range."""

from dataclasses import dataclass, field
from typing import Literal

Rounding = Literal["even", "half_up", "half_away"]


@dataclass(frozen=True, kw_only=True)
class Weights:
    bits: tuple[int, ...] = tuple(range(1, 17))
    """The widths that the runtime takes. 1 is binary."""
    per_channel: tuple[Literal["conv", "depthwise", "linear"], ...] = (
        "conv",
        "depthwise",
        "linear",
    )
    """The layers whose weights have one range for each output channel."""
    symmetric: bool = True
    narrow: Literal["from_8_bits", "always", "never"] = "from_8_bits"
    """When to leave out the lowest code, as in -127 to 127."""
    signed: bool = True
    """Store 8-bit weights as int8, rather than as uint8 around 128."""
    rounding: Rounding = "even"


@dataclass(frozen=True, kw_only=True)
class Activations:
    bits: tuple[int, ...] = (8,)
    symmetric: bool = False
    narrow: bool = False
    """Leave out the lowest code."""
    signed: bool = False
    """Store codes in a signed type."""
    rounding: Rounding = "even"


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    runtime: Literal["onnxruntime", "reference"] = "reference"
    """What verifies an export. `reference` is onnxruntime with its optimizer off."""
    weights: Weights = field(default_factory=Weights)
    activations: Activations = field(default_factory=Activations)
    power_of_two: bool = False
    """Whether every scale must be a power of two."""
    bias: Literal["int32", "narrow", "float"] = "int32"
    """A narrow bias has only as many significant bits as the weights, as TI's kernels need."""
    integer_bits: int = 8
    """The widest tensors that the runtime has integer kernels for."""
    quantized_operators: tuple[str, ...] = ()
    """What reads quantized tensors, besides convolutions and linear layers."""
    quantized_outputs: bool = True
    """Whether a kernel must write a quantized tensor, even if nothing reads it as one."""
    float_linear_output: bool = True
    """Whether a linear layer may write floats all the same, so that logits don't tie."""
    residual: Literal["both", "shortcut"] = "both"
    """Which inputs of a residual sum are quantized."""
    shared_concat: bool = False
    """Whether a concatenation's inputs and output share one range."""
    clip_codes: bool = False
    """Write clipping and padding on the codes, rather than on floats before they are quantized."""
