"""Run by torchrun: with each method, ranks on different images end alike, paused or not."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from methods.setups import SETUPS, batches, setup

import bittrue

dist.init_process_group("gloo")
rank = dist.get_rank()


def fitted(name, **settings):
    q, methods = setup(name)
    common = {"epochs": 2, "lr": 0.02, "distillation": 0, "progress": False}
    bittrue.fit(q, batches(seed=10 * rank), methods=methods, **common, **settings)
    dist.barrier()
    return q.state_dict()


for name in SETUPS:
    file, whole = Path(sys.argv[1], name), fitted(name)
    fitted(name, state_file=file, run_epochs=1)
    resumed = [None, None]
    dist.all_gather_object(resumed, fitted(name, state_file=file))
    torch.testing.assert_close(resumed, [whole, whole], rtol=0, atol=0)
    if rank == 0:
        print(name)
dist.destroy_process_group()
