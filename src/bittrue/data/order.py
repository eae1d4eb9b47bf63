"""Every random choice of the data path, as a pure function of the seed."""

import zlib

import numpy as np
from numpy.typing import NDArray


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """A stream of its own for each purpose, so that one choice never shifts another."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), *counters, seed % 2**64])


class Shuffle:
    """An epoch's endless order: one permutation of the images after another."""

    def __init__(self, count: int, seed: int, epoch: int) -> None:
        self.count, self.seed, self.epoch = count, seed, epoch
        self._lap, self._permutation = -1, np.empty(0, np.int64)
        self._key = generator(seed, "augment", epoch).integers(2**64, dtype=np.uint64)

    def visits(self, positions: range) -> NDArray[np.int64]:
        """`lap * count + index` at each position: an image that recurs is augmented anew."""
        laps, places = np.divmod(np.arange(positions.start, positions.stop), self.count)
        for lap in range(laps[0], laps[-1] + 1):
            if lap != self._lap:
                stream = generator(self.seed, "order", self.epoch, lap)
                self._lap, self._permutation = lap, stream.permutation(self.count)
            places[laps == lap] = self._permutation[places[laps == lap]]
        return laps * self.count + places

    def draws(self, visits: NDArray[np.int64], each: int) -> NDArray[np.float64]:
        """`each` numbers in [0, 1) for each visit, by SplitMix64, which can start anywhere."""
        counter = (visits[:, None] * each + np.arange(each)).astype(np.uint64)
        bits = self._key + counter * 0x9E3779B97F4A7C15
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        return ((bits ^ (bits >> 31)) >> 11) * 2.0**-53
