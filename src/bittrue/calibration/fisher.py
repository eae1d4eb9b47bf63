"""How much rounding moves a model's answers, from one backward pass over a few images.

To second order, an error `e` in a tensor adds `e'Fe / 2` to the Kullback-Leibler divergence from
the float model's answers, where `F` is the Fisher information. Sending back random vectors whose
covariance is the Fisher information of the logits gives gradients whose covariance is `F`, for
all tensors at once and without labels. That added divergence is called damage here, in nats.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue.batches import images_of
from bittrue.errors import InputError
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel, evaluating
from bittrue.graph.operators.weighted import Conv
from bittrue.graph.weighted import Weighted
from bittrue.numerics.quantizer import Grid

CHUNK = 8

Listener = Callable[[Any, Tensor, Tensor], None]
"""Is shown a layer, a tensor of it, and that tensor's gradient."""


def first_images(q: QuantizedModel, batches: Iterable[Any], count: int) -> list[Tensor]:
    """Up to `count` images, in chunks small enough to send gradients through."""
    chunks: list[Tensor] = []
    for batch in [batches] if isinstance(batches, Tensor) else batches:
        images = q.checked(images_of(batch)[:count].to(q.device))
        chunks += images.split(CHUNK) if len(images) else ()
        if not (count := count - len(images)):
            break
    if not chunks:
        raise InputError("The analysis needs at least one image, and there were none.")
    return chunks


class Fisher:
    """Runs `q` in float, forward and back, and shows listeners the tensors that it passes."""

    def __init__(
        self,
        q: QuantizedModel,
        chunks: Sequence[Tensor],
        *,
        on_input: Listener | None = None,
        on_output: Listener | None = None,
    ) -> None:
        self.on_input, self.on_output = on_input, on_output
        self.images = sum(map(len, chunks))
        self.diagonals = {layer: torch.zeros_like(layer.weight) for layer in q.weighted_layers()}
        generator = torch.Generator().manual_seed(0)
        with evaluating(q), torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
            for chunk in chunks:
                images = chunk.detach().requires_grad_()
                logits = q.walk(images, self._step)
                torch.autograd.grad(logits, images, _probe(logits.detach(), generator))

    def weight_damage(self, layer: Weighted, error: Tensor) -> float:
        """Of an `error` in the layer's weights, with batch norm folded in."""
        return float((self.diagonals[layer] * error.square()).sum()) / (2 * self.images)

    def _step(self, layer: Layer, *inputs: Tensor) -> Tensor:
        if isinstance(layer, Weighted):
            x = self._watched(layer, inputs[0], self.on_input)
            result = layer.compute(x)
            if result.requires_grad:
                source = x.detach()
                result.register_hook(lambda gradient: self._add_diagonal(layer, source, gradient))
            result = layer.clip(result) if layer.clip else result
        else:
            result = layer.in_float(*inputs)
        return self._watched(layer, result, self.on_output) if layer.quantizer else result

    def _watched(self, layer: Layer, tensor: Tensor, listener: Listener | None) -> Tensor:
        if listener is None or not tensor.requires_grad:
            return tensor
        # A view of its own gets only the gradient of this use.
        values, view = tensor.detach(), tensor.view_as(tensor)
        view.register_hook(lambda gradient: listener(layer, values, gradient))
        return view

    def _add_diagonal(self, layer: Weighted, x: Tensor, gradient: Tensor) -> None:
        # Calibration corrects a shift of the output's mean, so the input's mean does not count.
        if len(x) > 1:
            x = x - x.mean((0, 2, 3) if isinstance(layer.op, Conv) else 0, keepdim=True)
        _, found, _ = layer.op.gradients(gradient, x, layer.weight, [False, True, False])
        assert found is not None
        # The images' probes are independent, so the square of their sum is the sum of squares.
        self.diagonals[layer].addcmul_(found, found)


def rounding_damage(values: Tensor, gradient: Tensor, grid: Grid) -> float:
    """Of rounding `values` to `grid`, summed over their images."""
    effect = grid.encode(values).mul_(grid.scale).sub_(values).mul_(gradient)
    # Errors within a channel can add up, as when all of a weak one rounds to zero.
    effect = effect.sum((2, 3)) if effect.ndim == 4 else effect
    return float(effect.square().sum()) / 2


def _probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Random vectors with covariance `diag(p) - pp'`."""
    p = logits.softmax(1)
    signs = torch.randint(2, p.shape, generator=generator).to(p) * 2 - 1
    spread = p.sqrt() * signs
    return spread - p * spread.sum(1, keepdim=True)
