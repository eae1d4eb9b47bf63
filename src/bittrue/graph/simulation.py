"""One forward pass in training: real values on the target's grids, with gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue.graph import folds
from bittrue.graph.activation import Activation
from bittrue.graph.fusion import find_readers
from bittrue.graph.layer import Layer, real
from bittrue.graph.lean import functions, norms, products
from bittrue.graph.operators.arithmetic import Add, GlobalPool, Mul
from bittrue.graph.operators.moves import Dropout, Move
from bittrue.graph.weighted import Weighted
from bittrue.numerics.activations import Simulated, Site, pack_limits, quantize
from bittrue.numerics.bias import narrow_bias
from bittrue.numerics.quantizer import MIN_SCALE, Quantizer, learned_grid, straight_through
from bittrue.numerics.together import together
from bittrue.numerics.weights import quantize_weight

Signal = Tensor | Simulated


def _limits(*state: Any) -> tuple[Tensor]:
    return (pack_limits(*learned_grid(*state)),)


def _mean_of_maps(x: Tensor) -> Tensor:
    """A sum's gradient is a broadcast, where a mean's fills a tensor, in another layout."""
    total = x.sum((2, 3), keepdim=True, dtype=torch.float32)
    return (total / (x.shape[2] * x.shape[3])).to(x.dtype)


class Simulation:
    """Derives every layer's grids at once, and is then called with each layer in turn."""

    def __init__(self, layers: Sequence[Layer], device: torch.device) -> None:
        autocast = torch.is_autocast_enabled(device.type)
        self.dtype = torch.get_autocast_dtype(device.type) if autocast else torch.float32
        self.readers = find_readers(layers)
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
        site, x = self._site(layer), inputs[0] if inputs else None
        if isinstance(layer, Weighted) and layer in self.factors:
            return self._weighted(layer, *inputs)
        if site and isinstance(layer, Activation) and x is not None and products.fits_bytes(x):
            is_private = x.codes is not None and len(self.readers[layer.inputs[0]]) == 1
            return functions.activate(layer, x, site, overwrite=is_private)
        if isinstance(layer.op, Mul):
            return self._output(layer, products.multiply(*inputs))
        values = [real(each) for each in inputs]
        if site and isinstance(layer.op, Add) and values[0].shape == values[1].shape:
            return quantize(values[0], site, values[1])
        if isinstance(layer.op, GlobalPool):
            return self._output(layer, _mean_of_maps(values[0]))
        result = layer.compute(*values)
        if isinstance(layer.op, Move) and isinstance(x, Simulated):
            on_grid = not isinstance(layer.op, Dropout)
            return x._replace(values=result, codes=None) if on_grid else result
        return self._output(layer, result)

    def _site(self, layer: Layer) -> Site | None:
        """Where the layer's result is rounded, if nothing has to happen to it before that."""
        quantizer = layer.quantizer
        if quantizer is None or quantizer.observer or quantizer.delayed or layer.separate_clip:
            return None
        return self._site_of(layer, quantizer)

    def _site_of(self, layer: Layer, quantizer: Quantizer) -> Site:
        # These readers compute a gradient. A sum or a move may hand on one that it shares.
        readers = self.readers[layer.name]
        owns = any(isinstance(x, Weighted | Activation) or isinstance(x.op, Mul) for x in readers)
        return Site(self.limits[quantizer][0], quantizer.format, owns)

    def _weighted(self, layer: Weighted, x: Signal) -> Signal:
        assert layer.weight_quantizer is not None
        (factors, bias), norm, site = self.factors[layer], layer.updating_norm, self._site(layer)
        format = layer.weight_quantizer.format
        weight = quantize_weight(layer.weight, factors, format, self.dtype)
        if norm and folds.applies_norm(layer):
            if not layer.gain_scales_grid:
                weight = folds.spare_vanishing_channels(layer, weight)
            product = products.product(layer.op, x, weight, layer.bias)
            if site and norms.can_normalize(norm, product):
                return norms.normalize(norm, product, site)
            return self._output(layer, norm(product))
        if norm and layer.fold == "two-conv":
            product = products.product(layer.op, x, weight, None)
            return self._output(layer, folds.corrected_by_batch(layer, norm, x, product))
        if layer.target.bias == "narrow" and isinstance(x, Simulated):
            step = (x.limits[0] * factors[:, 1]).detach().clamp(min=MIN_SCALE**2)
            codes = narrow_bias(bias.detach(), step, format, x.format)
            bias = straight_through(bias, codes.float() * step)
        if norm:
            # TI's fold takes its value from the folded layer, and all else from the float one.
            with torch.no_grad():
                value = layer.op(real(x), weight, bias)
            # Learned ranges get a zero gradient, because DDP waits for one.
            in_float = layer.compute(real(x)) + 0 * factors.sum()
            return self._output(layer, straight_through(in_float, value))
        if site and not weight.is_cpu:
            # On a GPU, adding the bias would be a pass of its own. The quantizer does it for free.
            return quantize(products.product(layer.op, x, weight, None), site, bias, overwrite=True)
        return self._output(layer, products.product(layer.op, x, weight, bias))

    def _output(self, layer: Layer, result: Tensor) -> Signal:
        quantizer, clip = layer.quantizer, layer.separate_clip
        if quantizer and quantizer.observer:
            quantizer.observer(result.detach())
            self.limits[quantizer] = _limits(*quantizer.state())
        if quantizer is None or quantizer.delayed:
            return layer.clip(result) if layer.clip else result
        site = self._site_of(layer, quantizer)
        return quantize(clip(result) if clip else result, site, overwrite=layer.op.overwritable)
