"""What the formats of boxes share: the form in which a task gets them, and checks of their unit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import fuzzcore

if TYPE_CHECKING:
    import globox

#: A box reaches out of its image if it does so by more than this share of the image's side.
_SLACK = 0.03
#: Some true boxes reach out of their images. If more than this share do, they have been misread.
_MOST_OUTSIDE = 1 / 3
#: That share says nothing about fewer boxes than this.
_LEAST_OUTSIDE = 3


class Labels(NamedTuple):
    """The labels that one format gives."""

    #: The labels of each image that has some, by the image's number.
    by_image: dict[int, Any]
    #: For `SeedData.label_form`.
    form: dict[str, Any]


def label_form(name: str, categories: Mapping[int, str]) -> dict[str, Any]:
    """Return the `SeedData.label_form` of a format whose files declare these classes."""
    pairs = [list(pair) for pair in sorted(categories.items())]
    return {"format": name} | ({"categories": pairs} if pairs else {})


def image_boxes(
    boxes: Sequence["globox.BoundingBox"], ids: Iterable[int], **more: Any
) -> dict[str, Any]:
    """Return one image's boxes as a task gets them. Those of `more` that are None are left out."""
    return {
        "boxes": np.array([box.ltrb for box in boxes], np.float64).reshape(-1, 4),
        "labels": np.array(list(ids), np.int64),
        **{key: value for key, value in more.items() if value is not None},
    }


def declared_size(height: float | None, width: float | None) -> tuple[int, int] | None:
    """Return an image's size, or None if a tool has left it out or written 0."""
    is_known = height and width and math.isfinite(height + width) and min(height, width) >= 1
    return (round(height), round(width)) if is_known and height and width else None


def require_plausible(images: Iterable[Mapping[str, Any]], source: object, form: str) -> None:
    """Raise if the boxes as a whole cannot have the `form` in which they were read."""
    shares, largest = [], -math.inf
    for image in images:
        if not np.isfinite(image["boxes"]).all():
            raise fuzzcore.InputError(f"a box in {source} is NaN or infinite.", "Remove it.")
        if image.get("is_relative"):
            shares.append(image["boxes"])
            continue
        largest = max(largest, image["boxes"].max(initial=-math.inf))
        if "size" in image:
            shares.append(image["boxes"] / (2 * image["size"][::-1]))
    hint = f"Write each box as {form}."
    if 0 < largest <= 1 + _SLACK:
        raise fuzzcore.InputError(f"the boxes in {source} are shares of their images.", hint)
    boxes = np.concatenate([np.empty((0, 4)), *shares])
    outside = ((boxes < -_SLACK) | (boxes > 1 + _SLACK)).any(1).sum()
    if outside >= _LEAST_OUTSIDE and outside > _MOST_OUTSIDE * len(boxes):
        raise fuzzcore.InputError(
            f"{outside:,} of the {len(boxes):,} boxes in {source} reach out of their images, so "
            "they seem to have another form.",
            f"{hint} If they have that form, clip them to their images.",
        )
