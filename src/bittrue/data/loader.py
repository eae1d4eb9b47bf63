"""`Loader`: batches for one rank, in an order that can be resumed anywhere."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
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


class Batch(NamedTuple):
    order: Order
    images: Tensor
    """NHWC: the normalised result for a CPU, and the order's bytes for any other device."""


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
        self.indices = np.empty(0, np.int64)
        """Where in `images` the batch that was yielded last came from."""
        self._workers = worker_count(settings.workers)
        if settings.data_backend == "native":
            self._views = Views(images, preprocessing, train, settings)
            self._parts = max(self._workers, 1)
        else:
            self._views = DaliViews(
                images, preprocessing, train, settings, batch_size=batch_size, device=self.device
            )
            self._parts = 1  # DALI spreads a batch over threads of its own.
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
        # All workers share each batch, so that the batches in memory do not grow with their number.
        size = math.ceil(self.batch_size / self._parts)
        jobs = (
            (batch, slice(start, start + size))
            for batch in self._empty_batches()
            for start in range(0, len(batch.images), size)
        )
        with thread_pool(self._workers) as pool:
            ahead = BATCHES_AHEAD * math.ceil(self.batch_size / size)
            for (order, images), part in map_ahead(pool, self._fill, jobs, ahead):
                if part.stop >= len(images) and (sound := order.indices != SKIPPED).any():
                    self.indices = order.indices[sound]
                    labels = torch.from_numpy(self.images.labels[self.indices])
                    yield self._deliver(images if sound.all() else images[sound], labels, copier)

    def _batch_starts(self) -> range:
        total = self.batch_size * self.world_size
        stop = self._stop
        if self.train:
            stop -= (self._stop - self._start) % total
        return range(self._start + self.rank * self.batch_size, stop, total)

    def _empty_batches(self) -> Iterator[Batch]:
        shuffle, stop = Shuffle(len(self.images), self.seed, self._epoch), self._stop
        for start in self._batch_starts():
            positions = range(start, min(start + self.batch_size, stop))
            visits = shuffle.visits(positions) if self.train else np.array(positions)
            shape = (len(visits), *self.preprocessing.size)
            if self.device.type == "cpu":
                pixels = np.empty((*shape, 3), np.uint8)
                images = _huge_page_floats((*shape, len(self.preprocessing.mean)))
            else:
                pinned = self.device.type == "cuda"
                images = torch.empty(*shape, 3, dtype=torch.uint8, device="cpu", pin_memory=pinned)
                pixels = images.numpy()
            order = Order(visits % len(self.images), shuffle.draws(visits, DRAWS), pixels)
            yield Batch(order, images)

    def _fill(self, job: tuple[Batch, slice]) -> tuple[Batch, slice]:
        (order, images), part = job
        self._views.fill(order[part])
        if self.device.type == "cpu":
            normalise(torch.from_numpy(order.pixels[part]), self.preprocessing, out=images[part])
        return job

    def _deliver(
        self, images: Tensor, labels: Tensor, copier: torch.cuda.Stream | None
    ) -> tuple[Tensor, Tensor]:
        if self.device.type == "cpu":
            return images.permute(0, 3, 1, 2), labels
        if copier is None:
            images, labels = images.to(self.device), labels.to(self.device)
        else:
            # On a stream of its own, the copy overlaps the step that the GPU is still running.
            with torch.cuda.stream(copier):
                images = images.to(self.device, non_blocking=True)
                labels = labels.pin_memory().to(self.device, non_blocking=True)
            compute = torch.cuda.current_stream(self.device)
            compute.wait_stream(copier)
            images.record_stream(compute)
            labels.record_stream(compute)
        return normalise(images, self.preprocessing), labels


def _huge_page_floats(shape: tuple[int, ...]) -> Tensor:
    """NumPy asks for huge pages, which spares a batch thousands of page faults."""
    count = math.prod(shape)
    memory = np.empty(count + 16, np.float32)
    skip = -memory.ctypes.data % 64 // 4  # BLAS may round differently at another alignment.
    return torch.from_numpy(memory[skip : skip + count].reshape(shape))
