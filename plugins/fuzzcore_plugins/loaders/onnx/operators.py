"""The table of the ONNX operators that can be converted, and the simpler converters.

A converter takes a `Node`. It returns a layer or a function, or a list of them to run in order, in
which None is skipped.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx import (
    arithmetic,
    attention,
    indexing,
    layers,
    norms,
    pooling,
    recurrent,
    reductions,
    resize,
    shapes,
)
from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported, to_tensor


def _constant(node: Node) -> Function:
    if (proto := node.attribute("value")) is not None:
        return partial(to_tensor, proto)
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if (value := node.attribute(name)) is not None:
            dtype = torch.float32 if "float" in name else torch.int64
            return partial(torch.tensor, value, dtype=dtype, device="cpu")
    raise Unsupported("holds no dense numbers")


def _dropout(node: Node) -> Function:
    # The ratio and the seed matter only in training.
    node.inputs.pop(1, None)
    node.attribute("ratio")
    node.attribute("seed")
    if node.optional_constant(2):
        raise Unsupported("drops values at random, as in training")
    return nn.Identity()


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
    if not x.is_floating_point():
        return x.where(x >= 0, x * slopes)
    return torch.relu(x) + slopes * (x - x.abs()) / 2


def _selu(node: Node) -> Function:
    alpha, gamma = node.attribute("alpha", 1.6732632), node.attribute("gamma", 1.050701)
    return lambda x: gamma * nn.functional.elu(x, alpha)


def _softmax(layer: Callable[[int], nn.Module], node: Node) -> Function:
    if node.opset >= 13:
        return arithmetic.refusing_half(layer(node.attribute("axis", -1)))
    # In older opsets, the softmax runs over all axes from `axis` on, flattened into one.
    axis, over_last = node.attribute("axis", 1), layer(-1)
    return lambda x: over_last(x.flatten(axis)).view(x.shape)


def _swish(node: Node) -> Function:
    alpha = node.attribute("alpha", 1.0)
    return nn.SiLU() if alpha == 1 else lambda x: x * torch.sigmoid(alpha * x)


def _thresholded_relu(node: Node) -> Function:
    return nn.Threshold(node.attribute("alpha", 1.0), 0)


def _range(node: Node) -> Function:
    node.require("stash_type", 1)

    def count_up(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
        count = max(0, math.ceil((limit.item() - start.item()) / step.item()))
        # Half precision is too coarse to count in.
        dtype = torch.float32 if start.dtype == torch.float16 else start.dtype
        steps = torch.arange(count, dtype=dtype, device=start.device)
        return (start.to(dtype) + steps * step.to(dtype)).to(start.dtype)

    return count_up


OPERATORS: dict[str, Callable[[Node], Any]] = {
    "Abs": lambda node: arithmetic.widened(torch.abs),
    "Acos": lambda node: torch.acos,
    "Acosh": lambda node: torch.acosh,
    "Add": lambda node: arithmetic.widened(torch.add),
    "And": lambda node: torch.logical_and,
    "ArgMax": partial(reductions.arg_extreme, torch.argmax),
    "ArgMin": partial(reductions.arg_extreme, torch.argmin),
    "Asin": lambda node: torch.asin,
    "Asinh": lambda node: torch.asinh,
    "Atan": lambda node: torch.atan,
    "Atanh": lambda node: torch.atanh,
    "Attention": attention.attention,
    "AveragePool": pooling.average_pool,
    "BatchNormalization": norms.batch_norm,
    "BitwiseAnd": lambda node: torch.bitwise_and,
    "BitwiseOr": lambda node: torch.bitwise_or,
    "BitwiseXor": lambda node: torch.bitwise_xor,
    "Cast": arithmetic.cast,
    "CastLike": arithmetic.cast_like,
    "Ceil": lambda node: torch.ceil,
    "Celu": lambda node: nn.CELU(node.attribute("alpha", 1.0)),
    "Clip": arithmetic.clip,
    "Concat": shapes.concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Conv": layers.conv,
    "ConvTranspose": layers.conv_transpose,
    "Cos": lambda node: torch.cos,
    "Cosh": lambda node: torch.cosh,
    "CumSum": reductions.cumulative_sum,
    "DepthToSpace": shapes.depth_to_space,
    "Div": lambda node: arithmetic.widened(arithmetic.divide),
    "Dropout": _dropout,
    "Einsum": lambda node: partial(torch.einsum, node.attribute("equation")),
    "Elu": lambda node: nn.ELU(node.attribute("alpha", 1.0)),
    "Equal": lambda node: torch.eq,
    "Erf": lambda node: torch.erf,
    "Exp": lambda node: lambda x: arithmetic.refuse_half(x).exp(),
    "Expand": shapes.expand,
    "Expm1": lambda node: torch.expm1,
    "Flatten": shapes.flatten,
    "Floor": lambda node: torch.floor,
    "GRU": recurrent.gru,
    "Gather": indexing.gather,
    "GatherElements": indexing.gather_elements,
    "GatherND": indexing.gather_tuples,
    "Gelu": lambda node: nn.GELU(node.attribute("approximate", "none")),
    "Gemm": layers.gemm,
    "GlobalAveragePool": lambda node: pooling.over_space(torch.mean),
    "GlobalMaxPool": lambda node: pooling.over_space(torch.amax),
    "Greater": lambda node: arithmetic.widened(torch.greater),
    "GreaterOrEqual": lambda node: arithmetic.widened(torch.ge),
    "GridSample": resize.grid_sample,
    "GroupNormalization": norms.group_norm,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda node: nn.Hardswish(),
    "Identity": lambda node: nn.Identity(),
    "InstanceNormalization": norms.instance_norm,
    "IsInf": arithmetic.is_infinite,
    "IsNaN": lambda node: torch.isnan,
    "LRN": norms.response_norm,
    "LSTM": recurrent.lstm,
    "LayerNormalization": norms.layer_norm,
    "LeakyRelu": lambda node: nn.LeakyReLU(node.attribute("alpha", 0.01)),
    "Less": lambda node: arithmetic.widened(torch.less),
    "LessOrEqual": lambda node: arithmetic.widened(torch.le),
    "Log": lambda node: torch.log,
    "Log1p": lambda node: torch.log1p,
    "LogSoftmax": partial(_softmax, nn.LogSoftmax),
    "LpNormalization": norms.unit_norm,
    "MatMul": layers.matmul,
    "Max": lambda node: arithmetic.widened(arithmetic.maximum),
    "MaxPool": pooling.max_pool,
    "Mean": lambda node: arithmetic.mean,
    "Min": lambda node: arithmetic.widened(arithmetic.minimum),
    "Mish": lambda node: nn.Mish(),
    "Mod": arithmetic.modulo,
    "Mul": lambda node: arithmetic.widened(torch.mul),
    "Neg": lambda node: torch.neg,
    "Not": lambda node: torch.logical_not,
    "Or": lambda node: torch.logical_or,
    "PRelu": lambda node: _prelu,
    "Pad": shapes.pad,
    "Pow": lambda node: arithmetic.power,
    "RMSNormalization": norms.rms_norm,
    "RNN": recurrent.rnn,
    "Range": _range,
    "Reciprocal": lambda node: torch.reciprocal,
    "ReduceL1": partial(reductions.reduction, reductions.sum_of_magnitudes),
    "ReduceL2": partial(reductions.reduction, reductions.length),
    "ReduceLogSum": partial(reductions.reduction, reductions.log_sum),
    "ReduceLogSumExp": partial(reductions.reduction, reductions.log_sum_exp),
    "ReduceMax": partial(reductions.reduction, reductions.largest),
    "ReduceMean": partial(reductions.reduction, reductions.mean),
    "ReduceMin": partial(reductions.reduction, reductions.smallest),
    "ReduceProd": partial(reductions.reduction, reductions.product),
    "ReduceSum": partial(reductions.reduction, reductions.total),
    "ReduceSumSquare": partial(reductions.reduction, reductions.sum_of_squares),
    "Relu": lambda node: nn.ReLU(),
    "Reshape": shapes.reshape,
    "Resize": resize.resize,
    "Round": lambda node: torch.round,
    "ScatterElements": indexing.scatter_elements,
    "ScatterND": indexing.scatter_tuples,
    "Selu": _selu,
    "Shape": shapes.shape,
    "Sigmoid": lambda node: nn.Sigmoid(),
    "Sign": lambda node: arithmetic.widened(torch.sign),
    "Sin": lambda node: torch.sin,
    "Sinh": lambda node: torch.sinh,
    "Size": lambda node: shapes.count_values,
    "Slice": indexing.slice_axes,
    "Softmax": partial(_softmax, nn.Softmax),
    "Softplus": lambda node: nn.Softplus(),
    "Softsign": lambda node: nn.Softsign(),
    "SpaceToDepth": shapes.space_to_depth,
    "Split": shapes.split,
    "Sqrt": lambda node: torch.sqrt,
    "Squeeze": shapes.squeeze,
    "Sub": lambda node: arithmetic.widened(torch.sub),
    "Sum": lambda node: arithmetic.total,
    "Swish": _swish,
    "Tan": lambda node: torch.tan,
    "Tanh": lambda node: nn.Tanh(),
    "ThresholdedRelu": _thresholded_relu,
    "Tile": shapes.tile,
    "TopK": reductions.top_k,
    "Transpose": shapes.transpose,
    "Trilu": indexing.triangle,
    "Unsqueeze": shapes.unsqueeze,
    "Upsample": resize.resize,
    "Where": lambda node: torch.where,
    "Xor": lambda node: torch.logical_xor,
}
