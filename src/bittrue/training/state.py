"""Resume state on disk: tensors in safetensors, and the tree around them as JSON. No pickle."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bittrue.errors import InputError, RunError
from bittrue.files import atomic

FORMAT = "bittrue-state-1"
TENSOR_KEY = "$tensor"


def save_state(state: dict[str, Any], path: Path) -> None:
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        # A copy, because safetensors refuses tensors that share memory.
        tensors[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {TENSOR_KEY: key}

    metadata = {"format": FORMAT, "tree": json.dumps(state, default=set_aside)}
    try:
        with atomic(path) as scratch:
            save_file(tensors, scratch, metadata)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Can't write {path}: {error}. Earlier checkpoints are intact.") from error


def load_state(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError(f"{path} is not resume state of this version of bittrue.")

            def put_back(node: dict[str, Any]) -> Any:
                return file.get_tensor(node[TENSOR_KEY]).clone() if TENSOR_KEY in node else node

            return json.loads(metadata["tree"], object_hook=put_back)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
