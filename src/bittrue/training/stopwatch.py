"""Where a loop's time goes: waiting for batches, or working on them."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import TypeVar

import numpy as np

T = TypeVar("T")


class Stopwatch:
    def __init__(self) -> None:
        self.waits: list[float] = []
        self._starts: list[float] = []
        self._stop: float | None = None

    def time(self, batches: Iterable[T]) -> Iterator[T]:
        asked = perf_counter()
        for batch in batches:
            self._starts.append(asked)
            self.waits.append(perf_counter() - asked)
            yield batch
            asked = perf_counter()
        self._stop = asked

    def figures(self, images: int, first: int = 0) -> dict[str, float]:
        """Speeds and latencies of the batches from `first` on, which held `images` in all."""
        totals = np.diff([*self._starts[first:], self._stop or perf_counter()])
        if not len(totals):
            return {}
        busy = totals - self.waits[first:]
        speeds = {
            "images_per_s": images / totals.sum(),
            "compute_images_per_s": images / busy.sum(),
            "data_wait_s": sum(self.waits[first:]),
            "compute_s": busy.sum(),
        }
        latencies = {f"latency_p{p}_ms": 1000 * np.percentile(busy, p) for p in (50, 95, 99, 100)}
        return {name: round(float(value), 3) for name, value in (speeds | latencies).items()}
