"""`Loader`: batches for one rank, in an order that can be resumed anywhere."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bittrue.data.dali import DaliViews
from bittrue.data.images import ImageSet
from bittrue.data.order import Shuffle
from bittrue.data.settings import DEFAULTS, DataSettings
from bittrue.data.threads import map_ahead, thread_pool, worker_count
from bittrue.data.transforms import normalise
from bittrue.data.views import DRAWS, SKIPPED, Order, Views
from bittrue.errors import InputError
from bittrue.preprocessing import Preprocessing

BATCHES_AHEAD = 2

Indices = NDArray[np.int64]
Plan = tuple[Indices, NDArray[np.float64]]
"""A batch's images, and the random numbers for each."""


class Loader:
    """Yields normalised float32 NCHW images in channels-last memory, and int64 labels.

    Global batch k is the k-th run of `batch_size * world_size` positions in the epoch's order,
    and rank r takes its r-th part. Training shuffles and augments by seed, epoch and index alone,
    and drops an incomplete last batch. Evaluation gives each image once, with no padding.
    """

    def __init__(
        self,
        images: ImageSet,
        preprocessing: Preprocessing,
        *,
        batch_size: int,
        train: bool = False,
        seed: int = 0,
        settings: DataSettings = DEFAULTS,
        device: str | torch.device = "cpu",
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if batch_size < 1:
            raise InputError(f"The batch size must be at least 1: {batch_size}.")
        if not 0 <= rank < world_size:
            raise InputError(f"There is no rank {rank} among {world_size}.")
        if train and not len(images):
            raise InputError("There are no images to train on.")
        self.images, self.preprocessing, self.settings = images, preprocessing, settings
        self.batch_size, self.train, self.seed = batch_size, train, seed
        self.device, self.rank, self.world_size = torch.device(device), rank, world_size
        self.indices: Indices = np.empty(0, np.int64)
        """Where in `images` the batch that was yielded last came from."""
        self._workers = worker_count(settings.workers)
        if settings.data_backend == "native":
            self._views = Views(images, preprocessing, train, settings)
        else:
            self._views = DaliViews(
                images, preprocessing, train, settings, batch_size=batch_size, device=self.device
            )
            self._workers = min(self._workers, 1)  # DALI has threads of its own.
        self.set_epoch(0)

    @property
    def damaged(self) -> dict[str, str]:
        """Name and reason for each damaged image that this rank has met."""
        return self.images.damaged

    def set_epoch(self, epoch: int, start: int = 0, stop: int | None = None) -> None:
        """Iteration now covers positions start..stop, counted in images over all ranks.

        In training, a `stop` beyond the set's size goes on through further permutations.
        """
        stop = len(self.images) if stop is None else stop
        self._epoch, self._start = epoch, start
        self._stop = stop if self.train else min(stop, len(self.images))

    def __len__(self) -> int:
        return len(self._batch_starts())

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        copier = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        # All workers share each batch, so memory does not grow with their number.
        with (
            thread_pool(self._workers) as workers,
            thread_pool(self._workers and BATCHES_AHEAD) as assemblers,
        ):
            assemble = partial(self._assemble, workers)
            for batch in map_ahead(assemblers, assemble, self._plans(), BATCHES_AHEAD):
                self.indices, images, labels = batch
                if len(labels):
                    yield self._deliver(images, labels, copier)

    def _batch_starts(self) -> range:
        total = self.batch_size * self.world_size
        stop = self._stop
        if self.train:
            stop -= (self._stop - self._start) % total
        return range(self._start + self.rank * self.batch_size, stop, total)

    def _plans(self) -> Iterator[Plan]:
        shuffle, stop = Shuffle(len(self.images), self.seed, self._epoch), self._stop
        for start in self._batch_starts():
            positions = range(start, min(start + self.batch_size, stop))
            visits = shuffle.visits(positions) if self.train else np.array(positions)
            yield visits % len(self.images), shuffle.draws(visits, DRAWS)

    def _assemble(
        self, workers: ThreadPoolExecutor | None, plan: Plan
    ) -> tuple[Indices, Tensor, Tensor]:
        indices, draws = plan
        pinned = self.device.type == "cuda"
        shape = (len(indices), *self.preprocessing.size, 3)
        images = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        order = Order(indices, draws, images.numpy())
        step = math.ceil(len(indices) / max(self._workers, 1))
        parts = [order[start : start + step] for start in range(0, len(indices), step)]
        list(map_ahead(workers, self._views.fill, parts, len(parts)))
        if SKIPPED in indices:
            indices, images = indices[indices != SKIPPED], images[indices != SKIPPED]
        labels = torch.from_numpy(self.images.labels[indices])
        if self.device.type == "cpu":
            images = normalise(images, self.preprocessing)
        return indices, images, labels.pin_memory() if pinned else labels

    def _deliver(
        self, images: Tensor, labels: Tensor, copier: torch.cuda.Stream | None
    ) -> tuple[Tensor, Tensor]:
        if self.device.type == "cpu":
            return images, labels
        if copier is None:
            images, labels = images.to(self.device), labels.to(self.device)
        else:
            # On a stream of its own, the copy overlaps the step that the GPU is still running.
            with torch.cuda.stream(copier):
                images, labels = (t.to(self.device, non_blocking=True) for t in (images, labels))
            compute = torch.cuda.current_stream(self.device)
            compute.wait_stream(copier)
            images.record_stream(compute)
            labels.record_stream(compute)
        return normalise(images, self.preprocessing), labels
