"""The ONNX operators that can be converted: a node in, a layer or function (or several) out."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx import layers, shapes
from fuzzcore_plugins.loaders.onnx.node import Node, Unsupported, to_tensor

Function = Callable[..., Tensor]


def _constant(node: Node) -> Function:
    if (proto := node.attribute("value")) is not None:
        return lambda: to_tensor(proto)
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if (value := node.attribute(name)) is not None:
            break
    else:
        raise Unsupported("holds no dense numbers")
    return lambda: torch.tensor(value, device="cpu")


def _cast(node: Node) -> Function:
    node.attribute("saturate")  # for 8-bit floats only, which NumPy refuses below
    dtype = torch.from_numpy(
        np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to")))
    )
    return lambda x: x.to(dtype.dtype)


def _clip(node: Node) -> Function:
    low, high = node.setting("min", 1), node.setting("max", 2)
    return nn.Identity() if low is high is None else lambda x: x.clamp(low, high)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def _dropout(node: Node) -> Function:
    node.setting("ratio", 1)
    node.attribute("seed")
    if node.optional(2):
        raise Unsupported("drops values at random, as in training")
    return nn.Identity()


def _reduction(reduce: Function) -> Callable[[Node], Function]:
    def convert(node: Node) -> Function:
        idles = node.attribute("noop_with_empty_axes", 0)
        axes, keep = node.setting("axes", 1), bool(node.attribute("keepdims", 1))
        if idles and not axes:
            raise Unsupported("reduces no axis")
        return lambda x: reduce(x, dim=axes or list(range(x.ndim)), keepdim=keep)

    return convert


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in dim), reverse=True):
        x = x.prod(axis, keepdim=keepdim)
    return x


def _arg_max(node: Node) -> Function:
    node.only("select_last_index", 0)
    axis, keep = node.attribute("axis", 0), bool(node.attribute("keepdims", 1))
    return lambda x: x.argmax(axis, keepdim=keep)


def _filled(node: Node) -> Function:
    proto = node.attribute("value")
    value = torch.zeros((), device="cpu") if proto is None else to_tensor(proto).reshape(())
    return lambda shape: value.to(shape.device).expand(shape.tolist())


def _einsum(node: Node) -> Function:
    equation = node.attribute("equation")
    return lambda *operands: torch.einsum(equation, *operands)


def _hard_sigmoid(node: Node) -> Function:
    slope, middle = node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    if abs(slope - 1 / 6) < 1e-7 and middle == 0.5:
        return nn.Hardsigmoid()
    return lambda x: (x * slope + middle).clamp(0, 1)


def _selu(node: Node) -> Function:
    alpha, gamma = node.attribute("alpha", 1.6732632), node.attribute("gamma", 1.050701)
    return lambda x: gamma * nn.functional.elu(x, alpha)


def _softmax(layer: Callable[[int], nn.Module]) -> Callable[[Node], Function]:
    def convert(node: Node) -> Function:
        if node.opset >= 13:
            return layer(node.attribute("axis", -1))
        axis, over_last = node.attribute("axis", 1), layer(-1)  # then: over all axes from `axis`
        return lambda x: over_last(x.flatten(axis)).view(x.shape)

    return convert


def _swish(node: Node) -> Function:
    node.only("alpha", 1.0)
    return nn.SiLU()


def _over_space(reduce: Callable[..., Tensor]) -> Function:
    return lambda x: reduce(x, list(range(2, x.ndim)), keepdim=True)


def _over_all(function: Function) -> Function:
    return lambda *parts: functools.reduce(function, parts)


def _always(function: Function) -> Callable[[Node], Function]:
    return lambda node: function


_AS_IN_TORCH = (
    *("Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Greater", "IsNaN", "Less", "Log", "Mul"),
    *("Neg", "Pow", "Reciprocal", "Round", "Sign", "Sin", "Sqrt", "Sub", "Where"),
)
_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(torch, name.lower()) for name in _AS_IN_TORCH},
    "And": torch.logical_and,
    "CastLike": lambda x, like: x.to(like.dtype),
    "Div": _divide,
    "Equal": torch.eq,
    "GlobalAveragePool": _over_space(torch.mean),
    "GlobalMaxPool": _over_space(torch.amax),
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Max": _over_all(torch.maximum),
    "Min": _over_all(torch.minimum),
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Range": lambda *ends: torch.arange(*(end.item() for end in ends), device=ends[0].device),
    "Sum": _over_all(torch.add),
}
OPERATORS: dict[str, Callable[[Node], Any]] = {
    **{name: _always(function) for name, function in _FUNCTIONS.items()},
    "ArgMax": _arg_max,
    "AveragePool": layers.average_pool,
    "BatchNormalization": layers.batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": shapes.concat,
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Conv": layers.conv,
    "Dropout": _dropout,
    "Einsum": _einsum,
    "Elu": lambda node: nn.ELU(node.attribute("alpha", 1.0)),
    "Expand": shapes.expand,
    "Flatten": shapes.flatten,
    "Gather": shapes.gather,
    "Gelu": lambda node: nn.GELU(node.attribute("approximate", "none")),
    "Gemm": layers.gemm,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda node: nn.Hardswish(),
    "Identity": lambda node: nn.Identity(),
    "InstanceNormalization": layers.instance_norm,
    "LRN": layers.response_norm,
    "LayerNormalization": layers.layer_norm,
    "LeakyRelu": lambda node: nn.LeakyReLU(node.attribute("alpha", 0.01)),
    "LogSoftmax": _softmax(nn.LogSoftmax),
    "MatMul": layers.matmul,
    "MaxPool": layers.max_pool,
    "Mish": lambda node: nn.Mish(),
    "Mod": lambda node: torch.fmod if node.attribute("fmod", 0) else torch.remainder,
    "PRelu": layers.prelu,
    "Pad": shapes.pad,
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "Relu": lambda node: nn.ReLU(),
    "Reshape": shapes.reshape,
    "Resize": shapes.resize,
    "ScatterND": shapes.scatter,
    "Selu": _selu,
    "Shape": shapes.shape,
    "Sigmoid": lambda node: nn.Sigmoid(),
    "Slice": shapes.cut,
    "Softmax": _softmax(nn.Softmax),
    "Softplus": lambda node: nn.Softplus(),
    "Softsign": lambda node: nn.Softsign(),
    "Split": shapes.split,
    "Squeeze": shapes.squeeze,
    "Swish": _swish,
    "Tanh": lambda node: nn.Tanh(),
    "Tile": shapes.tile,
    "Transpose": shapes.transpose,
    "Unsqueeze": shapes.unsqueeze,
}
