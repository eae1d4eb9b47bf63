"""A model's starting weights: read from a file as people save them, or drawn at random."""

import argparse
import hashlib
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from bittrue.errors import InputError
from bittrue.models.settings import Init

CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
# From DataParallel and DDP, from torch.compile, and from a LightningModule.
WRAPPERS = ("module.", "_orig_mod.", "model.")
# What training scripts save beside the weights: scores, and paths among their arguments.
BYSTANDERS = (
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *(
        f"{module}.{name}Path"
        for module in ("pathlib", "pathlib._local")
        for name in ("Posix", "Windows")
    ),
)


class _Unread:
    """Stands in for a bystander, so that none of its own code sees the file's bytes."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def initialise(module: nn.Module, init: Init) -> None:
    """Draws every convolution anew, He-normal or Xavier."""
    for layer in module.modules():
        if not isinstance(layer, nn.Conv2d):
            continue
        if init == "xavier":
            nn.init.xavier_uniform_(layer.weight)
        elif init == "fan-in":
            nn.init.kaiming_normal_(layer.weight, mode="fan_in", nonlinearity="relu")
        else:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")


def read_weights(source: str) -> dict[str, Tensor]:
    """The tensors of a file or URL. Nothing in it is ever run."""
    is_url = source.startswith(("http://", "https://"))
    path = _download(source) if is_url else Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no weights file {source!r}.")
    try:
        content = _read(path)
    except InputError:
        raise
    except Exception as error:  # Both readers answer bad bytes with many kinds of exception.
        if is_url:
            path.unlink()  # An error page must not stand in for the weights next time.
        if isinstance(error, pickle.UnpicklingError):
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise InputError(
                f"{source} holds {named[1] if named else 'something other than plain weights'}, "
                "and reading that could run code. "
                "Save it with torch.save(model.state_dict(), FILE)."
            ) from None
        raise InputError(f"{source} is not a whole PyTorch or safetensors file.") from error
    for key in CONTAINERS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    bare, entries = _tensors(content), content.items() if isinstance(content, Mapping) else ()
    # A score beside the weights may be a tensor too.
    nested = {
        str(key): found for key, value in entries if len(found := _tensors(value)) > len(bare)
    }
    if len(nested) > 1:
        raise InputError(
            f"{source} holds several sets of weights: {', '.join(nested)}. Save one of them alone."
        )
    if weights := next(iter(nested.values()), bare):
        return weights
    raise InputError(f"{source} holds no weights, bare or under a key such as state_dict.")


def _tensors(content: object) -> dict[str, Tensor]:
    entries = content.items() if isinstance(content, Mapping) else ()
    return {str(key): value for key, value in entries if isinstance(value, Tensor)}


def unwrapped(weights: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Takes wrappers' prefixes off the keys, as far as that matches more of the model's.

    Any other common prefix goes if the keys then fit exactly.
    """
    wanted, candidates = module.state_dict().keys(), [weights]
    needed = {key for key in wanted if not key.endswith("num_batches_tracked")}
    first = next(iter(weights))
    for common in (first[: dot.end()] for dot in re.finditer(r"\.", first)):
        stripped = {key.removeprefix(common): value for key, value in weights.items()}
        if all(key.startswith(common) for key in weights) and needed <= stripped.keys() <= wanted:
            return stripped
    while prefix := next((p for p in WRAPPERS if all(k.startswith(p) for k in weights)), None):
        weights = {key.removeprefix(prefix): value for key, value in weights.items()}
        candidates.append(weights)
    return max(candidates, key=lambda candidate: len(wanted & candidate.keys()))


def load_weights(module: nn.Module, weights: dict[str, Tensor], source: str) -> None:
    """Loads strictly, or names the keys that do not fit."""
    wanted = module.state_dict()
    # Older files lack batch norm's step counter.
    weights = {k: v for k, v in wanted.items() if k.endswith("num_batches_tracked")} | weights
    problems = {
        "missing": [key for key in wanted if key not in weights],
        "unexpected": [key for key in weights if key not in wanted],
        "of another shape": [
            f"{key} is {tuple(weights[key].shape)}, not {tuple(value.shape)}"
            for key, value in wanted.items()
            if key in weights and weights[key].shape != value.shape
        ],
        "not finite": [key for key, value in weights.items() if not value.isfinite().all()],
    }
    lines = [
        f"\n  {len(keys)} {kind}: {', '.join(keys[:5])}{', ...' if len(keys) > 5 else ''}"
        for kind, keys in problems.items()
        if keys
    ]
    if lines:
        raise InputError(f"The weights in {source} do not fit the model:{''.join(lines)}")
    module.load_state_dict(weights)


def _read(path: Path) -> object:
    with path.open("rb") as file:
        is_safetensors = file.read(9).endswith(b"\0{")
    if not is_safetensors:
        allowed: list[Any] = [argparse.Namespace, *((_Unread, name) for name in BYSTANDERS)]
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    with safe_open(path, "pt") as file:
        is_checkpoint = "bittrue" in (file.metadata() or {})
    if is_checkpoint:
        from bittrue.graph.checkpoint import float_state_dict

        return float_state_dict(path)
    return load_file(path)


def _download(url: str) -> Path:
    """Cached by the whole address, since many different files are called model.pth."""
    path = Path(torch.hub.get_dir(), "bittrue", hashlib.sha256(url.encode()).hexdigest()[:32])
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), progress=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot download {url}: {error}.") from None
    return path
