"""The places that an `--arch` can name: timm, torchvision, a user's file, or this package."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from bittrue.errors import InputError, unknown
from bittrue.models.alexnet import AlexNetBN
from bittrue.models.settings import ModelSettings
from bittrue.preprocessing import Preprocessing

BUILT_IN: dict[str, Callable[[], nn.Module]] = {"alexnet-bn": AlexNetBN}
ALIASES = {
    "resnext101-32x4d": "timm/resnext101_32x4d.gluon_in1k",
    "se-resnext101-32x4d": "timm/seresnext101_32x4d.gluon_in1k",
}


@dataclass(frozen=True)
class Created:
    """A model as its source hands it over."""

    module: nn.Module
    trained: bool
    preprocessing: Preprocessing = field(default_factory=Preprocessing)


def create(settings: ModelSettings) -> Created:
    arch = ALIASES.get(settings.arch, settings.arch)
    if arch.endswith(".py") or ".py:" in arch:
        return _from_file(arch)
    if arch.startswith("timm/"):
        return _from_timm(arch, settings)
    if arch in BUILT_IN:
        return Created(BUILT_IN[arch](), trained=False)
    if arch.partition(".")[0] in _torchvision_names():
        return _from_torchvision(arch, settings)
    raise _unknown_model(arch)


def _torchvision_names() -> list[str]:
    return torchvision.models.list_models(torchvision.models)


def _unknown_model(arch: str) -> InputError:
    hub = [f"timm/{name}" for name in (*timm.list_models(), *timm.list_pretrained())]
    return unknown("model", arch, {*hub, *_torchvision_names(), *BUILT_IN, *ALIASES})


@contextmanager
def _fetching(arch: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # torch.hub prints, which would spoil --json.
            yield
    except Exception as error:  # Each HTTP library has exceptions of its own.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot get the trained weights of {arch}: {reason}. "
            "Give --pretrained FILE, or --pretrained none to start untrained."
        ) from error


def _from_timm(arch: str, settings: ModelSettings) -> Created:
    name = arch.removeprefix("timm/")
    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        raise _unknown_model(arch)
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    options: dict[str, Any] = {}
    if settings.image_size and config.fixed_input_size:
        options["img_size"] = settings.image_size
    if len(settings.mean or settings.std or ()) == 1:
        options["in_chans"] = 1
    trained = settings.pretrained is None
    if trained:
        with _fetching(arch):
            module = timm.create_model(name, pretrained=True, **options)
    else:
        module = timm.create_model(name, pretrained=False, **options)
    preprocessing = Preprocessing(
        size=config.input_size[1:],
        mean=config.mean,
        std=config.std,
        crop_pct=min(config.crop_pct, 1.0),
        interpolation="bilinear" if config.interpolation == "bilinear" else "bicubic",
    )
    return Created(module, trained, preprocessing)


def _from_torchvision(arch: str, settings: ModelSettings) -> Created:
    name, _, tag = arch.partition(".")
    versions = torchvision.models.get_model_weights(name).__members__
    weights = versions.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise unknown("model", arch, [f"{name}.{version}" for version in versions])
    own = weights.transforms()
    size = (own.crop_size[0], own.crop_size[0])
    if settings.pretrained is not None:
        return Created(torchvision.models.get_model(name), False, Preprocessing(size=size))
    with _fetching(arch):
        module = torchvision.models.get_model(name, weights=weights, progress=False)
    preprocessing = Preprocessing(
        size=size,
        mean=own.mean,
        std=own.std,
        crop_pct=min(size[0] / own.resize_size[0], 1.0),
        interpolation=own.interpolation.value,
    )
    return Created(module, True, preprocessing)


def _from_file(arch: str) -> Created:
    file, _, name = arch.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"Say which class or function builds the model: {arch}:NAME.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"There is no model file {file!r}.")
    # Registered, because dataclasses and torch.compile look a class's module up by name.
    code = sys.modules[f"bittrue_user_{path.stem}"] = ModuleType(f"bittrue_user_{path.stem}")
    code.__file__, names = str(path.absolute()), vars(code)
    with _users_code(path):
        exec(compile(path.read_bytes(), str(path), "exec"), names)
    if not callable(names.get(name)):
        public = [key for key, value in names.items() if callable(value) and key[0] != "_"]
        raise unknown(f"class or function in {file}:", name, public)
    with _users_code(path):
        module = names[name]()
        if not isinstance(module, nn.Module):
            raise TypeError(f"{name}() gave a {type(module).__name__}, not a torch.nn.Module")
        return Created(module, _brings_weights(module, names[name]))


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """Lets the file import its neighbours, as a script can, and reports its failures as input."""
    folder = str(path.parent.absolute())
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        place = f"{path}{lines[-1] if lines else ''}"
        raise InputError(f"{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def _brings_weights(module: nn.Module, build: Callable[[], nn.Module]) -> bool:
    """True if the first layer's weights are the same when it is built under another seed."""
    seed = (torch.initial_seed() + 1) % 2**63
    torch.default_generator.manual_seed(seed)
    again = build()
    if torch.initial_seed() != seed:
        # The code seeds itself, so equal weights prove nothing. A probe in __init__ counts 1.
        return any(n > 1 for key, n in module.named_buffers() if key.endswith("batches_tracked"))
    pairs = zip(module.parameters(), again.parameters(), strict=True)
    return next((torch.equal(one, other) for one, other in pairs if one.ndim in (2, 4)), False)
