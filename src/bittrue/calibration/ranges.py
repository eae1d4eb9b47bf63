"""Choosing a range from what was observed."""

import torch
from torch import Tensor

from bittrue.calibration.histogram import Histogram
from bittrue.calibration.settings import CalibrationSettings
from bittrue.numerics.formats import Format
from bittrue.numerics.quantizer import Grid, covering_grid


def activation_grid(seen: Histogram, format: Format, settings: CalibrationSettings) -> Grid:
    if format.levels:
        # The mean magnitude has the least squared error, and the extremes would have far more.
        lower, upper, counts = seen.bins()
        mean = (lower + upper).abs() @ counts / (2 * counts.sum())
        return covering_grid(format, -mean, mean)
    if settings.calibration == "percentile":
        return covering_grid(format, *_percentiles(seen, settings.percentile))
    if settings.calibration == "minmax":
        return covering_grid(format, *seen.range)
    return covering_grid(format, *_least_squares(seen, format))


def _percentiles(seen: Histogram, percent: float) -> tuple[Tensor, Tensor]:
    lower, upper, counts = seen.bins()
    outside = counts.sum() * (1 - percent / 100)
    from_below, from_above = counts.cumsum(0), counts.flip(0).cumsum(0).flip(0)
    low, high = lower[from_below > outside].min(), upper[from_above > outside].max()
    # A sparse tensor's percentiles may both be zero.
    return (low, high) if high - low > 2**-20 * (upper[-1] - lower[0]) else seen.range


def _least_squares(seen: Histogram, format: Format) -> tuple[Tensor, Tensor]:
    low, high = seen.range
    lower, upper, counts = seen.bins()
    # Values this small round to zero on every grid worth trying.
    matter = torch.maximum(-lower, upper) > (high - low) * 2.0 ** -(format.bits + 6)
    edges, counts = torch.stack((lower, upper))[:, None, matter], counts[matter]

    def errors(lows: Tensor, highs: Tensor) -> Tensor:
        """Each candidate's squared error, for values spread evenly within each bin."""
        grid = covering_grid(format, *(x[:, None] for x in torch.broadcast_tensors(lows, highs)))
        steps = edges / grid.scale
        steps[1] += 1e-4  # A bin may be a single point.
        nearest = steps.round().clamp(grid.low, grid.high)
        integral = nearest / 12 + (steps - nearest) ** 3 / 3
        return (
            ((integral[1] - integral[0]) / (steps[1] - steps[0])) @ counts * grid.scale[:, 0] ** 2
        )

    shares = torch.logspace(0, -6, 97, base=2, dtype=torch.float64)
    share = shares[errors(low * shares, high * shares).argmin()]
    best_low, best_high = low * share, high * share
    if format.zero_point is None and low < 0 < high:
        for _ in range(2):
            best_low = low * shares[errors(low * shares, best_high).argmin()]
            best_high = high * shares[errors(best_low, high * shares).argmin()]
    return best_low, best_high


def weight_grid(
    rows: Tensor, format: Format, search: bool, importance: Tensor | None = None
) -> Grid:
    """One range for each row, which spans it or, with `search`, has the least squared error."""
    low, high = rows.aminmax(dim=1, keepdim=True)
    # From 8 bits up, clipping a weight costs more than it saves, unless ranges are an octave apart.
    if not search or (format.bits >= 8 and not format.power_of_two):
        return covering_grid(format, low, high)

    def error(share: Tensor) -> Tensor:
        grid = covering_grid(format, low * share, high * share)
        squares = grid.encode(rows).mul_(grid.scale).sub_(rows).square_()
        return (squares if importance is None else squares.mul_(importance)).sum(1)

    octaves = 4 if format.bits <= 2 or format.levels or len(rows) == 1 else 2
    count = octaves * (1 if format.power_of_two else 10) + 1
    shares = torch.logspace(0, -octaves, count, base=2, device=rows.device)
    best = shares[torch.stack([error(share) for share in shares]).argmin(0), None]
    return covering_grid(format, low * best, high * best)
