"""Quantization-aware training for image classifiers, verified on the real runtime."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Both libraries read these when they are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from bittrue.calibration.calibrate import calibrate as calibrate
    from bittrue.deploy.export import export as export
    from bittrue.deploy.verify import verify as verify
    from bittrue.errors import InputError as InputError
    from bittrue.errors import RunError as RunError
    from bittrue.graph.checkpoint import load as load
    from bittrue.graph.checkpoint import save as save
    from bittrue.graph.model import QuantizedModel as QuantizedModel
    from bittrue.graph.prepare import prepare as prepare
    from bittrue.preprocessing import Preprocessing as Preprocessing
    from bittrue.training.fit import fit as fit
    from bittrue.training.optimizers import param_groups as param_groups

# Names load on first use, so that `bittrue --help` does not wait for torch.
_HOMES = {
    "InputError": "errors",
    "Preprocessing": "preprocessing",
    "QuantizedModel": "graph.model",
    "RunError": "errors",
    "calibrate": "calibration.calibrate",
    "export": "deploy.export",
    "fit": "training.fit",
    "load": "graph.checkpoint",
    "param_groups": "training.optimizers",
    "prepare": "graph.prepare",
    "save": "graph.checkpoint",
    "verify": "deploy.verify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bittrue' has no attribute {name!r}")
    return getattr(import_module(f"bittrue.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
