"""The module that `prepare` returns."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bittrue.errors import InputError
from bittrue.graph.fusion import operands
from bittrue.graph.layer import Layer, Signal, real
from bittrue.graph.norms import Normalized
from bittrue.graph.operators.moves import Move
from bittrue.graph.operators.pointwise import Identity
from bittrue.graph.placement import grid_owner
from bittrue.graph.scheme import Scheme
from bittrue.graph.simulation import Simulation
from bittrue.graph.weighted import Weighted
from bittrue.numerics.layout import channels_innermost
from bittrue.numerics.quantizer import Quantizer
from bittrue.preprocessing import Preprocessing
from bittrue.targets.target import Target

Value = TypeVar("Value")


class QuantizedModel(nn.Module):
    """In `train()` it simulates the target and learns. In `eval()` it computes its integers."""

    def __init__(
        self,
        layers: Sequence[Layer],
        scheme: Scheme,
        target: Target,
        classes: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        super().__init__()
        self.layers: Sequence[Layer] = nn.ModuleList(layers)  # type: ignore[assignment]
        self.scheme, self.target, self.preprocessing = scheme, target, preprocessing
        self.classes = None if classes is None else [str(name) for name in classes]
        self.origins: dict[str, tuple[str, list[int]]] = {}
        """For each key of the float model's state, our key and its shape there."""
        self.quantizing = True
        """Set it to False to run as the float model did."""
        self.listeners: dict[str, Callable[[Tensor], None]] = {}
        """Each is shown the result of the layer of its name, in training and in float."""
        self._known_calibrated = False
        # In a tuple, so that it is no submodule.
        self._float: tuple[QuantizedModel, ...] = ()
        self._last_reader = {name: layer.name for layer in layers for name in layer.inputs}
        for layer in layers:
            layer.target = target

    def walk(self, images: Any, step: Callable[..., Value]) -> Value:
        """Calls `step(layer, *inputs)` for each layer in order, and returns the last result."""
        values: dict[str, Value] = {}
        for layer in self.layers:
            inputs = [values[name] for name in layer.inputs] if values else [images]
            for name in layer.inputs:
                if self._last_reader[name] == layer.name:
                    values.pop(name, None)
            values[layer.name] = step(layer, *inputs)
        return values[self.layers[-1].name]

    def checked(self, images: Tensor) -> Tensor:
        """`images` in float32 and in the memory order that convolutions are fastest on."""
        shape = self.layers[0].shape[1:]
        if not images.is_floating_point() or images.shape[1:] != shape:
            raise InputError(
                f"The model takes normalised float images of shape {('N', *shape)}, "
                f"not {images.dtype} of shape {tuple(images.shape)}."
            )
        return channels_innermost(images.float())

    def forward(self, images: Tensor) -> Tensor:
        images = self.checked(images)
        if not self.quantizing:
            return self._run(images, lambda layer, *inputs: layer.in_float(*inputs))
        self.require_calibration()
        if self.training:
            return self._run(images, Simulation(self.layers, images.device))
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            return real(self.walk(images, lambda layer, *inputs: layer.exact(*inputs))).contiguous()

    def _run(self, images: Tensor, step: Callable[..., Signal]) -> Tensor:
        def shown(layer: Layer, *inputs: Signal) -> Signal:
            result = step(layer, *inputs)
            if listener := self.listeners.get(layer.name):
                listener(real(result))
            return result

        return real(self.walk(images, shown))

    @property
    def calibrated(self) -> bool:
        # Remembered, because looking would make every training step wait for the device.
        if not self._known_calibrated:
            self._known_calibrated = all(each.calibrated for each in self.quantizers())
        return self._known_calibrated

    def require_calibration(self) -> None:
        if not self.calibrated:
            raise RuntimeError("The model has no ranges yet: call bittrue.calibrate on it first.")

    @property
    def device(self) -> torch.device:
        return next((each.device for each in self.parameters()), torch.device("cpu"))

    def named_layers(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.layers}

    def weighted_layers(self) -> list[Weighted]:
        return [layer for layer in self.layers if isinstance(layer, Weighted)]

    @property
    def last_map(self) -> Layer | None:
        """The last layer that computes several channels at several positions of each image."""
        computing = (x for x in self.layers if not isinstance(x.op, Move | Identity))
        maps = [x for x in computing if x.shape[:1] == (-1,) and sum(n > 1 for n in x.shape) > 1]
        return maps[-1] if maps else None

    def quantizers(self) -> Iterator[Quantizer]:
        return (each for each in self.modules() if isinstance(each, Quantizer))

    def range_parameters(self) -> list[nn.Parameter]:
        return [parameter for each in self.quantizers() for parameter in each.parameters()]

    def live_norms(self) -> list[Any]:
        """The batch norms whose statistics `train()` updates."""
        live = (each.norm for each in self.layers if isinstance(each, Normalized) and each.live)
        return list(dict.fromkeys(norm for norm in live if norm is not None))

    @property
    def weight_bits(self) -> int | None:
        """The narrowest weights' bits."""
        quantizers = (layer.weight_quantizer for layer in self.weighted_layers())
        return min((each.format.bits for each in quantizers if each), default=None)

    @property
    def activation_bits(self) -> int | None:
        """The narrowest activations' bits."""
        quantizers = (layer.quantizer for layer in self.layers)
        return min((each.format.bits for each in quantizers if each), default=None)

    @property
    def notes(self) -> list[str]:
        """Where the target overrode what was asked for."""
        narrowed = self.weight_bits is not None and 8 not in self.target.weights.bits
        return [f"{self.target.name} takes weights of at most 7 bits."] if narrowed else []

    def float_layers(self) -> list[Layer]:
        """The layers that compute on images in float."""
        on_images, found = {self.layers[0].name}, []
        for layer in self.layers:
            if on_images.intersection(operands(layer)):
                on_images.add(layer.name)
                if not (layer.integer or isinstance(layer.op, Move | Identity)):
                    found.append(layer)
        return found

    def float_operators(self) -> list[str]:
        return [f"{layer.name} ({layer.kind})" for layer in self.float_layers()]

    def float_copy(self) -> "QuantizedModel":
        """The frozen float model, to learn from or to compare with.

        After saving and loading, that is this model with its quantizers off.
        """
        twin = copy.deepcopy(self._float[0] if self._float else self).to(self.device)
        twin.quantizing = False
        return twin.eval().requires_grad_(False)

    def remember_float(self) -> None:
        """Called before calibration changes the weights."""
        self._float = (self.float_copy().cpu(),)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._float, self._known_calibrated = (), False
        super()._load_from_state_dict(*args, **kwargs)

    def __repr__(self) -> str:
        layers, in_float = self.named_layers(), set(self.float_layers())
        rows = [("layer", "operator", "weights", "output")]
        for layer in self.layers:
            parts = [layer.kind, *["norm"] * (isinstance(layer, Weighted) and bool(layer.norm))]
            parts += ["clip"] * bool(layer.clip)
            operator = "+".join(parts) + " (float)" * (layer in in_float)
            weights = _describe(layer.weight_quantizer) if isinstance(layer, Weighted) else ""
            output = _describe(grid_owner(layers, layer.name).quantizer)
            rows.append((layer.name, operator, weights, output))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        title = f"QuantizedModel(target={self.target.name}, bits={self.scheme.bits})"
        return "\n  ".join((title, *lines))


def require_prepared(q: object) -> None:
    if not isinstance(q, QuantizedModel):
        raise InputError(
            f"This takes the model that bittrue.prepare returns, not a {type(q).__name__}."
        )


def _describe(quantizer: Quantizer | None) -> str:
    return quantizer.extra_repr() if quantizer else "float"


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """`eval()` for a while, after which each module has its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
