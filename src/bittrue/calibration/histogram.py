"""What calibration remembers of a tensor, in memory that does not grow."""

import torch
import torch.distributed as dist
from torch import Tensor

BINS = 2**16
# Of a large tensor, this many values an image are counted. Prime strides reach every channel.
ENOUGH, STRIDES = 2**14, (1, 13, 23, 47, 97)


class Histogram:
    """Counts values by the upper half of their float32 bits: 128 bins to each octave.

    The bins are the same whatever the data, so one pass is enough, and neither the order of the
    batches nor their split over ranks changes the result.
    """

    def __init__(self, device: torch.device, counting: bool = True) -> None:
        self.extremes = torch.zeros(2, device=device)
        """Minus the lowest value and the highest, with zero always between them."""
        self.counts = torch.zeros(BINS, dtype=torch.int64, device=device) if counting else None

    def add(self, values: Tensor, images: int) -> None:
        """`values` come from this many images."""
        values = values.permute(values.dim_order()).flatten().float().contiguous()
        low, high = values.aminmax()
        self.extremes = torch.maximum(self.extremes, torch.stack((-low, high)))
        if self.counts is not None:
            rows = values.view(images if len(values) % images == 0 else 1, -1)
            stride = max(each for each in STRIDES if each == 1 or rows.shape[1] >= each * ENOUGH)
            upper_halves = rows.view(torch.uint16)[:, 1 :: 2 * stride].int().flatten()
            self.counts += torch.bincount(upper_halves, minlength=BINS)

    def merge_ranks(self) -> None:
        self.extremes = self.extremes.nan_to_num(torch.inf, torch.inf)
        dist.all_reduce(self.extremes, dist.ReduceOp.MAX)
        if self.counts is not None:
            dist.all_reduce(self.counts)

    @property
    def finite(self) -> bool:
        return bool(self.extremes.isfinite().all())

    @property
    def range(self) -> tuple[Tensor, Tensor]:
        below, above = self.extremes.cpu().double()
        return -below, above

    def bins(self) -> tuple[Tensor, Tensor, Tensor]:
        """The lower edges, upper edges and counts of the bins in use, in rising order."""
        assert self.counts is not None
        counts = self.counts.cpu()
        used = counts.nonzero().flatten()
        edges = (torch.stack((used, used + 1)) << 16).to(torch.uint32).view(torch.float32)
        lower, upper = edges.double().clamp(*self.range).aminmax(dim=0)
        order = (lower + upper).argsort()
        return lower[order], upper[order], counts[used][order].double()
