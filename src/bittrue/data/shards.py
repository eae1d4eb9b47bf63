"""WebDataset shards: tar files in which `x.jpg` and `x.cls` make one sample."""

import glob
import json
import re
import tarfile
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bittrue.data.decode import ENDINGS, read_bytes
from bittrue.data.folders import is_junk
from bittrue.data.images import EncodedStore, ImageSet, class_name
from bittrue.data.layout import SPLIT_NAMES, Split
from bittrue.errors import InputError

SHARD_ENDINGS = (".tar", ".tar.gz", ".tgz")
MAX_LABEL_BYTES = 2**20


class Shards(EncodedStore):
    """Members are read in place, so shards shuffle as fully as folders do."""

    def __init__(self, paths: list[Path], names: list[str], places: "array[int]") -> None:
        super().__init__(names)
        self.paths = [path.absolute() for path in paths]
        self.places = places
        """Shard, offset and size of each image."""

    def encoded(self, row: int) -> bytes:
        shard, offset, size = self.places[3 * row : 3 * row + 3]
        return read_bytes(self.paths[shard], offset, size)


def expand(pattern: str) -> list[Path]:
    """The files that `part-{000..012}.tar` or `part-*.tar` stands for."""
    if match := re.search(r"\{(\d{1,9})\.\.(\d{1,9})\}", pattern):
        head, tail = pattern[: match.start()], pattern[match.end() :]
        numbers = range(int(match[1]), int(match[2]) + 1)
        return [path for n in numbers for path in expand(f"{head}{n:0{len(match[1])}}{tail}")]
    if paths := sorted(glob.glob(pattern)):  # noqa: PTH207 (Path.glob takes no absolute pattern)
        return [Path(path) for path in paths]
    raise InputError(f"There is no shard {pattern!r}.")


def read_shards(paths: list[Path]) -> dict[Split, Callable[[], ImageSet]]:
    """A reader for each split, which a word in a shard's name gives, or else its folder."""
    groups: dict[Split, list[Path]] = {}
    for path in paths:
        words = [*re.findall("[a-z]+", path.name.lower()), path.parent.name.lower()]
        word = next((word for word in words if word in SPLIT_NAMES), "train")
        groups.setdefault(SPLIT_NAMES[word], []).append(path)
    return {split: partial(_index, group) for split, group in groups.items()}


def _index(paths: list[Path]) -> ImageSet:
    names, labels, places = [], [], array("q")
    for shard, path in enumerate(paths):
        for member, label in _samples(path):
            names.append(f"{path.name}/{member.name}")
            labels.append(label)
            places.extend((shard, member.offset_data, member.size))
    store = Shards(paths, names, places)
    if not any(labels):
        return ImageSet.of(store)
    if "" in labels:
        raise InputError(f"{names[labels.index('')]!r} has no label, though other samples do.")
    return _named(ImageSet.by_name(store, labels), paths[0].parent)


def _samples(path: Path) -> Iterator[tuple[tarfile.TarInfo, str]]:
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, str] = {}
    try:
        with tarfile.open(path, "r:") as tar:
            for member in tar:
                parts = member.name.removeprefix("./").split("/")
                if not member.isfile() or any(map(is_junk, parts)):
                    continue
                key, ending = member.name.rpartition(".")[0], Path(member.name).suffix.lower()
                if ending in ENDINGS:
                    images[key] = member
                elif ending == ".cls" or (ending == ".json" and not labels.get(key)):
                    data = read_bytes(path, member.offset_data, min(member.size, MAX_LABEL_BYTES))
                    labels[key] = _label(data, ending)
            # tarfile takes a broken header, or a cut between members, for the end.
            if read_bytes(path, tar.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it breaks off")
    except (tarfile.TarError, OSError, ValueError) as error:
        raise InputError(f"{path} is not a whole, uncompressed WebDataset tar: {error}.") from None
    return ((member, labels.get(key, "")) for key, member in images.items())


def _label(data: bytes, ending: str) -> str:
    if ending == ".cls":
        return class_name(data.decode("utf-8-sig").strip())
    fields = json.loads(data)
    label = fields.get("label", fields.get("cls")) if isinstance(fields, dict) else None
    return "" if label is None else class_name(str(label))


def _named(images: ImageSet, folder: Path) -> ImageSet:
    """Numbered classes take their names from a `classes.txt` beside the shards, or one above."""
    for file in (folder / "classes.txt", folder.absolute().parent / "classes.txt"):
        if file.is_file() and all(name.isdecimal() for name in images.classes):
            lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
            names = [line.strip() for line in lines if line.strip()]
            numbers = [int(name) for name in images.classes]
            if max(numbers) >= len(names):
                raise InputError(f"{file} has no name for class {max(numbers)}, counting from 0.")
            return ImageSet.of(images.store, [numbers[label] for label in images.labels], names)
    return images
