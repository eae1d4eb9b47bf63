"""Telling what kind of source a path is, and which splits it has."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from bittrue.data.decode import ENDINGS
from bittrue.data.folders import listing, read_folder, walk
from bittrue.data.images import ImageSet
from bittrue.data.layout import SPLIT_NAMES, Split
from bittrue.data.memory import synthetic
from bittrue.data.packfile import is_pack, read_pack
from bittrue.data.shards import SHARD_ENDINGS, expand, read_shards
from bittrue.data.tables import TABLE_ENDINGS, read_table
from bittrue.errors import InputError

log = logging.getLogger(__name__)

Reader = Callable[[], ImageSet]


def read_source(source: str | Path, *, first_of: tuple[Split, ...] = ()) -> dict[Split, ImageSet]:
    """The splits that hold images, or only the first of some. An unsplit source is all `train`."""
    try:
        readers = _readers(source)
    except OSError as error:
        raise InputError(f"Cannot read {str(source)!r}: {error.strerror}.") from None
    splits = {}
    for split in first_of or readers:
        if split in readers and len(images := readers[split]()):
            splits[split] = images
            if first_of and images.classes:
                return {split: images}
    if not splits:
        raise InputError(
            f"There are no images in {str(source)!r}. "
            "It needs a folder for each class, such as daisy/1.jpg and rose/2.jpg."
        )
    return splits


def _readers(source: str | Path) -> Mapping[Split, Reader]:
    path = Path(source).expanduser()
    name = path.name.lower()
    if str(source) == "synthetic" and not path.exists():
        return {"train": synthetic, "val": partial(synthetic, count=1000, seed=1)}
    if path.is_dir():
        return _folder_readers(path)
    if name.endswith(SHARD_ENDINGS):
        return read_shards([path] if path.exists() else expand(str(path)))
    if not path.exists():
        raise InputError(f"There is no folder or file {str(source)!r}.")
    if name.endswith(TABLE_ENDINGS):
        return _ready(read_table(path))
    if is_pack(path):
        return _ready(read_pack(path))
    raise InputError(
        f"{str(source)!r} is not a folder of images, a CSV file, a tar shard or an intact pack."
    )


def _ready(splits: dict[Split, ImageSet]) -> dict[Split, Reader]:
    return {split: partial(splits.__getitem__, split) for split in splits}


def _folder_readers(root: Path) -> Mapping[Split, Reader]:
    every_folder, loose = listing(root)
    folders = [name for name in every_folder if any(walk(root, name, ENDINGS))]
    if not folders and not loose:
        shards = listing(root, SHARD_ENDINGS)[1]
        shards += [shard for name in every_folder for shard in walk(root, name, SHARD_ENDINGS)]
        return read_shards([root / shard for shard in shards])
    if not folders and (tables := listing(root, TABLE_ENDINGS)[1]):
        log.warning("These images have no labels. If %r holds them, name that file.", tables[0])
    if splits := _split_folders(root, folders):
        return {split: partial(read_folder, root, name) for split, name in splits.items()}
    return {"train": partial(read_folder, root)}


def _split_folders(root: Path, folders: list[str]) -> dict[Split, str]:
    named = [name for name in folders if name.lower() in SPLIT_NAMES]
    others = [name for name in folders if name not in named]
    splits = {SPLIT_NAMES[name.lower()]: name for name in named}
    if len(splits) < len(named):
        raise InputError(f"{root} has two folders for the same split among {named}. Keep one.")
    if others and len(named) == 1:
        # `train` beside `bus` is a class, and so is `valid` beside `invalid`.
        if listing(root / named[0])[1]:
            return {}
        raise InputError(
            f"Is {root / named[0]} a split, or a class like {others[0]!r}? "
            "If a split, name that folder itself. If a class, put all classes in a folder train/."
        )
    if others and named:
        log.warning("Ignoring the folders beside the splits: %r.", others[:5])
    return splits
