"""The torch functions that a verified model may call, each as affine maps and ReLUs.

The tracer looks each call up in `RULES`. A rule receives the `Call`, writes the call's effect to
the `Recorder`, and returns the flattened result. A rule also says how often each term is rounded.
It raises `Unsupported` for a use of the function that it cannot express.

Most rules do not interpret the function's arguments. They run the function itself on special
inputs: on zeros to get its bias, on indices to see where it moves each value, or under autograd to
get its matrix.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from fuzzcore.verification.network.affine import MAX_WEIGHTS, TooLarge
from fuzzcore.verification.network.rounding import UNIT_ROUNDOFF, Arithmetic, Recorded, Recorder

#: How many entries of a Jacobian are computed at once.
_JACOBIAN_BLOCK = 2**22
#: Tracing one connection of a layer takes about as long as this many entries of a Jacobian.
_JACOBIAN_ENTRIES_PER_CONNECTION = 16
#: How often a term may be rounded. A scaling casts its factor, may invert it, and multiplies. An
#: average or a product of matrices may be scaled as well. Batch-norm also computes its factor.
_SCALING_ROUNDINGS, _LINEAR_ROUNDINGS, _BATCH_NORM_ROUNDINGS = 3, 4, 12


class Unsupported(Exception):
    """A call cannot be verified. Its text is a phrase, such as "at random", for the user's error.

    The error shows the phrase after the function's name.
    """


@dataclass(eq=False)
class TracedTensor:
    """Stands for a tensor that depends on the model's input."""

    shape: torch.Size
    dtype: torch.dtype
    values: Recorded


@dataclass(frozen=True)
class Call:
    """One call of a torch function by the model."""

    recorder: Recorder
    function: Callable[..., Any]
    #: Tensors that depend on the input are `TracedTensor`s here. Other float tensors are float64.
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    #: If a loader folded other operations, such as a batch-norm, into this layer: for each channel,
    #: the summed magnitudes of the parts that make up its bias. They bound the bias's rounding.
    folded_bias: Tensor | None
    #: If a loader folded a factor into this layer's weights: the `gain` of their `Arithmetic`.
    folded_gain: Tensor | None
    #: The shape and the type of the result.
    shape: torch.Size
    dtype: torch.dtype
    #: If the function returns several tensors, the index of the one that this `Call` stands for.
    result_index: int | None

    @property
    def traced(self) -> list[TracedTensor]:
        """The arguments that depend on the input, in order."""
        everything = leaves([self.arguments, self.keywords])
        return [leaf for leaf in everything if isinstance(leaf, TracedTensor)]

    def get(self, position: int, name: str, default: Any = None) -> Any:
        """Return an argument, whether it was passed by position or by name."""
        is_positional = position < len(self.arguments)
        return self.arguments[position] if is_positional else self.keywords.get(name, default)

    def sole_input(self) -> TracedTensor:
        """Return the first argument. Raise `Unsupported` unless only it depends on the input."""
        if self.traced != [self.get(0, "input")]:
            raise Unsupported("with weights that depend on the input")
        return self.traced[0]

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        """Call the function with `tensors` in place of the traced arguments."""
        remaining = list(tensors)

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, TracedTensor):
                leaf = remaining.pop(0)
            # Tensors are copied, because the function may work in place.
            return leaf.clone() if isinstance(leaf, Tensor) else leaf

        arguments, keywords = map_leaves([self.arguments, self.keywords], fill)
        result = self.function(*arguments, **keywords)
        return torch.as_tensor(result if self.result_index is None else result[self.result_index])

    def zeros(self) -> list[Tensor]:
        """Return float64 zeros in the shape of each traced argument."""
        return [torch.zeros(tensor.shape, dtype=torch.float64) for tensor in self.traced]

    def bias(self) -> NDArray[np.float64]:
        """Return the flat result for traced arguments that are all zero."""
        return self.run(self.zeros()).flatten().numpy()

    def cast(self, tensor: TracedTensor) -> Recorded:
        """Return a tensor's values in the result's type. Narrowing is recorded as one rounding."""
        if tensor.dtype.itemsize <= self.dtype.itemsize:
            return tensor.values
        size = len(tensor.values)
        return self.recorder.weighted_sum(
            tensor.values, sparse.eye_array(size), np.zeros(size), Arithmetic(self.dtype)
        )

    def broadcast(self, operand: Any) -> Recorded:
        """Return a traced tensor or a constant, in the result's shape and type."""
        if isinstance(operand, TracedTensor):
            indices = _indices(operand.shape).expand(self.shape).flatten().long().numpy()
            return self.recorder.take(self.cast(operand), indices)
        values = torch.as_tensor(operand, dtype=torch.float64).expand(self.shape)
        return self.recorder.constant(values.flatten().numpy().copy(), self.dtype)

    def apply_weights(self, matrix: Any, channel_axis: int) -> Recorded:
        """Record a dense or convolutional layer whose weights are the sparse `matrix`.

        `channel_axis` is the result's axis of channels, counted from the end, so it is negative.
        """
        arithmetic = Arithmetic(self.dtype)
        if self.folded_bias is not None:
            # The proof must also cover the model as it was before a batch-norm was folded in.
            per_channel = self.folded_bias.cpu().double().view(-1, *[1] * (-channel_axis - 1))
            magnitudes = per_channel.expand(self.shape).flatten().numpy()
            # A folded weight may have underflowed, which is an error that does not scale with it.
            lost = matrix.shape[1] * torch.finfo(self.dtype).tiny / UNIT_ROUNDOFF[self.dtype]
            gain = 1 if self.folded_gain is None else self.folded_gain.item()
            arithmetic = Arithmetic(self.dtype, _BATCH_NORM_ROUNDINGS, magnitudes, lost, gain)
        return self.recorder.weighted_sum(self.sole_input().values, matrix, self.bias(), arithmetic)


