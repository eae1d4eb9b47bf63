"""The time of a training step with each method, beside a float step of the same model.

python benchmarks/methods.py [resnet18 ...] [--methods ste cbp] [--device cuda]
"""

import argparse
import copy
import json
import time
from collections.abc import Callable
from statistics import median

import torch
from step import float_model
from torch import Tensor, nn

import bittrue

WARM_UP_STEPS = 3
# For each: what `prepare` takes, and the plug-in.
METHODS: dict[str, tuple[dict, Callable | None]] = {
    "ste": ({"bits": "binary"}, None),
    "cbp": ({"bits": "binary"}, bittrue.ConstrainedBackprop),
    "cbp-shift2": ({"bits": "shift2"}, bittrue.ConstrainedBackprop),
    "dampen": ({"bits": "w4a4"}, lambda q: bittrue.Oscillations(q, "dampen")),
    "freeze": ({"bits": "w4a4"}, lambda q: bittrue.Oscillations(q, "freeze")),
    "ti": ({"target": "tidl-pow2", "bn_fold": "ti"}, bittrue.RangeTracking),
    "mindspore": ({"bn_fold": "two-conv"}, lambda q: bittrue.RangeTracking(q, "minmax")),
}


def timer(name: str, model: nn.Module, images: Tensor) -> Callable[[], float]:
    """A function that makes a few steps of SGD, and returns the seconds that one took."""
    methods = []
    if name == "float":
        model = copy.deepcopy(model)
    else:
        options, plug_in = METHODS[name]
        model = bittrue.prepare(model, images, **options)
        bittrue.calibrate(model, [images], calibration="minmax")
        methods = [plug_in(model)] if plug_in else []
    optimizer = torch.optim.SGD(bittrue.param_groups(model.train()), 1e-6, 0.9, fused=True)
    stepper = bittrue.Stepper(optimizer, methods, epochs=1, steps_per_epoch=10_000)
    labels = torch.arange(len(images), device=images.device) % 2
    steps = 5 if images.is_cuda else 1  # A GPU's queue must stay full, as it does in training.

    def run() -> float:
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            stepper.step(loss)
        float(next(model.parameters()).detach().sum())  # Waits for the device.
        return (time.perf_counter() - began) / steps

    return run


def measure(name: str, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Methods take turns, so that a busy moment of the machine costs them all alike."""
    model, images = float_model(name, options)
    timers = {each: timer(each, model, images) for each in ("float", *options.methods)}
    count = WARM_UP_STEPS + options.steps
    rounds = [{each: run() for each, run in timers.items()} for _ in range(count)][WARM_UP_STEPS:]
    return {
        each: {
            "step_ms": round(1000 * median(times[each] for times in rounds), 1),
            "step_vs_float": round(median(times[each] / times["float"] for times in rounds), 3),
        }
        for each in timers
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["ste", "cbp"])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print(json.dumps({name: measure(name, options) for name in options.models}, indent=2))


if __name__ == "__main__":
    main()
