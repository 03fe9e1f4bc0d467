"""The torch functions that a verified model may call, and what each does to affine values."""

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

from fuzzcore.verification.network.affine import MOST_WEIGHTS, TooLarge
from fuzzcore.verification.network.rounding import Arithmetic, Computed, Recording

_PROBED_VALUES = 2**22
#: How often a term may be rounded. A scaling casts its factor, may invert it, and multiplies. An
#: average or a product of matrices may be scaled as well. Batch-norm also computes its factor.
_IN_SCALING, _IN_PROBED, _IN_BATCH_NORM = 3, 4, 12


class Unsupported(Exception):
    """Its text, if any, says which use of the function is."""


@dataclass(eq=False)
class Value:
    """A tensor that depends on the input."""

    shape: torch.Size
    dtype: torch.dtype
    computed: Computed


@dataclass(frozen=True)
class Call:
    """With a `Value` for each tensor that depends on the input, and the others in float64."""

    recording: Recording
    function: Callable[..., Any]
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    #: Of the result, or of the one that is meant among several.
    shape: torch.Size
    dtype: torch.dtype
    part: int | None
    #: If a loader folded other operations into this layer, the summed sizes of each bias's parts.
    folded: Tensor | None = None

    @property
    def values(self) -> list[Value]:
        return [leaf for leaf in leaves([self.arguments, self.keywords]) if isinstance(leaf, Value)]

    def get(self, place: int, name: str, default: Any = None) -> Any:
        is_positional = place < len(self.arguments)
        return self.arguments[place] if is_positional else self.keywords.get(name, default)

    def only_first(self) -> Value:
        first = self.get(0, "input")
        if self.values != [first]:
            raise Unsupported("with weights that depend on the input")
        return self.values[0]

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        """With these in the places of its values."""
        waiting = list(tensors)

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):  # the function may work in place
                return leaf.clone()
            return waiting.pop(0).clone() if isinstance(leaf, Value) else leaf

        arguments, keywords = replaced([self.arguments, self.keywords], filled)
        result = self.function(*arguments, **keywords)
        return torch.as_tensor(result if self.part is None else result[self.part])

    def zeros(self) -> list[Tensor]:
        return [torch.zeros(value.shape, dtype=torch.float64) for value in self.values]

    def bias(self) -> NDArray[np.float64]:
        return self.run(self.zeros()).flatten().numpy()

    def cast(self, value: Value) -> Computed:
        """In the result's type."""
        if value.dtype.itemsize <= self.dtype.itemsize:
            return value.computed
        size, how = len(value.computed), Arithmetic(self.dtype)
        return self.recording.sum(value.computed, sparse.eye_array(size), np.zeros(size), how)

    def operand(self, given: Any) -> Computed:
        """Broadcast to the result's shape."""
        if isinstance(given, Value):
            rows = _numbered(given.shape).expand(self.shape).flatten().long().numpy()
            return self.recording.take(self.cast(given), rows)
        values = torch.as_tensor(given, dtype=torch.float64).expand(self.shape)
        return self.recording.constant(values.flatten().numpy().copy(), self.dtype)

    def weighted(self, matrix: Any, channels: int) -> Computed:
        """The result of a layer with weights, whose channels lie along this axis."""
        how = Arithmetic(self.dtype)
        if self.folded is not None:
            sizes = self.folded.cpu().double().view(-1, *[1] * (-channels - 1)).expand(self.shape)
            how = Arithmetic(self.dtype, _IN_BATCH_NORM, sizes.flatten().numpy())
        return self.recording.sum(self.only_first().computed, matrix, self.bias(), how)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def replaced(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, list | tuple):
        branches = [replaced(branch, change) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    if isinstance(tree, dict):
        return {key: replaced(branch, change) for key, branch in tree.items()}
    return change(tree)


def _numbered(shape: Sequence[int], start: int = 0) -> Tensor:
    return torch.arange(start, start + math.prod(shape), dtype=torch.float64).view(tuple(shape))


def _same(call: Call) -> Computed:
    if (value := call.only_first()).shape.numel() != call.shape.numel():
        raise Unsupported("to read the bits of one type as another")
    return call.cast(value)


def _dropout(call: Call) -> Computed:
    if call.get(2, "training", call.keywords.get("train", True)) and call.get(1, "p", 0.5):
        raise Unsupported("at random, as in training")
    return _same(call)


def _moving(call: Call) -> Computed:
    """It is run on the values' numbers, which shows where each goes."""
    starts = np.cumsum([1, *(value.shape.numel() for value in call.values)]).tolist()
    numbers = call.run([_numbered(v.shape, n) for v, n in zip(call.values, starts, strict=False)])
    places, bias = numbers.flatten().numpy() - 1, call.bias()
    sources = [call.cast(value) for value in call.values]
    if (is_constant := (numbers.flatten().numpy() == bias) | np.isnan(bias)).any():
        sources.append(call.recording.constant(bias[is_constant], call.dtype))
        places[is_constant] = starts[-1] - 1 + np.arange(is_constant.sum())
    return call.recording.take(call.recording.stacked(sources), places.astype(np.int64))


def _elementwise(call: Call, how: Arithmetic) -> Computed:
    bias, slopes = call.bias(), []
    for place in range(len(call.values)):
        # A large step keeps a slope exact beside a large bias.
        step, probes = 2.0**300, call.zeros()
        probes[place] += step
        slopes.append(sparse.diags_array((call.run(probes).flatten().numpy() - bias) / step))
    operands = call.recording.stacked([call.operand(value) for value in call.values])
    return call.recording.sum(operands, sparse.hstack(slopes), bias, how)


def _addition(call: Call) -> Computed:
    # An older form of `add` takes its factor between the two operands.
    factor = call.arguments[1] if len(call.arguments) > 2 else call.keywords.get("alpha", 1)
    if isinstance(factor, Value):
        raise Unsupported("with a factor that depends on the input")
    is_scaled = bool(factor != 1)
    return _elementwise(call, Arithmetic(call.dtype, _IN_SCALING * is_scaled))


def _product(call: Call) -> Computed:
    if sum(isinstance(factor, Value) for factor in call.arguments[-2:]) > 1 or any(
        isinstance(factor, Value) for factor in call.keywords.values()
    ):
        raise Unsupported("of two values that both depend on the input")
    return _elementwise(call, Arithmetic(call.dtype, _IN_SCALING))


def _quotient(call: Call) -> Computed:
    if call.keywords.get("rounding_mode") or call.values != [call.get(0, "input")]:
        raise Unsupported("with rounding, or by a value that depends on the input")
    return _elementwise(call, Arithmetic(call.dtype, _IN_SCALING))


def _batch_norm(call: Call) -> Computed:
    value = call.only_first()
    if call.get(5, "training", False):
        raise Unsupported("with the statistics of its batch")
    # The shift and the scaled mean may cancel, but each is rounded at its own size.
    shift = call.get(4 if call.function is functional.batch_norm else 2, "bias")
    shift = torch.zeros(1) if shift is None else shift
    shift = shift.view(-1, *[1] * (len(value.shape) - 2)).expand(call.shape).flatten().numpy()
    sizes = abs(shift) + abs(call.bias() - shift)
    return _elementwise(call, Arithmetic(call.dtype, _IN_BATCH_NORM, sizes))


def _linear(call: Call) -> Computed:
    value, weight = call.only_first(), call.get(1, "weight").numpy()
    rows = value.shape[:-1].numel()
    if rows * weight.size > MOST_WEIGHTS:
        raise TooLarge
    matrix = sparse.csr_array(np.atleast_2d(weight))
    return call.weighted(matrix if rows == 1 else sparse.kron(sparse.eye_array(rows), matrix), -1)


def _probed(call: Call, how: Arithmetic | None = None) -> Computed:
    """Any function that is linear in one tensor. Its matrix is its gradient."""
    if len(call.values) > 1:
        raise Unsupported("of two values that both depend on the input")
    (value,), size = call.values, call.shape.numel()
    if size * value.shape.numel() > 100 * MOST_WEIGHTS:
        raise TooLarge
    # With a `dtype` argument the function would round its matrix.
    call = replace(call, keywords={k: v for k, v in call.keywords.items() if k != "dtype"})
    dtype, blocks = how.dtype if how else torch.float64, []
    pull = torch.func.vjp(lambda x: call.run([x]).flatten(), call.zeros()[0].to(dtype))[1]
    for rows in torch.arange(size).split(max(1, _PROBED_VALUES // max(size, len(value.computed)))):
        (gradients,) = torch.func.vmap(pull)(functional.one_hot(rows, size).to(dtype))
        blocks.append(sparse.csr_array(gradients.reshape(len(rows), -1).double().numpy()))
    how = how or Arithmetic(call.dtype, _IN_PROBED)
    return call.recording.sum(call.cast(value), sparse.vstack(blocks), call.bias(), how)


def _addmm(call: Call) -> Computed:
    if call.values != [call.get(0, "input")]:
        return _probed(call)
    # The bias is then a product of two matrices, which is rounded too.
    sizes = call.get(1, "mat1").abs() @ call.get(2, "mat2").abs() * abs(call.get(4, "alpha", 1))
    roundings = _IN_PROBED + len(call.get(2, "mat2"))
    return _elementwise(call, Arithmetic(call.dtype, roundings, sizes.flatten().numpy()))


def _interpolation(call: Call) -> Computed:
    """Its weights come from the pixels' coordinates, which it computes in the values' own type."""
    sides = call.only_first().shape[2:]
    is_copy = str(call.get(3, "mode", "nearest")).startswith("nearest")
    weight_error = 0 if is_copy else 32 * sum(sides)
    return _probed(call, Arithmetic(call.dtype, _IN_PROBED, weight_error=weight_error))


def _taps(numbers: Tensor, kernel: Sequence[int], *geometry: Any) -> Tensor:
    """`[images, taps, *places]`: the number under each tap of a window, or 0 for padding."""
    picks = torch.eye(math.prod(kernel), dtype=torch.float64).view(-1, 1, *kernel)
    convolve = getattr(functional, f"conv{len(kernel)}d")
    images = numbers.reshape(-1, 1, *numbers.shape[-len(kernel) :])
    return torch.as_tensor(convolve(images, picks, None, *geometry)).round().long()


def _convolution(call: Call) -> Computed:
    value, weight, groups = call.only_first(), call.get(1, "weight"), call.get(6, "groups", 1)
    if call.shape.numel() * weight[0].numel() > MOST_WEIGHTS:
        raise TooLarge
    geometry = call.get(3, "stride", 1), call.get(4, "padding", 0), call.get(5, "dilation", 1)
    taps = _taps(_numbered(value.shape, 1), weight.shape[2:], *geometry).flatten(2)
    # As [images, groups, filters, places, weights].
    columns = taps.reshape(-1, groups, 1, weight[0].numel(), taps.shape[2]).transpose(3, 4) - 1
    weights = weight.reshape(1, groups, len(weight) // groups, 1, -1)
    columns, weights = (x.flatten(0, 3) for x in torch.broadcast_tensors(columns, weights))
    used = columns >= 0
    starts = functional.pad(used.sum(1).cumsum(0), (1, 0))
    parts = weights[used].numpy(), columns[used].numpy(), starts.numpy()
    matrix = sparse.csr_array(parts, (len(columns), value.shape.numel()))
    return call.weighted(matrix, 1 - weight.ndim)


def _largest(call: Call, value: Value, windows: Tensor) -> Computed:
    """`windows` are `[taps, results]` numbers from 1, where 0 is padding."""
    is_real = torch.from_numpy(np.append(False, value.computed.affine.bias > -np.inf))[windows]
    windows = windows.where(is_real, (windows * is_real).amax(0))
    if not windows.all():
        raise Unsupported("with a window that holds only padding")
    return call.recording.largest(value.computed, windows.numpy() - 1)


def _max_pool(rank: int, call: Call) -> Computed:
    def sizes(given: Any) -> list[int]:
        return (list(given) if isinstance(given, Sequence) else [given]) * rank

    value, kernel = call.only_first(), sizes(call.get(1, "kernel_size"))[:rank]
    stride = sizes(call.get(2, "stride") or kernel)[:rank]
    geometry = stride, sizes(call.get(3, "padding", 0))[:rank], call.get(4, "dilation", 1)
    # With ceil_mode, the last windows reach beyond the end.
    beyond = [side for step in reversed(stride) for side in (0, step)]
    taps = _taps(functional.pad(_numbered(value.shape, 1), beyond), kernel, *geometry)
    for axis in range(-rank, 0):
        taps = taps.narrow(axis, 0, call.shape[axis])
    return _largest(call, value, taps.transpose(0, 1).flatten(1))


def _adaptive_max_pool(rank: int, call: Call) -> Computed:
    value = call.only_first()
    sides = list(zip(value.shape[-rank:], call.shape[-rank:], strict=True))
    if any(before % after for before, after in sides):
        raise Unsupported("with windows of several sizes")
    window = [before // after for before, after in sides]
    return _max_pool(rank, replace(call, arguments=(value, window), keywords={}))


def _amax(call: Call) -> Computed:
    value, axes = call.only_first(), call.get(1, "dim", ())
    axes = [axes] if isinstance(axes, int) else list(axes) or list(range(len(value.shape)))
    numbers = _numbered(value.shape, 1).long().movedim(axes, list(range(len(axes))))
    return _largest(call, value, numbers.reshape(-1, call.shape.numel()))


def _extreme_of(call: Call, one: Computed, other: Computed, is_least: bool) -> Computed:
    """An infinite constant, or the largest float, stands for no limit and needs no ReLU."""
    recording, count = call.recording, len(one)
    both = recording.stacked([one, other])
    both = recording.negated(both) if is_least else both
    is_limit = (both.affine.bias > -torch.finfo(call.dtype).max).reshape(2, count)
    windows = np.arange(2 * count).reshape(2, count)
    places, is_open = np.where(is_limit[0], windows[0], windows[1]), is_limit.all(0)
    if is_open.any():
        places[is_open] = 2 * count + np.arange(is_open.sum())
        both = recording.stacked([both, recording.largest(both, windows[:, is_open])])
    result = recording.take(both, places)
    return recording.negated(result) if is_least else result


def _extreme(is_least: bool, call: Call) -> Computed:
    one, other = call.operand(call.get(0, "input")), call.operand(call.get(1, "other"))
    return _extreme_of(call, one, other, is_least)


def _between(call: Call, low: Any, high: Any) -> Computed:
    values = call.operand(call.get(0, "input"))
    if isinstance(low, int | float) and low == 0:
        values, low = call.recording.relu(values), None
    for is_least, end in ((False, low), (True, high)):
        if end is not None:
            values = _extreme_of(call, call.operand(end), values, is_least)
    return values


def _leaky(call: Call, slope: float) -> Computed:
    values = call.only_first().computed
    both, same = call.recording.stacked([values, call.recording.relu(values)]), len(values)
    matrix = sparse.hstack([sparse.eye_array(same) * float(s) for s in (slope, 1 - slope)])
    return call.recording.sum(both, matrix, np.zeros(same), Arithmetic(call.dtype, _IN_SCALING))


def _all(names: str, rule: Callable[[Call], Computed]) -> dict[str, Callable[[Call], Computed]]:
    return dict.fromkeys(names.split(), rule)


#: By a function's name, without the underscores of its in-place and operator forms.
RULES: dict[str, Callable[[Call], Computed]] = {
    **_all("clone contiguous cpu detach double flatten float reshape squeeze to", _same),
    **_all("type unflatten unsqueeze view", _same),
    **_all("alpha_dropout dropout dropout1d dropout2d dropout3d feature_dropout", _dropout),
    **_all("T cat chunk concat concatenate expand flip getitem index_select movedim", _moving),
    **_all("narrow pad permute repeat roll select slice split stack t tile transpose", _moving),
    **_all("pixel_shuffle pixel_unshuffle unbind unfold", _moving),
    **_all("add iadd isub neg radd rsub sub", _addition),
    **_all("addcmul imul mul rmul", _product),
    **_all("div idiv itruediv true_divide truediv", _quotient),
    **_all("matmul mean mm rmatmul sum", _probed),
    **{f"{kind}{rank}d": _probed for rank in (1, 2, 3) for kind in ("avg_pool", "conv_transpose")},
    **{f"adaptive_avg_pool{rank}d": _probed for rank in (1, 2, 3)},
    **{f"conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive_max_pool, rank) for rank in (1, 2, 3)},
    "abs": lambda call: _leaky(call, -1),
    "addmm": _addmm,
    "amax": _amax,
    "batch_norm": _batch_norm,
    "clamp": lambda call: _between(call, call.get(1, "min"), call.get(2, "max")),
    "hardtanh": lambda c: _between(c, c.get(1, "min_val", -1), c.get(2, "max_val", 1)),
    "interpolate": _interpolation,
    "leaky_relu": lambda call: _leaky(call, call.get(1, "negative_slope", 0.01)),
    "linear": _linear,
    "maximum": partial(_extreme, False),
    "minimum": partial(_extreme, True),
    "relu": lambda call: call.recording.relu(call.only_first().computed),
    "relu6": lambda call: _between(call, 0, 6),
}
