"""What verification needs of a runtime."""

from collections import Counter
from collections.abc import Collection
from importlib.util import find_spec
from typing import ClassVar, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from bittrue.deploy.metadata import OUTPUT, Metadata
from bittrue.errors import InputError
from bittrue.graph.layer import Layer
from bittrue.graph.model import QuantizedModel

# These compute nothing, whatever their type.
PLUMBING = {
    *("QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Constant", "Shape"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "ReorderInput", "ReorderOutput"),
}


class Census(NamedTuple):
    """How many operators of each type the runtime really runs."""

    integer: Counter[str]
    floating: Counter[str]
    integer_products: int | None
    """Convolutions and linear layers on integer kernels. None where the runtime can't tell."""


class Runtime:
    """An exported file, ready to be called on normalised images."""

    name: str
    extra: ClassVar[tuple[str, str] | None] = None
    """The module that it needs, and the extra of bittrue that installs it."""
    caveat: ClassVar[str | None] = None
    """What a verification on it leaves untested."""
    hides_layers: ClassVar[bool] = False
    """Whether `opened_up` has to build another file, which is done only if it is needed."""
    strays: ClassVar[float] = 0.0
    """The share of a layer's codes that may be a step off though no boundary was near."""
    float_rounding: ClassVar[float] = 1e-4
    """Float kernels sum in different orders. This share of a tensor's largest value is a step."""

    def __init__(self, metadata: Metadata, image_shape: tuple[int, ...], outputs: int) -> None:
        self.require(metadata.target.name)
        self.target, self.image_shape, self.outputs = metadata.target, image_shape, outputs
        self.classes, self.preprocessing = metadata.classes, metadata.preprocessing
        self.at_once = 1 if self.target.static_batch else None

    @classmethod
    def require(cls, target: str) -> None:
        if cls.extra and find_spec(cls.extra[0]) is None:
            raise InputError(
                f"The target {target} needs a runtime that is not installed: "
                f"pip install 'bittrue[{cls.extra[1]}]'"
            )

    def reproduces(self, layer: Layer) -> bool:
        """Whether `layer.exact` repeats this runtime's arithmetic bit for bit."""
        return False

    def slack(self, bits: int) -> float:
        """How far, in steps of a grid, its arithmetic may move a value before that is rounded."""
        return max(0.02, 2.0 ** (bits - 17))

    def run(self, images: np.ndarray, names: tuple[str, ...]) -> list[np.ndarray]:
        """The tensors `names` for a batch that the file takes."""
        raise NotImplementedError

    def tensor_names(self) -> set[str]:
        raise NotImplementedError

    def census(self) -> Census:
        raise NotImplementedError

    def broken_rules(self) -> list[str]:
        """Where the file goes against what the target's own tools demand."""
        return []

    def saturates(self, layer: str) -> bool:
        """Whether 16-bit partial sums can overflow in this layer, on this processor."""
        return False

    def opened_up(self, q: QuantizedModel) -> "Runtime":
        """A runtime that can show the inner tensors of this file's model `q`."""
        return self

    def __call__(self, images: Tensor) -> Tensor:
        return self.inspect(images, [OUTPUT])[OUTPUT]

    def inspect(self, images: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        if images.shape[1:] != self.image_shape:
            sizes = f"{list(self.image_shape)}, not {list(images.shape[1:])}"
            raise InputError(f"The file takes images of shape {sizes}: it is another model's.")
        parts = images.detach().float().cpu().split(self.at_once or len(images))
        results = [self.run(part.contiguous().numpy(), tuple(names)) for part in parts]
        by_name = zip(names, zip(*results, strict=True), strict=True)
        return {name: torch.from_numpy(_joined(values)) for name, values in by_name}


def _joined(values: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.array(values[0]) if len(values) == 1 else np.concatenate(values)


class OnnxFile(Runtime):
    domains: ClassVar[tuple[str, ...]] = ("",)

    def __init__(self, model: onnx.ModelProto) -> None:
        # A runtime may import a module that a domain names, or read a file that a tensor names.
        if any(node.domain not in self.domains for node in model.graph.node) or any(
            map(onnx.external_data_helper.uses_external_data, model.graph.initializer)
        ):
            raise InputError("The file refers to operators or data elsewhere, as no export does.")
        self.model = model
        images, logits = (
            [size.dim_value for size in each[0].type.tensor_type.shape.dim]
            for each in (model.graph.input, model.graph.output)
        )
        super().__init__(metadata_of(model), tuple(images[1:]), logits[1])

    def tensor_names(self) -> set[str]:
        return {name for node in self.model.graph.node for name in node.output}

    def constants(self) -> dict[str, np.ndarray]:
        stored = self.model.graph.initializer
        return {each.name: onnx.numpy_helper.to_array(each) for each in stored}

    def exposing(self, names: tuple[str, ...]) -> bytes:
        """The file with the tensors `names` as its outputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        known = {each.name: each for each in self.model.graph.output}
        del model.graph.output[:]
        model.graph.output.extend(known.get(name, onnx.ValueInfoProto(name=name)) for name in names)
        return model.SerializeToString()

    def operators(self) -> Counter[str]:
        return Counter(n.op_type for n in self.model.graph.node if n.op_type not in PLUMBING)


def metadata_of(model: onnx.ModelProto) -> Metadata:
    return Metadata.read({each.key: each.value for each in model.metadata_props})
