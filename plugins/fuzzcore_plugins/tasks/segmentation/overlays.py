"""What is stored about a finding: its masks, the place of its failure, and its classes' areas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fuzzcore
from fuzzcore_plugins.tasks.segmentation import masks
from fuzzcore_plugins.tasks.segmentation.masks import NONE, Mask

_KINDS = "shrank", "grew"
_LARGEST_CLASSES = 8


def kind_and_class(outcome: int) -> tuple[str, int]:
    """Return the word for what has happened, and the class to which it has."""
    return _KINDS[outcome % 2], outcome // 2


def explanation(
    outcome: int | None, seed: Mask, label: Mask, predicted: Mask | None
) -> fuzzcore.Explanation:
    """Return what `Task.explain` does."""
    seed_overlay, expected, answer = (
        None if mask is None else fuzzcore.Overlay.of_mask(masks.classes_of(mask))
        for mask in (seed, label, predicted)
    )
    kind, number = ("", None) if outcome is None else kind_and_class(outcome)
    box = area = None
    if outcome is not None and predicted is not None:
        classes = masks.classes_of(predicted)
        is_wrong = (label >= 0) & (classes != label)
        is_wrong &= (classes if outcome % 2 else label) == number
        box, area = _box_of_largest(is_wrong), fuzzcore.Overlay.of_mask(np.where(is_wrong, 0, NONE))
    return fuzzcore.Explanation(kind, number, box, seed_overlay, expected, answer, area=area)


def largest_areas(rows: NDArray[Any]) -> Sequence[dict[str, list[int]]]:
    """Return the largest `classes` of each mask, and their `pixels`."""
    results = []
    for row in rows:
        areas = np.bincount(masks.classes_of(row).ravel() + 1)[1:]
        classes = (-areas).argsort(kind="stable")[: min(_LARGEST_CLASSES, np.count_nonzero(areas))]
        results.append({"classes": classes.tolist(), "pixels": areas[classes].tolist()})
    return results


def _box_of_largest(chosen: NDArray[np.bool_]) -> list[float] | None:
    """Return the box of the largest connected area of chosen pixels, if there is any."""
    parts = masks.parts_of(np.where(chosen, 0, NONE).astype(np.int16))
    return list(map(float, parts.boxes[parts.sizes.argmax()])) if chosen.any() else None
