"""From a traced graph to layers: known calls become operators, and the rest stays in float."""

import math
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from bittrue.errors import InputError
from bittrue.graph.layer import Constant, Layer
from bittrue.graph.norms import StandaloneNorm, make_norm
from bittrue.graph.operators import OPERATORS
from bittrue.graph.operators.arithmetic import GlobalPool
from bittrue.graph.operators.base import Call, Operator, Shape
from bittrue.graph.operators.foreign import Foreign, describe, is_pure
from bittrue.graph.operators.moves import Dropout, Move, Reshape, Slice
from bittrue.graph.operators.pointwise import Identity
from bittrue.graph.operators.weighted import BatchNorm, Linear, Product, Stored
from bittrue.graph.tracing import out_of_place
from bittrue.graph.weighted import Weighted

INPUT = "images"

Origins = dict[int, list[tuple[str, list[int]]]]
"""The float model's names and shapes for each tensor, by its `id`."""


def capture(program: ExportedProgram) -> tuple[list[Layer], Origins]:
    """The layers in running order."""
    builder = _Builder(program)
    specs = program.graph_signature.output_specs
    results = zip(program.graph.output_node().args[0], specs, strict=True)
    outputs = [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
    outputs = [node for node in outputs if isinstance(node, fx.Node)]
    if len(outputs) != 1:
        raise InputError(f"The model must return one tensor in eval(), not {len(outputs)}.")
    builder.build(outputs[0])
    return list(builder.layers.values()), builder.origins


def _size(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    factor, rest = size.node.expr.as_coeff_Mul()
    if rest == 1:
        return int(factor)
    if not (rest.is_Symbol and factor.is_Integer and str(rest).startswith("s")):
        raise InputError(f"The size {size} is neither fixed nor a multiple of the batch size.")
    return -int(factor)


def _shape(node: fx.Node) -> Shape:
    return tuple(_size(size) for size in node.meta["val"].shape)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)
    return found


def _arguments(node: fx.Node, target: torch._ops.OpOverload) -> dict[str, Any]:
    """A call's arguments by name, with defaults, and with sizes that are fixed as plain numbers."""
    schema = target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | dict(node.kwargs)

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, fx.Node) and not _is_tensor(value):
            size = _size(value.meta["val"]) if isinstance(value.meta["val"], torch.SymInt) else None
            if size is None:
                raise InputError("A number is computed from the values of a tensor.")
            return size if size >= 0 else {"batch": -size}
        return value

    return {each.name: plain(given.get(each.name, each.default_value)) for each in schema}


def _source(node: fx.Node) -> tuple[fx.Node, int | None]:
    """The call that made a tensor, and which of its results that is."""
    if node.target is operator.getitem:
        return node.args  # type: ignore[return-value]
    return node, None


class _LocatedError(InputError):
    """It already names the line of the model that caused it."""


