"""Passing gradients straight through the steps of a model, as if they were not there.

Rounding has a gradient of zero, and a cast to integers has none. A model with either would look
robust to a search that follows gradients. The model's answers stay exactly as they are.

A *threshold* is a sign, a comparison or a remainder. Thresholds are also parts of smooth functions,
as in `x * (x > 0)`, whose gradients this would spoil. So they are passed only if a model has no
gradient otherwise.

A *dead zone* is a range in which a value of the input has no gradient, because of a ReLU or a cut
before the first layer. It may be a single level, as in `relu(x)`, and yet hide a black background.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

_ROUNDING_NODES = ("RoundBackward", "FloorBackward", "CeilBackward", "TruncBackward")
_THRESHOLD_NODES = ("SignBackward", "SgnBackward")
_DEAD_ZONE_NODES = tuple(
    f"{name}Backward"
    for name in (
        *("Relu", "Threshold", "Abs", "Clamp", "ClampMin", "ClampMax", "Hardtanh", "Maximum"),
        *("Minimum", "Hardshrink", "Softshrink", "Where", "MaskedFill", "IndexPut", "Mul", "Pow"),
    )
)
#: Parts of the names of the nodes that mix values, as dense layers and convolutions do.
_MIXING_NODES = ("conv", "mmbackward", "mvbackward", "linear")

_CASTS = ("to", "to_copy", "type", "type_as", "byte", "char", "short", "int", "long")
#: By the names of a function that makes steps: a smooth function with the same trend.
_SMOOTH: dict[tuple[str, ...], Callable[..., Any]] = {
    _CASTS: lambda x, *_, **__: x,
    ("floordiv", "floor_divide"): lambda x, y: x / y,
    ("rshift", "bitwise_right_shift"): lambda x, bits: x / 2**bits,
    ("lshift", "bitwise_left_shift"): lambda x, bits: x * 2**bits,
    ("and", "bitwise_and"): lambda x, mask: x * (mask != 0),
}
_SMOOTH_THRESHOLDS: dict[tuple[str, ...], Callable[..., Any]] = {
    ("gt", "ge", "greater", "greater_equal"): lambda x, y: x - y,
    ("lt", "le", "less", "less_equal"): lambda x, y: y - x,
    ("mod", "fmod", "remainder"): lambda x, _: x * 0,
    ("where",): lambda condition, x, y: condition * x + (1 - condition) * y,
}


class StraightThrough(TorchFunctionMode):
    """Keeps the gradients of one forward pass alive across its steps.

    Run the pass within a `with` block, and then call `finish`.
    """

    def __init__(self, passes_thresholds: bool, passes_dead_zones: bool) -> None:
        super().__init__()
        self._passes_dead_zones = passes_dead_zones
        smooth = _SMOOTH | (_SMOOTH_THRESHOLDS if passes_thresholds else {})
        self._smooth = {name: function for names, function in smooth.items() for name in names}
        self._nodes = _ROUNDING_NODES + (_THRESHOLD_NODES if passes_thresholds else ())
        #: An integer or bool tensor can have no gradient, so a float twin goes along with it. This
        #: has both by the tensor's id, which stays unique while the tensor is kept here.
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._has_met_step = False

    def finish(self, outputs: Iterable[Tensor | None]) -> bool:
        """Make rounding pass gradients on the way to these outputs. Return whether a step was met.

        This goes through autograd's graph, which also shows the inside of TorchScript.
        """
        nodes = _reached([each.grad_fn for each in outputs if each is not None], _earlier)
        for node in nodes:
            if node.name().startswith(self._nodes):
                node.register_hook(lambda _, incoming: incoming)
                self._has_met_step = True
        for node in _before_first_layer(nodes) if self._passes_dead_zones else ():
            if node.name().startswith(_DEAD_ZONE_NODES):
                node.register_hook(_fill_zeros)
        return self._has_met_step

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or any(result is each for each in args):
            return result  # A call that works in place must not be repeated.
        name = str(getattr(func, "__name__", "")).partition(".")[0].strip("_")
        if kwargs.get("rounding_mode"):
            name, kwargs = "floor_divide", {}
        twins = [self._twin(each) for each in args]
        has_twin = any(twin is not each for twin, each in zip(twins, args, strict=True))
        stays_float = name in _CASTS and result.is_floating_point()
        if not has_twin and (name not in self._smooth or name == "where" or stays_float):
            return result
        # A function that takes no floats, such as indexing, ends the gradient.
        with suppress(RuntimeError, TypeError, IndexError):
            smooth = self._smooth.get(name, func)(*twins, **kwargs)
            if smooth.requires_grad and smooth.shape == result.shape:
                return self._with_gradient(result, smooth)
        return result

    def _twin(self, value: Any) -> Any:
        return self._twins[id(value)][1] if id(value) in self._twins else value

    def _with_gradient(self, result: Tensor, smooth: Tensor) -> Tensor:
        """Return the result with the gradient of `smooth` or, unless it is a float, note a twin."""
        zeros = (smooth - smooth.detach()).nan_to_num(0)
        if result.is_floating_point():
            self._has_met_step = True
            return result.detach() + zeros.to(result.dtype)
        self._twins[id(result)] = result, result + zeros
        return result


def _earlier(node: Node) -> list[Node | None]:
    return [earlier for earlier, _ in node.next_functions]


def _reached(
    starts: Iterable[Node | None], neighbours: Callable[[Node], Iterable[Node | None]]
) -> set[Node]:
    waiting, seen = list(starts), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += neighbours(node)
    return seen


def _before_first_layer(nodes: set[Node]) -> set[Node]:
    later: dict[Node | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for earlier in _earlier(node):
            later[earlier].append(node)
    mixing = (node for node in nodes if any(part in node.name().lower() for part in _MIXING_NODES))
    return nodes - _reached(mixing, later.__getitem__)


def _fill_zeros(outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor]) -> tuple[Any, ...]:
    """Return a node's outgoing gradients, with the incoming one wherever they are zero."""
    return tuple(
        each.where(each != 0, incoming[0])
        if each is not None and each.shape == incoming[0].shape
        else each
        for each in outgoing
    )
