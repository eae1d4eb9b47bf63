"""Which tensors of a calibrated model do the most damage, on the grids that they have."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.calibration.fisher import Fisher, rounding_damage
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel, evaluating
from bittrue.graph.weighted import by_output

Part = Literal["weights", "output"]


@dataclass(frozen=True)
class Fault:
    layer: str
    part: Part
    bits: int
    damage: float
    share: float
    """Of the damage that all tensors do together, in percent."""


@torch.no_grad()
def divergence(q: nn.Module, reference: nn.Module, chunks: Sequence[Tensor]) -> float:
    """Of `q`'s answers from the reference's, in nats for one image."""
    with evaluating(q), evaluating(reference):
        found, wanted = (torch.cat([*map(m, chunks)]).log_softmax(1) for m in (q, reference))
    return float(F.kl_div(found, wanted, reduction="batchmean", log_target=True))


@torch.no_grad()
def find_faults(q: QuantizedModel, chunks: Sequence[Tensor]) -> list[Fault]:
    """Every quantized tensor that does any damage, the worst first."""
    outputs: dict[Layer, float] = defaultdict(float)

    def note(layer: Layer, values: Tensor, gradient: Tensor) -> None:
        assert layer.quantizer is not None
        outputs[layer] += rounding_damage(values, gradient, layer.quantizer.grid())

    fisher = Fisher(q, chunks, on_output=note)
    damages: dict[tuple[str, Part, int], float] = {
        (layer.name, "output", layer.quantizer.format.bits): total / fisher.images
        for layer, total in outputs.items()
        if layer.quantizer
    }
    for layer in q.weighted_layers():
        if layer.weight_quantizer:
            codes, grid, _, _ = layer.deployed_parameters(None)
            error = codes * by_output(grid.scale, codes) - layer.constants()[0]
            damages[layer.name, "weights", grid.format.bits] = fisher.weight_damage(layer, error)
    total = sum(damages.values())
    faults = [
        Fault(*where, each, 100 * each / total) for where, each in damages.items() if each > 0
    ]
    return sorted(faults, key=lambda fault: -fault.share)
