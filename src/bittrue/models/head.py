"""Finding and replacing the layer that makes a classifier's logits."""

import torch
from torch import Tensor, nn

from bittrue.errors import InputError

Head = nn.Linear | nn.Conv2d


def count_outputs(module: nn.Module, example: Tensor) -> int:
    """Runs the model once, leaving its modes and statistics as they were."""
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with torch.no_grad():
            logits = module.eval()(example)
    except Exception as error:  # The model's code may raise anything.
        raise InputError(
            f"The model fails on images of shape {tuple(example.shape)}: {error}\n"
            "--image-size sets their size, and one value each for --mean and --std makes them grey."
        ) from error
    finally:
        for layer, mode in modes.items():
            layer.training = mode
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"The model must return logits of shape (images, classes), not {found}.")
    return logits.shape[1]


def find_head(module: nn.Module, example: Tensor) -> Head | None:
    """The last linear or convolution layer to run, if it is as wide as the logits."""
    called: list[Head] = []
    hooks = [
        layer.register_forward_hook(lambda layer, *_: called.append(layer))
        for layer in module.modules()
        if isinstance(layer, Head)
    ]
    try:
        outputs = count_outputs(module, example)
    finally:
        for hook in hooks:
            hook.remove()
    return called[-1] if called and len(called[-1].weight) == outputs else None


def replace_head(module: nn.Module, example: Tensor, num_classes: int) -> Head:
    """Gives the model's head `num_classes` untrained outputs, in place, and returns that layer."""
    refusal = InputError(
        f"Cannot give this model {num_classes} outputs: its logits do not come from one linear "
        "or convolution layer. Build it with that many, and pass it as file.py:callable."
    )
    head = find_head(module, example)
    if head is None:
        raise refusal
    _resize(head, num_classes)
    try:
        outputs = count_outputs(module, example)
    except InputError:
        raise refusal from None
    if outputs != num_classes:
        raise refusal
    if hasattr(module, "num_classes"):
        module.num_classes = num_classes  # type: ignore[assignment]
    return head


def _resize(head: Head, outputs: int) -> None:
    """Changes the layer itself, so that its class and every reference to it stay valid."""
    head.weight = nn.Parameter(head.weight.new_empty(outputs, *head.weight.shape[1:]))
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.new_empty(outputs))
    if isinstance(head, nn.Linear):
        head.out_features = outputs
    else:
        head.out_channels = outputs
    head.reset_parameters()
