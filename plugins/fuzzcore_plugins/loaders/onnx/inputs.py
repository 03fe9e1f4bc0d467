"""What an ONNX file takes: the type and the shape of its input, and the size of its batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray

import fuzzcore

#: The sizes that a trial run may give to free axes. The first is the usual size of a photo.
_TRIAL_SIZES = (224, 32, 8, 2)
_MOST_TRIAL_VALUES = 2**20


@dataclass(frozen=True)
class Input:
    """The input of a file. A table may have an input for each column, and counts as one here."""

    #: The name of each of the file's inputs, with its type.
    types: dict[str, np.dtype[Any]]
    #: The shape of one row, with None for a free size. It is empty if the file gives none.
    shape: tuple[int | None, ...]
    #: The number of rows that the file takes, or None for any number.
    batch: int | None
    #: If this is False, the file takes one row of `shape`, and `batch` is 1.
    has_batch_axis: bool = True

    @classmethod
    def of(cls, graph: onnx.GraphProto, path: Path) -> Self:
        """Read a graph's input. The first of two or more axes is taken for the batch.

        Raises:
            InputError: If the graph does not take one batch of numbers.
        """
        # Older files list their weights among the inputs.
        weights = {tensor.name for tensor in graph.initializer}
        weights |= {tensor.values.name for tensor in graph.sparse_initializer}
        values = [value for value in graph.input if value.name not in weights]
        shapes = {_declared_shape(value) for value in values}
        are_columns = len(shapes) == 1 and all(shape[1:] == (1,) for shape in shapes)
        if len(values) != 1 and not are_columns:
            raise fuzzcore.InputError(
                f"{path} has {len(values)} inputs: {', '.join(value.name for value in values)}.",
                "Export it with one, or run it in a function of one batch, "
                "and pass FILE.py:FUNCTION.",
            )
        types, (shape,) = {value.name: _declared_type(value, path) for value in values}, shapes
        if len(values) > 1:
            return cls(types, (len(values),), shape[0])
        if len(shape) == 1:
            return cls(types, shape, 1, has_batch_axis=False)
        return cls(types, shape[1:], shape[0] if shape else None)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The input's type, or a type that holds the values of all columns."""
        return np.result_type(*self.types.values())

    @property
    def columns(self) -> list[str] | None:
        """The names of a table's columns, if each column is an input of its own."""
        return list(self.types) if len(self.types) > 1 else None

    @property
    def integer_range(self) -> tuple[int, int] | None:
        """The least and the greatest value, if the input holds whole numbers."""
        if self.dtype.kind == "b":
            return 0, 1
        if self.dtype.kind in "iu":
            return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)
        return None

    @property
    def trial_shape(self) -> tuple[int, ...]:
        """The shape of one row, with a usual size on each free axis. The file may not take it."""
        shape = list(self.shape)
        if len(shape) == 3 and shape[0] is None and shape[2] not in (1, 3, 4):
            shape[0] = 3  # This axis holds an image's channels.
        shapes = [tuple(size or free for size in shape) for free in _TRIAL_SIZES]
        return next((s for s in shapes if math.prod(s) <= _MOST_TRIAL_VALUES), shapes[-1])

    def without_batch_axis(self) -> Self:
        """Return this input with its first axis as a part of the row."""
        return type(self)(self.types, (self.batch, *self.shape), 1, has_batch_axis=False)

    def feed(self, batch: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return a batch of floats, which has `self.batch` rows, as the file's inputs by name."""
        parts: Sequence[NDArray[Any]] = [batch if self.has_batch_axis else batch[0]]
        if self.columns:
            parts = np.split(batch, len(self.types), 1)
        return {
            name: (part.round() if dtype.kind in "biu" else part).astype(dtype, order="C")
            for (name, dtype), part in zip(self.types.items(), parts, strict=True)
        }


def _declared_shape(value: onnx.ValueInfoProto) -> tuple[int | None, ...]:
    return tuple(d.dim_value if d.dim_value > 0 else None for d in value.type.tensor_type.shape.dim)


def _declared_type(value: onnx.ValueInfoProto, path: Path) -> np.dtype[Any]:
    kind = value.type.tensor_type.elem_type
    if kind == onnx.TensorProto.STRING or kind not in onnx.helper.get_all_tensor_dtypes():
        raise fuzzcore.InputError(
            f"the input '{value.name}' of {path} is not a tensor of numbers.",
            "Export the model without the steps that turn text into numbers.",
        )
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind))
