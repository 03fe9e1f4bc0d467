"""The table of the ONNX operators that can be converted, and the simpler converters.

A converter takes a `Node`. It returns a layer or a function, or a list of them to run in order, in
which None is skipped.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx import layers, shapes
from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported, to_tensor


def _constant(node: Node) -> Function:
    if (proto := node.attribute("value")) is not None:
        return partial(to_tensor, proto)
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if (value := node.attribute(name)) is not None:
            return partial(torch.tensor, value, device="cpu")
    raise Unsupported("holds no dense numbers")


def _cast(node: Node) -> Function:
    node.attribute("saturate")  # It concerns only 8-bit floats, which are refused below.
    numpy_type = onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to"))
    dtype = torch.from_numpy(np.empty(0, numpy_type)).dtype
    return lambda x: x.to(dtype)


def _clip(node: Node) -> Function:
    low, high = node.setting("min", 1), node.setting("max", 2)
    return nn.Identity() if low is None and high is None else lambda x: x.clamp(low, high)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def _dropout(node: Node) -> Function:
    node.setting("ratio", 1)  # The ratio and the seed matter only in training.
    node.attribute("seed")
    if node.optional_constant(2):
        raise Unsupported("drops values at random, as in training")
    return nn.Identity()


def _reduction(function: Function, node: Node) -> Function:
    """Convert a Reduce operator that computes `function(x, dim, keepdim)`."""
    is_noop_without_axes = node.attribute("noop_with_empty_axes", 0)
    axes, keep = node.setting("axes", 1), bool(node.attribute("keepdims", 1))
    if is_noop_without_axes and not axes:
        raise Unsupported("reduces no axis")
    return lambda x: function(x, dim=axes or list(range(x.ndim)), keepdim=keep)


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in dim), reverse=True):
        x = x.prod(axis, keepdim=keepdim)
    return x


def _arg_max(node: Node) -> Function:
    node.require("select_last_index", 0)
    axis, keep = node.attribute("axis", 0), bool(node.attribute("keepdims", 1))
    return lambda x: x.argmax(axis, keepdim=keep)


def _constant_of_shape(node: Node) -> Function:
    proto = node.attribute("value")
    value = torch.zeros((), device="cpu") if proto is None else to_tensor(proto).reshape(())
    return lambda shape: value.to(shape.device).expand(shape.tolist())


def _hard_sigmoid(node: Node) -> Function:
    slope, middle = node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    if abs(slope - 1 / 6) < 1e-7 and middle == 0.5:
        return nn.Hardsigmoid()
    return lambda x: (x * slope + middle).clamp(0, 1)


def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    """Compute a PReLU. ONNX broadcasts the slopes from the last axis, and torch from the second."""
    return torch.relu(x) + slopes * (x - x.abs()) / 2


def _selu(node: Node) -> Function:
    alpha, gamma = node.attribute("alpha", 1.6732632), node.attribute("gamma", 1.050701)
    return lambda x: gamma * nn.functional.elu(x, alpha)


def _softmax(layer: Callable[[int], nn.Module], node: Node) -> Function:
    if node.opset >= 13:
        return layer(node.attribute("axis", -1))
    # In older opsets, the softmax runs over all axes from `axis` on, flattened into one.
    axis, over_last = node.attribute("axis", 1), layer(-1)
    return lambda x: over_last(x.flatten(axis)).view(x.shape)


def _swish(node: Node) -> Function:
    node.require("alpha", 1.0)
    return nn.SiLU()


def _over_space(function: Function) -> Function:
    """Return a function that reduces every axis after the channels."""
    return lambda x: function(x, list(range(2, x.ndim)), keepdim=True)


def _over_all(function: Function) -> Function:
    """Extend a function of two tensors to any number of them."""
    return lambda *parts: reduce(function, parts)


def _range(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    return torch.arange(start.item(), limit.item(), step.item(), device=start.device)


OPERATORS: dict[str, Callable[[Node], Any]] = {
    "Abs": lambda node: torch.abs,
    "Add": lambda node: torch.add,
    "And": lambda node: torch.logical_and,
    "ArgMax": _arg_max,
    "AveragePool": layers.average_pool,
    "BatchNormalization": layers.batch_norm,
    "Cast": _cast,
    "CastLike": lambda node: lambda x, like: x.to(like.dtype),
    "Ceil": lambda node: torch.ceil,
    "Clip": _clip,
    "Concat": shapes.concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Conv": layers.conv,
    "Cos": lambda node: torch.cos,
    "Div": lambda node: _divide,
    "Dropout": _dropout,
    "Einsum": lambda node: partial(torch.einsum, node.attribute("equation")),
    "Elu": lambda node: nn.ELU(node.attribute("alpha", 1.0)),
    "Equal": lambda node: torch.eq,
    "Erf": lambda node: torch.erf,
    "Exp": lambda node: torch.exp,
    "Expand": shapes.expand,
    "Flatten": shapes.flatten,
    "Floor": lambda node: torch.floor,
    "Gather": shapes.gather,
    "Gelu": lambda node: nn.GELU(node.attribute("approximate", "none")),
    "Gemm": layers.gemm,
    "GlobalAveragePool": lambda node: _over_space(torch.mean),
    "GlobalMaxPool": lambda node: _over_space(torch.amax),
    "Greater": lambda node: torch.greater,
    "GreaterOrEqual": lambda node: torch.ge,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda node: nn.Hardswish(),
    "Identity": lambda node: nn.Identity(),
    "InstanceNormalization": layers.instance_norm,
    "IsNaN": lambda node: torch.isnan,
    "LRN": layers.response_norm,
    "LayerNormalization": layers.layer_norm,
    "LeakyRelu": lambda node: nn.LeakyReLU(node.attribute("alpha", 0.01)),
    "Less": lambda node: torch.less,
    "LessOrEqual": lambda node: torch.le,
    "Log": lambda node: torch.log,
    "LogSoftmax": partial(_softmax, nn.LogSoftmax),
    "MatMul": layers.matmul,
    "Max": lambda node: _over_all(torch.maximum),
    "MaxPool": layers.max_pool,
    "Min": lambda node: _over_all(torch.minimum),
    "Mish": lambda node: nn.Mish(),
    "Mod": lambda node: torch.fmod if node.attribute("fmod", 0) else torch.remainder,
    "Mul": lambda node: torch.mul,
    "Neg": lambda node: torch.neg,
    "Not": lambda node: torch.logical_not,
    "Or": lambda node: torch.logical_or,
    "PRelu": lambda node: _prelu,
    "Pad": shapes.pad,
    "Pow": lambda node: torch.pow,
    "Range": lambda node: _range,
    "Reciprocal": lambda node: torch.reciprocal,
    "ReduceL2": partial(_reduction, torch.linalg.vector_norm),
    "ReduceMax": partial(_reduction, torch.amax),
    "ReduceMean": partial(_reduction, torch.mean),
    "ReduceMin": partial(_reduction, torch.amin),
    "ReduceProd": partial(_reduction, _product),
    "ReduceSum": partial(_reduction, torch.sum),
    "Relu": lambda node: nn.ReLU(),
    "Reshape": shapes.reshape,
    "Resize": shapes.resize,
    "Round": lambda node: torch.round,
    "ScatterND": shapes.scatter,
    "Selu": _selu,
    "Shape": shapes.shape,
    "Sigmoid": lambda node: nn.Sigmoid(),
    "Sign": lambda node: torch.sign,
    "Sin": lambda node: torch.sin,
    "Slice": shapes.slice_axes,
    "Softmax": partial(_softmax, nn.Softmax),
    "Softplus": lambda node: nn.Softplus(),
    "Softsign": lambda node: nn.Softsign(),
    "Split": shapes.split,
    "Sqrt": lambda node: torch.sqrt,
    "Squeeze": shapes.squeeze,
    "Sub": lambda node: torch.sub,
    "Sum": lambda node: _over_all(torch.add),
    "Swish": _swish,
    "Tanh": lambda node: nn.Tanh(),
    "Tile": shapes.tile,
    "Transpose": shapes.transpose,
    "Unsqueeze": shapes.unsqueeze,
    "Where": lambda node: torch.where,
}
