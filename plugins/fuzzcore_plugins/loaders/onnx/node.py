"""The view of one ONNX node that an operator's converter gets."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
import torch
from torch import Tensor

#: What a converter returns: a layer, or any other function of the node's remaining inputs.
Function = Callable[..., Any]


class Unsupported(Exception):
    """The file is valid ONNX, but cannot be converted faithfully.

    A converter's message completes a sentence about its node, as in "has dilations".
    """


def to_tensor(proto: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())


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

    def is_constant(self, index: int) -> bool:
        return self.inputs.get(index) in self._constants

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
