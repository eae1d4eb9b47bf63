"""A sample of the calibration images, for the steps that go over them more than once."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

_MIXER = 0x9E3779B97F4A7C15 - 2**64


def _fingerprints(images: Tensor) -> list[int]:
    bits = images.flatten(1).view(torch.int32).long()
    positions = torch.arange(1, bits.shape[1] + 1, device=bits.device)
    mixed = (bits + positions * _MIXER) * _MIXER
    return (mixed ^ (mixed >> 29)).sum(1).tolist()


def draw_sample(batches: Iterable[Tensor], size: int) -> list[Tensor]:
    """The `size` images with the lowest fingerprints, on the CPU.

    That is as good as a random sample, and it is the same in whatever order, batches and ranks
    the images arrive.
    """

    def lowest(entries: list[tuple[int, Tensor]]) -> list[tuple[int, Tensor]]:
        return sorted(entries, key=lambda entry: entry[0])[:size]

    kept: list[tuple[int, Tensor]] = []
    for images in batches:
        copies = (image.to("cpu", copy=True) for image in images)
        kept = lowest([*kept, *zip(_fingerprints(images), copies, strict=True)])
    if dist.is_initialized():
        shares = [kept] * dist.get_world_size()
        dist.all_gather_object(shares, kept)
        kept = lowest([entry for share in shares for entry in share])
    return [image for _, image in kept]
