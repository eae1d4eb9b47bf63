"""The `analyze` command: a model's sensitivity on some photos, kept in a folder."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import yaml

from bittrue.calibration.analysis import analyze
from bittrue.data.loader import Loader
from bittrue.files import atomic
from bittrue.pipeline import config as configs
from bittrue.pipeline.config import Config
from bittrue.pipeline.folder import folder_for, require_free
from bittrue.pipeline.start import any_of, open_unlabelled
from bittrue.report.pages import write_analysis
from bittrue.training.cluster import Cluster
from bittrue.training.display import Display

VERSION = 1


def analyze_data(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Writes `analysis.json`, `analysis.html` and, given a budget, the recipe `bits.yaml`."""
    config = Config.of(settings)
    require_free(config.run.out)
    start = open_unlabelled(config, settings.keys())
    cluster, count = Cluster(config.hardware), config.precision.analysis_images
    q = cluster.place(start.prepare(start.module, start.scheme))
    loader = Loader(
        any_of(start.splits).subset(count, config.training.seed),
        start.preprocessing,
        batch_size=config.training.batch_size,
        settings=config.loading,
        device=cluster.device,
    )
    Display().say(f"Measuring {len(q.weighted_layers())} layers on {len(loader.images)} images.")
    with cluster.running():
        analysis = analyze(q, loader, config.precision.budget, count)

    folder = folder_for(config, "analysis")
    found = {"version": VERSION, "out": str(folder), "target": q.scheme.target, **asdict(analysis)}
    files = {"analysis.json": json.dumps(found, indent=2) + "\n"}
    if analysis.mixed:
        recipe = {"version": configs.VERSION, **asdict(q.scheme), "layer_bits": analysis.layer_bits}
        files["bits.yaml"] = yaml.safe_dump(recipe, sort_keys=False)
    for name, text in files.items():
        with atomic(folder / name) as scratch:
            scratch.write_text(text, encoding="utf-8")
    write_analysis(found, folder / "analysis.html")
    return found
