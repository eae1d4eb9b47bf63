"""Making a pack: a data set decoded and shrunk once, so that every epoch is cheap."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bittrue.data.images import ImageSet
from bittrue.data.packfile import Sample, write_pack
from bittrue.data.sources import read_source
from bittrue.data.threads import map_ahead, thread_pool, worker_count
from bittrue.data.transforms import Picture, resize
from bittrue.errors import InputError, RunError
from bittrue.files import atomic


@dataclass(frozen=True)
class PackSummary:
    path: Path
    images: int
    bytes: int
    damaged: dict[str, str]
    """Name and reason for each image that was left out."""


def pack(
    source: str | Path,
    out: str | Path,
    *,
    size: int = 256,
    workers: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> PackSummary:
    """Writes all splits of `source` to one new file, with shorter sides of at most `size`.

    `progress` is told how many images are done, and how many there are.
    """
    out, threads = Path(out), worker_count(workers)
    if size < 1 or threads < 0:
        raise InputError(f"A pack needs a positive size and 0 or more workers: {size}, {threads}.")
    _refuse_existing(out)
    splits = read_source(source)
    total, done = sum(map(len, splits.values())), 0

    def samples(images: ImageSet) -> Iterator[Sample]:
        nonlocal done
        pictures = map_ahead(pool, partial(_shrunk, images, size), range(len(images)), 4 * threads)
        for index, picture in enumerate(pictures):
            if picture is not None:
                yield images.name(index), int(images.labels[index]), picture
            done += 1
            if progress:
                progress(done, total)

    try:
        with thread_pool(threads) as pool, atomic(out) as scratch:
            write_pack(scratch, {name: (s.classes, samples(s)) for name, s in splits.items()})
            _refuse_existing(out)  # Packing takes long enough for another to have finished.
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror}.") from None
    damaged = {name: why for images in splits.values() for name, why in images.damaged.items()}
    return PackSummary(out, total - len(damaged), out.stat().st_size, damaged)


def _refuse_existing(out: Path) -> None:
    if out.exists():
        raise InputError(f"{out} exists already. Remove it, or choose another name.")


def _shrunk(images: ImageSet, size: int, index: int) -> Picture | None:
    picture = images.picture(index, 2 * size)
    if picture is None or (side := min(picture.shape[:2])) <= size:
        return picture
    height, width = picture.shape[:2]
    return resize(picture, (height * size // side, width * size // side), "bicubic")
