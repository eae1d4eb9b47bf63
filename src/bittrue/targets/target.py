"""A target declares what a runtime quantizes, on which grids, and which tensors share a range."""

from dataclasses import dataclass, field
from typing import Literal

from bittrue.errors import InputError

Rounding = Literal["even", "half_up", "half_away"]
RuntimeName = Literal[
    "reference",
    "onnxruntime",
    "openvino",
    "qnn",
    "tensorrt",
    "tidl",
    "integer",
    "executorch",
    "qonnx",
]
Encodings = Literal["none", "0.6.1", "1.0.0", "2.0.0"]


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
    alone: bool = True
    """Whether quantized weights may meet float activations."""
    packed: bool = True
    """Store weights of 4 bits or fewer in ONNX's int4 or int2, behind a Cast."""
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
    runtime: RuntimeName = "reference"
    """What verifies an export, which also settles the kind of file. `reference` is onnxruntime
    with its optimizer off, and `integer` an executor of Clip graphs that only sums and shifts."""
    weights: Weights = field(default_factory=Weights)
    activations: Activations = field(default_factory=Activations)
    power_of_two: bool = False
    """Whether every scale must be a power of two."""
    bias: Literal["int32", "narrow", "float"] = "int32"
    """A narrow bias has only as many significant bits as the weights, as TI's kernels need."""
    bias_bits: int = 31
    """Weights get a coarser scale where an integer bias would need more. The default leaves half
    of int32's range for the products."""
    longest_shift: int = 64
    """A kernel's sums are divided by at most 2 to this power on the way to its output's codes."""
    integer_bits: int = 8
    """The widest tensors that the runtime has integer kernels for."""
    quantized_operators: tuple[str, ...] = ()
    """What reads quantized tensors, besides convolutions and linear layers."""
    substituted_operators: tuple[Literal["silu", "hardswish", "batch_norm"], ...] = ()
    """What runs as other operators: a gate and a product, or a depthwise convolution."""
    symmetric_operators: tuple[str, ...] = ()
    """What can neither read nor write a zero point. `quantize` is the network's input."""
    fixed_sigmoid: bool = False
    """Whether a sigmoid's range must be 0 to 1, in steps of a power of two."""
    quantized_outputs: bool = True
    """Whether a kernel must write a quantized tensor, even if nothing reads it as one."""
    float_linear_output: bool = True
    """Whether a linear layer may write floats all the same, so that logits don't tie."""
    residual: Literal["both", "shortcut"] = "both"
    """Which inputs of a residual sum are quantized."""
    channel_gains: bool = False
    """Whether functions such as SiLU run in float, so that equalization may put gains on them."""
    shared_concat: bool = False
    """Whether a concatenation's inputs and output share one range."""
    clip_codes: bool = False
    """Write clipping and padding on the codes, rather than on floats before they are quantized."""
    opset: int = 18
    """The ONNX opset, unless the user chooses one or a type needs a later one."""
    static_batch: bool = False
    """Whether the file must fix the batch size, which is then 1."""
    encodings: Encodings = "none"
    """The version of AIMET encodings that every export also writes."""

    def __post_init__(self) -> None:
        widths = {
            "The bits of weights": self.weights.bits,
            "The bits of activations": self.activations.bits,
            "integer_bits": (self.integer_bits,),
        }
        for what, bits in widths.items():
            if not bits or not all(1 <= width <= 16 for width in bits):
                raise InputError(f"{what} must be from 1 to 16, not {list(bits)}.")
        for what, most in (("bias_bits", 31), ("longest_shift", 64)):
            if not 8 <= getattr(self, what) <= most:
                raise InputError(f"{what} must be from 8 to {most}, not {getattr(self, what)}.")
        if 1 in self.activations.bits and self.runtime != "qonnx":
            raise InputError("Only the runtime qonnx takes activations of 1 bit.")
        for demand, met in self._demands().items():
            if not met:
                raise InputError(f"The runtime {self.runtime} needs {demand}.")

    def _demands(self) -> dict[str, bool]:
        """What the runtime cannot do without."""
        weights, acts = self.weights, self.activations
        even = {"activations that round to even": acts.rounding == "even"}
        symmetric = {"symmetric weights": weights.symmetric}
        no_zero_points = symmetric | {"symmetric activations": acts.symmetric}
        signed_bytes = {"signed 8-bit activations": acts.signed and acts.bits == (8,)}
        float_bias = {"a float bias": self.bias == "float"}
        static = {"static_batch": self.static_batch}
        one_zero_point = weights.symmetric or not weights.per_channel
        all_codes = acts.bits == (8,) and not (acts.signed or acts.narrow)
        return {
            "reference": {},
            "onnxruntime": even | {"weights that are symmetric or per tensor": one_zero_point},
            "tensorrt": even | no_zero_points | signed_bytes | float_bias,
            "tidl": even | symmetric | static,
            "executorch": even | symmetric | signed_bytes | static,
            "qonnx": even | no_zero_points | float_bias | static,
            "integer": {
                "power_of_two": self.power_of_two,
                **no_zero_points,
                "activations that round half_up": acts.rounding == "half_up",
                "unsigned 8-bit activations with all their codes": all_codes,
            },
        }.get(self.runtime, even)

    @property
    def arithmetic(self) -> Literal["float32", "fixed_point", "plain"]:
        """How its integer kernels rescale: as onnxruntime, as XNNPACK, or by the definition."""
        if self.runtime == "onnxruntime":
            return "float32"
        return "fixed_point" if self.runtime == "executorch" else "plain"
