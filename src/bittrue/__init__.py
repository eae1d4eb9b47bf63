"""Quantization-aware training for image classifiers, verified on the real runtime."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Both libraries read these when they are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from bittrue.calibration.analysis import analyze as analyze
    from bittrue.calibration.calibrate import calibrate as calibrate
    from bittrue.deploy.export import export as export
    from bittrue.deploy.verify import verify as verify
    from bittrue.errors import InputError as InputError
    from bittrue.errors import RunError as RunError
    from bittrue.graph.checkpoint import load as load
    from bittrue.graph.checkpoint import save as save
    from bittrue.graph.lean.precision import float32_gradients as float32_gradients
    from bittrue.graph.model import QuantizedModel as QuantizedModel
    from bittrue.graph.prepare import prepare as prepare
    from bittrue.methods.cbp import ConstrainedBackprop as ConstrainedBackprop
    from bittrue.methods.constraint import constraint_failure as constraint_failure
    from bittrue.methods.constraint import scale_levels_by_mean as scale_levels_by_mean
    from bittrue.methods.oscillations import Oscillations as Oscillations
    from bittrue.methods.phases import Delay as Delay
    from bittrue.methods.phases import Freezing as Freezing
    from bittrue.methods.stepper import Stepper as Stepper
    from bittrue.methods.ti import calibrate_biases as calibrate_biases
    from bittrue.methods.ti import constrain_weights as constrain_weights
    from bittrue.methods.tracking import RangeTracking as RangeTracking
    from bittrue.preprocessing import Preprocessing as Preprocessing
    from bittrue.training.fit import fit as fit
    from bittrue.training.optimizers import param_groups as param_groups

# Names load on first use, so that `bittrue --help` does not wait for torch.
_HOMES = {
    "ConstrainedBackprop": "methods.cbp",
    "Delay": "methods.phases",
    "Freezing": "methods.phases",
    "InputError": "errors",
    "Oscillations": "methods.oscillations",
    "Preprocessing": "preprocessing",
    "QuantizedModel": "graph.model",
    "RangeTracking": "methods.tracking",
    "RunError": "errors",
    "Stepper": "methods.stepper",
    "analyze": "calibration.analysis",
    "calibrate": "calibration.calibrate",
    "calibrate_biases": "methods.ti",
    "constrain_weights": "methods.ti",
    "constraint_failure": "methods.constraint",
    "export": "deploy.export",
    "fit": "training.fit",
    "float32_gradients": "graph.lean.precision",
    "load": "graph.checkpoint",
    "param_groups": "training.optimizers",
    "prepare": "graph.prepare",
    "save": "graph.checkpoint",
    "scale_levels_by_mean": "methods.constraint",
    "verify": "deploy.verify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bittrue' has no attribute {name!r}")
    return getattr(import_module(f"bittrue.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
