"""The ONNX operators that can be converted: a node in, a layer or function (or several) out."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx import layers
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


def _concat(node: Node) -> Function:
    axis = node.attribute("axis")
    return lambda *parts: torch.cat(parts, axis)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def _dropout(node: Node) -> Function:
    node.setting("ratio", 1)
    node.attribute("seed")
    if node.optional(2):
        raise Unsupported("drops values at random, as in training")
    return nn.Identity()


def _flatten(node: Node) -> Function:
    axis = node.attribute("axis", 1)
    return lambda x: x.reshape(x.shape[:axis].numel(), -1)


def _gather(node: Node) -> Function:
    axis = node.attribute("axis", 0)
    return lambda x, indices: x[(slice(None),) * (axis % x.ndim) + (indices,)]


def _pad(node: Node) -> Function:
    node.only("mode", "constant")
    pads, value = layers.torch_pads(node.setting("pads", 1)), node.setting("value", 2, 0.0)
    if 3 in node.inputs:
        raise Unsupported("names its axes")
    return lambda x: nn.functional.pad(x, pads, value=value)


def _reduce_mean(node: Node) -> Function:
    node.only("noop_with_empty_axes", 0)
    axes, keep = node.setting("axes", 1), bool(node.attribute("keepdims", 1))
    return lambda x: x.mean(axes or None, keepdim=keep)


def _reshape(node: Node) -> Function:
    # A 0 copies that dimension. With allowzero it would mean an empty tensor, which has no use.
    node.attribute("allowzero")

    def reshape(x: Tensor, shape: list[int]) -> Tensor:
        return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])

    if not node.is_constant(1):
        return lambda x, shape: reshape(x, shape.tolist())
    shape = node.constant(1).tolist()
    if shape[:1] == [node.fixed_batch] and not node.is_constant(0):
        shape[0] = 0  # the exporter wrote its example's batch size here
    return lambda x: reshape(x, shape)


def _shape(node: Node) -> Function:
    part = slice(node.attribute("start"), node.attribute("end"))
    return lambda x: torch.tensor(x.shape[part], dtype=torch.int64, device=x.device)


def _slice(node: Node) -> Function:
    starts, ends = node.setting("starts", 1), node.setting("ends", 2)
    axes = node.setting("axes", 3, range(len(starts)))
    steps = node.setting("steps", 4, [1] * len(starts))
    if min(steps) < 1:
        raise Unsupported("steps backwards")

    def cut(x: Tensor) -> Tensor:
        parts = [slice(None)] * x.ndim
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            parts[axis] = slice(start, min(end, x.shape[axis]), step)
        return x[tuple(parts)]

    return cut


def _softmax(layer: Callable[[int], nn.Module]) -> Callable[[Node], Function]:
    def convert(node: Node) -> Function:
        if node.opset >= 13:
            return layer(node.attribute("axis", -1))
        axis, over_last = node.attribute("axis", 1), layer(-1)  # then: over all axes from `axis`
        return lambda x: over_last(x.flatten(axis)).view(x.shape)

    return convert


def _squeeze(node: Node) -> Function:
    if not (axes := node.setting("axes", 1)):
        raise Unsupported("names no axes, so it would squeeze a batch of one")
    return lambda x: x.squeeze(axes)


def _swish(node: Node) -> Function:
    node.only("alpha", 1.0)
    return nn.SiLU()


def _transpose(node: Node) -> Function:
    order = node.attribute("perm")
    return lambda x: x.permute(order or list(reversed(range(x.ndim))))


def _unsqueeze(node: Node) -> Function:
    axes = node.setting("axes", 1)

    def unsqueeze(x: Tensor) -> Tensor:
        for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
            x = x.unsqueeze(axis)
        return x

    return unsqueeze


def _over_space(reduce: Callable[..., Tensor]) -> Function:
    return lambda x: reduce(x, list(range(2, x.ndim)), keepdim=True)


OPERATORS: dict[str, Callable[[Node], Any]] = {
    "Add": lambda node: torch.add,
    "AveragePool": layers.average_pool,
    "BatchNormalization": layers.batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "Constant": _constant,
    "Conv": layers.conv,
    "Div": lambda node: _divide,
    "Dropout": _dropout,
    "Elu": lambda node: nn.ELU(node.attribute("alpha", 1.0)),
    "Flatten": _flatten,
    "Gather": _gather,
    "Gelu": lambda node: nn.GELU(node.attribute("approximate", "none")),
    "Gemm": layers.gemm,
    "GlobalAveragePool": lambda node: _over_space(torch.mean),
    "GlobalMaxPool": lambda node: _over_space(torch.amax),
    "Identity": lambda node: nn.Identity(),
    "LeakyRelu": lambda node: nn.LeakyReLU(node.attribute("alpha", 0.01)),
    "LogSoftmax": _softmax(nn.LogSoftmax),
    "MatMul": layers.matmul,
    "MaxPool": layers.max_pool,
    "Mul": lambda node: torch.mul,
    "Pad": _pad,
    "ReduceMean": _reduce_mean,
    "Relu": lambda node: nn.ReLU(),
    "Reshape": _reshape,
    "Shape": _shape,
    "Sigmoid": lambda node: nn.Sigmoid(),
    "Slice": _slice,
    "Softmax": _softmax(nn.Softmax),
    "Squeeze": _squeeze,
    "Sub": lambda node: torch.sub,
    "Swish": _swish,
    "Tanh": lambda node: nn.Tanh(),
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