def leaves(tree: Any) -> Iterator[Any]:
    """Yield everything that is held in nested lists, tuples and dicts."""
    if isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of nested lists, tuples and dicts, with `change` applied to each leaf."""
    if isinstance(tree, list | tuple):
        branches = [map_leaves(branch, change) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    if isinstance(tree, dict):
        return {key: map_leaves(branch, change) for key, branch in tree.items()}
    return change(tree)


def _indices(shape: Sequence[int], start: int = 0) -> Tensor:
    """Return a float64 tensor in which each element is its own flat index, plus `start`."""
    return torch.arange(start, start + math.prod(shape), dtype=torch.float64).view(tuple(shape))


# Functions that only move values.


def _identity(call: Call) -> Recorded:
    """Record a function that keeps the values and their order, such as a reshape or a cast."""
    tensor = call.sole_input()
    if tensor.shape.numel() != call.shape.numel():
        raise Unsupported("to read the bits of one type as another")
    return call.cast(tensor)


def _dropout(call: Call) -> Recorded:
    """Record a dropout that is switched off, and raise `Unsupported` for an active one."""
    if call.get(2, "training", call.keywords.get("train", True)) and call.get(1, "p", 0.5):
        raise Unsupported("at random, as in training")
    return _identity(call)


def _rearrange(call: Call) -> Recorded:
    """Record a function whose every result is a copy of one value, or a constant.

    The function is run on the values' indices, counted from 1, which shows where each value goes.
    """
    tensors = call.traced
    starts = np.cumsum([1, *(tensor.shape.numel() for tensor in tensors)]).tolist()
    numbered = [_indices(each.shape, start) for each, start in zip(tensors, starts, strict=False)]
    moved, bias = call.run(numbered).flatten().numpy(), call.bias()
    indices, parts = moved - 1, [call.cast(tensor) for tensor in tensors]
    # A result that is the same for indices as for zeros is a constant, such as padding.
    is_constant = (moved == bias) | np.isnan(bias)
    if is_constant.any():
        parts.append(call.recorder.constant(bias[is_constant], call.dtype))
        indices[is_constant] = starts[-1] - 1 + np.arange(is_constant.sum())
    return call.recorder.take(call.recorder.concatenate(parts), indices.astype(np.int64))


# Affine functions.


def _elementwise(call: Call, arithmetic: Arithmetic) -> Recorded:
    """Record a function that is `a * x + b * y + ... + bias` for each element of its operands.

    The slopes a, b, ... are measured by running the function.
    """
    bias, slopes = call.bias(), []
    for position in range(len(call.traced)):
        # With so large a step, the bias is too small to disturb the measured slope.
        step, probes = 2.0**300, call.zeros()
        probes[position] += step
        slopes.append(sparse.diags_array((call.run(probes).flatten().numpy() - bias) / step))
    operands = call.recorder.concatenate([call.broadcast(tensor) for tensor in call.traced])
    return call.recorder.weighted_sum(operands, sparse.hstack(slopes), bias, arithmetic)


def _addition(call: Call) -> Recorded:
    """Record a sum, a difference or a negation. An `alpha` other than 1 adds roundings."""
    # An older form of `add` takes its factor between the two operands.
    factor = call.arguments[1] if len(call.arguments) > 2 else call.keywords.get("alpha", 1)
    if isinstance(factor, TracedTensor):
        raise Unsupported("with a factor that depends on the input")
    return _elementwise(call, Arithmetic(call.dtype, _SCALING_ROUNDINGS if factor != 1 else 0))


def _product(call: Call) -> Recorded:
    """Record a product with a constant. The factors are the last two arguments, as in `addcmul`."""
    traced_factors = sum(isinstance(factor, TracedTensor) for factor in call.arguments[-2:])
    if traced_factors > 1 or any(isinstance(each, TracedTensor) for each in call.keywords.values()):
        raise Unsupported("of two values that both depend on the input")
    return _elementwise(call, Arithmetic(call.dtype, _SCALING_ROUNDINGS))


def _quotient(call: Call) -> Recorded:
    """Record a division by a constant."""
    if call.keywords.get("rounding_mode") or call.traced != [call.get(0, "input")]:
        raise Unsupported("with rounding, or by a value that depends on the input")
    return _elementwise(call, Arithmetic(call.dtype, _SCALING_ROUNDINGS))


def _batch_norm(call: Call) -> Recorded:
    """Record a batch-norm with stored statistics, which scales and shifts each channel."""
    tensor = call.sole_input()
    if call.get(5, "training", False):
        raise Unsupported("with the statistics of its batch")
    # The shift and the scaled mean may cancel, but each is rounded at its own magnitude.
    shift = call.get(4 if call.function is functional.batch_norm else 2, "bias")
    shift = torch.zeros(1) if shift is None else shift
    shift = shift.view(-1, *[1] * (len(tensor.shape) - 2)).expand(call.shape).flatten().numpy()
    magnitudes = abs(shift) + abs(call.bias() - shift)
    return _elementwise(call, Arithmetic(call.dtype, _BATCH_NORM_ROUNDINGS, magnitudes))


def _dense(call: Call) -> Recorded:
    """Record a dense layer, which applies its weights to each row of the last axis."""
    tensor, weight = call.sole_input(), call.get(1, "weight").numpy()
    rows = tensor.shape[:-1].numel()
    if rows * weight.size > MAX_WEIGHTS:
        raise TooLarge
    matrix = sparse.csr_array(np.atleast_2d(weight))
    if rows != 1:
        matrix = sparse.kron(sparse.eye_array(rows), matrix)
    return call.apply_weights(matrix, channel_axis=-1)


def _jacobian(call: Call, position: int, dtype: torch.dtype) -> Any:
    """Return the sparse matrix of a call that is affine in its traced argument at `position`."""
    zeros, size = [each.to(dtype) for each in call.zeros()], call.shape.numel()
    if size * zeros[position].numel() > 100 * MAX_WEIGHTS:
        raise TooLarge

    def run(x: Tensor) -> Tensor:
        return call.run([*zeros[:position], x, *zeros[position + 1 :]]).flatten()

    vjp, blocks = torch.func.vjp(run, zeros[position])[1], []
    block_rows = max(1, _JACOBIAN_BLOCK // max(size, zeros[position].numel()))
    for rows in torch.arange(size).split(block_rows):
        (gradients,) = torch.func.vmap(vjp)(functional.one_hot(rows, size).to(dtype))
        blocks.append(sparse.csr_array(gradients.reshape(len(rows), -1).double().numpy()))
    return sparse.vstack(blocks)


def _by_jacobian(call: Call, arithmetic: Arithmetic | None = None) -> Recorded:
    """Record any function that is affine in one tensor. The function's matrix is its Jacobian.

    The Jacobian is computed in float64, or in the type of `arithmetic` if that is given.
    """
    if len(call.traced) > 1:
        raise Unsupported("of two values that both depend on the input")
    # With a `dtype` argument, the function would round its matrix.
    call = replace(call, keywords={k: v for k, v in call.keywords.items() if k != "dtype"})
    matrix = _jacobian(call, 0, arithmetic.dtype if arithmetic else torch.float64)
    arithmetic = arithmetic or Arithmetic(call.dtype, _LINEAR_ROUNDINGS)
    return call.recorder.weighted_sum(call.cast(call.traced[0]), matrix, call.bias(), arithmetic)


def _addmm(call: Call) -> Recorded:
    """Record `beta * input + alpha * mat1 @ mat2`, where at least one matrix is constant."""
    if len(call.arguments) > 3:  # An older form takes its factors between the tensors.
        return _by_jacobian(call)
    if any(isinstance(call.keywords.get(name), TracedTensor) for name in ("alpha", "beta")):
        raise Unsupported("with a factor that depends on the input")
    first, second, alpha = call.get(1, "mat1"), call.get(2, "mat2"), abs(call.get(4, "alpha", 1))
    constants = [matrix for matrix in (first, second) if not isinstance(matrix, TracedTensor)]
    if not constants:
        raise Unsupported("of two values that both depend on the input")
    if len(constants) == 2:
        # The bias is then a product of two constant matrices, which is rounded too.
        magnitudes = (first.abs() @ second.abs() * alpha).flatten().numpy()
        roundings = _LINEAR_ROUNDINGS + len(second)
        return _elementwise(call, Arithmetic(call.dtype, roundings, magnitudes))
    # All terms go into one sum, since a kernel may add `input` at any point.
    matrices = [_jacobian(call, position, torch.float64) for position in range(len(call.traced))]
    values = call.recorder.concatenate([call.cast(tensor) for tensor in call.traced])
    gain = 1 if alpha == 1 else max(alpha, constants[0].abs().sum().item())
    arithmetic = Arithmetic(call.dtype, _LINEAR_ROUNDINGS, gain=float(gain))
    return call.recorder.weighted_sum(values, sparse.hstack(matrices), call.bias(), arithmetic)


def _interpolation(call: Call) -> Recorded:
    """Record a resize.

    Torch computes the weights from the pixels' coordinates, in the values' own type. So the
    weights have an error of their own, which grows with the sides of the image.
    """
    sides = call.sole_input().shape[2:]
    is_copy = str(call.get(3, "mode", "nearest")).startswith("nearest")
    weight_error = 0 if is_copy else 32 * sum(sides)
    return _by_jacobian(call, Arithmetic(call.dtype, _LINEAR_ROUNDINGS, weight_error=weight_error))


def _sliding_windows(
    indices: Tensor, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> Tensor:
    """Return the index under each tap of a sliding window, as `[channels, taps, *positions]`.

    `indices` count from 1, so that 0 in the result means padding. A tap is one cell of the kernel.
    """
    one_hot_kernels = torch.eye(math.prod(kernel), dtype=torch.float64).view(-1, 1, *kernel)
    convolve = getattr(functional, f"conv{len(kernel)}d")
    channels = indices.reshape(-1, 1, *indices.shape[-len(kernel) :])
    windows: Tensor = convolve(channels, one_hot_kernels, None, stride, padding, dilation)
    return windows.round().long()


def _convolution(call: Call) -> Recorded:
    """Record a convolution as a sparse matrix, with one row for each value of the result."""
    tensor, weight, groups = call.sole_input(), call.get(1, "weight"), call.get(6, "groups", 1)
    if call.shape.numel() * weight[0].numel() > MAX_WEIGHTS:
        raise TooLarge
    geometry = call.get(3, "stride", 1), call.get(4, "padding", 0), call.get(5, "dilation", 1)
    taps = _sliding_windows(_indices(tensor.shape, 1), weight.shape[2:], *geometry).flatten(2)
    # Broadcast both to [images, groups, filters, positions, weights], and then to [rows, weights].
    columns = taps.reshape(-1, groups, 1, weight[0].numel(), taps.shape[2]).transpose(3, 4) - 1
    weights = weight.reshape(1, groups, len(weight) // groups, 1, -1)
    columns, weights = (x.flatten(0, 3) for x in torch.broadcast_tensors(columns, weights))
    is_inside = columns >= 0
    row_starts = functional.pad(is_inside.sum(1).cumsum(0), (1, 0))
    parts = weights[is_inside].numpy(), columns[is_inside].numpy(), row_starts.numpy()
    matrix = sparse.csr_array(parts, (len(columns), tensor.shape.numel()))
    return call.apply_weights(matrix, channel_axis=1 - weight.ndim)


# Piecewise linear functions, which need ReLUs.


def _window_maxima(call: Call, tensor: TracedTensor, windows: Tensor) -> Recorded:
    """Record the maximum of each window. `windows` has `[window size, results]` indices from 1.

    Padding is index 0, or a value of minus infinity. It is replaced by another value of the same
    window, which leaves the maximum as it is.
    """
    is_value = torch.from_numpy(np.append(False, tensor.values.affine.bias > -np.inf))[windows]
    windows = windows.where(is_value, windows.where(is_value, 0).amax(0))
    if not windows.all():
        raise Unsupported("with a window that holds only padding")
    return call.recorder.maximum(tensor.values, windows.numpy() - 1)


def _max_pool(rank: int, call: Call) -> Recorded:
    """Record a max-pool over the last `rank` axes."""

    def per_axis(size: Any) -> list[int]:
        sizes = list(size) if isinstance(size, Sequence) else [size]
        return (sizes * rank)[:rank]

    tensor, kernel = call.sole_input(), per_axis(call.get(1, "kernel_size"))
    stride, padding = per_axis(call.get(2, "stride") or kernel), per_axis(call.get(3, "padding", 0))
    # With ceil_mode, the last windows reach beyond the end. So pad each end by one more stride,
    # and then keep only as many windows as the result has.
    beyond = [side for step in reversed(stride) for side in (0, step)]
    indices = functional.pad(_indices(tensor.shape, 1), beyond)
    taps = _sliding_windows(indices, kernel, stride, padding, call.get(4, "dilation", 1))
    for axis in range(-rank, 0):
        taps = taps.narrow(axis, 0, call.shape[axis])
    return _window_maxima(call, tensor, taps.transpose(0, 1).flatten(1))


def _adaptive_max_pool(rank: int, call: Call) -> Recorded:
    """Record an adaptive max-pool whose windows are all equal, as a plain max-pool."""
    tensor = call.sole_input()
    sides = list(zip(tensor.shape[-rank:], call.shape[-rank:], strict=True))
    if any(before % after for before, after in sides):
        raise Unsupported("with windows of several sizes")
    kernel = [before // after for before, after in sides]
    return _max_pool(rank, replace(call, arguments=(tensor, kernel), keywords={}))


def _amax(call: Call) -> Recorded:
    """Record the maximum along some axes, or along all axes if none is named."""
    tensor, axes = call.sole_input(), call.get(1, "dim", ())
    axes = [axes] if isinstance(axes, int) else list(axes)
    axes = axes or list(range(len(tensor.shape)))
    indices = _indices(tensor.shape, 1).long().movedim(axes, list(range(len(axes))))
    return _window_maxima(call, tensor, indices.reshape(-1, call.shape.numel()))


def _maximum_or_minimum(
    call: Call, first: Recorded, second: Recorded, is_minimum: bool
) -> Recorded:
    """Record the larger or the smaller of each pair of values, by `min(a, b) = -max(-a, -b)`.

    A constant that is infinite, or the largest float, stands for no limit. Such a pair needs no
    ReLU, since the result is the other value.
    """
    recorder, count = call.recorder, len(first)
    values = recorder.concatenate([first, second])
    values = recorder.negate(values) if is_minimum else values
    can_win = (values.affine.bias > -torch.finfo(call.dtype).max).reshape(2, count)
    pairs = np.arange(2 * count).reshape(2, count)
    indices, needs_relu = np.where(can_win[0], pairs[0], pairs[1]), can_win.all(0)
    if needs_relu.any():
        indices[needs_relu] = 2 * count + np.arange(needs_relu.sum())
        values = recorder.concatenate([values, recorder.maximum(values, pairs[:, needs_relu])])
    result = recorder.take(values, indices)
    return recorder.negate(result) if is_minimum else result


def _pairwise_extreme(call: Call, is_minimum: bool) -> Recorded:
    """Record `torch.minimum` or `torch.maximum`."""
    first, second = call.broadcast(call.get(0, "input")), call.broadcast(call.get(1, "other"))
    return _maximum_or_minimum(call, first, second, is_minimum)


def _clamp(call: Call, low: Any, high: Any) -> Recorded:
    """Record `min(high, max(low, input))`. Either limit may be None."""
    values = call.broadcast(call.get(0, "input"))
    if isinstance(low, int | float) and low == 0:
        values = call.recorder.relu(values)
    elif low is not None:
        values = _maximum_or_minimum(call, call.broadcast(low), values, is_minimum=False)
    if high is not None:
        values = _maximum_or_minimum(call, call.broadcast(high), values, is_minimum=True)
    return values


def _leaky_relu(call: Call, slope: float) -> Recorded:
    """Record `slope * x + (1 - slope) * relu(x)`. A slope of -1 gives the absolute value."""
    recorder, values = call.recorder, call.sole_input().values
    both, size = recorder.concatenate([values, recorder.relu(values)]), len(values)
    matrix = sparse.hstack([sparse.eye_array(size) * float(s) for s in (slope, 1 - slope)])
    arithmetic = Arithmetic(call.dtype, _SCALING_ROUNDINGS)
    return recorder.weighted_sum(both, matrix, np.zeros(size), arithmetic)


_Rule = Callable[[Call], Recorded]


def _for_each(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


#: The rule for each function, by its name without the underscores of in-place and operator forms.
RULES: dict[str, _Rule] = {
    **_for_each("clone contiguous cpu detach double flatten float reshape squeeze to", _identity),
    **_for_each("type unflatten unsqueeze view", _identity),
    **_for_each("alpha_dropout dropout dropout1d dropout2d dropout3d feature_dropout", _dropout),
    **_for_each("T cat chunk concat concatenate expand flip getitem index_select", _rearrange),
    **_for_each("movedim narrow pad permute repeat roll select slice split stack t", _rearrange),
    **_for_each("tile transpose pixel_shuffle pixel_unshuffle unbind unfold", _rearrange),
    **_for_each("add iadd isub neg radd rsub sub", _addition),
    **_for_each("addcmul imul mul rmul", _product),
    **_for_each("div idiv itruediv true_divide truediv", _quotient),
    **_for_each("matmul mean mm rmatmul sum", _by_jacobian),
    **{f"avg_pool{rank}d": _by_jacobian for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": _by_jacobian for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _by_jacobian for rank in (1, 2, 3)},
    **{f"conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive_max_pool, rank) for rank in (1, 2, 3)},
    "abs": partial(_leaky_relu, slope=-1),
    "addmm": _addmm,
    "amax": _amax,
    "batch_norm": _batch_norm,
    "clamp": lambda call: _clamp(call, call.get(1, "min"), call.get(2, "max")),
    "hardtanh": lambda call: _clamp(call, call.get(1, "min_val", -1), call.get(2, "max_val", 1)),
    "interpolate": _interpolation,
    "leaky_relu": lambda call: _leaky_relu(call, call.get(1, "negative_slope", 0.01)),
    "linear": _dense,
    "maximum": partial(_pairwise_extreme, is_minimum=False),
    "minimum": partial(_pairwise_extreme, is_minimum=True),
    "relu": lambda call: call.recorder.relu(call.sole_input().values),
    "relu6": partial(_clamp, low=0, high=6),
}


def tracing_work(name: str, arguments: Sequence[Any], size: int) -> int:
    """Estimate the work of tracing a call with `size` results, in connections between values."""
    rule, sizes = (
        RULES.get(name),
        [leaf.shape for leaf in leaves(arguments) if hasattr(leaf, "shape")],
    )
    if rule in (_convolution, _dense) and len(sizes) > 1:
        return size * math.prod(sizes[1][1:])
    if rule in (_by_jacobian, _addmm, _interpolation):
        return size * max(map(math.prod, sizes)) // _JACOBIAN_ENTRIES_PER_CONNECTION
    return size
