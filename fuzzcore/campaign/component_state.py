"""Turning a component's `state_dict` into its stored form, and back.

The stored form is JSON with named arrays, so reading it never runs code. An ordinary tensor at the
top of the state is the array of the same name. Any other value that JSON lacks becomes an object
whose `_KIND` says what the value was.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.corpus.schema.header import digest
from fuzzcore.corpus.state import ComponentState
from fuzzcore.engine.guards import Guarded, GuardedTracker
from fuzzcore.util.paths import restore_json

_KIND = "__fuzzcore__"
#: The file format of the arrays keeps this name for itself.
_RESERVED_NAME = "__metadata__"
#: The types that an array of a corpus can have.
_ARRAY_TYPES = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
#: Other floating-point types, such as bfloat16, are stored as integers with the same bits.
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16}
#: Only a container that holds itself is nested more deeply than this.
_MOST_DEPTH = 50

#: The keys and the indices that lead to a value in a state.
_Place = tuple[Any, ...]


class _Unstorable(Exception):
    """A state holds something that a corpus cannot store. The message says what, and where."""

    def __init__(self, what: str, place: _Place) -> None:
        super().__init__(f"{what} at state{''.join(f'[{key!r}]' for key in place)}")


def state_of(guarded: Guarded[Any]) -> ComponentState:
    """Return a component's `state_dict` in its stored form. A tracker's coverage goes with it."""
    with guarded.attribute_errors():
        state = guarded.component.state_dict()
    if not isinstance(state, Mapping):
        raise guarded.fault(f"returned a {type(state).__name__} from `state_dict`, not a dict.")
    arrays = {key: _to_numpy(value) for key, value in state.items() if _is_plain(key, value)}
    rest = {key: value for key, value in state.items() if key not in arrays}
    try:
        values = json.dumps(_encode(rest, (), arrays))
    except _Unstorable as error:
        raise guarded.fault(
            f"returned from `state_dict` {error}, which cannot be stored. A state can hold dense "
            "tensors, NumPy arrays of numbers, numbers, text and None, in lists, tuples and dicts."
        ) from None
    if isinstance(guarded, GuardedTracker):
        return ComponentState(values, arrays, guarded.coverage(), guarded.by_layer())
    return ComponentState(values, arrays)


def load_state(guarded: Guarded[Any], state: ComponentState, merging: bool = False) -> None:
    """Load a stored state into a component, unless it is empty. `merging` adds it to its own."""
    if state.values is None:
        return
    arrays, device = dict(state.arrays), guarded.setup.device
    with guarded.attribute_errors():
        values = json.loads(
            restore_json(state.values), object_hook=lambda item: _decode(item, arrays, device)
        )
        plain = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
        load = getattr(guarded.component, guarded.merge_method if merging else "load_state_dict")
        load(values | plain)


def _is_plain(key: object, value: object) -> bool:
    """Return whether an item at the top of a state can be stored as the array of its own name."""
    if not (isinstance(key, str) and key != _RESERVED_NAME and isinstance(value, Tensor)):
        return False
    return _is_dense(value) and _type_name(value) in _ARRAY_TYPES


def _is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not is_special


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _to_numpy(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy(force=True)


def _encode(value: object, place: _Place, arrays: dict[str, NDArray[Any]]) -> Any:
    """Return a value as JSON, and add its tensors and arrays to `arrays`."""
    if len(place) > _MOST_DEPTH:
        raise _Unstorable("a container that holds itself", place[:1])
    if isinstance(value, np.generic) and value.dtype.name in _ARRAY_TYPES:
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor | np.ndarray):
        # A key may be a path of the user's machine, so the array's name is only a digest.
        name = digest(repr(place))
        arrays[name], marker = _as_array(value, place)
        return marker | {"name": name}
    if isinstance(value, list | tuple):
        items = [_encode(item, (*place, index), arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {_KIND: "tuple", "items": items}
    if not isinstance(value, Mapping):
        raise _Unstorable(f"a {type(value).__name__}", place)
    pairs = [
        (_encode_key(key, place), _encode(item, (*place, key), arrays))
        for key, item in value.items()
    ]
    if all(isinstance(key, str) and key != _KIND for key in value):
        return dict(pairs)
    return {_KIND: "dict", "items": pairs}


def _encode_key(key: object, place: _Place) -> Any:
    """Return a key of the dict at `place` as JSON."""
    arrays: dict[str, NDArray[Any]] = {}
    refusal = _Unstorable(f"a {type(key).__name__} as a key", place)
    try:
        encoded = _encode(key, place, arrays)
    except _Unstorable:
        raise refusal from None
    if arrays:  # A tensor is found in a dict by its identity, which would not survive.
        raise refusal
    return encoded


def _as_array(value: Tensor | NDArray[Any], place: _Place) -> tuple[NDArray[Any], dict[str, str]]:
    """Return an array that a corpus can store, and what `_decode` needs to restore the value."""
    if isinstance(value, np.ndarray):
        if value.dtype.name in ("complex64", "complex128"):
            return np.stack([value.real, value.imag], -1), {_KIND: "complex array"}
        if value.dtype.name not in _ARRAY_TYPES:
            raise _Unstorable(f"a NumPy array of {value.dtype}", place)
        return np.array(value, value.dtype.name), {_KIND: "array"}
    if not _is_dense(value):
        raise _Unstorable("a tensor that is not dense", place)
    tensor, name = value.detach(), _type_name(value)
    if name in _ARRAY_TYPES:
        return _to_numpy(tensor), {_KIND: "tensor"}
    if tensor.is_complex():
        return _to_numpy(torch.view_as_real(tensor.resolve_conj())), {_KIND: "complex tensor"}
    if not tensor.is_floating_point():
        raise _Unstorable(f"a tensor of {name}", place)
    bits = tensor.view(_INTEGERS_BY_SIZE[tensor.element_size()])
    return _to_numpy(bits), {_KIND: "tensor", "type": name}


def _decode(item: dict[str, Any], arrays: dict[str, NDArray[Any]], device: torch.device) -> Any:
    """Return the value that a JSON object stands for, and take its array out of `arrays`."""
    kind = item.get(_KIND)
    if kind is None:
        return item
    if kind == "tuple":
        return tuple(item["items"])
    if kind == "dict":
        return dict(item["items"])
    array = arrays.pop(item["name"]).copy()
    if kind == "array":
        return array
    if kind == "complex array":
        return torch.view_as_complex(torch.from_numpy(array)).numpy()
    tensor = torch.from_numpy(array).to(device)
    if kind == "complex tensor":
        return torch.view_as_complex(tensor)
    # Unlike `getattr`, this cannot make torch import a module that the corpus names.
    return tensor.view(vars(torch)[item["type"]]) if "type" in item else tensor
