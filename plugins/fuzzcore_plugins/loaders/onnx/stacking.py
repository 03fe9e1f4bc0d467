"""Running any converted graph on any number of rows, though its file fixes the batch size.

The rows are split into groups of the file's own batch size. Every value that depends on the input
gets one more axis in front, which holds the groups. Each operator still computes for each group
what the file says, so nothing has to be guessed:

- A layer gets the groups joined along the first axis, as a batch, where hooks can read them.
- An operator that moves or reduces values is mapped over the groups with `torch.vmap`.
- Shapes are those of one group, so all that is computed from them stays as the file has it.
- Any other operator runs on one group at a time.
"""

from collections.abc import Callable, Collection
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn

from fuzzcore_plugins.loaders.batches import are_close

#: These operators treat each index of their first axis alone.
_BY_SAMPLE = {
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "LRN"),
    *("GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization"),
    *("MaxPool", "SpaceToDepth"),
}
#: These operators treat each value alone, and broadcast their inputs.
_BY_VALUE = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Celu", "Clip", "Cos", "Div", "Dropout", "Elu", "Equal"),
    *("Erf", "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish"),
    *("Identity", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mish", "Mod"),
    *("Mul", "Neg", "Not", "Or", "PRelu", "Pow", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid"),
    *("Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh", "Where"),
}
#: These operators call no activation and no softmax, whose hooks cannot look inside `torch.vmap`.
_MAPPED = {
    *("ArgMax", "Concat", "CumSum", "Einsum", "Expand", "Flatten", "Gather", "Gemm", "MatMul"),
    *("LayerNormalization", "Pad", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
    *("Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
#: `verify` traces one or two rows, and cannot follow `torch.vmap`. A loop over so few is as fast.
_MOST_LOOPED = 2


def stack_groups(
    module: fx.GraphModule, batch: int, has_batch_axis: bool, example: Tensor | None
) -> None:
    """Rewrite a module that takes `batch` rows, so that it takes any number of them.

    Args:
        module: A module from `GraphBuilder`, built without a fixed batch.
        batch: The file's batch size.
        has_batch_axis: If False, the module takes one row without that axis.
        example: A `[1, ...]` row that the module takes, if one is known. With a `batch` above 1,
            it shows which layers can skip the rows that fill the last group.
    """
    in_row_order: Collection[fx.Node] = ()
    if batch > 1 and example is not None:
        in_row_order = _RowOrder(module, batch).find(example)
    graph = module.graph
    source, *nodes, output = graph.nodes
    with graph.inserting_before(source.next):
        groups = graph.call_function(_split, (source, batch, has_batch_axis))
    source.replace_all_uses_with(groups, lambda user: user is not groups)
    stacked = {groups}
    for node in nodes:
        flags = tuple(isinstance(each, fx.Node) and each in stacked for each in node.args)
        if not any(flags):
            continue
        if node.op != "call_module":  # It casts the input, or takes one of several outputs.
            stacked.add(node)
            continue
        layer, operator = module.get_submodule(str(node.target)), node.meta["operator"]
        has_many_outputs = any(user.target is getitem for user in node.users)
        rule = _rule(operator, layer, flags, has_many_outputs)
        # The input tells a layer how many of the rows are real.
        rows = source if node.args[0] in in_row_order and sum(flags) == 1 else None
        with graph.inserting_before(node):
            node.args = (graph.get_attr(str(node.target)), node.args, flags)
        node.kwargs = {"rows": rows, "batch": batch} if rule in (_joined, _broadcast) else {}
        node.op, node.target = "call_function", rule
        if rule is not _first_group:
            stacked.add(node)
    with graph.inserting_before(output):
        output.args = fx.map_arg(
            output.args,
            lambda each: graph.call_function(_to_rows, (each, each in stacked, source, batch)),
        )
    module.recompile()


def _rule(
    operator: str, layer: nn.Module, flags: tuple[bool, ...], has_many_outputs: bool
) -> Callable[..., Any]:
    """Return the function that runs a layer. `flags` say which of its inputs hold groups."""
    if operator in ("Shape", "Size") or (operator == "CastLike" and not flags[0]):
        return _first_group
    if operator in _BY_VALUE:
        return _broadcast
    if flags == (True,) and not has_many_outputs:
        # A norm that has a `forward` of its own may work on other axes than the last.
        is_plain = "forward" not in vars(layer)
        if operator in _BY_SAMPLE or (isinstance(layer, nn.Linear | nn.LayerNorm) and is_plain):
            return _joined
        if isinstance(layer, nn.Softmax | nn.LogSoftmax) and layer.dim is not None:
            if layer.dim >= 0:
                layer.dim += 1
            return _directly
    return _mapped if operator in _MAPPED else _looped


class _RowOrder(fx.Interpreter):
    """Finds the values whose first axis holds the rows of a batch, one after the other."""

    def __init__(self, module: fx.GraphModule, batch: int) -> None:
        super().__init__(module)
        self._batch, self._found = batch, set[fx.Node]()

    @torch.no_grad()
    def find(self, example: Tensor) -> set[fx.Node]:
        """Run copies of one row. Such a value then consists of equal parts, one for each row."""
        self.run(torch.cat([example] * self._batch))
        return self._found

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if isinstance(value, Tensor) and value.ndim and value.numel():
            parts = value.chunk(self._batch)
            if len(value) % self._batch == 0 and all(are_close(p, parts[0]) for p in parts[1:]):
                self._found.add(n)
        return value


def _split(x: Tensor, batch: int, has_batch_axis: bool) -> Tensor:
    """Return `[rows, ...]` as `[groups, batch, ...]`. Copies of rows fill the last group."""
    if not has_batch_axis:
        return x
    if missing := -len(x) % batch:
        x = x[torch.arange(len(x) + missing, device=x.device) % len(x)]
    return torch.unflatten(x, 0, (-1, batch))


def _to_rows(value: Tensor, is_stacked: bool, rows: Tensor, batch: int) -> Tensor:
    """Return an output as `[rows, ...]`, in the shape that `Runtime` gives it."""
    if not is_stacked:
        value = value.expand(-(len(rows) // -batch), *value.shape)
    if value.shape[1:2] == (batch,):
        value = value.flatten(0, 1)
    elif value.ndim > 1:
        value = value.reshape(value.shape[0] * batch, -1)
    return value if batch == 1 else value[: len(rows)]


def _first_group(layer: nn.Module, inputs: tuple[Any, ...], flags: tuple[bool, ...]) -> Any:
    """Run an operator that reads only the shape or the type of its stacked inputs."""
    return layer(*(x[0] if is_stacked else x for x, is_stacked in zip(inputs, flags, strict=True)))


def _directly(layer: nn.Module, inputs: tuple[Any, ...], flags: tuple[bool, ...]) -> Any:
    return layer(*inputs)


def _joined(
    layer: nn.Module,
    inputs: tuple[Any, ...],
    flags: tuple[bool, ...],
    rows: Tensor | None,
    batch: int,
) -> Any:
    """Run a layer on all groups as one batch. With `rows`, leave out those that fill a group."""
    first = inputs[flags.index(True)]
    if first.ndim <= 1 + len(getattr(layer, "normalized_shape", [0])):
        return layer(*inputs)  # One group has no axis besides those that the layer works on.
    joined = [x.flatten(0, 1) if flag else x for x, flag in zip(inputs, flags, strict=True)]
    if rows is None or len(rows) % batch == 0:
        return layer(*joined).unflatten(0, (-1, first.shape[1]))
    real = len(rows) * first.shape[1] // batch
    result = layer(joined[0][:real], *joined[1:])
    filling = result.new_zeros(len(joined[0]) - real, *result.shape[1:])
    return torch.cat([result, filling]).unflatten(0, (-1, first.shape[1]))


def _broadcast(
    layer: nn.Module,
    inputs: tuple[Any, ...],
    flags: tuple[bool, ...],
    rows: Tensor | None,
    batch: int,
) -> Any:
    """Run an operator that treats each value alone."""
    pairs = list(zip(inputs, flags, strict=True))
    rank = max(x.ndim - 1 if is_stacked else x.ndim for x, is_stacked in pairs)
    aligned, lengths = [], set()
    for x, is_stacked in pairs:
        if is_stacked:
            while x.ndim <= rank:
                x, rows = x.unsqueeze(1), None
            lengths.add(x.shape[1:2])
        elif rank and x.ndim == rank and len(x) > 1:
            lengths.add(None)
        aligned.append(x)
    if len(lengths) > 1:  # The inputs broadcast along the axis on which groups would be joined.
        return layer(*aligned)
    return _joined(layer, tuple(aligned), flags, rows, batch)


def _mapped(layer: nn.Module, inputs: tuple[Any, ...], flags: tuple[bool, ...]) -> Any:
    """Run an operator on all groups at once. Its hooks are skipped."""
    # torch's exporter, which `harden` uses, cannot follow `torch.vmap` either.
    if len(inputs[flags.index(True)]) > _MOST_LOOPED and not torch.onnx.is_in_onnx_export():
        try:
            return torch.vmap(layer.forward, tuple(0 if flag else None for flag in flags))(*inputs)
        except RuntimeError:  # It reads a size or an index from values that differ between groups.
            pass
    return _looped(layer.forward, inputs, flags)


def _looped(layer: Callable[..., Any], inputs: tuple[Any, ...], flags: tuple[bool, ...]) -> Any:
    """Run an operator on one group after the other."""
    count = len(inputs[flags.index(True)])
    columns = [x.unbind() if flag else [x] * count for x, flag in zip(inputs, flags, strict=True)]
    results = [layer(*group) for group in zip(*columns, strict=True)]
    if isinstance(results[0], tuple):
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True))
    return torch.stack(results)
