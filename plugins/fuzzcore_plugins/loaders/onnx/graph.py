"""An ONNX graph as a `torch.fx` module whose layers are named after its nodes."""

import copy
import keyword
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn

from fuzzcore_plugins.loaders.onnx.layers import ChannelNorm, mark_folded
from fuzzcore_plugins.loaders.onnx.node import Node, Unsupported, to_tensor
from fuzzcore_plugins.loaders.onnx.operators import OPERATORS

# Their output is a new tensor that no gradient needs, so a ReLU may overwrite it.
_OVERWRITABLE = ("Add", "BatchNormalization", "Conv", "Gemm", "MatMul")


class Operation(nn.Module):
    """An operator for which torch has a function, but no layer."""

    def __init__(self, name: str, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.operator, self.function = name, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def extra_repr(self) -> str:
        return self.operator


def _is_dense(weight: Tensor | None, bias: Tensor | None) -> bool:
    return (
        weight is not None
        and bias is not None
        and weight.ndim == 2
        and weight.shape[1:] == bias.shape
    )


class GraphBuilder:
    def __init__(self, graph: onnx.GraphProto, opset: int, fixed_batch: int | None) -> None:
        self._nodes = [copy.deepcopy(node) for node in graph.node]  # some are joined below
        self._opset, self._fixed_batch = opset, fixed_batch
        self._constants = {tensor.name: to_tensor(tensor) for tensor in graph.initializer}
        self._uses = Counter(name for node in graph.node for name in node.input)
        self._uses.update(output.name for output in graph.output)
        self._makers = {node.output[0]: node for node in self._nodes}
        self._graph, self._root = fx.Graph(), nn.Module()
        self._values: dict[str, fx.Node] = {}

    def build(self, input_name: str, output_names: list[str]) -> nn.Module:
        self._values[input_name] = self._graph.placeholder("x")
        for proto in self._with_swishes_joined(self._with_biases_joined()):
            try:
                self._add(proto)
            except Unsupported as error:
                name = proto.name or proto.output[0]
                raise Unsupported(f"its {proto.op_type} node '{name}' {error}") from None
        outputs = {name: self._value(name) for name in output_names}
        # A name goes into Python source too, but as the `repr` of a string.
        self._graph.output(outputs if len(outputs) > 1 else outputs[output_names[0]])
        return fx.GraphModule(self._root, self._graph, "OnnxModel").eval()

    def _with_biases_joined(self) -> list[onnx.NodeProto]:
        """Exporters write a dense layer as MatMul and Add; it should be one `nn.Linear`."""
        kept = []
        for node in self._nodes:
            product = self._only_source(node, ("MatMul",)) if node.op_type == "Add" else None
            if product and len(product.input) == 2:
                weight, bias = (self._constants.get(n.input[1]) for n in (product, node))
                if _is_dense(weight, bias):
                    product.input.append(node.input[1])
                    product.output[0] = node.output[0]
                    continue
            kept.append(node)
        return kept

    def _with_swishes_joined(self, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Exporters write SiLU as x * Sigmoid(x); coverage should see the one activation."""
        gates = set()
        for node in nodes:
            for x, gate in permutations(list(node.input)) if node.op_type == "Mul" else ():
                maker = self._makers.get(gate)
                if maker and (maker.op_type, [*maker.input], self._uses[gate]) == (
                    "Sigmoid",
                    [x],
                    1,
                ):
                    node.op_type, node.input[:] = "Swish", [x]
                    gates.add(gate)
        return [node for node in nodes if node.output[0] not in gates]

    def _only_source(self, node: onnx.NodeProto, kinds: tuple[str, ...]) -> onnx.NodeProto | None:
        """The maker of the node's first input, if it is of these kinds and feeds nothing else."""
        maker = self._makers.get(node.input[0])
        return (
            maker if maker and maker.op_type in kinds and self._uses[node.input[0]] == 1 else None
        )

    def _add(self, proto: onnx.NodeProto) -> None:
        node = Node(proto, self._constants, self._opset, self._fixed_batch)
        converted: Any = OPERATORS[proto.op_type](node)
        if node.unread:
            raise Unsupported(f"has the attribute {', '.join(node.unread)}")
        has_many = proto.op_type == "Split" and len(proto.output) > 1
        if not has_many and any(name and self._uses[name] for name in proto.output[1:]):
            raise Unsupported("has more than one output")
        steps = [
            step if isinstance(step, nn.Module) else Operation(proto.op_type, step)
            for step in (converted if isinstance(converted, list) else [converted])
            if step is not None
        ]
        if all(node.is_constant(place) for place in node.inputs):
            self._fold(steps, [node.peek(place) for place in node.inputs], proto.output)
            return
        if isinstance(steps[0], ChannelNorm) and self._folds(proto, steps[0]):
            self._values[proto.output[0]] = self._values[proto.input[0]]
            return
        if isinstance(steps[0], nn.ReLU):
            steps[0].inplace = self._only_source(proto, _OVERWRITABLE) is not None
        arguments = tuple(self._value(name) for name in node.inputs.values())
        for step in steps:
            name = self._free_name(
                (proto.name or proto.op_type) + ("" if step is steps[-1] else "_pad")
            )
            self._root.add_module(name, step)
            arguments = (self._graph.call_module(name, arguments),)
        self._values[proto.output[0]] = arguments[0]
        for place, name in enumerate(proto.output if has_many else ()):
            self._values[name] = self._graph.call_function(operator.getitem, (*arguments, place))

    def _folds(self, proto: onnx.NodeProto, norm: ChannelNorm) -> bool:
        """Into the convolution before it, if nothing else reads that: as runtimes do, for speed."""
        if not self._only_source(proto, ("Conv",)):
            return False
        conv: Any = self._root.get_submodule(str(self._values[proto.input[0]].target))
        facts: Any = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        mean, variance, eps, scale, shift = facts
        before = getattr(conv, "folded_sizes", 0 if conv.bias is None else conv.bias.abs())
        sizes = (before + mean.abs()) * scale.abs() * (variance + eps).rsqrt() + shift.abs()
        mark_folded(conv, sizes)
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *facts)
        return True

    def _fold(self, steps: list[nn.Module], inputs: list[Tensor], outputs: Sequence[str]) -> None:
        with torch.no_grad():
            for step in steps:
                inputs = [step.eval()(*inputs)]
        results: Any = inputs[0] if isinstance(inputs[0], tuple) else inputs
        self._constants.update(zip(outputs, results, strict=False))

    def _value(self, name: str) -> fx.Node:
        if name not in self._values:
            attribute = self._free_name(name)
            self._root.register_buffer(attribute, self._constants[name].contiguous())
            self._values[name] = self._graph.get_attr(attribute)
        return self._values[name]

    def _free_name(self, wanted: str) -> str:
        """`torch.fx` writes names into Python source, so only plain identifiers get through."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")
        if not stem[:1].isalpha() or keyword.iskeyword(stem) or stem in ("meta", "self"):
            stem = f"node_{stem}"
        name, count = stem, 0
        while hasattr(self._root, name) or hasattr(fx.GraphModule, name):
            count += 1
            name = f"{stem}_{count}"
        return name
