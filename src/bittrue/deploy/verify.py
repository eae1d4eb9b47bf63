"""Runs an exported file on its runtime and compares it with the model."""

import platform
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.batches import images_of
from bittrue.deploy.comparison import LayerComparison
from bittrue.deploy.encodings import check_beside
from bittrue.deploy.runners.base import Runtime
from bittrue.deploy.runtime import open_file
from bittrue.deploy.verification import Verification
from bittrue.errors import InputError
from bittrue.graph.model import QuantizedModel, evaluating, require_prepared

# Every inner tensor of these images is held at once, a few images at a time.
LAYER_IMAGES, AT_ONCE = 16, 4
# Codes that round the other way grow into noise as large as that of quantization itself.
NOISE_FACTOR = 4


@torch.no_grad()
def verify(
    q: QuantizedModel,
    path: str | Path | list[Path],
    batches: Iterable[Any],
    on_logits: Callable[[Tensor, Any], None] | None = None,
) -> Verification:
    """Compares the logits on every image, and each layer on some and on any that differ.

    `path` may be the list that `export` returned.
    `on_logits(deployed_logits, batch)` lets a caller score the file in the same pass.
    """
    require_prepared(q)
    q.require_calibration()
    path = path[0] if isinstance(path, list) else path
    verifier = _Verifier(q, open_file(path))
    with evaluating(q), torch.autocast(q.device.type, enabled=False):
        for batch in [batches] if isinstance(batches, Tensor) else batches:
            logits = verifier.add(q.checked(images_of(batch)))
            if on_logits:
                on_logits(logits, batch)
    result = verifier.result
    if not result.images:
        raise InputError("Verification needs at least one image, and there were none.")
    result.problems = verifier.differences() + verifier.faults() + check_beside(q, Path(path))
    return result


class _Verifier:
    def __init__(self, q: QuantizedModel, runtime: Runtime) -> None:
        self.q, self.runtime, self.census = q, runtime, runtime.census()
        self.result = Verification(
            runtime.name,
            _processor(),
            all(map(runtime.reproduces, q.layers)),
            dict(self.census.integer),
            dict(self.census.floating),
            caveat=runtime.caveat,
        )
        self.drifted = False
        """Whether the file's logits are not those that it gave while it showed its layers."""

    @cached_property
    def layers(self) -> LayerComparison:
        layers = LayerComparison(self.q, self.runtime.opened_up(self.q))
        self.result.layers = list(layers.results.values())
        return layers

    def add(self, images: Tensor) -> Tensor:
        """Returns the file's logits."""
        result = self.result
        ours, theirs = self.q(images.to(self.q.device)).cpu(), self.runtime(images)
        if ours.shape != theirs.shape:
            raise InputError("The file has other outputs: it is another model's.")
        differs = (ours != theirs).flatten(1)
        sample = 0 if result.bit_true and self.runtime.hides_layers else LAYER_IMAGES
        chosen = list(range(min(sample - result.images, len(images))))
        if not (result.first_mismatch or result.differing_logits):
            chosen += [i for i in differs.any(1).nonzero()[:AT_ONCE, 0].tolist() if i not in chosen]
        for start in range(0, len(chosen), AT_ONCE):
            part = chosen[start : start + AT_ONCE]
            self._compare_layers(images[part], theirs[part])
        result.images += len(images)
        result.differing_logits += int(differs.sum())
        result.agreeing += int((ours.flatten(1).argmax(1) == theirs.flatten(1).argmax(1)).sum())
        return theirs

    def _compare_layers(self, images: Tensor, logits: Tensor) -> None:
        """Showing its inner tensors can change a runtime's kernels, so the logits must agree."""
        shown = self.layers.add(images)
        allowed = self.runtime.float_rounding * logits.abs().max()
        drift = (shown - logits).abs().max()
        if drift > allowed and not self.runtime.hides_layers:
            in_float = self.q.walk(images.to(self.q.device), lambda layer, *x: layer.in_float(*x))
            allowed = allowed + NOISE_FACTOR * (shown - in_float.cpu()).abs().max()
        self.drifted |= not drift <= allowed

    def differences(self) -> list[str]:
        if not (first := self.result.first_mismatch):
            differ = self.result.mismatches or self.drifted
            return ["The logits differ, though no layer does when it is run alone."] * bool(differ)
        found = [
            f"The first layer that differs on identical inputs is {first.name}: "
            f"{first.mismatches} of {first.values} values, by up to {first.largest_gap:.3g} steps."
        ]
        if self.runtime.saturates(first.name):
            found.append(
                "The cause is saturation: without VNNI, this runtime adds pairs of uint8-by-int8 "
                "products in 16 bits. Export with --weight-storage uint8, or train with 7-bit "
                "weights."
            )
        return found

    def faults(self) -> list[str]:
        """What is wrong with the file, whatever it computes."""
        q, runtime, found = self.q, self.runtime, self.runtime.broken_rules()
        expected = sum(layer.integer for layer in q.weighted_layers())
        if self.census.integer_products not in (None, expected):
            found.append(
                f"{self.census.integer_products} convolutions and linear layers run on integer "
                f"kernels, where {expected} should."
            )
        if runtime.target != q.target:
            found.append(f"The file is for another target than the model's {q.target.name}.")
        if (runtime.classes, runtime.preprocessing) != (q.classes, q.preprocessing):
            found.append("The file's class names or preprocessing are not the model's.")
        return found


def _processor() -> str:
    cpu = torch.cpu.get_capabilities()
    name = cpu.get("cpu_name") or platform.machine()
    if cpu["architecture"] != "x86_64":
        return name
    return f"{name} ({'with' if cpu.get('avx512_vnni') or cpu.get('avx_vnni') else 'without'} VNNI)"
