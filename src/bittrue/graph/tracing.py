"""From a user's module to a graph of ATen calls that change nothing in place."""

import copy
import io
import traceback
import warnings
from contextlib import redirect_stderr
from pathlib import Path

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from bittrue.errors import InputError


def trace(model: nn.Module, example: Tensor) -> ExportedProgram:
    """Captures a copy of `model` in evaluation mode, because that is the graph that ships."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = copy.deepcopy(model).cpu().float().eval()
    # A batch of one would be taken for a constant.
    images = example[:1].detach().cpu().float().repeat(2, *[1] * (example.ndim - 1))
    try:
        # On failure, torch prints the whole partial graph.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            dynamic = ({0: torch.export.Dim.DYNAMIC},)
            program = torch.export.export(model, (images,), dynamic_shapes=dynamic, strict=False)
            if _needs_functionalizing(program.graph):
                _switch_dropout_on(program.graph)
                program.graph_module.recompile()
                return program.run_decompositions({})
            return program
    except Exception as error:
        raise InputError(_explain(error)) from error


def _explain(error: Exception) -> str:
    torch_folder = Path(torch.__file__).parent
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)[1:]
        if not Path(frame.filename).is_relative_to(torch_folder)
    ]
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    if "data-dependent" in cause:
        cause = "its control flow or shapes depend on the values of a tensor."
    elif "specializ" in str(error):
        cause = "it only works for one batch size."
    where = "".join(f'\n  File "{f.filename}", line {f.lineno}\n    {f.line}' for f in frames[-1:])
    return f"The model cannot be captured: {cause}{where}"


def out_of_place(target: torch._ops.OpOverload) -> torch._ops.OpOverload | None:
    """`aten.relu.default` for `aten.relu_.default`."""
    if not target._schema.is_mutable:
        return target
    name, _, overload = target.__name__.partition(".")
    twin = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
    return None if twin is None or twin._schema.is_mutable else twin


def _needs_functionalizing(graph: fx.Graph) -> bool:
    """Whether an in-place call is seen through another view of the same memory.

    Otherwise its out-of-place twin can simply take its place, which saves seconds.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    last_read: dict[int, int] = {}
    for node, index in position.items():
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return True
        value = node.meta.get("val")
        if not isinstance(value, Tensor):
            continue
        memory = value.untyped_storage()._cdata
        mutates = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        if mutates and (last_read.get(memory, 0) > index or out_of_place(node.target) is None):
            return True
        reads = [position[user] for user in node.users]
        last_read[memory] = max([last_read.get(memory, 0), *reads])
    return False


def _switch_dropout_on(graph: fx.Graph) -> None:
    """Functionalizing would erase dropout that is off, and its probability with it."""
    for node in graph.nodes:
        if node.target in (torch.ops.aten.dropout.default, torch.ops.aten.dropout_.default):
            node.target = torch.ops.aten.dropout.default
            node.update_arg(2, True)
