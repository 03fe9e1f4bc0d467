"""One ONNX node, as an operator's converter sees it."""

from collections.abc import Mapping
from typing import Any

import onnx
import torch
from torch import Tensor


class Unsupported(Exception):
    """Valid ONNX that would not be converted faithfully. The text ends 'the node ...'."""


def to_tensor(proto: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())


class Node:
    """Tracks what was read, so that no attribute is ignored silently."""

    def __init__(
        self,
        proto: onnx.NodeProto,
        constants: Mapping[str, Tensor],
        opset: int,
        fixed_batch: int | None,
    ) -> None:
        self.opset, self.fixed_batch = opset, fixed_batch
        self._constants, self.outputs = constants, len(proto.output)
        #: The inputs that are left for the layer's call, by position.
        self.inputs = {place: name for place, name in enumerate(proto.input) if name}
        self.unread = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.unread.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def only(self, name: str, *allowed: object) -> None:
        """Refuse an attribute unless it is absent or has one of these values."""
        if name in self.unread and (value := self.attribute(name)) not in allowed:
            raise Unsupported(f"has {name}={value}")

    def is_constant(self, place: int) -> bool:
        return self.inputs.get(place) in self._constants

    def peek(self, place: int) -> Tensor:
        return self._constants[self.inputs[place]]

    def constant(self, place: int) -> Tensor:
        """Take an input that must be known before the model runs."""
        if not self.is_constant(place):
            raise Unsupported(f"computes its input {place} while it runs")
        return self._constants[self.inputs.pop(place)]

    def optional(self, place: int) -> Tensor | None:
        return self.constant(place) if place in self.inputs else None

    def setting(self, name: str, place: int, default: Any = None) -> Any:
        """A value that is an attribute in older opsets and an input in newer ones."""
        value = self.optional(place)
        return self.attribute(name, default) if value is None else value.tolist()
