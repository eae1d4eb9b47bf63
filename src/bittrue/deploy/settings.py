"""What the user asks of an export."""

from dataclasses import dataclass
from typing import Literal

from bittrue.targets.target import Encodings


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    opset_version: int | None = None
    """The ONNX opset. By default 18, or the lowest that has the weights' type."""
    weight_storage: Literal["uint8", "int8"] | None = None
    """The type of 8-bit weights, if not the target's. int8 is faster on ARM and with VNNI, but
    saturates on other x86 processors."""
    encodings: Encodings | None = None
    """Also write float ONNX with AIMET encodings of this version. For qnn, 1.0.0 by default."""
