"""`ImageSet`: labelled images, wherever they are stored."""

import hashlib
import logging
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bittrue.data.decode import DamagedImage, decode, read_bytes, require_decoder
from bittrue.data.order import generator
from bittrue.data.transforms import Picture
from bittrue.errors import InputError

log = logging.getLogger(__name__)

UNLABELLED = -1
MAX_DAMAGED_SHARE = 0.01


class Store(ABC):
    """Where pictures come from, by row. Several threads read it at once."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.damaged: dict[int, str] = {}
        """The reason for each row that has proved unreadable so far."""
        self.max_damaged_share = MAX_DAMAGED_SHARE

    @abstractmethod
    def read(self, row: int, side: int | None) -> Picture:
        """The picture, with no need for a shorter side beyond `side`. May raise `DamagedImage`."""


class EncodedStore(Store):
    """Pictures that are stored as image files."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        for name in names:
            require_decoder(name)

    @abstractmethod
    def encoded(self, row: int) -> bytes: ...

    def read(self, row: int, side: int | None) -> Picture:
        return decode(self.encoded(row), side)


class Files(EncodedStore):
    """Files, named relative to a folder."""

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        super().__init__(names)
        self.root = root.absolute()

    def encoded(self, row: int) -> bytes:
        return read_bytes(self.root / self.names[row])


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Some rows of a store, each with a label that counts into `classes`."""

    store: Store
    rows: NDArray[np.int64]
    labels: NDArray[np.int64]
    """-1 throughout where `classes` is empty."""
    classes: list[str]
    held_out: bool = False
    """Whether these were set aside from the training images."""

    @classmethod
    def of(cls, store: Store, labels: ArrayLike = UNLABELLED, classes: Iterable[str] = ()) -> Self:
        """A whole store."""
        rows = np.arange(len(store.names), dtype=np.int64)
        labels = np.broadcast_to(labels, rows.shape).astype(np.int64)
        return cls(store, rows, labels, [class_name(name) for name in classes])

    @classmethod
    def by_name(cls, store: Store, labels: Sequence[str]) -> Self:
        """A whole store, given each image's class name. Whole numbers sort as numbers."""
        classes = sorted(set(labels))
        if all(name.isdecimal() for name in classes):
            classes.sort(key=lambda name: (len(name), name))
        spellings = Counter(name.casefold() for name in classes)
        if twins := [name for name in classes if spellings[name.casefold()] > 1]:
            log.warning("These classes differ only in letter case: %r.", twins[:6])
        number = {name: label for label, name in enumerate(classes)}
        return cls.of(store, [number[name] for name in labels], classes)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images, {len(self.classes)} classes)"

    def name(self, index: int) -> str:
        """The image's file name, relative to its source."""
        return self.store.names[self.rows[index]]

    def fingerprint(self) -> str:
        """Changes with the names and the labels, but not with the place of the source."""
        names = [self.store.names[row] for row in self.rows.tolist()]
        text = class_name("\0".join([*self.classes, *names])).encode(errors="backslashreplace")
        return hashlib.sha256(text + self.labels.tobytes()).hexdigest()

    def picture(self, index: int, side: int | None = None) -> Picture | None:
        """The decoded image, or None for a damaged one. Too many of those raise `InputError`."""
        row, damaged = int(self.rows[index]), self.store.damaged
        if row not in damaged:
            try:
                return self.store.read(row, side)
            except DamagedImage as error:
                damaged[row] = str(error)
                log.warning("Skipping the damaged image %r: %s.", self.name(index), error)
        # The share is of the whole source, so that one bad file cannot sink a small held-out part.
        total = len(self.store.names)
        if len(damaged) > self.store.max_damaged_share * total:
            examples = sorted(damaged.copy().items())[:5]
            listed = ", ".join(f"{self.store.names[row]!r} ({why})" for row, why in examples)
            raise InputError(
                f"More than {self.store.max_damaged_share:.0%} of {total} images are damaged, "
                f"among them {listed}. Remove or replace them."
            )
        return None

    @property
    def damaged(self) -> dict[str, str]:
        """Name and reason for each of these images that has proved unreadable so far."""
        found = self.store.damaged.copy()
        return {self.store.names[r]: found[r] for r in self.rows[np.isin(self.rows, list(found))]}

    def take(self, indices: NDArray[np.integer] | NDArray[np.bool_]) -> Self:
        return replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def subset(self, count: int, seed: int = 0) -> Self:
        """A fixed random choice of at most `count` images, in their present order."""
        return self.take(np.sort(generator(seed, "subset").permutation(len(self))[:count]))

    def with_classes(self, names: Sequence[str]) -> Self:
        """The same images, with labels that count into `names`. An unlabelled set stays so."""
        if not self.classes:
            return self
        number = {class_name(name): label for label, name in enumerate(names)}
        labels = np.array([number.get(name, UNLABELLED) for name in self.classes])[self.labels]
        if (lost := np.flatnonzero(labels == UNLABELLED)).size:
            name = self.classes[self.labels[lost[0]]]
            close = get_close_matches(name, number) or list(number)[:5]
            raise InputError(
                f"The class {name!r}, of {self.name(lost[0])!r}, is not among the {len(names)} "
                f"known classes, such as {', '.join(map(repr, close))}."
            )
        return replace(self, labels=labels, classes=list(names))


def class_name(text: str) -> str:
    """One spelling for each name: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)
