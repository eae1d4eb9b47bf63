"""Any other ATen operator. It runs in float, and PyTorch's own exporter translates it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bittrue.errors import InputError
from bittrue.graph.operators.base import Operator

# Operators with no tensor argument include those that read files, so each is named here.
_FACTORIES = {"arange", "eye", "full", "linspace", "ones", "scalar_tensor", "zeros"}
# Private operators may skip their bounds checks.
_PRIVATE = {"_adaptive_avg_pool2d", "_log_softmax", "_softmax", "_to_copy"}
# These address raw memory or other devices.
_UNSAFE = ("as_strided", "cudnn_", "fbgemm_", "miopen_", "mkldnn_", "resize", "set", "sparse_")
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


@cache
def pure_operator(name: str) -> Any:
    """The ATen overload called `name`, such as "gelu.default", if it only computes tensors."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if isinstance(operator, torch._ops.OpOverload):
        schema = operator._schema
        dispatched = torch._C._dispatch_has_kernel(operator.name())
        reads = packet in _FACTORIES or any("Tensor" in str(a.type) for a in schema.arguments)
        returns = {str(each.type) for each in schema.returns}
        public = packet in _PRIVATE or not packet.startswith(("_", *_UNSAFE))
        computes = returns in ({"Tensor"}, {"List[Tensor]"}) and not schema.is_mutable
        if dispatched and reads and public and computes and "backward" not in packet:
            return operator
    raise InputError(f"aten.{name} is not a pure tensor operator.")


def is_pure(name: str) -> bool:
    try:
        return pure_operator(name) is not None
    except InputError:
        return False


def describe(value: Any) -> Any:
    """A constant argument in a form that JSON can hold."""
    if isinstance(value, torch.device):
        return {"device": True}
    if isinstance(value, _CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(f"An argument of type {type(value).__name__} cannot be stored.")


@dataclass(frozen=True)
class Foreign(Operator):
    """Its first input is the batch of images, which gives the batch size and the device."""

    kind = "float"
    overwritable = False

    name: str
    arguments: dict[str, Any]
    """As `describe` gives them. {"input": i} is a tensor, {"batch": k} k times the batch size."""
    item: int | None = None

    def __post_init__(self) -> None:
        pure_operator(self.name)

    def __call__(self, *inputs: Any) -> Tensor:
        def bind(value: Any) -> Any:
            match value:
                case list() | tuple():
                    return [bind(each) for each in value]
                case {"input": index}:
                    return inputs[index]
                case {"batch": factor}:
                    return factor * inputs[0].shape[0]
                case {"device": _}:
                    return inputs[0].device
                case {"torch": name} if isinstance(vars(torch).get(name), _CONSTANTS):
                    return vars(torch)[name]
            return value

        operator = pure_operator(self.name)
        bound = {name: bind(value) for name, value in self.arguments.items()}
        leading = [bound.pop(a.name) for a in operator._schema.arguments if not a.kwarg_only]
        if self.name == "copy.default":  # Assigning to a slice. PyTorch gives it no gradient.
            return leading[1].to(leading[0].dtype).expand_as(leading[0])
        result = operator(*leading, **bound)
        return result if self.item is None else result[self.item]
