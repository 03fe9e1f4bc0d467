"""Building a `torch.fx` module from an ONNX graph. Its layers are named after the nodes."""

import copy
import keyword
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import permutations
from operator import getitem
from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn

from fuzzcore_plugins.loaders.onnx.arithmetic import whole_numbers_on_cpu
from fuzzcore_plugins.loaders.onnx.layers import ChannelNorm, mark_folded
from fuzzcore_plugins.loaders.onnx.node import Node, Unsupported, to_tensor
from fuzzcore_plugins.loaders.onnx.operators import OPERATORS

#: These operators return a new tensor that no gradient needs, so a ReLU may overwrite it.
_OVERWRITABLE = ("Add", "BatchNormalization", "Conv", "Gemm", "MatMul")
#: CUDA lacks these operators for some or all types of whole numbers.
_PARTLY_ON_CUDA = ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Einsum", "Gemm", "MatMul", "TopK")


class Operation(nn.Module):
    """An operator for which torch has a function, but no layer."""

    def __init__(self, name: str, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.operator, self.function = name, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def extra_repr(self) -> str:
        return self.operator


class GraphBuilder:
    """Converts a graph node by node. Nodes whose inputs are all constant are computed at once."""

    def __init__(self, graph: onnx.GraphProto, opset: int, fixed_batch: int | None) -> None:
        self._nodes = [copy.deepcopy(node) for node in graph.node]  # Fusing edits them.
        self._opset, self._fixed_batch = opset, fixed_batch
        self._constants = {tensor.name: to_tensor(tensor) for tensor in graph.initializer}
        self._uses = Counter(name for node in graph.node for name in node.input)
        self._uses.update(output.name for output in graph.output)
        self._producers = {node.output[0]: node for node in self._nodes}
        self._graph, self._root = fx.Graph(), nn.Module()
        #: The fx node that computes each ONNX value, by the value's name.
        self._values: dict[str, fx.Node] = {}

    def build(self, input_name: str, output_names: list[str]) -> fx.GraphModule:
        """Return the module. It returns a tensor, or a dict by name for several outputs."""
        self._values[input_name] = self._graph.placeholder("x")
        for proto in self._fuse_swishes(self._fuse_biases(self._nodes)):
            try:
                self._add(proto)
            except Unsupported as error:
                name = proto.name or proto.output[0]
                raise Unsupported(f"its {proto.op_type} node '{name}' {error}") from None
        outputs = {name: self._value(name) for name in output_names}
        # fx writes the output names into Python source, but quoted, so any name is safe.
        self._graph.output(outputs if len(outputs) > 1 else outputs[output_names[0]])
        return fx.GraphModule(self._root, self._graph, "OnnxModel").eval()

    def _fuse_biases(self, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Fuse each MatMul with the Add of its bias, so that they become one `nn.Linear`."""
        kept = []
        for node in nodes:
            is_add = node.op_type == "Add"
            product = self._sole_producer(node.input[0], ("MatMul",)) if is_add else None
            if product and self._is_dense_layer(product, node):
                product.input.append(node.input[1])
                product.output[0] = node.output[0]
            else:
                kept.append(node)
        return kept

    def _is_dense_layer(self, product: onnx.NodeProto, addition: onnx.NodeProto) -> bool:
        """Return whether a MatMul and an Add apply a constant matrix and a bias that fits it."""
        weight, bias = (self._constants.get(node.input[1]) for node in (product, addition))
        if len(product.input) != 2 or weight is None or bias is None:
            return False
        return weight.ndim == 2 and weight.shape[1:] == bias.shape

    def _fuse_swishes(self, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Replace each x * Sigmoid(x) with a Swish, so that coverage sees one activation."""
        gates = set()
        for node in [node for node in nodes if node.op_type == "Mul"]:
            for x, gate in permutations(list(node.input)):
                sigmoid = self._sole_producer(gate, ("Sigmoid",))
                if sigmoid and list(sigmoid.input) == [x]:
                    node.op_type, node.input[:] = "Swish", [x]
                    gates.add(gate)
        return [node for node in nodes if node.output[0] not in gates]

    def _sole_producer(self, name: str, kinds: tuple[str, ...]) -> onnx.NodeProto | None:
        """Return the node that computes the value `name`, or None.

        It is None unless the node's operator is in `kinds`, and the value has exactly one use.
        """
        node = self._producers.get(name)
        return node if node and node.op_type in kinds and self._uses[name] == 1 else None

    def _add(self, proto: onnx.NodeProto) -> None:
        """Convert one node, and append its layers to the graph.

        A node with only constant inputs is computed instead, and a batch norm may be folded away.
        """
        node = Node(proto, self._constants, self._opset, self._fixed_batch)
        converted: Any = OPERATORS[proto.op_type](node)
        if node.unread:
            raise Unsupported(f"has the attribute {', '.join(node.unread)}")
        has_many_outputs = node.returns_tuple
        if not has_many_outputs and any(name and self._uses[name] for name in proto.output[1:]):
            raise Unsupported("has more than one output")
        if proto.op_type in _PARTLY_ON_CUDA and not isinstance(converted, list | nn.Module):
            converted = whole_numbers_on_cpu(converted)
        steps = [
            step if isinstance(step, nn.Module) else Operation(proto.op_type, step)
            for step in (converted if isinstance(converted, list) else [converted])
            if step is not None
        ]
        if all(node.is_constant(index) for index in node.inputs):
            self._compute_constants(steps, list(map(node.peek, node.inputs)), proto.output)
            return
        if isinstance(steps[0], ChannelNorm) and self._fold_batch_norm(proto, steps[0]):
            self._values[proto.output[0]] = self._values[proto.input[0]]
            return
        if isinstance(steps[0], nn.ReLU):
            steps[0].inplace = self._sole_producer(proto.input[0], _OVERWRITABLE) is not None
        arguments = tuple(self._value(name) for name in node.inputs.values())
        for step in steps:
            suffix = "" if step is steps[-1] else "_pad"
            name = self._unused_name((proto.name or proto.op_type) + suffix)
            self._root.add_module(name, step)
            arguments = (self._graph.call_module(name, arguments),)
            arguments[0].meta["operator"] = proto.op_type  # `stack_groups` reads it.
        self._values[proto.output[0]] = arguments[0]
        if has_many_outputs:
            for index, name in enumerate(proto.output):
                self._values[name] = self._graph.call_function(getitem, (*arguments, index))

    def _fold_batch_norm(self, proto: onnx.NodeProto, norm: ChannelNorm) -> bool:
        """Fold a batch norm into the convolution before it, and return whether that was possible.

        Runtimes do the same, for speed. Nothing else may use the convolution's output.
        """
        if not self._sole_producer(proto.input[0], ("Conv",)):
            return False
        conv: Any = self._root.get_submodule(str(self._values[proto.input[0]].target))
        mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
        eps, scale, shift = norm.eps, norm.weight, norm.bias
        before = getattr(conv, "folded_sizes", 0 if conv.bias is None else conv.bias.abs())
        sizes = (before + mean.abs()) * scale.abs() * (variance + eps).rsqrt() + shift.abs()
        mark_folded(conv, sizes)
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, conv.bias, mean, variance, eps, scale, shift
        )
        return True

    @torch.no_grad()
    def _compute_constants(
        self, steps: list[nn.Module], inputs: list[Tensor], outputs: Sequence[str]
    ) -> None:
        """Run a node whose inputs are all constant, and keep its outputs as constants."""
        for step in steps:
            inputs = [step.eval()(*inputs)]
        results: Any = inputs[0] if isinstance(inputs[0], tuple) else inputs
        self._constants.update(zip(outputs, results, strict=False))

    def _value(self, name: str) -> fx.Node:
        """Return the fx node of an ONNX value. A constant becomes a buffer when first used."""
        if name not in self._values:
            attribute = self._unused_name(name)
            self._root.register_buffer(attribute, self._constants[name].contiguous())
            self._values[name] = self._graph.get_attr(attribute)
        return self._values[name]

    def _unused_name(self, text: str) -> str:
        """Return an unused identifier like `text`. `torch.fx` writes it into Python source."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
        if not stem[:1].isalpha() or keyword.iskeyword(stem) or stem in ("meta", "self"):
            stem = f"node_{stem}"
        name, count = stem, 0
        while hasattr(self._root, name) or hasattr(fx.GraphModule, name):
            count += 1
            name = f"{stem}_{count}"
        return name
