"""Images in folders, one folder for each class."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bittrue.data.decode import ENDINGS
from bittrue.data.images import Files, ImageSet, class_name
from bittrue.errors import InputError

log = logging.getLogger(__name__)

# What macOS, Synology and Windows leave beside photos. Names with a leading dot go too.
JUNK = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def is_junk(name: str) -> bool:
    return name.startswith(".") or name in JUNK


def listing(folder: Path, endings: tuple[str, ...] = ENDINGS) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's own sub-folders, and of its files with these endings."""
    folders, files = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_junk(entry.name):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.name.lower().endswith(endings):
                    files.append(entry.name)
    except OSError as error:
        raise InputError(f"Cannot list {str(folder)!r}: {error.strerror}.") from None
    return sorted(folders, key=class_name), sorted(files)


def walk(
    root: Path, name: str, endings: tuple[str, ...] = ENDINGS, above: tuple[Path, ...] = ()
) -> Iterator[str]:
    """The files at any depth of `root / name`, relative to `root`. Follows links, but not up."""
    above = above or (root.resolve(),)
    real = (root / name).resolve()
    if any(folder.is_relative_to(real) for folder in above):
        return
    folders, files = listing(real, endings)
    yield from (f"{name}/{file}" for file in files)
    for folder in folders:
        yield from walk(root, f"{name}/{folder}", endings, (*above, real))


def read_folder(root: Path, split: str = "") -> ImageSet:
    """The classes under `root / split`, or its own images without labels if it has no classes."""
    prefix = f"{split}/" if split else ""
    folders, loose = listing(root / split)
    found = {folder: list(walk(root, prefix + folder)) for folder in folders}
    classes = [folder for folder in folders if found[folder]]
    if not classes:
        return ImageSet.of(Files(root, [prefix + name for name in loose]))
    if empty := [prefix + folder for folder in folders if not found[folder]]:
        log.warning("Ignoring folders without images (%d): %r.", len(empty), empty[:5])
    if loose:
        log.warning("Ignoring %d images outside the class folders: %r.", len(loose), loose[:5])
    names = [name for folder in classes for name in found[folder]]
    labels = np.repeat(range(len(classes)), [len(found[folder]) for folder in classes])
    return ImageSet.of(Files(root, names), labels, classes)
