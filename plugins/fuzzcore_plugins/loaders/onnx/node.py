"""The view of one ONNX node that an operator's converter gets."""

from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar, cast

import onnx
import torch
from torch import Tensor

#: What a converter returns: a layer, or any other function of the node's remaining inputs.
Function = Callable[..., Any]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
#: The types that can be converted, by their numbers in ONNX.
_TYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.BOOL: torch.bool,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.FLOAT16: torch.float16,
    onnx.TensorProto.INT8: torch.int8,
    onnx.TensorProto.INT16: torch.int16,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.INT64: torch.int64,
    onnx.TensorProto.UINT8: torch.uint8,
    onnx.TensorProto.UINT16: torch.uint16,
    onnx.TensorProto.UINT32: torch.uint32,
    onnx.TensorProto.UINT64: torch.uint64,
}


class Unsupported(Exception):
    """The file is valid ONNX, but cannot be converted faithfully.

    A converter's message completes a sentence about its node, as in "has dilations".
    """


def torch_type(kind: int) -> torch.dtype:
    """Return torch's type for one of ONNX's, or raise `Unsupported`."""
    if kind not in _TYPES:
        raise Unsupported(f"uses the type {onnx.TensorProto.DataType.Name(kind).lower()}")
    return _TYPES[kind]


def to_tensor(proto: onnx.TensorProto) -> Tensor:
    """Return a copy of a stored tensor, or raise `Unsupported` if its type is not supported."""
    torch_type(proto.data_type)
    return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())


def cached_table(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Cache a function that builds tensors from sizes, which are known only once the model runs."""

    @wraps(function)
    def build(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        # A tensor from inference mode could not be used in a later call that needs gradients.
        with torch.inference_mode(False):
            return function(*arguments, **keywords)

    return cast(Callable[_Arguments, _Result], lru_cache(256)(build))


class Node:
    """A node whose attributes and constant inputs are removed as a converter reads them.

    An attribute that is left over stops the conversion, so that none is ignored silently. The
    inputs that are left over are passed to the converted layer when the model runs.
    """

    def __init__(
        self,
        proto: onnx.NodeProto,
        constants: Mapping[str, Tensor],
        opset: int,
        fixed_batch: int | None,
    ) -> None:
        self.opset, self.fixed_batch = opset, fixed_batch
        self._constants, self.outputs = constants, len(proto.output)
        #: A converter sets this if its function returns a tuple, with a tensor for each output.
        self.returns_tuple = False
        #: The names of the inputs that have not been taken, by position.
        self.inputs = {index: name for index, name in enumerate(proto.input) if name}
        self.unread = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}

    def attribute(self, name: str, default: Any = None) -> Any:
        """Take an attribute, and return its value or `default`."""
        value = self.unread.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def require(self, name: str, *allowed: object) -> None:
        """Take an attribute. Raise unless it is absent or has one of the allowed values."""
        if name in self.unread and (value := self.attribute(name)) not in allowed:
            raise Unsupported(f"has {name}={value}")

    def choice(self, name: str, *allowed: str) -> str:
        """Take an attribute that must have one of these values. The first one is its default."""
        value: str = self.attribute(name, allowed[0])
        if value not in allowed:
            raise Unsupported(f"has {name}={value}")
        return value

    def is_constant(self, index: int) -> bool:
        return self.inputs.get(index) in self._constants

    def has_weights(self, *indices: int) -> bool:
        """Return whether each of these inputs is absent, or a constant that a layer can hold."""
        given = [index for index in indices if index in self.inputs]
        return all(self.is_constant(i) and self.peek(i).is_floating_point() for i in given)

    def peek(self, index: int) -> Tensor:
        """Return a constant input without taking it."""
        return self._constants[self.inputs[index]]

    def constant(self, index: int) -> Tensor:
        """Take an input that must be known before the model runs."""
        if not self.is_constant(index):
            raise Unsupported(f"computes its input {index} while it runs")
        return self._constants[self.inputs.pop(index)]

    def optional_constant(self, index: int) -> Tensor | None:
        """Remove a constant input from the node and return it, or return None if it is absent.

        Raise `Unsupported` if the input is computed at run time.
        """
        return self.constant(index) if index in self.inputs else None

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """Take the constant input `index` or, if the node lacks it, the attribute `name`.

        Many settings are attributes in older opsets, and inputs in newer ones. The result is a
        Python value, or `default` if the node has neither.
        """
        value = self.optional_constant(index)
        return self.attribute(name, default) if value is None else value.tolist()

    def with_settings(self, function: Function, *names: str) -> Function:
        """Return a function that calls `function(x, *settings)`, with one setting for each name.

        The nth setting comes from the node's nth input after `x`, which may be a constant or be
        computed while the model runs, or else from the attribute of that name. Without either, it
        is None.
        """
        computed = [index for index in self.inputs if index and not self.is_constant(index)]
        fixed = [
            None if n in computed else self.setting(name, n) for n, name in enumerate(names, 1)
        ]

        def call(x: Tensor, *values: Tensor) -> Any:
            settings = fixed.copy()
            for index, value in zip(computed, values, strict=True):
                settings[index - 1] = value.tolist()
            return function(x, *settings)

        return call

    def with_gaps(self, function: Function, count: int) -> Function:
        """Return a function that calls `function` with `count` inputs, each in its own position.

        An input that the node lacks, or that has been taken, is None.
        """
        positions = list(self.inputs)

        def call(*values: Tensor) -> Any:
            given = dict(zip(positions, values, strict=True))
            return function(*map(given.get, range(count)))

        return call
