"""The time and peak memory of whole commands, as the number of images grows.

python benchmarks/commands.py [--images 100 5000 50000] [-a timm/test_resnet] [--image-size 32]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, DISTINCT = 10, 50


def write_photos(folder: Path, count: int, side: int) -> None:
    """Noise. Beyond a few files in each class, the rest are links to them."""
    noise = np.random.default_rng(0)
    for index in range(count):
        number, label = divmod(index, CLASSES)
        file = folder / f"class{label}" / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        if number < DISTINCT:
            Image.fromarray(noise.integers(0, 256, (side, side, 3), np.uint8)).save(file)
        else:
            file.hardlink_to(file.with_stem(str(number % DISTINCT)))


def measured(words: str, folder: Path) -> tuple[float, float]:
    """Seconds, and MiB at the peak."""
    start, command = time.perf_counter(), [sys.executable, "-m", "bittrue", *words.split()]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"bittrue {words}\n{(folder / 'log').read_text()}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def commands(options: argparse.Namespace) -> dict[str, str]:
    model = f"-a {options.arch} --pretrained none --num-classes {CLASSES}"
    model += f" --image-size {options.image_size} -b {options.batch_size}"
    return {
        "calibrate": f"calibrate photos {model} --out start",
        "train": f"train photos {model} --epochs 1",
        "eval": "eval start photos",
        "export": "export start",
        "verify": "verify start start/model.onnx photos",
        "predict": "predict start/model.onnx photos",
        "pack": "pack photos",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[100, 5000, 50000])
    parser.add_argument("-a", "--arch", default="timm/test_resnet")
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("-b", "--batch-size", type=int, default=32)
    parser.add_argument("--skip", nargs="+", default=[], help="commands to leave out")
    options = parser.parse_args()
    chosen = {name: words for name, words in commands(options).items() if name not in options.skip}
    print(f"| Images | {' | '.join(f'`{name}`' for name in chosen)} |\n|--:|{'--:|' * len(chosen)}")
    for count in options.images:
        with tempfile.TemporaryDirectory() as scratch:
            write_photos(Path(scratch, "photos"), count, options.image_size)
            figures = [measured(words, Path(scratch)) for words in chosen.values()]
        cells = (f"{seconds:.0f} s, {mib:,.0f} MiB" for seconds, mib in figures)
        print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
