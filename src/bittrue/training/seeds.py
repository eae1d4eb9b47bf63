"""Randomness as a function of where the run is, so that there is no random state to save."""

import numpy as np
import torch


def reseed(device: torch.device, *position: int) -> None:
    """Seeds torch from a tuple such as (seed, epoch, batch, rank)."""
    seed = int(np.random.SeedSequence([len(position), *position]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
