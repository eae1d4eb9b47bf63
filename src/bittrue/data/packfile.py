"""The pack format: raw pixels and their index, in one safetensors file."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from bittrue.data.images import UNLABELLED, ImageSet, Store
from bittrue.data.layout import SPLIT_NAMES, Split
from bittrue.data.transforms import Picture
from bittrue.errors import InputError

VERSION = "1"
HEADER_BYTES = 4096
"""The header is written last, into room that is kept for it. Pixels start here."""
_PREAMBLE = (HEADER_BYTES - 8).to_bytes(8, "little")

Sample = tuple[str, int, Picture]
"""Name, label and picture."""


class Packed(Store):
    def __init__(self, names: list[str], shapes: np.ndarray, pixels: Picture) -> None:
        super().__init__(names)
        self.shapes, self.pixels = shapes, pixels
        self.ends = np.cumsum(3 * shapes.prod(axis=1))

    def read(self, row: int, side: int | None) -> Picture:
        height, width = self.shapes[row].tolist()
        end = int(self.ends[row])
        return self.pixels[end - 3 * height * width : end].reshape(height, width, 3)


def write_pack(path: Path, splits: Mapping[Split, tuple[list[str], Iterable[Sample]]]) -> None:
    """Streams each split's samples to disk; safetensors' own writer needs them all in memory."""
    index = {}
    with path.open("wb") as file:
        file.seek(HEADER_BYTES)
        for split, (classes, samples) in splits.items():
            names, labels, sides = [], [], list[int]()
            for name, label, picture in samples:
                file.write(np.ascontiguousarray(picture).data)
                names.append(name)
                labels.append(label)
                sides.extend(picture.shape[:2])
            index[split] = {"classes": classes, "names": names, "labels": labels, "sides": sides}
        middle, text = file.tell() - HEADER_BYTES, json.dumps(index).encode()
        file.write(text)
        header = {
            "__metadata__": {"bittrue_pack": VERSION, "index_crc32": str(zlib.crc32(text))},
            "pixels": {"dtype": "U8", "shape": [middle], "data_offsets": [0, middle]},
            "index": {
                "dtype": "U8",
                "shape": [len(text)],
                "data_offsets": [middle, middle + len(text)],
            },
        }
        file.seek(0)
        file.write(_PREAMBLE + json.dumps(header).encode().ljust(HEADER_BYTES - len(_PREAMBLE)))


def is_pack(path: Path) -> bool:
    """By content, so that a pack may have any name."""
    with path.open("rb") as file:
        return file.read(len(_PREAMBLE)) == _PREAMBLE


def read_pack(path: Path) -> dict[Split, ImageSet]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (version := metadata["bittrue_pack"]) != VERSION:
                raise ValueError(f"it has version {version!r}, and this bittrue reads {VERSION}")
            text = file.get_tensor("index").tobytes()
            (size,) = file.get_slice("pixels").get_shape()
        if str(zlib.crc32(text)) != metadata["index_crc32"]:
            raise ValueError("its index fails its checksum")
        pixels = np.asarray(np.memmap(path, np.uint8, "r", HEADER_BYTES, (size,)))
        return _splits(json.loads(text), pixels)
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, OverflowError) as error:
        raise InputError(f"Cannot read the pack {path}: {error}. Pack the data again.") from None


def _splits(index: dict, pixels: Picture) -> dict[Split, ImageSet]:
    splits = {}
    for split in index:
        names, labels, classes = (index[split][key] for key in ("names", "labels", "classes"))
        shapes = np.array(index[split]["sides"], np.int32).reshape(len(names), 2).astype(np.int64)
        size = sum(3 * height * width for height, width in shapes.tolist())
        allowed = set(range(len(classes))) or {UNLABELLED}
        if size > len(pixels) or (shapes < 1).any() or not allowed.issuperset(labels):
            raise ValueError("its index does not fit its pixels")
        store = Packed([str(name) for name in names], shapes, pixels[:size])
        splits[SPLIT_NAMES[split]] = ImageSet.of(store, labels, classes)
        pixels = pixels[size:]
    return splits
