"""The torch functions that a verified model may call, and what each does to affine values."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from fuzzcore.proving.network.affine import MOST_WEIGHTS, Affine, Circuit, TooLarge

_PROBED_VALUES = 2**22


class Unsupported(Exception):
    """Its text, if any, says which use of the function is."""


@dataclass(eq=False)
class Value:
    """A tensor that depends on the input."""

    shape: torch.Size
    affine: Affine


@dataclass(frozen=True)
class Call:
    """With a `Value` for each tensor that depends on the input, and the others in float64."""

    circuit: Circuit
    function: Callable[..., Any]
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    #: Of the result, or of the one that is meant among several.
    shape: torch.Size
    part: int | None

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

    def bias(self) -> Affine:
        return Affine.constant(self.run(self.zeros()).flatten().numpy())

    def operand(self, given: Any) -> Affine:
        """Broadcast to the result's shape."""
        if isinstance(given, Value):
            return given.affine[_numbered(given.shape).expand(self.shape).flatten().long().numpy()]
        values = torch.as_tensor(given, dtype=torch.float64).expand(self.shape)
        return Affine.constant(values.flatten().numpy().copy())


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def replaced(tree: Any, change: Callable[[Any], Any]) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(replaced(branch, change) for branch in tree)
    if isinstance(tree, dict):
        return {key: replaced(branch, change) for key, branch in tree.items()}
    return change(tree)


def _numbered(shape: Sequence[int], start: int = 0) -> Tensor:
    return torch.arange(start, start + math.prod(shape), dtype=torch.float64).view(tuple(shape))


def _same(call: Call) -> Affine:
    return call.only_first().affine


def _dropout(call: Call) -> Affine:
    if call.get(2, "training", call.keywords.get("train", True)) and call.get(1, "p", 0.5):
        raise Unsupported("at random, as in training")
    return _same(call)


def _moving(call: Call) -> Affine:
    """It is run on the values' numbers, which shows where each goes."""
    starts = np.cumsum([1, *(value.shape.numel() for value in call.values)]).tolist()
    numbers = call.run([_numbered(v.shape, n) for v, n in zip(call.values, starts, strict=False)])
    bias = call.bias()
    places = np.where(numbers.flatten().numpy() == bias.bias, 0, numbers.flatten().numpy())
    sources = Affine.stacked([Affine.constant(np.zeros(1)), *(v.affine for v in call.values)])
    return sources[places.astype(np.int64)] + bias


def _elementwise(call: Call) -> Affine:
    total = bias = call.bias()
    for place, value in enumerate(call.values):
        # A large step keeps a slope exact beside a large bias.
        step, probes = 2.0**40, call.zeros()
        probes[place] += step
        slopes = (call.run(probes).flatten().numpy() - bias.bias) / step
        total += call.operand(value).scaled(slopes)
    return total


def _product(call: Call) -> Affine:
    if sum(isinstance(factor, Value) for factor in call.arguments[-2:]) > 1 or any(
        isinstance(factor, Value) for factor in call.keywords.values()
    ):
        raise Unsupported("of two values that both depend on the input")
    return _elementwise(call)


def _quotient(call: Call) -> Affine:
    if call.keywords.get("rounding_mode") or call.values != [call.get(0, "input")]:
        raise Unsupported("with rounding, or by a value that depends on the input")
    return _elementwise(call)


def _batch_norm(call: Call) -> Affine:
    call.only_first()
    if call.get(5, "training", False):
        raise Unsupported("with the statistics of its batch")
    return _elementwise(call)


def _linear(call: Call) -> Affine:
    value, weight = call.only_first(), call.get(1, "weight").numpy()
    rows = value.shape[:-1].numel()
    if rows * weight.size > MOST_WEIGHTS:
        raise TooLarge
    matrix = sparse.kron(sparse.eye_array(rows), sparse.csr_array(np.atleast_2d(weight)))
    return value.affine.mapped(matrix) + call.bias()


