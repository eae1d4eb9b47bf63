"""Pretrained models on every target: what ran them, how exactly, and their top-1 against float.

python benchmarks/targets.py DATA [--models ...] [--targets ...] [--slow-images 200]

DATA holds ImageNet photos in train/ and val/, in folders named by WordNet id.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor

import bittrue
from bittrue.data.loader import Loader
from bittrue.data.splits import open_for_evaluation
from bittrue.deploy.export import file_name
from bittrue.models.build import FloatModel, build_model
from bittrue.models.imagenet import imagenet_wordnet_ids
from bittrue.models.settings import ModelSettings
from bittrue.targets.load import BUILT_IN

MODELS = ("timm/resnet18.a1_in1k", "timm/mobilenetv2_100.ra_in1k")
# An emulator, and two executors that work node by node.
SLOW = ("qnn", "qonnx", "tidl-pow2")
BATCH = 20

Batches = list[tuple[Tensor, Tensor]]


def photos(folder: Path, model: FloatModel, count: int | None) -> Batches:
    """Shuffled, so that the first batches are a fair sample."""
    images = open_for_evaluation(folder).with_classes(imagenet_wordnet_ids())
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    loader = Loader(images.take(order[:count].numpy()), model.preprocessing, batch_size=BATCH)
    return [(batch.clone(), labels) for batch, labels in loader]


def hits(logits: Tensor, labels: Tensor) -> int:
    return int((logits.argmax(1) == labels).sum())


def row(
    model: FloatModel, target: str, train: Batches, val: Batches, float_hits: list[int]
) -> list[object]:
    q = bittrue.prepare(model.module, train[0][0], target)
    bittrue.calibrate(q, train)
    deployed: list[int] = []
    with tempfile.TemporaryDirectory() as folder:
        path = bittrue.export(q, Path(folder) / file_name(q))[0]
        result = bittrue.verify(q, path, val, lambda y, batch: deployed.append(hits(y, batch[1])))
    top1 = (f"{100 * sum(each[: len(val)]) / result.images:.1f}" for each in (float_hits, deployed))
    return [
        result.runtime,
        f"{result.integer_ops} of {result.integer_ops + result.float_ops}",
        "logits" if result.bit_true else "layers",
        result.mismatches if result.ok else " ".join(result.problems),
        result.images,
        *top1,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--targets", nargs="+", default=list(BUILT_IN))
    parser.add_argument("--calibration-images", type=int, default=256)
    parser.add_argument("--images", type=int, help="photos to score; all by default")
    parser.add_argument("--slow-images", type=int, default=200, help=f"for {', '.join(SLOW)}")
    args = parser.parse_args()
    for name in args.models:
        model = build_model(ModelSettings(arch=name))
        train = photos(args.data / "train", model, args.calibration_images)
        val = photos(args.data / "val", model, args.images)
        with torch.no_grad():
            float_hits = [hits(model.module(images), labels) for images, labels in val]
        print(f"\n`{name}`\n")
        print("| Target | Run by | Integer operators | Standard | Mismatches | Photos ", end="")
        print("| Float top-1 | Deployed top-1 |\n|---|---|--:|---|--:|--:|--:|--:|")
        for target in args.targets:
            scored = val[: -(-args.slow_images // BATCH)] if target in SLOW else val
            cells = row(model, target, train, scored, float_hits)
            print(f"| `{target}` | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
