"""How long one image takes in the exported file, and in the same model as float ONNX."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bittrue.deploy.export import frozen_copy
from bittrue.deploy.runners.onnxruntime import OnnxRuntime
from bittrue.deploy.runtime import open_file
from bittrue.deploy.writers.base import Writer
from bittrue.deploy.writers.translation import MIN_OPSET
from bittrue.graph.model import QuantizedModel

SECONDS_EACH = 0.4


@torch.no_grad()
def latency(q: QuantizedModel, path: str | Path) -> dict[str, float]:
    image = torch.randn(1, *q.layers[0].shape[1:], generator=torch.Generator().manual_seed(0))
    in_float = Writer(frozen_copy(q), MIN_OPSET).write()
    return {
        "float_ms": _median_ms(OnnxRuntime(in_float), image),
        "deployed_ms": _median_ms(open_file(path), image),
        "float_bytes": in_float.ByteSize(),
    }


def _median_ms(run: Callable[[Tensor], Tensor], image: Tensor) -> float:
    run(image)
    times: list[float] = []
    while len(times) < 3 or (sum(times) < SECONDS_EACH and len(times) < 200):
        start = time.perf_counter()
        run(image)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
