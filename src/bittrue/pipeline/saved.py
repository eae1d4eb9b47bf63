"""Opening a checkpoint or an exported file, with what it needs to read photos."""

import logging
from pathlib import Path

from bittrue.deploy.runners.base import Runtime
from bittrue.deploy.runtime import SUFFIXES, open_file
from bittrue.errors import InputError
from bittrue.graph.checkpoint import load
from bittrue.graph.model import QuantizedModel
from bittrue.preprocessing import SMALL_SIDE, Preprocessing

log = logging.getLogger(__name__)

SavedModel = QuantizedModel | Runtime


def checkpoint_path(name: str) -> Path:
    """A run folder stands for its best checkpoint."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path / "best.safetensors"
    if path.suffix.lower() in SUFFIXES:
        raise InputError(
            f"{name} is an exported file, and a checkpoint is needed here: "
            "a run folder, or a .safetensors file from one."
        )
    return path


def open_checkpoint(name: str) -> QuantizedModel:
    q = load(checkpoint_path(name))
    if not q.calibrated:
        raise InputError(f"{name} was saved before calibration. Run `bittrue calibrate --from` it.")
    return q


def open_model(name: str) -> SavedModel:
    path = Path(name).expanduser()
    return open_file(path) if path.suffix.lower() in SUFFIXES else open_checkpoint(name)


def shapes_of(model: SavedModel) -> tuple[tuple[int, ...], int]:
    """The shape of one image, and the number of outputs."""
    if isinstance(model, QuantizedModel):
        return tuple(model.layers[0].shape[1:]), model.layers[-1].shape[1]
    return model.image_shape, model.outputs


def preprocessing_of(model: SavedModel) -> Preprocessing:
    """The model's own. One that was prepared in Python without any gets the default."""
    if model.preprocessing:
        return model.preprocessing
    shape, _ = shapes_of(model)
    if len(shape) != 3 or shape[0] != 3:
        raise InputError(f"The model reads {shape} and has no preprocessing: give `prepare` one.")
    log.warning("The model was prepared without preprocessing, so ImageNet's is used.")
    crop_pct = 1.0 if max(shape[1:]) <= SMALL_SIDE else Preprocessing.crop_pct
    return Preprocessing(size=(shape[1], shape[2]), crop_pct=crop_pct)
