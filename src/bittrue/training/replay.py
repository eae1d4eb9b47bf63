"""Replays a quantized model's forward and backward pass as CUDA graphs.

A step launches many short kernels. Unless the batch is large, launching them one by one from
Python takes longer than running them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from bittrue.graph.model import QuantizedModel
from bittrue.graph.norms import Normalized


class Replayed(nn.Module):
    """Every forward pass must be followed by its backward pass: replays share their memory."""

    def __init__(self, q: QuantizedModel) -> None:
        super().__init__()
        self.q = q
        self._quantizers = list(q.quantizers())
        self._norms = [layer for layer in q.layers if isinstance(layer, Normalized)]
        self._recorded: tuple[Any, Any] | None = None

    def forward(self, images: Tensor) -> Tensor:
        in_python = any(each.observer or each.delayed for each in self._quantizers)
        if in_python or self.q.listeners or not (self.q.training and torch.is_grad_enabled()):
            return self.q(images)
        modes = [layer.updating_norm is None for layer in self._norms]
        if self._recorded is None or self._recorded[0][1] != modes:
            self._recorded = (images.shape, modes), self._record(images)
        (shape, _), replay = self._recorded
        # The next replay overwrites its result.
        return replay(images).clone() if images.shape == shape else self.q(images)

    def _record(self, images: Tensor) -> Any:
        # Recording takes a few trial passes, which must leave no trace.
        buffers = [(each, each.clone()) for each in self.q.buffers()]
        enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        with (
            torch.random.fork_rng([images.device]),
            torch.autocast("cuda", dtype, enabled, cache_enabled=False),
        ):
            replay = torch.cuda.make_graphed_callables(
                nn.Sequential(self.q), (images.clone(),), allow_unused_input=True
            )
        for buffer, before in buffers:
            buffer.copy_(before)
        return replay
