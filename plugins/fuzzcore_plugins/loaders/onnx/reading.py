"""Reading an ONNX file, with its local functions and its external weights."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx.inliner
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

import fuzzcore
from fuzzcore_plugins.loaders.onnx.limits import Limits
from fuzzcore_plugins.loaders.onnx.sizes import subgraphs


def read_model(path: Path) -> tuple[onnx.ModelProto, Limits]:
    """Return a file's model, with its weights and without local functions, and the file's limits.

    Raises:
        InputError: If the file is damaged, or would expand beyond its limits.
    """
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.graph.node:
            raise ValueError("it holds no graph")
        if proto.functions:
            stored = len(proto.graph.node) + sum(len(each.node) for each in proto.functions)
            inlined = _Inlining(proto).size_of(proto.graph.node)
            limits = Limits(path, path.stat().st_size)
            limits.check_nodes(inlined.nodes, stored)
            limits.check_constants(inlined.bytes, "inlining its functions")
            proto = onnx.inliner.inline_local_functions(proto)
    except fuzzcore.InputError:
        raise
    except Exception as error:
        raise fuzzcore.InputError(
            f"{path} is damaged, or is no ONNX file ({error}).", "Export or download it again."
        ) from error
    try:
        return proto, _load_external_weights(proto, path)
    except fuzzcore.InputError:
        raise
    except Exception as error:
        raise fuzzcore.InputError(
            f"{path} keeps its weights in another file, which cannot be read: {error}",
            "Put that file, whole and under its own name, in the same folder.",
        ) from error


def _load_external_weights(proto: onnx.ModelProto, path: Path) -> Limits:
    """Load the weights that other files hold, and return the limits for all the files together."""
    folder = path.resolve().parent
    parts = [ExternalDataInfo(each) for each in _tensors(proto.graph) if uses_external_data(each)]
    places = [(folder / part.location).resolve() for part in parts]
    sizes = {place: place.stat().st_size for place in set(places)}
    limits = Limits(path, path.stat().st_size + sum(sizes.values()))
    # Many tensors may name the same bytes, and each would get a copy.
    lengths = (min(p.length or sizes[f], sizes[f]) for p, f in zip(parts, places, strict=True))
    limits.check_constants(sum(lengths), "reading its external weights")
    onnx.load_external_data_for_model(proto, str(folder))
    return limits


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Yield the tensors that a graph and its subgraphs store."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
        for subgraph in subgraphs(node):
            yield from _tensors(subgraph)


class _Size(NamedTuple):
    """The size of some nodes, once the functions that they call are inlined."""

    nodes: int = 0
    bytes: int = 0
    #: How often the nodes copy an attribute of the function that they belong to.
    copies: int = 0

    def plus(self, other: "_Size", times: int = 1) -> "_Size":
        return _Size(*(ours + times * theirs for ours, theirs in zip(self, other, strict=True)))


class _Inlining:
    """Computes an upper bound on what inlining makes of a model, without inlining anything."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self._sizes: dict[tuple[str, str, str], _Size] = {}

    def size_of(self, nodes: Iterable[onnx.NodeProto]) -> _Size:
        """Return the size of some nodes. A function that calls itself raises `RecursionError`."""
        total = _Size()
        for node in nodes:
            key, attributes = (node.domain, node.op_type, node.overload), self._attributes(node)
            if key not in self._functions:
                total = total.plus(_Size(1, node.ByteSize())).plus(attributes)
                continue
            if key not in self._sizes:
                self._sizes[key] = self.size_of(self._functions[key].node)
            body = self._sizes[key]
            defaults = onnx.NodeProto(attribute=self._functions[key].attribute_proto)
            # Each copy is of one attribute, so it counts as the largest that this call passes.
            passed = [onnx.NodeProto(attribute=[a]) for a in (*node.attribute, *defaults.attribute)]
            sizes = [self._attributes(each).plus(_Size(0, each.ByteSize())) for each in passed]
            largest = _Size(*map(max, zip(_Size(), *sizes, _Size(), strict=True)))
            total = total.plus(_Size(body.nodes, body.bytes)).plus(largest, body.copies)
        return total

    def _attributes(self, node: onnx.NodeProto) -> _Size:
        """Return the size of a node's subgraphs, and count the attributes that it copies."""
        total = _Size(copies=sum(1 for each in node.attribute if each.ref_attr_name))
        for subgraph in subgraphs(node):
            total = total.plus(self.size_of(subgraph.node))
        return total
