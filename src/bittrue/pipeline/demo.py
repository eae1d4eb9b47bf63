"""The main job on scikit-learn's handwritten digits, which need no download."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from bittrue.pipeline.folder import new_folder

# Kept beside the run, so that its config.yaml can be run again.
DATA_FOLDER = "bittrue-digits"
DARKEST = 16
SETTINGS = {
    "arch": f"{Path(__file__).with_name('demo_model.py')}:digit_net",
    "image_size": 16,
    "flip": False,
    "val_fraction": 0.2,
    "float_epochs": 10,
    "epochs": 2,
}


def demo_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Writes the digits as class folders, and returns the settings of a run on them."""
    out = Path(given.get("out") or new_folder("demo")).expanduser()
    data = out.absolute().parent / DATA_FOLDER
    if not data.exists():
        _write_digits(data)
    return SETTINGS | given | {"data": str(data), "out": str(out)}


def _write_digits(folder: Path) -> None:
    digits = load_digits()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            file = Path(scratch, folder.name, str(label), f"{index:04}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pixels * 255 / DARKEST).astype(np.uint8)).save(file)
        Path(scratch, folder.name).rename(folder)
