"""Batches as the loop needs them: a known number an epoch, from any position."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from bittrue.batches import from_dict, images_of
from bittrue.data.images import UNLABELLED
from bittrue.errors import InputError
from bittrue.training.cluster import Cluster
from bittrue.training.seeds import reseed
from bittrue.training.settings import Recipe, portion

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class Feed:
    read: Callable[[int, int, int], Iterable[Batch]]
    """Gives this process's batches of an epoch, from a start to a stop counted in batches."""
    batches: int
    """Batches an epoch on each process."""
    batch_images: int
    """Images in one batch of every process together."""
    accumulate: int
    """Batches in one optimizer step."""

    @property
    def steps(self) -> int:
        return ceil(self.batches / self.accumulate)

    def head(self, epoch: int, images: int) -> Iterable[Batch]:
        """The first batches of an epoch, as many as hold `images`."""
        return self.read(epoch, 0, min(self.batches, ceil(images / self.batch_images)))


def total_batch(recipe: Recipe, images: int, world_size: int) -> int:
    """Images in an optimizer step: as asked, but no more than an epoch has."""
    total = recipe.optimizer_batch_size or recipe.batch_size * world_size
    if total % world_size:
        raise InputError(f"A total batch of {total} can't be split over {world_size} devices.")
    epoch = portion(recipe.epoch_size, images)
    if epoch < world_size:
        raise InputError(f"{epoch} training images an epoch are too few for {world_size} devices.")
    return min(total, epoch - epoch % world_size)


def split_batch(recipe: Recipe, images: int, world_size: int) -> tuple[int, int]:
    """The largest pass on each device that divides its share of a step, and how many it takes."""
    share = total_batch(recipe, images, world_size) // world_size
    size = next(size for size in range(min(share, recipe.batch_size), 0, -1) if not share % size)
    return size, share // size


def loader_feed(build: Callable[[int], Any], images: int, recipe: Recipe, cluster: Cluster) -> Feed:
    """From bittrue's own loader, which `build` makes for a batch size, and which can seek."""
    size, accumulate = split_batch(recipe, images, cluster.world_size)
    loader, together = build(size), size * cluster.world_size
    steps = portion(recipe.epoch_size, images) // (together * accumulate)

    def read(epoch: int, start: int, stop: int) -> Iterable[Batch]:
        loader.set_epoch(epoch, start * together, stop * together)
        return loader

    batches = min(steps, recipe.prof or steps) * accumulate
    return Feed(read=read, batches=batches, batch_images=together, accumulate=accumulate)


def any_feed(source: Any, recipe: Recipe, cluster: Cluster) -> Feed:
    """From a Dataset, which is split over processes, or from this process's own batches."""
    world_size = cluster.world_size
    if _is_indexed(source):
        size, _ = split_batch(recipe, len(source), world_size)
        sampler: Any = DistributedSampler(
            source, world_size, cluster.rank, seed=recipe.seed, drop_last=True
        )
        source = DataLoader(source, size, sampler=sampler, drop_last=True)
    source = _repeatable(source, recipe)
    count = length_of(source) or sum(1 for _ in source)
    # A process that took more steps than another would wait for ever.
    count = min(cluster.gather(count))
    if not count:
        raise InputError("There are no training batches.")
    together = len(as_batch(next(iter(source)), may_wait=True)[0]) * world_size
    accumulate = max(1, (recipe.optimizer_batch_size or 0) // together)
    count = max(1, portion(recipe.epoch_size, count * together) // together)
    return Feed(
        read=partial(_read_by_skipping, source, recipe.seed, cluster),
        batches=min(count, (recipe.prof or count) * accumulate),
        batch_images=together,
        accumulate=accumulate,
    )


def validation_batches(source: Any, recipe: Recipe, cluster: Cluster) -> Any:
    """This process's batches. A Dataset is split so that each image is seen exactly once."""
    if not _is_indexed(source):
        return _repeatable(source, recipe)
    images = len(source)
    order = torch.randperm(images, generator=torch.Generator().manual_seed(recipe.seed))
    chosen = sorted(order[: portion(recipe.epoch_size_val, images)].tolist())
    share = chosen[cluster.rank :: cluster.world_size]
    return DataLoader(source, recipe.batch_size, sampler=share)


def _repeatable(source: Any, recipe: Recipe) -> Any:
    """Batches that can be read once an epoch."""
    if isinstance(source, IterableDataset):
        return DataLoader(source, recipe.batch_size)
    return list(source) if isinstance(source, Iterator) else source


def as_batch(batch: Any, may_wait: bool = False) -> Batch:
    """Images and labels, from that pair, a dict of them, or images alone.

    The values of labels on a GPU are checked only if it `may_wait` for them.
    """
    if isinstance(batch, Mapping):
        batch = from_dict(batch)
    try:
        images = images_of(batch)
        has_labels = isinstance(batch, tuple | list) and len(batch) > 1
        labels = torch.as_tensor(batch[1]) if has_labels else None
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"A batch must be tensors of images and class numbers: {error}") from error
    if not images.is_floating_point():
        raise InputError(f"Batches must hold normalised float images, not {images.dtype}.")
    if labels is None:
        return images, torch.full((len(images),), UNLABELLED)
    return images, _class_numbers(labels, len(images), may_wait or labels.is_cpu)


def _class_numbers(labels: Tensor, count: int, check_values: bool) -> Tensor:
    """From numbers in a row or a column, or from one-hot rows."""
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise InputError(f"{count} images need {count} labels, not shape {tuple(labels.shape)}.")
    if labels.ndim == 2 and labels.shape[1] > 1:
        numbers = labels.float().argmax(1)
        exact = torch.zeros_like(labels).scatter_(1, numbers[:, None], 1)
    else:
        labels = labels.flatten()
        numbers = exact = labels.long()
    if check_values and (labels != exact).any():
        raise InputError("Labels must be whole class numbers or one-hot rows: one class an image.")
    return numbers


def length_of(batches: Any) -> int | None:
    """None where it is unknown, as for a DataLoader over a stream."""
    counted = batches.dataset if isinstance(batches, DataLoader) else batches
    return len(batches) if isinstance(counted, Sized) else None


def _is_indexed(source: object) -> bool:
    return isinstance(source, Dataset) and not isinstance(source, IterableDataset)


def _read_by_skipping(
    source: Iterable[Any], seed: int, cluster: Cluster, epoch: int, start: int, stop: int
) -> Iterator[Batch]:
    for shuffler in (source, getattr(source, "sampler", None)):
        if shuffler is not None and hasattr(shuffler, "set_epoch"):
            shuffler.set_epoch(epoch)
    # The user's shuffling and transforms draw from torch's generator.
    reseed(cluster.device, seed, epoch, cluster.rank)
    for index, batch in enumerate(islice(source, stop)):
        if index >= start:
            yield as_batch(batch)
        reseed(cluster.device, seed, epoch, cluster.rank, index, 0)
