"""Elementwise arithmetic and casts, where ONNX's types or rounding differ from torch's."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported, torch_type

#: torch stores and casts these types, but has almost no arithmetic for them.
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def widened(function: Function) -> Function:
    """Extend a function of tensors to the unsigned types that torch lacks, by way of int64."""

    def call(*operands: Tensor) -> Any:
        dtype = operands[0].dtype
        if dtype not in _WIDE_UNSIGNED:
            return function(*operands)
        signed = [operand.long() for operand in operands]
        if any((operand < 0).any() for operand in signed):
            raise Unsupported("computes with whole numbers that int64 cannot hold")
        result = function(*signed)
        return result if result.dtype == torch.bool else result.to(dtype)

    return call


def whole_numbers_on_cpu(function: Function) -> Function:
    """Make a function of tensors compute on the CPU if it is given whole numbers on a GPU."""

    def call(*operands: Tensor) -> Any:
        first = operands[0]
        if not first.is_cuda or first.is_floating_point():
            return function(*operands)
        result = function(*(operand.cpu() for operand in operands))
        if isinstance(result, tuple):
            return tuple(part.to(first.device) for part in result)
        return result.to(first.device)

    return call


def refuse_half(x: Tensor) -> Tensor:
    """Return `x`, or raise `Unsupported` if it is in half precision.

    In that precision, torch rounds some operators too differently from ONNX.
    """
    if x.dtype == torch.float16:
        raise Unsupported("computes in half precision")
    return x


def refusing_half(layer: nn.Module) -> nn.Module:
    """Make a layer refuse an input in half precision, and return the layer."""
    layer.register_forward_pre_hook(lambda _, inputs: refuse_half(inputs[0]))
    return layer


def _ignore_small_floats(node: Node) -> None:
    """Take the attributes of a cast that concern only 8-bit floats, which are refused anyway."""
    node.attribute("saturate")
    node.attribute("round_mode")


def cast(node: Node) -> Function:
    _ignore_small_floats(node)
    dtype = torch_type(node.attribute("to"))
    return lambda x: x.to(dtype)


def cast_like(node: Node) -> Function:
    _ignore_small_floats(node)
    return lambda x, like: x.to(like.dtype)


def clip(node: Node) -> Function:
    if not all(node.is_constant(index) for index in node.inputs if index):
        return node.with_gaps(torch.clamp, 3)
    limits = node.setting("min", 1), node.setting("max", 2)
    low, high = (limit[0] if isinstance(limit, list) else limit for limit in limits)
    return nn.Identity() if low is None and high is None else widened(lambda x: x.clamp(low, high))


def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def modulo(node: Node) -> Function:
    return widened(torch.fmod if node.attribute("fmod", 0) else torch.remainder)


def power(x: Tensor, exponent: Tensor) -> Tensor:
    """Return `x ** exponent` in the type of `x`, whatever the exponent's type is."""
    if x.is_floating_point():
        return torch.pow(x, exponent.to(x.dtype))
    if exponent.is_floating_point():
        return torch.pow(x.double(), exponent.double()).to(x.dtype)
    return torch.pow(x, exponent.long()).to(x.dtype)


def is_infinite(node: Node) -> Function:
    positive, negative = (bool(node.attribute(f"detect_{s}", 1)) for s in ("positive", "negative"))
    return lambda x: (x.isposinf() & positive) | (x.isneginf() & negative)


def maximum(*parts: Tensor) -> Tensor:
    return reduce(torch.maximum, parts)


def minimum(*parts: Tensor) -> Tensor:
    return reduce(torch.minimum, parts)


def total(*parts: Tensor) -> Tensor:
    return reduce(torch.add, parts)


def mean(*parts: Tensor) -> Tensor:
    return total(*parts) / len(parts)
