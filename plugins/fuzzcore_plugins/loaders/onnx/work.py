"""What a node costs beyond its results: a huge window can make a small result very expensive."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx

Shape = Sequence[int]


class Work(NamedTuple):
    """A rough count for one run of a node."""

    operations: int = 0
    #: The number of values in a tensor that the node makes on the way to its result.
    values: int = 0


def work_of(node: onnx.NodeProto, inputs: Sequence[Shape], result: Shape) -> Work:
    """Return a node's work, from the shapes of its inputs and of its first output."""
    settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    kind, results = node.op_type, math.prod(result)
    if kind == "ConvTranspose" and len(inputs) > 1:  # It spreads its input out, and crops later.
        spread = math.prod((*result[:2], *inputs[0][2:], *settings.get("strides", ())))
        return Work(math.prod(inputs[0]) * math.prod(inputs[1][1:]), spread)
    if kind in ("Conv", "ConvInteger") and len(inputs) > 1:
        return Work(results * math.prod(inputs[1][1:]))
    if "kernel_shape" in settings or kind == "LRN":
        return Work(results * math.prod(settings.get("kernel_shape") or [settings.get("size", 1)]))
    if kind == "MatMul" and inputs[0]:
        return Work(results * inputs[0][-1])
    if kind == "Attention" and len(inputs) > 1 and len(inputs[1]) > 1:
        pairs = math.prod(inputs[0][:-1]) * inputs[1][-2]
        return Work(pairs * inputs[1][-1], pairs * settings.get("q_num_heads", 1))
    if kind == "Einsum":
        terms = settings.get("equation", b"").partition(b"->")[0].replace(b" ", b"").split(b",")
        pairs_of_terms = zip(terms, inputs, strict=False)
        sizes = {
            letter: size
            for term, shape in pairs_of_terms
            for letter, size in zip(term.rpartition(b".")[2][::-1], shape[::-1], strict=False)
        }
        return Work(math.prod(sizes.values()))
    return Work()
