"""Which processes a job has, and starting or joining them."""

import logging
import os
from typing import TYPE_CHECKING

import torch

from bittrue.errors import InputError
from bittrue.training.settings import Hardware

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def _started_by_launcher() -> tuple[int, int] | None:
    """Processes on this machine and number of machines, under torchrun or SLURM's srun."""
    environment = os.environ
    if "LOCAL_WORLD_SIZE" in environment:
        local = int(environment["LOCAL_WORLD_SIZE"])
        return local, int(environment["WORLD_SIZE"]) // local
    if "SLURM_PROCID" in environment and int(environment.get("SLURM_NTASKS", 1)) > 1:
        from lightning.fabric.plugins.environments import SLURMEnvironment

        if SLURMEnvironment.detect():
            nodes = int(environment.get("SLURM_NNODES", 1))
            return int(environment["SLURM_NTASKS"]) // nodes, nodes
    return None


def layout(hardware: Hardware) -> tuple[str, int | list[int], int]:
    """The accelerator, the devices on this machine, and the number of machines."""
    devices, nodes = hardware.device_choice(), 1
    if started := _started_by_launcher():
        local, nodes = started
        if not (isinstance(devices, list) and len(devices) == local):
            devices = local
    devices = devices or 1
    gpus = torch.cuda.device_count()
    is_list = isinstance(devices, list)
    if hardware.accelerator == "cpu" and is_list:
        raise InputError(f"devices {hardware.devices} names GPUs, but the accelerator is cpu.")
    if hardware.accelerator == "cpu" or (hardware.accelerator == "auto" and not (gpus or is_list)):
        return "cpu", devices, nodes
    needed = devices if isinstance(devices, int) else max(devices) + 1
    if needed > gpus:
        raise InputError(f"That choice of devices needs {needed} GPUs; this machine has {gpus}.")
    return "cuda", devices, nodes


def launch(accelerator: str, devices: int | list[int], nodes: int) -> "Fabric":
    # Importing Lightning takes seconds, which a single process need not spend.
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    for name in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # Inside a SLURM job of one task, Fabric would wait for processes that nobody starts.
    plugin = None if _started_by_launcher() else LightningEnvironment()
    fabric = Fabric(
        accelerator=accelerator, strategy="ddp", devices=devices, num_nodes=nodes, plugins=plugin
    )
    fabric.launch()
    return fabric
