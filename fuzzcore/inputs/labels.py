"""Labels as users save them: classes, or the values of a regression. What is unclear is refused."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import InputError
from fuzzcore.util.parsing import shape_text

Task = Literal["classification", "regression"]

_IF_VALUES = "If they are values that the model predicts, pass --task regression."


def read_labels(y: NDArray[Any], count: int, task: Task | None) -> tuple[Task, NDArray[Any]]:
    """`[count]` int64 classes, or `[count, outputs]` float32 values. They may tell the task."""
    if y.shape[:1] != (count,) or not y.size:
        raise InputError(
            f"there are {count:,} seeds, but their labels have the shape {shape_text(y.shape)}.",
            "Save one label per row of x.",
        )
    if y.dtype.kind not in "buif":
        raise InputError(
            f"the labels are {y.dtype} values, such as '{y.flat[0]}'.",
            "Save y as one class number or name for each seed or, in a regression, as numbers.",
        )
    values = y.reshape(count, -1).astype(np.float64)
    if not (is_finite := (np.abs(values) <= np.finfo(np.float32).max).all(1)).all():
        raise InputError(
            f"the label of row {is_finite.argmin()} is NaN or infinite.",
            "Remove such rows, or leave y out to take the model's own answers as labels.",
        )
    if task == "regression" or (task is None and _are_plainly_values(values)):
        return "regression", values.astype(np.float32)
    return "classification", _classes(values)


def read_targets(targets: NDArray[Any], count: int) -> NDArray[np.int64]:
    """`[count]`: the classes that a targeted attack is to reach."""
    try:
        return read_labels(targets, count, "classification")[1]
    except InputError as error:
        raise InputError(
            f"the seeds' targets cannot be read: {error.cause.replace('label', 'target')}",
            "Give each seed one class number as its target, or leave the targets out.",
        ) from None


def _are_plainly_values(values: NDArray[np.float64]) -> bool:
    """Whole numbers may be classes, and rows that add up to 1 may be soft labels."""
    are_shares = (values >= 0).all() and np.allclose(values.sum(1), 1, atol=1e-2)
    return bool((values != values.round()).any() and not (values.shape[1] > 1 and are_shares))


def _classes(values: NDArray[np.float64]) -> NDArray[np.int64]:
    if values.shape[1] > 1:
        if not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
            raise InputError(
                f"the labels have {values.shape[1]} columns, and are not one-hot.",
                f"Save y as one class number per seed. {_IF_VALUES}",
            )
        return np.asarray(values.argmax(1), np.int64)
    column = values[:, 0]
    is_class = (column >= 0) & (column < 2**31) & (column == column.round())
    if not is_class.all():
        raise InputError(
            f"the label of row {is_class.argmin()} is {column[is_class.argmin()]:g}, "
            "which is no class number.",
            "Number the classes from 0, or list the labels in the model's order with --classes. "
            + _IF_VALUES,
        )
    return column.astype(np.int64)
