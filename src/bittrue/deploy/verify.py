"""Runs an exported file on its runtime and compares it with the model."""

import platform
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.batches import images_of
from bittrue.deploy.comparison import LayerComparison, LayerResult, reproduced
from bittrue.deploy.runtime import Census, OnnxRuntime, open_file
from bittrue.errors import InputError
from bittrue.graph.model import QuantizedModel, evaluating

# Every inner tensor of these images is held at once, a few images at a time.
LAYER_IMAGES, AT_ONCE = 16, 4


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
        return "0 differing logits" if self.bit_true else "each layer within one step"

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
        return "\n".join(lines + self.problems)


@torch.no_grad()
def verify(
    q: QuantizedModel,
    path: str | Path,
    batches: Iterable[Any],
    on_logits: Callable[[Tensor, Any], None] | None = None,
) -> Verification:
    """Compares the logits on every image, and each layer on some and on any that differ.

    `on_logits(deployed_logits, batch)` lets a caller score the file in the same pass.
    """
    q.require_calibration()
    runtime, cpu = open_file(path), torch.cpu.get_capabilities()
    # Other processors' kernels round differently.
    known_kernels = q.target.runtime == "onnxruntime" and bool(cpu.get("avx2"))
    layers = LayerComparison(q, runtime, known_kernels)
    census = runtime.census()
    result = Verification(
        runtime.name,
        _processor(cpu),
        known_kernels and all(map(reproduced, q.layers)),
        dict(census.integer),
        dict(census.floating),
        layers=list(layers.results.values()),
    )
    with evaluating(q), torch.autocast(q.device.type, enabled=False):
        for batch in [batches] if isinstance(batches, Tensor) else batches:
            images = q.checked(images_of(batch))
            _compare_layers(layers, images[: max(LAYER_IMAGES - result.images, 0)])
            ours, theirs = q(images.to(q.device)).cpu(), runtime(images)
            differs = (ours != theirs).flatten(1)
            if result.bit_true and not result.first_mismatch and not result.differing_logits:
                _compare_layers(layers, images[differs.any(1).to(images.device)][:AT_ONCE])
            result.images += len(images)
            result.differing_logits += int(differs.sum())
            result.agreeing += int((ours.flatten(1).argmax(1) == theirs.flatten(1).argmax(1)).sum())
            if on_logits:
                on_logits(theirs, batch)
    if not result.images:
        raise InputError("Verification needs at least one image, and there were none.")
    result.problems = _problems(q, runtime, census, result)
    return result


def _compare_layers(layers: LayerComparison, images: Tensor) -> None:
    for start in range(0, len(images), AT_ONCE):
        layers.add(images[start : start + AT_ONCE])


def _has_vnni(cpu: Any) -> bool:
    return bool(cpu.get("avx512_vnni") or cpu.get("avx_vnni"))


def _processor(cpu: Any) -> str:
    name = cpu.get("cpu_name") or platform.machine()
    if cpu["architecture"] != "x86_64":
        return name
    return f"{name} ({'with' if _has_vnni(cpu) else 'without'} VNNI)"


def _problems(
    q: QuantizedModel, runtime: OnnxRuntime, census: Census, result: Verification
) -> list[str]:
    problems = []
    if first := result.first_mismatch:
        problems.append(
            f"The first layer that differs on identical inputs is {first.name}: "
            f"{first.mismatches} of {first.values} values, by up to {first.largest_gap:.3g} steps."
        )
    elif result.mismatches:
        problems.append("The logits differ, though no layer does when it is run alone.")
    expected = sum(layer.integer for layer in q.weighted_layers())
    if q.target.runtime != "reference" and census.integer_products != expected:
        problems.append(
            f"{census.integer_products} convolutions and linear layers run on integer kernels, "
            f"where {expected} should."
        )
    if (runtime.classes, runtime.preprocessing) != (q.classes, q.preprocessing):
        problems.append("The file's class names or preprocessing are not the model's.")
    return problems
