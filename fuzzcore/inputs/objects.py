"""Seeds that are passed as objects in Python: arrays, tensors, data frames and data sets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from fuzzcore.errors import FOREIGN_FAULTS, InputError, describe
from fuzzcore.inputs.arrays import from_python
from fuzzcore.inputs.gather import Progress
from fuzzcore.inputs.limits import check_size
from fuzzcore.inputs.reading import SeedData

_FORMS = "Pass a path, a tuple (x, y) of arrays or tensors, x alone, or a torch Dataset."
_INPUT_KEYS = ("x", "image", "img", "pixel_values", "input", "inputs", "features")
_LABEL_KEYS = ("y", "label", "labels", "target")


def from_objects(source: Any, progress: Progress) -> SeedData:
    if isinstance(source, tuple) and len(source) in (2, 3):
        x, y, targets = (*source, None)[:3]
        y, targets = (None if values is None else from_python(values) for values in (y, targets))
        data = from_objects(x, progress)
        return SeedData(data.x, y, targets=targets, columns=data.columns)
    if hasattr(source, "__array__"):
        columns = [str(name) for name in getattr(source, "columns", ())]
        return SeedData(from_python(source), columns=columns or None)
    if isinstance(source, DataLoader):
        raise InputError("the seeds are a DataLoader.", "Pass its .dataset.")
    if isinstance(source, IterableDataset):
        items: list[Any] = []
        for item in source:
            items.append(item)
            check_size((len(items), np.size(_split(item)[0])), 4, "the data set")
        source = items
    if isinstance(source, Mapping) or not all(
        hasattr(source, a) for a in ("__len__", "__getitem__")
    ):
        raise InputError(f"the seeds are a {type(source).__name__}.", _FORMS)
    return _from_items(source, progress)


def _from_items(items: Any, progress: Progress) -> SeedData:
    """Images are read twice, for their labels and when chosen, so that they are never all held."""
    if not (count := len(items)):
        raise InputError("there are no seeds.", _FORMS)
    check_size((count,), 1, "the data set")
    first, label = _split(_item(items, 0))
    are_rows = isinstance(first, list | tuple) or len(getattr(first, "shape", ())) == 1
    rows, labels = [], []
    for row in range(count if are_rows or label is not None else 0):
        progress("Reading the data set", row, count)
        x, y = _split(_item(items, row))
        labels.append(from_python(y))
        if are_rows:
            rows.append(from_python(x))
    try:
        y = None if label is None else np.stack(labels)
        return SeedData(np.stack(rows) if are_rows else _Inputs(items), y)
    except ValueError:
        raise InputError(
            "the seeds, or their labels, differ in shape.", "Give each the same number of values."
        ) from None


def _item(items: Any, row: int) -> Any:
    try:
        return items[row]
    except FOREIGN_FAULTS as error:
        raise InputError(
            f"the data set raised for item {row}. {describe(error)}", "Mend it, or leave it out."
        ) from error


def _split(item: Any) -> tuple[Any, Any]:
    """Its input, and its label or None."""
    if isinstance(item, Mapping):
        x, y = (next((k for k in keys if k in item), None) for keys in (_INPUT_KEYS, _LABEL_KEYS))
        if x is None or (y is None and len(item) > 1):
            raise InputError(
                f"an item of the data set has the keys {', '.join(map(str, item))}.",
                "Make it return (input, label), or call them 'image' and 'label'.",
            )
        return item[x], None if y is None else item[y]
    if isinstance(item, tuple | list) and item and not isinstance(item[0], int | float):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


class _Inputs(Sequence[Any]):
    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: Any) -> Any:
        return _split(_item(self._items, row))[0]