def _probed(call: Call) -> Affine:
    """Any function that is linear in one tensor. Its matrix is its gradient."""
    if len(call.values) > 1:
        raise Unsupported("of two values that both depend on the input")
    (value,), size = call.values, call.shape.numel()
    if size * value.shape.numel() > 100 * MOST_WEIGHTS:
        raise TooLarge
    pull = torch.func.vjp(lambda x: call.run([x]).flatten(), call.zeros()[0])[1]
    blocks = []
    for rows in torch.arange(size).split(max(1, _PROBED_VALUES // max(size, len(value.affine)))):
        (gradients,) = torch.func.vmap(pull)(functional.one_hot(rows, size).double())
        blocks.append(sparse.csr_array(gradients.reshape(len(rows), -1).numpy()))
    return value.affine.mapped(sparse.vstack(blocks)) + call.bias()


def _taps(numbers: Tensor, kernel: Sequence[int], *geometry: Any) -> Tensor:
    """`[images, taps, *places]`: the number under each tap of a window, or 0 for padding."""
    picks = torch.eye(math.prod(kernel), dtype=torch.float64).view(-1, 1, *kernel)
    convolve = getattr(functional, f"conv{len(kernel)}d")
    images = numbers.reshape(-1, 1, *numbers.shape[-len(kernel) :])
    return torch.as_tensor(convolve(images, picks, None, *geometry)).round().long()


def _convolution(call: Call) -> Affine:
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
    return value.affine.mapped(matrix) + call.bias()


def _largest(call: Call, value: Value, windows: Tensor) -> Affine:
    """`windows` are `[taps, results]` numbers from 1, where 0 is padding."""
    is_real = torch.from_numpy(np.append(False, value.affine.bias > -np.inf))[windows]
    windows = windows.where(is_real, (windows * is_real).amax(0))
    if not windows.all():
        raise Unsupported("with a window that holds only padding")
    return call.circuit.largest(value.affine, windows.numpy() - 1)


def _max_pool(rank: int, call: Call) -> Affine:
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


def _adaptive_max_pool(rank: int, call: Call) -> Affine:
    value = call.only_first()
    sides = list(zip(value.shape[-rank:], call.shape[-rank:], strict=True))
    if any(before % after for before, after in sides):
        raise Unsupported("with windows of several sizes")
    window = [before // after for before, after in sides]
    return _max_pool(rank, replace(call, arguments=(value, window), keywords={}))


def _amax(call: Call) -> Affine:
    value, axes = call.only_first(), call.get(1, "dim", ())
    axes = [axes] if isinstance(axes, int) else list(axes) or list(range(len(value.shape)))
    numbers = _numbered(value.shape, 1).long().movedim(axes, list(range(len(axes))))
    return _largest(call, value, numbers.reshape(-1, call.shape.numel()))


def _extreme(sign: float, call: Call) -> Affine:
    pair = call.get(0, "input"), call.get(1, "other")
    return call.circuit.maximum(*(call.operand(x).scaled(sign) for x in pair)).scaled(sign)


def _between(call: Call, low: Any, high: Any) -> Affine:
    values = call.operand(call.get(0, "input"))
    for sign, end in ((1.0, low), (-1.0, high)):
        if end is not None:
            pair = call.operand(end).scaled(sign), values.scaled(sign)
            values = call.circuit.maximum(*pair).scaled(sign)
    return values


def _leaky(call: Call, slope: float) -> Affine:
    values = call.only_first().affine
    return values.scaled(slope) + call.circuit.relu(values).scaled(1 - slope)


def _all(names: str, rule: Callable[[Call], Affine]) -> dict[str, Callable[[Call], Affine]]:
    return dict.fromkeys(names.split(), rule)


#: By a function's name, without the underscores of its in-place and operator forms.
RULES: dict[str, Callable[[Call], Affine]] = {
    **_all("clone contiguous cpu detach double flatten float reshape squeeze to", _same),
    **_all("type unflatten unsqueeze view", _same),
    **_all("alpha_dropout dropout dropout1d dropout2d dropout3d feature_dropout", _dropout),
    **_all("T cat chunk concat concatenate expand flip getitem index_select movedim", _moving),
    **_all("narrow pad permute repeat roll select slice split stack t tile transpose", _moving),
    **_all("pixel_shuffle pixel_unshuffle unbind unfold", _moving),
    **_all("add iadd isub neg radd rsub sub", _elementwise),
    **_all("addcmul imul mul rmul", _product),
    **_all("div idiv itruediv true_divide truediv", _quotient),
    **_all("addmm interpolate matmul mean mm rmatmul sum", _probed),
    **{f"{kind}{rank}d": _probed for rank in (1, 2, 3) for kind in ("avg_pool", "conv_transpose")},
    **{f"adaptive_avg_pool{rank}d": _probed for rank in (1, 2, 3)},
    **{f"conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive_max_pool, rank) for rank in (1, 2, 3)},
    "abs": lambda call: _leaky(call, -1),
    "amax": _amax,
    "batch_norm": _batch_norm,
    "clamp": lambda call: _between(call, call.get(1, "min"), call.get(2, "max")),
    "hardtanh": lambda c: _between(c, c.get(1, "min_val", -1), c.get(2, "max_val", 1)),
    "leaky_relu": lambda call: _leaky(call, call.get(1, "negative_slope", 0.01)),
    "linear": _linear,
    "maximum": partial(_extreme, 1.0),
    "minimum": partial(_extreme, -1.0),
    "relu": lambda call: call.circuit.relu(call.only_first().affine),
    "relu6": lambda call: _between(call, 0, 6),
}
