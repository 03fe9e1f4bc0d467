"""Converting a graph to a module that takes any number of rows of floats.

The graph as it is, with the batch axis of each Reshape guessed, is the fastest, and `harden` can
export it. Where a trial on a few rows shows that it goes wrong, `stacking` takes over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, fx

from fuzzcore_plugins.loaders.batches import are_close, random_inputs, tensors_in
from fuzzcore_plugins.loaders.onnx.graph import GraphBuilder
from fuzzcore_plugins.loaders.onnx.inputs import Input
from fuzzcore_plugins.loaders.onnx.node import Unsupported
from fuzzcore_plugins.loaders.onnx.stacking import stack_groups

#: What torch raises for a graph or an input that it cannot run.
TORCH_ERRORS = (RuntimeError, LookupError, TypeError, ValueError)
#: These operators only move the values of their first input, so its type makes no difference.
_MOVE_VALUES = (
    *("Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"),
    "Unsqueeze",
)
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


class Conversion(NamedTuple):
    """A graph as a module that takes any number of rows."""

    module: fx.GraphModule
    #: Whether a row is known to depend on no other. No converted operator is random or has state.
    repeatable: bool
    #: The batch size at which the file gives the same outputs, or None for any size.
    batch: int | None


@torch.no_grad()
def build_module(graph: onnx.GraphProto, opset: int, source: Input) -> Conversion:
    """Convert a graph. If its batch size is free and its rows affect each other, each runs alone.

    Raises:
        Unsupported: If the graph cannot be converted faithfully.
        Exception: One of `TORCH_ERRORS`, if torch cannot build or run the graph.
    """
    batch, is_sized = source.batch or 1, bool(source.shape) and all(source.shape)
    # The guess for a Reshape compares each input's shape with the first, so it needs fixed sizes.
    guessed_batch = source.batch if is_sized and source.has_batch_axis else None
    module = _build(graph, opset, source, guessed_batch)
    if not source.shape:
        return Conversion(module, False, source.batch)
    inputs = _trial_inputs(graph, source, 2 * batch)
    try:
        first = module(inputs[:batch].clone() if source.has_batch_axis else inputs[0].clone())
    except TORCH_ERRORS:
        if is_sized:
            raise
        # The file may still take the seeds' size, and stacking needs no trial.
        if source.batch:
            stack_groups(module, batch, source.has_batch_axis, None)
        return Conversion(module, source.batch == 1, source.batch)
    if source.has_batch_axis:
        if not all(output.shape[:1] == (batch,) for output in tensors_in(first)):
            _give_outputs_rows(module, first, source.batch if is_sized else None)
        if _keeps_rows_apart(module, inputs, batch, first):
            return Conversion(module, True, source.batch)
        del module  # The weights would be held twice.
        module = _build(graph, opset, source, None)
    stack_groups(module, batch, source.has_batch_axis, inputs[:1])
    if batch > 1 and not _keeps_rows_apart(module, inputs, batch, first):
        raise Unsupported(f"the rows of its batch of {batch} affect each other")
    return Conversion(module, True, batch)


def _build(
    graph: onnx.GraphProto, opset: int, source: Input, fixed_batch: int | None
) -> fx.GraphModule:
    """Convert the graph, and let it cast a batch of floats to the type that the file takes."""
    (name,), outputs = source.types, [output.name for output in graph.output]
    module = GraphBuilder(graph, opset, fixed_batch).build(name, outputs)
    dtype = torch.from_numpy(np.empty(0, source.dtype)).dtype
    # fuzzcore gives a module the type of its first parameter, which may not be that of the input.
    has_doubles = any(parameter.dtype == torch.float64 for parameter in module.parameters())
    if (dtype == torch.float32 and not has_doubles) or _becomes_float(graph, source):
        return module
    if dtype == torch.float64:
        # This buffer's type tells fuzzcore that the module computes in float64.
        marker = torch.empty(0, dtype=dtype, device="cpu")
        module.register_buffer("_precision", marker, persistent=False)
    x = next(iter(module.graph.nodes))
    with module.graph.inserting_after(x):
        cast = module.graph.call_method("to", (x, dtype))
    x.replace_all_uses_with(cast, lambda user: user is not cast)
    module.recompile()
    return module


def _becomes_float(graph: onnx.GraphProto, source: Input) -> bool:
    """Return whether an input of whole numbers is cast to floats before anything is computed.

    It can then be floats from the start, which keeps its gradient.
    """
    if not source.integer_range:
        return False
    whole = set(source.types)
    for node in graph.node:
        if whole.intersection(node.input[1:]):
            return False
        if not whole.intersection(node.input[:1]) or node.op_type == "Shape":
            continue
        if node.op_type in _MOVE_VALUES:
            whole.update(node.output)
        elif node.op_type != "Cast" or onnx.helper.get_node_attr_value(node, "to") not in _FLOATS:
            return False
    return whole.isdisjoint(output.name for output in graph.output)


def _trial_inputs(graph: onnx.GraphProto, source: Input, rows: int) -> Tensor:
    """Return random rows that the file should take."""
    inputs = random_inputs(rows, source.trial_shape)
    if not source.integer_range:
        return inputs
    # Whole numbers that stay whole may be indices, and any table has the rows 0 and 1.
    most = min(255, source.integer_range[1]) if _becomes_float(graph, source) else 1
    return (inputs * most).round()


def _give_outputs_rows(module: fx.GraphModule, first: Any, batch: int | None) -> None:
    """Let each output have the shape `[rows, ...]` that `Runtime` gives it.

    `first` is the output for a fixed `batch`. If that is None, the shapes are read in each call.
    """
    graph, examples = module.graph, iter(tensors_in(first))
    x, *_, output = graph.nodes

    def with_rows(node: fx.Node) -> fx.Node:
        example = next(examples)
        if batch is None:
            return graph.call_function(_by_row, (node, x))
        shape = _by_row(example, torch.empty(batch, 0)).shape[1:]
        return graph.call_method("reshape", (node, -1, *shape))

    with graph.inserting_before(output):
        output.args = fx.map_arg(output.args, with_rows)
    module.recompile()


def _by_row(output: Tensor, inputs: Tensor) -> Tensor:
    """Return an output with a row for each row of `inputs`, if it can have that shape."""
    rows = inputs.shape[0]
    if output.shape[:1] == (rows,) or output.numel() % rows:
        return output
    return output.reshape(rows, -1) if output.ndim else output.reshape(rows)


def _keeps_rows_apart(
    module: Callable[[Tensor], Any], inputs: Tensor, batch: int, first: Any
) -> bool:
    """Return whether each row of `inputs` gets the same outputs in batches of other sizes.

    `inputs` has `2 * batch` rows, and `first` is the file's output for the first `batch` of them.
    """

    def run(rows: Tensor) -> list[Tensor]:
        return tensors_in(module(rows.clone()))

    try:
        halves = [_by_row(each, inputs[:batch]) for each in tensors_in(first)], run(inputs[batch:])
        expected = [torch.cat(pair) for pair in zip(*halves, strict=True)]
        for count in (2 * batch, 1):
            if not all(map(are_close, run(inputs[:count]), (each[:count] for each in expected))):
                return False
    except (*TORCH_ERRORS, Unsupported):
        return False
    # Random rows may get nearly the same outputs, which would hide a mix-up. NaN shows it anyway.
    # It is put at both ends, since rows that are taken for a sequence affect only later ones.
    blank = torch.full_like(inputs[:1], torch.nan)
    try:
        spoilt = run(torch.cat([blank, inputs[:batch], blank]))
    except TORCH_ERRORS:  # NaN is no index.
        return True
    return all(map(are_close, (each[1:-1] for each in spoilt), halves[0]))
