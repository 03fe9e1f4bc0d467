"""Passing gradients straight through the steps of a model, as if they were not there.

Rounding has a gradient of zero, and a cast to integers has none. A model with either would look
robust to a search that follows gradients. The model's answers stay exactly as they are.

A *threshold* is a sign, a comparison or a remainder. Thresholds are also parts of smooth functions,
as in `x * (x > 0)`, whose gradients this would spoil. So they are passed only if a model has no
gradient otherwise.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_ROUNDING_NODES = ("RoundBackward", "FloorBackward", "CeilBackward", "TruncBackward")
_THRESHOLD_NODES = ("SignBackward", "SgnBackward")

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

    def __init__(self, passes_thresholds: bool) -> None:
        super().__init__()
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
        waiting = [output.grad_fn for output in outputs if output is not None]
        seen = set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
            if node.name().startswith(self._nodes):
                node.register_hook(lambda _, incoming: incoming)
                self._has_met_step = True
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
