"""Using a saved model: scoring it, asking it about photos, exporting and verifying it."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from bittrue.data.folders import walk
from bittrue.data.images import Files, ImageSet
from bittrue.data.loader import Loader
from bittrue.data.settings import DataSettings
from bittrue.data.splits import open_for_evaluation
from bittrue.deploy.export import export, file_name
from bittrue.deploy.settings import ExportSettings
from bittrue.deploy.verify import Verification, verify
from bittrue.errors import InputError
from bittrue.graph.model import QuantizedModel
from bittrue.pipeline.classes import imagenet_classes, name_outputs, read_classes
from bittrue.pipeline.requests import Exporting, Predicting, Scoring
from bittrue.pipeline.saved import (
    SavedModel,
    checkpoint_path,
    open_checkpoint,
    open_model,
    preprocessing_of,
    shapes_of,
)
from bittrue.training.cluster import Cluster
from bittrue.training.display import Display
from bittrue.training.settings import Hardware
from bittrue.training.validation import Validation

NOISE_IMAGES = 8


def evaluate_saved(
    name: str, data: str, scoring: Scoring, loading: DataSettings, hardware: Hardware
) -> dict[str, Any] | None:
    """Top-1, top-5, loss and speed. Of several processes, only the main one gets them."""
    model, images = open_model(name), open_for_evaluation(data)
    if not images.classes:
        raise InputError(f"The images in {data!r} have no labels. `bittrue predict` needs none.")
    images = images.with_classes(_classes(model, scoring, images.classes) or ())
    cluster = Cluster(hardware)
    if isinstance(model, QuantizedModel):
        cluster.place(model)
    loader = _one_pass(
        images,
        model,
        scoring,
        loading,
        device=cluster.device,
        rank=cluster.rank,
        world_size=cluster.world_size,
    )
    validation = Validation(loader, cluster, Display(quiet=not cluster.is_main))
    with cluster.running():
        figures = validation(model).figures() | validation.speed
        damaged = {
            name: why for each in cluster.gather(loader.damaged) for name, why in each.items()
        }
    return figures | {"damaged": damaged} if cluster.is_main else None


@torch.no_grad()
def predict(
    name: str, sources: Sequence[str], predicting: Predicting, scoring: Scoring
) -> list[dict[str, Any]]:
    """The likeliest classes of each photo. A folder stands for all the photos in it."""
    images = ImageSet.of(Files(Path(), [file for source in sources for file in _photos(source)]))
    images.store.max_damaged_share = 1.0  # Each answer stands alone.
    model = open_model(name)
    _, outputs = shapes_of(model)
    known = model.classes or scoring.classes
    classes = (known and _classes(model, scoring, [])) or [str(index) for index in range(outputs)]
    readable = imagenet_classes(classes)
    loader = _one_pass(images, model, scoring, DataSettings())
    results: list[dict[str, Any]] = []
    for batch, _ in Display().track(loader, "predicting", len(loader)):
        scores, order = model(batch).softmax(1).sort(descending=True, stable=True)
        top = (each[:, : predicting.top].tolist() for each in (scores, order))
        for index, row_scores, row in zip(loader.indices, *top, strict=True):
            guesses = [
                {"class": classes[k], "name": readable.get(classes[k], classes[k]), "score": score}
                for k, score in zip(row, row_scores, strict=True)
            ]
            results.append({"image": images.name(index), "predictions": guesses})
    if not results:
        file, why = next(iter(images.damaged.items()))
        raise InputError(f"No image can be read: predict takes photos and folders. {file}: {why}.")
    damaged = images.damaged.items()
    return results + [{"image": file, "predictions": [], "damaged": why} for file, why in damaged]


def export_saved(
    name: str, exporting: Exporting, settings: ExportSettings
) -> tuple[list[Path], Verification]:
    """Exports a checkpoint, and verifies the file on noise, as there are no photos at hand."""
    q = open_checkpoint(name)
    ending = Path(file_name(q)).suffix
    path = checkpoint_path(name).with_suffix(ending)
    if exporting.out:
        path = Path(exporting.out).expanduser()
        path = path / file_name(q) if path.is_dir() or not path.suffix else path
    if path.suffix.lower() != ending:
        raise InputError(f"--out must end in {ending} for {q.target.name}, or be a folder: {path}.")
    if path.exists() and not exporting.overwrite:
        raise InputError(f"{path} exists. Choose another --out, or add --overwrite.")
    files = export(q, path, **asdict(settings))
    noise = torch.randn(NOISE_IMAGES, *shapes_of(q)[0], generator=torch.Generator().manual_seed(0))
    return files, verify(q, files[0], [noise])


def verify_saved(
    name: str, file: str, data: str, scoring: Scoring, loading: DataSettings
) -> Verification:
    q, images = open_checkpoint(name), open_for_evaluation(data)
    loader = _one_pass(images, q, scoring, loading)
    return verify(q, Path(file).expanduser(), Display().track(loader, "verifying", len(loader)))


def _one_pass(
    images: ImageSet, model: SavedModel, scoring: Scoring, loading: DataSettings, **placement: Any
) -> Loader:
    """No image is read twice, so none is cached."""
    uncached, size = replace(loading, cache_mb=0), scoring.batch_size
    return Loader(images, preprocessing_of(model), batch_size=size, settings=uncached, **placement)


def _classes(model: SavedModel, scoring: Scoring, found: list[str]) -> list[str] | None:
    listed = read_classes(scoring.classes) if scoring.classes else None
    return name_outputs(shapes_of(model)[1], listed or model.classes, found)


def _photos(source: str) -> Iterable[str]:
    path = Path(source).expanduser()
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        raise InputError(f"There is no image or folder {source!r}.")
    root = path.resolve()
    names = [Path(name).relative_to(root.name) for name in walk(root.parent, root.name)]
    if not names:
        raise InputError(f"There are no images in {source!r}.")
    return [str(path / name) for name in names]
