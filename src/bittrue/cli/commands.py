"""What each command takes. `handlers` has the function that does it."""

from dataclasses import dataclass

from bittrue.calibration.budget import MixedPrecision
from bittrue.cli.parser import Command, Group
from bittrue.data.settings import DataSettings
from bittrue.deploy.settings import ExportSettings
from bittrue.graph.scheme import Scheme
from bittrue.models.settings import ModelSettings
from bittrue.options import explanations
from bittrue.pipeline.config import RunSettings, groups, named_recipes
from bittrue.pipeline.requests import Exporting, Packing, Predicting, Reporting, Scoring
from bittrue.training.settings import Hardware, Recipe


@dataclass(frozen=True, kw_only=True)
class Sources:
    recipe: str | None = None
    """Settings from a YAML file or a named recipe, such as a run's config.yaml. Flags win."""
    resume: str | None = None
    """Continue the run in this folder. It needs no other argument."""


DATA = explanations(RunSettings)["data"]
MODEL = "A checkpoint, an exported file, or a run folder for its best checkpoint."
CHECKPOINT = "A checkpoint, or a run folder for its best one."
RECIPES = f"\n\nnamed recipes:\n  {', '.join(named_recipes())}" if named_recipes() else ""

DEVICES = ("devices", "accelerator")
LOADING = Group(title="loading", settings=DataSettings, only=("workers", "data_backend"))
# Of the groups that are about training, what still applies without it.
WITHOUT_TRAINING = {
    "training": ("batch_size", "epoch_size_val", "seed"),
    "methods": ("level_scale", "weight_constraint", "bias_calibration", "track_ranges"),
    "hardware": DEVICES,
    "teaching": None,
    "float_stage": None,
    "saving": None,
    "logging": None,
}

COMMANDS = {
    "demo": Command(
        summary="The whole job, offline, on handwritten digits",
        example="bittrue demo",
        groups=[
            Group(title="run", settings=RunSettings, only=("out",)),
            Group(title="quantization", settings=Scheme, only=("target", "bits")),
        ],
    ),
    "train": Command(
        summary="Fit the float model if it needs it, calibrate, train quantized, export and verify",
        example="bittrue train photos -a timm/resnet18.a1_in1k --epochs 2" + RECIPES,
        arguments={"data?": DATA},
        groups=[
            Group(title="settings from files", settings=Sources),
            *(
                Group(title=name.replace("_", " "), settings=kind)
                for name, kind in groups().items()
            ),
        ],
    ),
    "calibrate": Command(
        summary="Calibrate, export and verify, without training",
        example="bittrue calibrate imagenet -a timm/mobilenetv2_100.ra_in1k",
        arguments={"data?": DATA},
        groups=[
            Group(title="settings from files", settings=Sources, only=("recipe",)),
            *(
                Group(title=name, settings=kind, only=only)
                for name, kind in groups().items()
                if (only := WITHOUT_TRAINING.get(name, ())) is not None
            ),
        ],
    ),
    "eval": Command(
        summary="Top-1, top-5 and loss of a checkpoint or an exported file",
        example="bittrue eval runs/photos-w8a8/model.onnx photos",
        arguments={"model": MODEL, "data": "Its val/ split, or else test/, or else all of it."},
        groups=[
            Group(title="scoring", settings=Scoring),
            LOADING,
            Group(title="hardware", settings=Hardware, only=DEVICES),
        ],
    ),
    "predict": Command(
        summary="Class names and scores for some photos",
        example="bittrue predict runs/photos-w8a8/model.onnx cat.jpg",
        arguments={"model": MODEL, "image+": "Photos, or folders of them."},
        groups=[
            Group(title="answers", settings=Predicting),
            Group(title="scoring", settings=Scoring),
        ],
    ),
    "export": Command(
        summary="Write the target's files from a checkpoint",
        example="bittrue export runs/photos-w8a8/last.safetensors --out model.onnx",
        arguments={"checkpoint": CHECKPOINT},
        groups=[
            Group(title="file", settings=Exporting),
            Group(title="export", settings=ExportSettings),
        ],
    ),
    "verify": Command(
        summary="Compare a checkpoint with an exported file on its runtime, layer by layer",
        example="bittrue verify runs/photos-w8a8 runs/photos-w8a8/model.onnx photos",
        arguments={
            "checkpoint": CHECKPOINT,
            "file": "Its export.",
            "data": "Images to compare on.",
        },
        groups=[Group(title="scoring", settings=Scoring, only=("batch_size",)), LOADING],
    ),
    "analyze": Command(
        summary="Each layer's sensitivity, and the bit widths that fit a budget",
        example="bittrue analyze photos -a timm/resnet18.a1_in1k --budget 3",
        arguments={"data": f"{DATA} Labels are not used."},
        groups=[
            Group(title="analysis", settings=MixedPrecision, only=("budget", "analysis_images")),
            Group(title="run", settings=RunSettings, only=("out", "from")),
            Group(title="model", settings=ModelSettings),
            Group(title="quantization", settings=Scheme),
            Group(title="sample", settings=Recipe, only=("seed",)),
            LOADING,
            Group(title="hardware", settings=Hardware, only=("accelerator",)),
        ],
    ),
    "report": Command(
        summary="One page for a run, or for several side by side",
        example="bittrue report runs/photos-w8a8 runs/photos-w4a8",
        arguments={"run+": "Run folders."},
        groups=[Group(title="page", settings=Reporting)],
    ),
    "pack": Command(
        summary="Write a resized copy of a data set that loads fast",
        example="bittrue pack photos --out photos.pack",
        arguments={"data": DATA},
        groups=[
            Group(title="pack", settings=Packing),
            Group(title="loading", settings=DataSettings, only=("workers",)),
        ],
    ),
}
