"""All the settings of a run, from flags, a recipe file or an earlier run's `config.yaml`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, get_type_hints

import yaml

from bittrue.calibration.budget import MixedPrecision
from bittrue.calibration.settings import CalibrationSettings
from bittrue.data.settings import DataSettings
from bittrue.deploy.settings import ExportSettings
from bittrue.errors import InputError, unknown
from bittrue.graph.scheme import Scheme
from bittrue.methods.settings import MethodSettings
from bittrue.models.settings import ModelSettings
from bittrue.options import build, field_name, flatten, names, refuse_unknown
from bittrue.training.settings import Hardware, Logging, Recipe, Saving, require_at_least
from bittrue.yaml_files import read_settings

VERSION = 1
CONFIG_FILE = "config.yaml"
# What other trainers call the same settings.
SYNONYMS = {"learning_rate": "lr", "weight_decay": "wd"}
# Written as absolute paths, so that a run resumes and reruns from any folder.
PATHS = ("data", "from", "classes", "arch", "pretrained", "target", "teacher", "teacher_pretrained")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    data: str | None = None
    """Images: class folders, with or without train/ and val/; a CSV; tar shards; a pack; or
    synthetic."""
    out: str | None = None
    """The run folder, which must be new or empty. By default a new one under runs/."""
    from_: str | None = None
    """Start from a saved bittrue model instead of --arch. It keeps its ranges unless other bits or
    another target are asked for."""
    recalibrate: bool = False
    """Calibrate the --from model again. Any calibration flag implies it."""
    classes: str | None = None
    """A file of class names, one a line, in the order of the model's outputs."""
    head: Literal["auto", "keep", "new"] = "auto"
    """auto keeps the last layer if it fits the classes, and stops if it then scores near chance."""

    def __post_init__(self) -> None:
        if self.data is None:
            raise InputError("Name the images to use: DATA is missing.")


@dataclass(frozen=True, kw_only=True)
class FloatStage:
    float_epochs: int | None = None
    """Epochs of float training before quantization. By default only a new head or a model
    without weights gets any."""
    float_lr: float | None = None
    """Peak learning rate of those epochs."""

    def __post_init__(self) -> None:
        require_at_least(0, self, "float_epochs", "float_lr")


@dataclass(frozen=True, kw_only=True)
class Teaching:
    teacher: str | None = None
    """Distil from this model instead of the float one: anything that --arch takes, a bittrue
    checkpoint or a run folder."""
    teacher_pretrained: str | None = None
    """The teacher's weights, a FILE or a URL, if it is an architecture."""

    def __post_init__(self) -> None:
        if self.teacher_pretrained and not self.teacher:
            raise InputError("--teacher-pretrained needs --teacher, to name the architecture.")


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    max_drop: float | None = None
    """Fail if the exported file loses more points of top-1 than this or, without labels, of
    agreement with float. By default only a collapse fails."""

    def __post_init__(self) -> None:
        require_at_least(0, self, "max_drop")


@dataclass(frozen=True, kw_only=True)
class Config:
    run: RunSettings
    model: ModelSettings
    quantization: Scheme
    precision: MixedPrecision
    calibration: CalibrationSettings
    training: Recipe
    teaching: Teaching
    methods: MethodSettings
    float_stage: FloatStage
    loading: DataSettings
    hardware: Hardware
    saving: Saving
    logging: Logging
    export: ExportSettings
    verdict: Acceptance

    @staticmethod
    def of(values: Mapping[str, Any]) -> "Config":
        """From flat keys, as flags and YAML files have them."""
        refuse_unknown(values, *groups().values())
        return Config(**{group: build(kind, values) for group, kind in groups().items()})

    def flat(self) -> dict[str, Any]:
        parts = (flatten(getattr(self, field.name)) for field in fields(self))
        return {name: value for part in parts for name, value in part.items()}

    def to_yaml(self) -> str:
        values = self.flat()
        values |= {
            name: _absolute(values[name], name in ("data", "from", "teacher"))
            for name in PATHS
            if values[name]
        }
        # A rerun must make a folder of its own, and a saved model needs no architecture.
        unused = {"out"} | (names(ModelSettings) if self.run.from_ else set())
        values = {name: value for name, value in values.items() if name not in unused}
        return yaml.safe_dump({"version": VERSION, **values}, sort_keys=False, allow_unicode=True)


def groups() -> dict[str, type]:
    return get_type_hints(Config)


def named_recipes() -> dict[str, Path]:
    """Those that ship in the package."""
    folder = Path(str(files("bittrue") / "recipes"))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_recipe(source: str) -> dict[str, Any]:
    """The flat settings in a named recipe or a YAML file."""
    named = named_recipes()
    path = named.get(source, Path(source).expanduser())
    if not path.is_file():
        if named and not path.suffix:
            raise unknown("recipe", source, named)
        raise InputError(f"There is no recipe file {source!r}.")
    values = read_settings(path, _setting_name)
    if values.pop("version", VERSION) != VERSION:
        raise InputError(f"{path} is of another format version than {VERSION}. Upgrade bittrue.")
    try:
        refuse_unknown(values, *groups().values())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return values


def overridden(recipe: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a new run, from a recipe and the flags beside it."""
    settings = {**recipe, **flags}
    if "layer_bits" in recipe and "layer_bits" in flags:
        added = build(Scheme, flags).layer_bits
        settings["layer_bits"] = build(Scheme, recipe).with_layer_bits(added).layer_bits
    # A recipe's calibration is for float models, but a flag must never go unheard.
    if settings.get("from") and names(CalibrationSettings) & flags.keys():
        settings["recalibrate"] = flags.get("recalibrate", True)
    return settings


def _setting_name(key: str) -> str:
    return SYNONYMS.get(field_name(key), field_name(key))


def resumed(folder: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the run in `folder`, with only such changes as leave its result alone."""
    file = Path(folder).expanduser() / CONFIG_FILE
    if not file.is_file():
        raise InputError(f"{folder!r} is not a run folder: it has no {CONFIG_FILE}.")
    saved = read_recipe(str(file)) | {"out": str(file.parent), "run_epochs": None}
    free = names(Hardware, Saving, Logging, ExportSettings, Acceptance)
    free |= {"data", "batch_size", "run_epochs", "workers", "cache_mb"}
    free -= {"no_checkpoints"}  # It would set the saved state aside and start over.
    before, after = Config.of(saved).flat(), Config.of({**saved, **given}).flat()
    for name in sorted(given.keys() - free):
        if _absolute(after[name], True) != _absolute(before[name], True):
            raise InputError(
                f"{name} can't change on resuming: the run has {before[name]!r}. To go on with "
                f"other settings, start a new run --from {file.parent / 'last.safetensors'}."
            )
    return saved | {name: value for name, value in given.items() if name in free}


def _absolute(value: Any, may_be_folder: bool) -> Any:
    """`value` with an absolute path, if it is one: also file.py:callable, or a shard pattern."""
    if not isinstance(value, str):
        return value
    file, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
    path = Path(file).expanduser()
    is_path = path.is_file() or (may_be_folder and (path.exists() or path.suffix.startswith(".t")))
    return f"{path.absolute()}{colon}{name}" if is_path else value