class _Builder:
    def __init__(self, program: ExportedProgram) -> None:
        self.layers: dict[str, Layer] = {}
        self.made: dict[fx.Node, str] = {}
        self.norms: dict[fx.Node, Any] = {}
        self.origins: Origins = {}
        self.static: dict[fx.Node, Tensor] = {}
        """The tensors that do not depend on the images, as far as they were needed."""
        self.name_counts: Counter[str] = Counter([INPUT, "logits"])
        self.graph = program.graph

        stored: dict[str, Any] = {**program.constants, **program.state_dict}
        placeholders = self.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self.layers[INPUT] = Layer(INPUT, Identity(), (), _shape(node))
                self.made[node] = INPUT
            elif spec.target is not None:
                value = self.static[node] = stored[spec.target]
                self.origins.setdefault(id(value), []).append((spec.target, list(value.shape)))
        self.dynamic = set(self.made)
        for node in self.graph.nodes:
            if self.dynamic.intersection(node.all_input_nodes):
                self.dynamic.add(node)

    def build(self, output: fx.Node) -> None:
        needed = {output}
        for node in reversed(self.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        # In the graph's order, which keeps the recursion for constants shallow.
        for node in self.graph.nodes:
            if node in needed and node in self.dynamic and _is_tensor(node):
                self.layer_for(node)
        if self.layer_for(output) != next(reversed(self.layers)):
            self.add(output, Identity(), [self.made[output]], _shape(output))

    def layer_for(self, node: fx.Node) -> str:
        if node not in self.made:
            try:
                self.made[node] = (
                    self.constant(node) if node.op == "placeholder" else self.call(node)
                )
            except _LocatedError:
                raise
            except InputError as error:
                lines = (_source(node)[0].meta.get("stack_trace") or "").strip().splitlines()[-2:]
                where = "".join(f"\n  {line.strip()}" for line in lines)
                raise _LocatedError(f"The model cannot be captured. {error}{where}") from None
        return self.made[node]

    def unique(self, name: str) -> str:
        self.name_counts[name] += 1
        count = self.name_counts[name]
        return name if count == 1 else self.unique(f"{name}_{count}")

    def add(
        self, node: fx.Node, op: Operator, inputs: list[str], shape: Shape, kind: Any = Layer
    ) -> Any:
        layer = kind("", op, inputs, shape)
        stack = _source(node)[0].meta.get("nn_module_stack") or {"": ("", "")}
        path, module = list(stack.values())[-1]
        # A module that is one call lends its name. Other calls are named within their module.
        is_own = kind is not Layer or (module.startswith("torch.nn") and op.kind != "reshape")
        layer.name = self.unique(path if path and is_own else f"{path}.{layer.kind}".lstrip("."))
        self.layers[layer.name] = layer
        return layer

    def constant(self, node: fx.Node) -> str:
        value = self.static[node]
        origins = self.origins.get(id(value), [])
        name = self.unique(origins[0][0] if origins else node.name)
        layer = Constant(name, Stored(), (), tuple(value.shape)).hold(value)
        self.origins[id(layer.value)] = origins
        self.layers[layer.name] = layer
        return layer.name

    def value(self, node: fx.Node) -> Any:
        """Computes a tensor that does not depend on the images, such as a standardized weight."""
        if node not in self.static:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value)
            with torch.no_grad():
                self.static[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return self.static[node]

    def parameter(self, node: fx.Node | None) -> Any:
        if node is not None and not isinstance(self.value(node), nn.Parameter):
            self.static[node] = nn.Parameter(self.value(node).clone(), node.op != "placeholder")
        return node and self.static[node]

    def reshaped(self, node: fx.Node, name: str, shape: Shape) -> str:
        if self.layers[name].shape == shape:
            return name
        return self.add(node, Reshape.to(shape), [name], shape).name

    def call(self, node: fx.Node) -> str:
        source, item = _source(node)
        target = out_of_place(source.target) if hasattr(source.target, "_schema") else None  # type: ignore[arg-type]
        if target is None or target.namespace != "aten":
            raise InputError(f"{source.target} is not an ATen operator.")
        arguments = _arguments(source, target)
        tensors = _nodes_in(arguments)
        name = target.__name__.partition(".")[0]
        call = Call(name, arguments, [_shape(each) for each in tensors], _shape(node), item)
        all_float = all(each.meta["val"].dtype == torch.float32 for each in (node, *tensors))
        fixed = all(
            _is_tensor(each) or _size(each.meta["val"]) >= 0 for each in source._input_nodes
        )
        for kind in OPERATORS.values():
            offered = name in kind.captures and all_float and (fixed or kind is Reshape)
            if (
                offered
                and (op := kind.lift(call))
                and (made := self.known(node, op, call, tensors))
            ):
                return made
        if name == "batch_norm" and call["training"] and call.shape[0] < 0:
            raise InputError("A batch norm without running statistics cannot be deployed.")
        if node not in self.dynamic and not is_pure(target.__name__):
            # Such as a position embedding that is resampled: its result trains in its place.
            self.parameter(node)
            return self.constant(node)
        return self.foreign(node, target.__name__, call)

    def known(self, node: fx.Node, op: Operator, call: Call, tensors: list[fx.Node]) -> str | None:
        x, *parameters = tensors
        if isinstance(op, Product | BatchNorm):
            if x not in self.dynamic or self.dynamic.intersection(parameters):
                return None
            lift = self.weighted if isinstance(op, Product) else self.norm
            return lift(node, op, call, self.layer_for(x))
        if isinstance(op, Reshape) or (isinstance(op, Dropout) and not op.probability):
            return self.reshaped(node, self.layer_for(x), call.shape)
        shape = call.shape
        if isinstance(op, GlobalPool):
            shape = (*shape[:2], 1, 1)
        elif isinstance(op, Slice) and len(shape) < len(call.input_shapes[0]):
            shape = (*shape[: op.axis], 1, *shape[op.axis :])
        inputs = [self.layer_for(each) for each in ([x] if isinstance(op, Move) else tensors)]
        return self.reshaped(node, self.add(node, op, inputs, shape).name, call.shape)

    def weighted(self, node: fx.Node, op: Operator, call: Call, x: str) -> str | None:
        shape = call.shape
        if isinstance(op, Linear):
            if sum(size < 0 for size in shape) > 1:
                return None
            rows = math.prod(shape[:-1])
            x, shape = self.reshaped(node, x, (rows, call.input_shapes[0][-1])), (rows, shape[-1])
        layer = self.add(node, op, [x], shape, Weighted)
        layer.hold(self.parameter(call["weight"]), self.parameter(call["bias"]))
        return self.reshaped(node, layer.name, call.shape)

    def norm(self, node: fx.Node, op: Operator, call: Call, x: str) -> str | None:
        if len(call.shape) > 4:
            return None
        mean = call["running_mean"]
        if mean not in self.norms:
            # A cumulative average, `momentum=None`, is captured as 0.
            statistics = self.value(mean), self.value(call["running_var"])
            norm = make_norm(
                *statistics, len(call.shape) == 4, call["eps"], call["momentum"] or None
            )
            norm.weight, norm.bias = self.parameter(call["weight"]), self.parameter(call["bias"])
            self.norms[mean] = norm
        layer = self.add(node, op, [x], call.shape, StandaloneNorm)
        layer.attach(self.norms[mean])
        return layer.name

    def foreign(self, node: fx.Node, name: str, call: Call) -> str:
        inputs = [INPUT]

        def stored(value: Any) -> Any:
            if isinstance(value, list):
                return [stored(each) for each in value]
            if isinstance(value, fx.Node):
                inputs.append(self.layer_for(value))
                return {"input": len(inputs) - 1}
            return value if isinstance(value, dict) else describe(value)

        op = Foreign(name, {key: stored(each) for key, each in call.arguments.items()}, call.item)
        return self.add(node, op, inputs, call.shape).name
