"""What the user asks of mixed precision. Importing it does not import torch."""

import re
from dataclasses import dataclass
from typing import Literal

from bittrue.errors import InputError
from bittrue.graph.scheme import Bits

Unit = Literal["bits", "bytes", "bit operations"]
PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_AMOUNT = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt]?)(b|bops?))?")


@dataclass(frozen=True)
class Budget:
    """A parsed `--budget`: an `amount`, or else the cost of a uniform model."""

    unit: Unit
    amount: float | None = None
    weight_bits: float = 8
    activation_bits: int | None = None

    @staticmethod
    def parse(text: str | float) -> "Budget":
        text = str(text).strip().lower()
        if re.fullmatch(r"w\d+a\d+", text):
            bits = Bits.parse(text)
            return Budget("bit operations", None, bits.weights or 8, bits.activations)
        if match := _AMOUNT.fullmatch(text):
            number, prefix, unit = float(match[1]), match[2], match[3]
            if unit:
                return Budget(
                    "bytes" if unit == "b" else "bit operations", number * PREFIXES[prefix]
                )
            if 2 <= number <= 8:
                return Budget("bits", None, number)
        raise InputError(
            f"Unknown budget {text!r}. Write 2 to 8 for the size of uniform weights of those bits, "
            "4MB for stored weights, 30GBOPs for bit operations, or w4a4 for those of that model."
        )


@dataclass(frozen=True, kw_only=True)
class MixedPrecision:
    budget: str | None = None
    """Choose each layer's bits to fit this: 3 for the size of uniform 3-bit weights, 4MB for the
    weights as they are stored, 30GBOPs for bit operations, or w4a4 for those of that model."""
    analysis_images: int = 64
    """How many training images the sensitivity of layers is measured on."""
    rescue: bool = True
    """Where a few tensors ruin an 8-bit model, give them more bits and calibrate again."""

    def __post_init__(self) -> None:
        if self.budget is not None:
            Budget.parse(self.budget)
        if self.analysis_images < 1:
            raise InputError("analysis_images must be at least 1.")
