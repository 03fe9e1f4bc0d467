"""Finding the size of each tensor in a graph before it is computed, to hold a file to its limits.

The nodes are visited in order, and onnx infers the shape of each result. Where a shape depends on
values, onnxruntime computes just those, from nodes whose sizes have passed the check already.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuzzcore_plugins.loaders.batches import random_inputs
from fuzzcore_plugins.loaders.onnx.inputs import Input
from fuzzcore_plugins.loaders.onnx.limits import Limits
from fuzzcore_plugins.loaders.onnx.sessions import KNOWN_IR_VERSION, open_session, opset_of
from fuzzcore_plugins.loaders.onnx.work import work_of

#: The most values in a tensor that sets the size of another one, such as a list of pads.
_MOST_SETTINGS = 128
#: A loop whose tensors grow is followed for this many rounds, and then taken to go on alike.
_MOST_ROUNDS = 64
#: Small inputs come in large batches. So a free batch counts as this many rows, or this many bytes.
_MOST_ROWS, _BATCH_BYTES = 16, 2**19
#: What a string takes besides its characters.
_BYTES_PER_STRING = 32


def check_sizes(proto: onnx.ModelProto, source: Input, limits: Limits) -> None:
    """Raise `InputError` if a model's constants, or its tensors for a batch, exceed the limits."""
    inputs = {name: _Value(is_constant=False, varies=True) for name in source.types}
    input_bytes, rows = 0, 1
    if source.shape:
        shape = (source.batch or 1, *source.trial_shape)
        input_bytes = math.prod(shape) * max(4, source.dtype.itemsize)
        limits.check_input(input_bytes)
        if not source.batch:
            rows = max(1, min(_MOST_ROWS, _BATCH_BYTES // input_bytes))
        for name, array in source.feed(random_inputs(shape[0], shape[1:]).numpy()).items():
            inputs[name].set(array)
    _Walk(proto, limits, input_bytes * rows, rows).visit(proto.graph, inputs)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs in a node's attributes, such as the branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


@dataclass(eq=False)
class _Value:
    """What is known of one of a graph's values."""

    type: onnx.TypeProto = field(default_factory=onnx.TypeProto)
    #: Whether it depends on stored tensors alone.
    is_constant: bool = True
    #: Whether it depends on the input's values. If not, a runtime computes it once, and keeps it.
    varies: bool = False
    #: An array, a list of arrays or a stored tensor. It is None until it is needed.
    data: Any = None
    #: The step that can compute `data`. It is None if there is none, or if it has failed.
    step: "_Step | None" = None
    #: If it holds strings, the greatest length that one can have.
    longest_string: int = 0

    def set(self, data: Any) -> None:
        self.data = data
        if isinstance(data, np.ndarray):
            kind = helper.np_dtype_to_tensor_dtype(data.dtype)
            self.type = helper.make_tensor_type_proto(kind, data.shape)

    @property
    def shape(self) -> list[int] | None:
        """The shape, if this is a tensor and all of its sizes are known."""
        tensor = self.type.tensor_type
        if tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim):
            return [d.dim_value for d in tensor.shape.dim]
        return None

    @property
    def is_small(self) -> bool:
        return (shape := self.shape) is not None and math.prod(shape) <= _MOST_SETTINGS

    @property
    def bytes(self) -> int:
        """The memory that the value takes, with 1 for each size that is not known."""
        if isinstance(self.data, list):
            return sum(getattr(each, "nbytes", 0) for each in self.data)
        tensor, each = self.type.tensor_type, _BYTES_PER_STRING + self.longest_string
        if tensor.elem_type != onnx.TensorProto.STRING:
            with suppress(KeyError):
                each = helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
        # A window that is larger than its input gives a negative size.
        sizes = (max(0, d.dim_value) for d in tensor.shape.dim if d.HasField("dim_value"))
        return int(each * math.prod(sizes))

    def array(self) -> Any:
        is_stored = isinstance(self.data, onnx.TensorProto)
        return numpy_helper.to_array(self.data) if is_stored else self.data

    def tensor(self, name: str) -> onnx.TensorProto:
        return numpy_helper.from_array(self.array(), name)


@dataclass(eq=False)
class _Step:
    """A node with its values by name. `inputs` include those that its subgraphs read."""

    node: onnx.NodeProto
    inputs: dict[str, _Value]
    outputs: dict[str, _Value]
    order: int


class _Walk:
    """Visits a model's nodes, and counts the bytes of the tensors that exist at each."""

    def __init__(self, proto: onnx.ModelProto, limits: Limits, input_bytes: int, rows: int) -> None:
        """A tensor that depends on the input counts `rows` times."""
        self._rows = rows
        self._opsets, self._limits, self._input_bytes = proto.opset_import, limits, input_bytes
        self._versions = {each.domain: each.version for each in self._opsets}
        self._versions[""] = opset_of(proto)
        self._constant_bytes = self._bytes = 0
        self._orders = count()

    def visit(self, graph: onnx.GraphProto, given: dict[str, _Value]) -> list[_Value]:
        """Check a graph, and return its outputs. `given` has its inputs, and its outer values."""
        values = dict(given)
        for name, value in _stored_values(graph):
            values[name] = value
            self._count(value, value.bytes, f"its tensor '{name}'")
        reads = [_names_read(node) for node in graph.node]
        last_use = {name: place for place, names in enumerate(reads) for name in names}
        results = {output.name for output in graph.output}
        held: dict[str, int] = {}
        for place, node in enumerate(graph.node):
            inputs = {name: values.get(name, _Value()) for name in reads[place]}
            is_constant = all(value.is_constant for value in inputs.values())
            varies = node.op_type not in ("Shape", "Size") and any(
                v.varies for v in inputs.values()
            )
            outputs = {name: _Value(is_constant=is_constant, varies=varies) for name in node.output}
            step = _Step(node, inputs, outputs, next(self._orders))
            is_used = any(name in last_use for name in outputs)
            self._find_shapes(step, is_used)
            self._check_work(step)
            for name, value in outputs.items():
                size = value.bytes * (self._rows if varies else 1)
                self._count(value, size, _describe(node))
                if varies:
                    held[name] = size
            values |= outputs
            for name in (*inputs, *outputs):
                if last_use.get(name, place) == place and name not in results:
                    self._bytes -= held.pop(name, 0)
        self._bytes -= sum(held.values())
        return [values.get(output.name, _Value()) for output in graph.output]

    def _count(self, value: _Value, size: int, step: str) -> None:
        self._check(value, size, step)
        self._bytes += size
        if value.is_constant:
            self._constant_bytes += size

    def _check(self, value: _Value, size: int, step: str) -> None:
        """Raise unless there is room for `size` more bytes in a value."""
        if value.is_constant:
            self._limits.check_constants(self._constant_bytes + size, step)
        self._limits.check_memory(self._bytes + size, self._input_bytes, step)

    def _check_work(self, step: _Step) -> None:
        """Raise if a step takes too many operations, or too much memory on its way."""
        inputs = [step.inputs[name].shape for name in step.node.input if name]
        known = [shape for shape in inputs if shape is not None]
        result = next((value.shape for value in step.outputs.values()), None)
        if result is not None and known and len(known) == len(inputs):
            work = work_of(step.node, known, result)
            self._check(_Value(is_constant=False), 4 * work.values, _describe(step.node))
            self._limits.check_work(work.operations, self._input_bytes, _describe(step.node))

    def _find_shapes(self, step: _Step, is_used: bool) -> None:
        """Give a step's outputs their shapes, by the cheapest means that tells them."""
        node, inputs, outputs = step.node, list(step.inputs.values()), step.outputs.values()

        def is_done() -> bool:
            return all(value.shape is not None for name, value in step.outputs.items() if name)

        for value in outputs:
            value.step, value.longest_string = step, _longest_string(step)
        if node.op_type in ("Shape", "Size") and inputs and inputs[0].shape is not None:
            settings = {attribute.name: attribute.i for attribute in node.attribute}
            sizes = np.array(inputs[0].shape[settings.get("start") : settings.get("end")], np.int64)
            for value in outputs:
                value.set(sizes if node.op_type == "Shape" else np.array(sizes.prod()))
            return
        if any(subgraphs(node)):
            self._visit_subgraphs(step)
        else:
            self._infer(step)
            if not is_done():
                for value in inputs:
                    if value.is_small:
                        self._compute(value)
                self._infer(step)
        if is_done() or not all(value.type.WhichOneof("value") for value in inputs):
            return
        # onnxruntime infers the shapes of its own operators. Others depend on the data.
        self._infer_in_runtime(step)
        for value in outputs:
            size = value.bytes
            if node.op_type == "NonZero" and not value.varies:  # It may list every place.
                size *= math.prod(inputs[0].shape or ())
            self._check(value, size, _describe(node))
        if is_used and not is_done():
            self._compute(next(iter(outputs)))

    def _infer(self, step: _Step) -> None:
        node = step.node
        domain = "" if node.domain == "ai.onnx" else node.domain
        if node.op_type == "Constant":
            for attribute, value in zip(node.attribute, step.outputs.values(), strict=False):
                value.data = attribute.t if attribute.name == "value" else None
        with suppress(Exception):  # The operator is unknown, or does not take these inputs.
            known = {n: v for n, v in step.inputs.items() if v.data is not None and v.is_small}
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._versions[domain], domain),
                node,
                {name: value.type for name, value in step.inputs.items()},
                {name: value.tensor(name) for name, value in known.items()},
                opset_imports=list(self._opsets),
            )
            for name, kind in types.items():
                step.outputs[name].type = kind

    def _infer_in_runtime(self, step: _Step) -> None:
        with suppress(Exception):  # onnxruntime does not take the node, so it will never run it.
            known = {n: v for n, v in step.inputs.items() if v.data is not None and v.is_small}
            others = {name: value for name, value in step.inputs.items() if name not in known}
            weights = [value.tensor(name) for name, value in known.items()]
            session = self._session(step.node, others, filter(None, step.outputs), weights)
            for output in session.get_outputs():
                value, kind = step.outputs[output.name], output.type.removeprefix("tensor(")[:-1]
                # onnxruntime gives an empty shape for a scalar, and also for an unknown rank.
                if value.shape is None and output.shape and output.type.startswith("tensor("):
                    sizes = [size if isinstance(size, int) else None for size in output.shape]
                    number = onnx.TensorProto.DataType.Value(kind.upper())
                    value.type = helper.make_tensor_type_proto(number, sizes)

    def _compute(self, wanted: _Value) -> None:
        """Compute the data of a value, and of the other outputs of its step, if possible."""
        steps, waiting, uses = set[_Step](), [wanted], Counter[_Value]()
        while waiting:
            value = waiting.pop()
            if value.data is None and value.step is None:
                wanted.step = None
                return
            if value.data is None and value.step and value.step not in steps:
                steps.add(value.step)
                waiting += value.step.inputs.values()
                uses.update(value.step.inputs.values())
        for step in sorted(steps, key=lambda step: step.order):
            try:
                self._run(step)
            except Exception:  # The node does not run on this input.
                for value in (wanted, *step.outputs.values()):
                    value.step = None
                return
            uses.subtract(step.inputs.values())
            for value in step.inputs.values():
                if value.step in steps and not uses[value] and not value.is_small:
                    value.data = None  # The limit holds only for the tensors that exist at once.

    def _run(self, step: _Step) -> None:
        names = [name for name in step.outputs if name]
        feed = {name: value.array() for name, value in step.inputs.items()}
        results = self._session(step.node, step.inputs, names, []).run(None, feed)
        for name, result in zip(names, results, strict=True):
            step.outputs[name].set(result)

    def _session(
        self,
        node: onnx.NodeProto,
        inputs: dict[str, _Value],
        outputs: Iterable[str],
        weights: Sequence[onnx.TensorProto],
    ) -> Any:
        """Open one node in onnxruntime, without the optimisations that would compute it at once."""
        sources = [helper.make_value_info(name, value.type) for name, value in inputs.items()]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph([node], "part", sources, results, weights)
        model = helper.make_model(graph, opset_imports=self._opsets, ir_version=KNOWN_IR_VERSION)
        return open_session(model.SerializeToString(), threads=1, optimise=False)

    def _visit_subgraphs(self, step: _Step) -> None:
        """Check the graphs inside a node, and give its outputs the shapes that those show."""
        if step.node.op_type == "Loop":
            self._visit_loop(step, next(subgraphs(step.node)))
            return
        branches = []
        for graph in subgraphs(step.node):
            inputs = {each.name: _Value(each.type, False, True) for each in graph.input}
            branches.append(self.visit(graph, step.inputs | inputs))
        if step.node.op_type == "If":
            for value, *results in zip(step.outputs.values(), *branches, strict=False):
                if all(result.type == results[0].type for result in results):
                    value.type = results[0].type

    def _visit_loop(self, step: _Step, body: onnx.GraphProto) -> None:
        """Follow a loop while its tensors grow, and check what all of its rounds add up to."""
        given = [step.inputs.get(name) for name in (*step.node.input, "", "")]
        trips, condition = map(self._number, given[:2])
        state = [given[1] or _known(True), *filter(None, given[2:])]
        rounds = growth = stacked = 0
        while rounds < min(_MOST_ROUNDS, math.inf if trips is None else trips) and condition != 0:
            before = self._constant_bytes, self._bytes
            inputs = zip(body.input, [_known(rounds), *state], strict=False)
            results = self.visit(body, step.inputs | {each.name: value for each, value in inputs})
            self._constant_bytes, self._bytes = before  # Each round reuses the memory of the last.
            previous, state, rounds = state, results[: len(state)], rounds + 1
            growth = sum(value.bytes for value in state) - sum(value.bytes for value in previous)
            stacked = sum(value.bytes for value in results[len(state) :])
            if growth <= 0:
                break
            condition = self._number(state[0]) if given[1] else None
        # A loop that computes its condition may stop long before its greatest number of rounds.
        is_counted = not given[1] or _passes_condition_on(body)
        if trips is not None and is_counted and condition != 0:
            size = trips * stacked + (trips - rounds) * max(0, growth)
            self._check(_Value(is_constant=False), size, _describe(step.node))

    def _number(self, value: _Value | None) -> int | None:
        """Return a value that is a single number, or None if it is absent or cannot be computed."""
        if value is None or not value.is_small:
            return None
        self._compute(value)
        with suppress(Exception):
            return int(value.array().item())
        return None


