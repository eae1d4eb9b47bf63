"""The time of each function of the Python API, and of those that run images against float.

python benchmarks/api.py [resnet152 vit_b_16 ...] [--batches 4] [--full]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from step import MODELS, float_model

import bittrue
from bittrue.numerics import compiled


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.no_grad()
def measure(name: str, options: argparse.Namespace, folder: Path) -> dict[str, str]:
    model, images = float_model(name, options)
    model.eval()
    batches, prepared = [images] * options.batches, []
    checkpoint, file = folder / "q.safetensors", folder / "model.onnx"
    row = {"prepare": seconds(lambda: prepared.append(bittrue.prepare(model, images)))}
    (q,) = prepared

    passes = {
        "float": lambda: [model(batch) for batch in batches],
        "min-max / float": lambda: bittrue.calibrate(q, batches, calibration="minmax"),
        "evaluation / float": lambda: [q(batch) for batch in batches],
    }
    # They take turns, and the first round warms up.
    rounds = [{key: seconds(run) for key, run in passes.items()} for _ in range(options.rounds + 1)]
    ratios = {key: median(each[key] / each["float"] for each in rounds[1:]) for key in passes}
    del ratios["float"]

    if options.full:
        row["calibrate"] = seconds(lambda: bittrue.calibrate(q, batches))
    row["save"] = seconds(lambda: bittrue.save(q, checkpoint))
    row["load"] = seconds(lambda: bittrue.load(checkpoint))
    row["export"] = seconds(lambda: bittrue.export(q, file))
    row["verify"] = seconds(lambda: bittrue.verify(q, file, batches))
    times = {key: f"{value:.1f} s" for key, value in row.items()}
    return times | {key: f"{value:.2f}" for key, value in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="torchvision names, or timm/NAME")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--full", action="store_true", help="also time the default calibration")
    parser.add_argument("--short", action="store_true", help="evaluate without compiled kernels")
    options = parser.parse_args()
    # A few batches stand for a short or a long evaluation, whichever models came before.
    compiled.LONG_EVALUATION = 2**62 if options.short else 0
    for index, name in enumerate(options.models):
        with tempfile.TemporaryDirectory() as folder:
            row = measure(name, options, Path(folder))
        if index == 0:
            print(f"| Model | {' | '.join(row)} |\n|---|{'--:|' * len(row)}")
        print(f"| `{name}` | {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
