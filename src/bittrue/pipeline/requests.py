"""The settings of the commands that are not runs. Importing them does not import torch."""

from dataclasses import dataclass

from bittrue.training.settings import require_at_least


@dataclass(frozen=True, kw_only=True)
class Scoring:
    batch_size: int = 32
    """Images in one pass on each device."""
    classes: str | None = None
    """A file of class names, one a line, in the order of the model's outputs."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "batch_size")


@dataclass(frozen=True, kw_only=True)
class Predicting:
    top: int = 5
    """How many classes to give for each image."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "top")


@dataclass(frozen=True, kw_only=True)
class Exporting:
    out: str | None = None
    """The file, or a folder for it. By default beside the checkpoint, under its name."""
    overwrite: bool = False
    """Replace the file if it exists."""


@dataclass(frozen=True, kw_only=True)
class Reporting:
    out: str | None = None
    """The page. By default report.html in the run's folder, or comparison.html in this one."""


@dataclass(frozen=True, kw_only=True)
class Packing:
    out: str | None = None
    """The new file. By default the data's name with .pack, in this folder."""
    size: int = 256
    """Photos are shrunk until their shorter side has at most this many pixels."""
