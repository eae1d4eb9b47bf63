"""The result of a verification."""

from dataclasses import asdict, dataclass, field
from typing import Any

from bittrue.deploy.comparison import LayerResult


@dataclass
class Verification:
    runtime: str
    processor: str
    bit_true: bool
    """Whether the standard is 0 differing logits, rather than one step in each layer."""
    integer_operators: dict[str, int]
    float_operators: dict[str, int]
    images: int = 0
    differing_logits: int = 0
    agreeing: int = 0
    """Images on which the file and the model give the same top class."""
    layers: list[LayerResult] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    caveat: str | None = None
    """What was not run."""

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def mismatches(self) -> int:
        """The values that break the standard."""
        in_layers = sum(layer.mismatches for layer in self.layers)
        return (self.differing_logits or in_layers) if self.bit_true else in_layers

    @property
    def first_mismatch(self) -> LayerResult | None:
        return next((layer for layer in self.layers if layer.mismatches), None)

    @property
    def integer_ops(self) -> int:
        return sum(self.integer_operators.values())

    @property
    def float_ops(self) -> int:
        return sum(self.float_operators.values())

    @property
    def standard(self) -> str:
        if self.bit_true:
            return "0 differing logits"
        steps = max((layer.allowed_steps for layer in self.layers), default=1)
        return "each layer within one step" + f" of 8 bits ({steps} 16-bit steps)" * (steps > 1)

    def summary(self) -> dict[str, Any]:
        derived = ("ok", "mismatches", "standard", "integer_ops", "float_ops")
        fields = {key: value for key, value in asdict(self).items() if key != "layers"}
        first = self.first_mismatch
        named = {"first_mismatch": first and first.name}
        return {key: getattr(self, key) for key in derived} | fields | named

    def __str__(self) -> str:
        floats = ", ".join(f"{count} {name}" for name, count in self.float_operators.items())
        verdict = "Verified" if self.ok else "Verification failed"
        lines = [
            f"{verdict} on {self.runtime}, {self.processor}.",
            f"Standard: {self.standard}. {self.mismatches} mismatches, and the same top class on "
            f"{self.agreeing} of {self.images} images.",
            f"Operators: {self.integer_ops} integer, {self.float_ops} float"
            + (f" ({floats})." if floats else "."),
        ]
        return "\n".join(filter(None, [*lines, self.caveat, *self.problems]))
