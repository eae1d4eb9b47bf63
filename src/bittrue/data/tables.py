"""Images listed in a CSV file of paths and labels."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bittrue.data.decode import ENDINGS
from bittrue.data.images import MAX_DAMAGED_SHARE, Files, ImageSet, class_name
from bittrue.data.layout import SPLIT_NAMES, Split
from bittrue.errors import InputError, unknown

TABLE_ENDINGS = (".csv", ".tsv")
DELIMITERS = ",;\t|"
LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "classid")
SPLIT_HEADERS = ("split", "set", "subset", "partition")
IS_VALID_HEADERS = ("isvalid", "isval")
IS_VALID_WORDS = dict.fromkeys(("true", "yes", "1", "1.0"), "val") | dict.fromkeys(
    ("false", "no", "0", "0.0"), "train"
)
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
NO_VALUE = re.compile(r"[#<]?n\.?/?a[.>]?|-?nan|null|none|nil|missing|-+|[?.]", re.IGNORECASE)
# As Excel and LibreOffice write them, also in other languages.
SPREADSHEET_ERROR = re.compile(r"#(N/[AD]|NV|[¡¿]?[A-Z][A-Z/0_]+[!?]|##+)|Err:\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_table(path: Path) -> dict[Split, ImageSet]:
    header, rows = _header_and_rows(path)
    image = _image_column(rows)
    split = _column(header, SPLIT_HEADERS + IS_VALID_HEADERS)
    is_flag = split is not None and header[split] in IS_VALID_HEADERS
    label = _column(header, LABEL_HEADERS)
    if split is None:
        split = _column_of_splits(rows, taken=(image, label))
    if label is None:
        label = _only_other_column(path, rows, taken=(image, split))

    names = [name.replace("\\", "/") for name in _values(path, rows, image, "image path")]
    _check_files(path, rows, names)
    store = Files(path.parent, names)
    if label is None:
        images = ImageSet.of(store)
    else:
        images = ImageSet.by_name(store, _labels(path, rows, label))
    if split is None:
        return {"train": images}
    words = [word.lower() for word in _values(path, rows, split, "split")]
    meanings = IS_VALID_WORDS if is_flag else SPLIT_NAMES
    if strange := set(words) - set(meanings):
        raise unknown(f"split in {path.name}:", min(strange), meanings)
    parts = np.array([meanings[word] for word in words])
    return {part: _own_classes(images.take(parts == part)) for part in SPLIT_NAMES.values()}


def _labels(path: Path, rows: list[Row], column: int) -> list[str]:
    values = _values(path, rows, column, "label")
    distinct = set(values)
    gaps = {value for value in distinct if SPREADSHEET_ERROR.fullmatch(value)}
    numbers = {value for value in distinct if NUMBER.fullmatch(value)}
    words = distinct - gaps - numbers
    # Among names, `none` may well be a class.
    if numbers and all(map(NO_VALUE.fullmatch, words)):
        gaps |= words
    for row, value in zip(rows, values, strict=True):
        if value in gaps:
            raise InputError(f"{path}, line {row.line}: the label is missing ({value!r}).")
    # A spreadsheet or pandas may have turned the class 3 into 3.0.
    return [class_name(re.sub(r"^(\d+)[.,]0+$", r"\1", value)) for value in values]


def _own_classes(images: ImageSet) -> ImageSet:
    """Drops the classes that only other splits have, as if each split were a folder."""
    present = set(images.labels.tolist())
    return images.with_classes([n for label, n in enumerate(images.classes) if label in present])


def _header_and_rows(path: Path) -> tuple[list[str], list[Row]]:
    """The rows from the first that names an image; the row above it, if any, is the header."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        rows = _parse(text, _delimiter(text))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. In Excel, save it as 'CSV UTF-8'.") from None
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    if not any(_is_image(cell) for row in rows for cell in row.cells):
        raise InputError(
            f"{path} names no images: no path in it has an ending such as .jpg. "
            "It needs rows such as: photos/1.jpg,daisy"
        )
    image = _image_column(rows)
    first = next(index for index, row in enumerate(rows) if _is_entry(path.parent, row, image))
    header = rows[first - 1].cells if first else []
    # Joined files repeat their header.
    body = [row for row in rows[first:] if row.cells != header]
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in header], body


def _image_column(rows: list[Row]) -> int:
    return next(column for row in rows for column, cell in enumerate(row.cells) if _is_image(cell))


def _is_entry(folder: Path, row: Row, image: int) -> bool:
    """Whether a row is about an image, even if its path has lost the ending."""
    name = row.cell(image).replace("\\", "/")
    if _is_image(name):
        return True
    # pandas heads unnamed columns with their numbers.
    if not name or row.cells == [str(column) for column in range(len(row.cells))]:
        return False
    if "/" in name:
        return (folder / name).parent.is_dir()
    endings = ("", *ENDINGS, *map(str.upper, ENDINGS))
    return any((folder / f"{name}{ending}").is_file() for ending in endings)


def _delimiter(text: str) -> str:
    """The one that most often sets an image path apart in the first lines."""

    def paths_set_apart(delimiter: str) -> int:
        rows = [row.cells for row in _parse(text[:20_000], delimiter) if len(row.cells) > 1]
        return sum(any(map(_is_image, cells)) for cells in rows)

    return max(DELIMITERS, key=paths_set_apart)


def _parse(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(ENDINGS)


def _column(header: list[str], names: tuple[str, ...]) -> int | None:
    return next((header.index(name) for name in names if name in header), None)


def _column_of_splits(rows: list[Row], taken: tuple[int | None, ...]) -> int | None:
    """One that mostly names splits, and more than one: `train` alone may be a class."""
    for column in range(max(len(row.cells) for row in rows)):
        splits = [
            SPLIT_NAMES[word] for row in rows if (word := row.cell(column).lower()) in SPLIT_NAMES
        ]
        if column not in taken and len(set(splits)) > 1 and 2 * len(splits) > len(rows):
            return column
    return None


def _only_other_column(path: Path, rows: list[Row], taken: tuple[int | None, ...]) -> int | None:
    filled = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    others = filled - set(taken)
    if len(others) > 1:
        raise InputError(f"{path} has several columns that could be the class. Head one 'label'.")
    return min(others, default=None)


def _values(path: Path, rows: list[Row], column: int, what: str) -> list[str]:
    values = [row.cell(column) for row in rows]
    if "" in values:
        raise InputError(f"{path}, line {rows[values.index('')].line}: the {what} is missing.")
    return values


def _check_files(path: Path, rows: list[Row], names: list[str]) -> None:
    """A few missing files count as damaged; many mean that the paths are wrong."""
    missing = [i for i, name in enumerate(names) if not (path.parent / name).is_file()]
    if len(missing) > MAX_DAMAGED_SHARE * len(names):
        raise InputError(
            f"{path}, line {rows[missing[0]].line}: there is no file {names[missing[0]]!r} "
            f"({len(missing)} of {len(names)} are missing). "
            "Paths start at the table's folder, and include their ending."
        )
