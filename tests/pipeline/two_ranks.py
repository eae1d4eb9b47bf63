"""Run by torchrun: calibrates with an outlier on the second rank only, trains, and saves each."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import bittrue

folder = Path(sys.argv[1])
torch.manual_seed(0)
layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)]
layers[1].running_var.fill_(2)  # As if trained, so that calibration leaves the statistics alone.
batches = [(torch.randn(8, 3, 8, 8), torch.arange(8) % 3) for _ in range(4)]
batches[1][0][0, 0, 0, 0] = 50


def calibrated(batches: list, name: str) -> bittrue.QuantizedModel:
    q = bittrue.prepare(nn.Sequential(*layers), batches[0][0], bits="w4a4", bn_fold="live")
    bittrue.calibrate(q, batches)
    bittrue.save(q, folder / f"{name}.safetensors")
    return q


calibrated(batches, "alone")
dist.init_process_group("gloo")
rank = dist.get_rank()
q = calibrated(batches[rank::2], f"calibrated-{rank}")
bittrue.fit(q, batches[rank::2], epochs=2)
bittrue.save(q, folder / f"trained-{rank}.safetensors")
dist.destroy_process_group()
