"""Images a second of `bittrue train`, against a bare step on a batch that is already in memory.

python benchmarks/throughput.py STEPS DATA.pack -a MODEL [other flags of bittrue train]
"""

import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

import bittrue
from bittrue.cli.main import main as command
from bittrue.training.history import METRICS_FILE, read_records

RECORDS = 6


def trained(words: list[str], steps: int, folder: Path) -> tuple[float, int]:
    """Images a second and in a step. The first record holds the compilation."""
    short = f"--epochs 1 --prof {steps} --print-freq {steps // RECORDS} --epoch-size-val 32"
    plain = "--float-epochs 0 --calibration minmax --calibration-images 32 --no-rescue"
    flags = [*short.split(), *plain.split(), "--max-drop", "100", "--out", str(folder)]
    with redirect_stdout(sys.stderr):
        if command(["train", *words, *flags]):
            sys.exit(1)
    _, *records = (each for each in read_records(folder / METRICS_FILE) if each["kind"] == "step")
    speed = median(each["images_per_s"] for each in records)
    return speed, records[0]["images"] // (steps // RECORDS)


def bare(checkpoint: Path, batch: int, steps: int) -> float:
    q = bittrue.load(checkpoint).train()
    images = torch.randn(batch, *q.layers[0].shape[1:]).to(memory_format=torch.channels_last)
    labels = torch.zeros(batch, dtype=torch.long)
    optimizer = torch.optim.Adam(bittrue.param_groups(q), 1e-8, fused=True)

    def images_per_second() -> float:
        start = time.perf_counter()
        for _ in range(steps // RECORDS):
            F.cross_entropy(q(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return batch * (steps // RECORDS) / (time.perf_counter() - start)

    return median([images_per_second() for _ in range(RECORDS)][1:])


def main() -> None:
    steps, words = int(sys.argv[1]), sys.argv[2:]
    with tempfile.TemporaryDirectory() as scratch:
        alone, batch = trained([*words, "--distillation", "0"], steps, Path(scratch, "alone"))
        step = bare(Path(scratch, "alone", "last.safetensors"), batch, steps)
        taught, _ = trained(words, steps, Path(scratch, "taught"))
    for name, speed in {"bare step": step, "train": alone, "with distillation": taught}.items():
        print(f"{name:18}{speed:8.1f} images/s {speed / step:6.2f}")


if __name__ == "__main__":
    main()
