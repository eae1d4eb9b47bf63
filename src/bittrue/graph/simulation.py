"""One forward pass in training: real values on the target's grids, with gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue.graph import folds, lean
from bittrue.graph.activation import Activation
from bittrue.graph.layer import Layer, by_channel, real
from bittrue.graph.operators.arithmetic import Mul
from bittrue.graph.operators.moves import Dropout, Move
from bittrue.graph.weighted import Weighted
from bittrue.numerics.activations import Simulated, pack_limits, quantize_in_place
from bittrue.numerics.bias import narrow_bias
from bittrue.numerics.quantizer import MIN_SCALE, learned_grid, straight_through
from bittrue.numerics.together import together
from bittrue.numerics.weights import quantize_weight

Signal = Tensor | Simulated


def _limits(*state: Any) -> tuple[Tensor]:
    return (pack_limits(*learned_grid(*state)),)


class Simulation:
    """Derives every layer's grids at once, and is then called with each layer in turn."""

    def __init__(self, layers: Sequence[Layer], device: torch.device) -> None:
        autocast = torch.is_autocast_enabled(device.type)
        self.dtype = torch.get_autocast_dtype(device.type) if autocast else torch.float32
        outputs = (layer.quantizer for layer in layers)
        self.limits = together(_limits, {each: each.state() for each in outputs if each})
        weights = {
            layer: quantizer.state()
            for layer in layers
            if isinstance(layer, Weighted)
            and (quantizer := layer.weight_quantizer)
            and not quantizer.delayed
        }
        grids = together(learned_grid, weights)
        arguments = {layer: folds.factor_arguments(layer, grids[layer]) for layer in weights}
        self.factors = together(folds.weight_factors, arguments)

    def __call__(self, layer: Layer, *inputs: Signal) -> Signal:
        if isinstance(layer, Weighted) and layer in self.factors:
            return self._output(layer, *self._weighted(layer, *inputs))
        if isinstance(layer, Activation):
            return self._output(layer, lean.activate(layer, *inputs))
        if isinstance(layer.op, Mul):
            return self._output(layer, lean.multiply(*inputs))
        result = layer.compute(*map(real, inputs))
        if isinstance(layer.op, Move):
            (x,) = inputs
            on_grid = isinstance(x, Simulated) and not isinstance(layer.op, Dropout)
            return x._replace(values=result, codes=None) if on_grid else result  # type: ignore[union-attr]
        owned = layer.op.overwritable or layer.quantizer is None
        return self._output(layer, result if owned else result.clone())

    def _weighted(self, layer: Weighted, x: Signal) -> tuple[Tensor, Tensor | None]:
        """The layer's result, less the bias if that is still to be added."""
        assert layer.weight_quantizer is not None
        (factors, bias), norm = self.factors[layer], layer.updating_norm
        format = layer.weight_quantizer.format
        weight = quantize_weight(layer.weight, factors, format, self.dtype)
        if norm and folds.applies_norm(layer):
            if not layer.gain_scales_grid:
                weight = folds.spare_vanishing_channels(layer, weight)
            return norm(lean.product(layer.op, x, weight, layer.bias)), None
        if norm and layer.fold == "two-conv":
            product = lean.product(layer.op, x, weight, None)
            return folds.corrected_by_batch(layer, norm, x, product), None
        if layer.target.bias == "narrow" and isinstance(x, Simulated):
            step = (x.limits[0] * factors[:, 1]).detach().clamp(min=MIN_SCALE**2)
            codes = narrow_bias(bias.detach(), step, format, x.format)
            bias = straight_through(bias, codes.float() * step)
        if norm:
            # TI's fold takes its value from the folded layer, and all else from the float one.
            with torch.no_grad():
                value = layer.op(real(x), weight, bias)
            # Learned ranges get a zero gradient, because DDP waits for one.
            return straight_through(layer.compute(real(x)) + 0 * factors.sum(), value), None
        if weight.is_cpu or layer.quantizer is None:
            return lean.product(layer.op, x, weight, bias), None
        # On a GPU, adding the bias would be a pass of its own. The quantizer does it for nothing.
        return lean.product(layer.op, x, weight, None), bias

    def _output(self, layer: Layer, result: Tensor, bias: Tensor | None = None) -> Signal:
        quantizer, clip = layer.quantizer, layer.separate_clip
        if bias is not None and (
            quantizer is None or clip or quantizer.observer or quantizer.delayed
        ):
            result, bias = result + by_channel(bias, result.ndim).to(result.dtype), None
        if quantizer and quantizer.observer:
            quantizer.observer(result.detach())
            self.limits[quantizer] = _limits(*quantizer.state())
        if quantizer is None or quantizer.delayed:
            return layer.clip(result) if layer.clip else result
        (limits,) = self.limits[quantizer]
        return quantize_in_place(clip(result) if clip else result, limits, quantizer.format, bias)