def _longest_string(step: _Step) -> int:
    """Return the greatest length of a string that a step can make of its inputs and attributes."""
    lengths = [step.inputs[name].longest_string for name in step.node.input if name]
    for each in step.node.attribute:
        lengths += map(len, (each.s, *each.strings, *each.t.string_data))
    return sum(lengths) if step.node.op_type == "StringConcat" else max(lengths, default=0)


def _known(number: int) -> _Value:
    value = _Value()
    value.set(np.array(number))
    return value


def _passes_condition_on(body: onnx.GraphProto) -> bool:
    """Return whether a loop's body leaves its condition as it was, or sets it to a constant."""
    unchanged = {each.name for each in (*body.input[1:2], *body.initializer)}
    for node in body.node:
        if node.op_type in ("Cast", "Constant", "Identity") and unchanged.issuperset(node.input):
            unchanged.update(node.output)
    return any(output.name in unchanged for output in body.output[:1])


def _stored_values(graph: onnx.GraphProto) -> Iterator[tuple[str, _Value]]:
    """Yield a graph's weights by name, with the shapes that they declare."""
    for tensor in graph.initializer:
        kind = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        longest = max(map(len, tensor.string_data), default=0)
        yield tensor.name, _Value(kind, data=tensor, longest_string=longest)
    for sparse in graph.sparse_initializer:
        kind = helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
        yield sparse.values.name, _Value(kind)


def _names_read(node: onnx.NodeProto) -> list[str]:
    """Return the names of a node's inputs, and of the outer values that its subgraphs read."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {each.name for each in graph.input} | dict(_stored_values(graph)).keys()
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _names_read(inner)]
        names += [name for name in (*read, *(o.name for o in graph.output)) if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def _describe(node: onnx.NodeProto) -> str:
    return f"its {node.op_type} node '{node.name or ''.join(node.output[:1])}'"
