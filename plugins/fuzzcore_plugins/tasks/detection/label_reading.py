"""Reading the user's boxes, and finding out how their classes are numbered in the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.tasks.detection import boxes, candidates, layout
from fuzzcore_plugins.tasks.detection.layout import Role

_HINT = (
    "Pass --label with a COCO file, or a folder of YOLO or Pascal VOC files. From Python, give "
    'each image a dict of "boxes" and "labels".'
)
_CLASSES_HINT = "List the model's classes in its order with --classes, under the labels' names."
#: A box may reach this share of the image beyond it. Labelling tools allow a little.
_OVERHANG = 0.5
#: Where the model's boxes lie on labelled ones, it must agree on the class in over this share.
_LEAST_AGREEMENT = 0.5
_SAME_OBJECT = 0.5


def are_boxes(given: NDArray[Any] | None) -> bool:
    """Return whether labels are a dict of boxes for each image."""
    return (
        given is not None
        and given.dtype == object
        and all(isinstance(each, Mapping) and "boxes" in each for each in given)
    )


def placed_boxes(
    given: NDArray[Any], placements: Sequence[fuzzcore.Placement], most: int
) -> list[Tensor]:
    """Return each image's `[objects, COLUMNS]` slots, with the class numbers of the user's file."""
    if not are_boxes(given):
        raise fuzzcore.InputError(
            "the labels are not boxes.", f"{_HINT} Or pass --label none to do without."
        )
    return [_slots(*pair, most) for pair in zip(given, placements, strict=True)]


def _slots(record: Mapping[str, Any], placement: fuzzcore.Placement, most: int) -> Tensor:
    name, (height, width) = placement.name or "an image", placement.source
    try:
        corners = np.array(record["boxes"], np.float64).reshape(-1, 4)
        classes, is_crowd, is_difficult = (
            np.array(column, np.float64).reshape(len(corners))
            for column in (
                record["labels"],
                *(record.get(key, np.zeros(len(corners))) for key in ("iscrowd", "difficult")),
            )
        )
    except (KeyError, TypeError, ValueError):
        cause = f"the label of {name} does not give each box four numbers and a class number."
        raise fuzzcore.InputError(cause, _HINT) from None
    declared = record.get("size")
    if (size := placement.source if declared is None else tuple(map(int, declared))) != (
        height,
        width,
    ):
        raise fuzzcore.InputError(
            f"{name} is {height}x{width}, and its label was made for {size[0]}x{size[1]}.",
            "Use the images that were labelled. If its EXIF data turns it, save it as the "
            "labelling tool showed it.",
        )
    if len(corners) > most:
        raise fuzzcore.InputError(
            f"{name} has {len(corners):,} objects, and there is room for {most:,}.",
            f"Pass --task detection:objects={2 * len(corners)}",
        )
    whole = np.array([width, height, width, height])
    corners = corners * whole if record.get("is_relative") else corners
    is_valid = (corners[:, 2:] >= corners[:, :2]).all(1)
    is_valid &= (abs(corners / whole - 0.5) <= 0.5 + _OVERHANG).all(1)
    if not is_valid.all():
        box = ", ".join(f"{value:g}" for value in corners[is_valid.argmin()])
        raise fuzzcore.InputError(
            f"the box {box} of {name} does not lie in that image, which is {height}x{width}.",
            "Give each box as x1, y1, x2, y2 in pixels.",
        )
    if ((classes % 1 != 0) | (classes < 0) | (classes >= 2**24)).any():
        raise fuzzcore.InputError(f"a box of {name} has no class number.", _HINT)
    placed = torch.from_numpy(placement.boxes(corners.clip(0, whole))).float()
    seen = boxes.clipped(placed, torch.tensor(placement.visible).float())
    roles = np.select([is_crowd != 0, is_difficult != 0], [Role.CROWD, Role.DIFFICULT], Role.TESTED)
    slots = layout.slots_of(seen, torch.from_numpy(classes), torch.from_numpy(roles))
    # A crop may have cut the object. Then the model need not find it.
    is_cut = boxes.shares_inside(placed, seen) < _SAME_OBJECT
    slots[is_cut & (slots[:, layout.ROLE] == Role.TESTED), layout.ROLE] = Role.DIFFICULT
    return slots[boxes.areas(seen) > 0]


def numbers_by_name(
    ids: Sequence[int], categories: Mapping[int, str], classes: fuzzcore.ClassNames
) -> dict[int, int]:
    """Return the model's number for each of the labels' `ids`, given the names of its classes.

    Ids without names are the model's numbers already.
    """
    found = {each: classes.find(categories.get(each, str(each))) for each in ids}
    if not categories and None in found.values():
        found = {each: each if each < len(classes.names or ()) else None for each in ids}
    if unknown := [categories.get(each, str(each)) for each in ids if found[each] is None]:
        raise fuzzcore.InputError(
            f"the labels have the class '{unknown[0]}', which is not one of the model's"
            + (f", nor are {len(unknown) - 1:,} more." if unknown[1:] else "."),
            f"{_CLASSES_HINT} Add those that the model does not know at the end of the list.",
        )
    return {each: number for each, number in found.items() if number is not None}


def numbers_by_answers(
    slots: Tensor, found: Tensor, categories: Mapping[int, str], outputs: int | None
) -> dict[int, int]:
    """Return the model's number for each id of the labels, for a model whose classes have no names.

    Models count by the ids themselves, or count the categories in their order, and some keep 0 for
    the background. Of these, the one that agrees best with the model's answers is taken.

    Args:
        slots: The seeds' labels, with the ids as classes.
        found: The model's confident detections on the seeds.
        categories: The name of each id that the labels' file declares.
        outputs: The number of the model's classes, if its output shows that.
    """
    ids = sorted(
        {*categories, *slots[..., layout.CLASS][slots[..., layout.ROLE] != 0].int().tolist()}
    )
    ranks = list(range(len(ids))) if categories else ids
    ways = [ids, ranks, [rank + 1 for rank in ranks], [each - 1 for each in ids]]
    limit = outputs or fuzzcore.ClassNames.MOST
    ways = [way for way in ways if all(0 <= number < limit for number in way)] or ways[1:2]
    ways.sort(key=lambda way: way[-1:] != [limit - 1])  # In a tie, one that uses every output wins.
    pairs = class_pairs(slots, found)
    numberings = [dict(zip(ids, way, strict=True)) for way in ways]
    return max(numberings, key=lambda numbers: sum(numbers[own] == its for own, its in pairs))


def class_pairs(slots: Tensor, found: Tensor) -> list[tuple[int, int]]:
    """Return the labelled and the predicted class of each object that the model has a box on."""
    pairs: list[tuple[int, int]] = []
    for own, its in zip(layout.in_use(slots), found, strict=True):
        own, its = own[layout.has_role(own, Role.TESTED)], its[its[:, candidates.CLASS] >= 0]
        if len(own) and len(its):
            best, places = boxes.ious(layout.hulls(own)[:, None], its).max(1)
            both = torch.stack([own[:, layout.CLASS], its[places, candidates.CLASS]], 1)
            pairs += map(tuple, both[best >= _SAME_OBJECT].int().tolist())
    return pairs


def require_agreement(pairs: Sequence[tuple[int, int]]) -> None:
    """Refuse a model that finds the labelled objects, but mostly gives them other classes."""
    wrong = sum(own != its for own, its in pairs)
    if pairs and wrong >= (1 - _LEAST_AGREEMENT) * len(pairs):
        raise fuzzcore.InputError(
            f"the model finds {len(pairs):,} of the labelled objects, but gives {wrong:,} of those "
            "another class, as if it numbered its classes in another way.",
            f"{_CLASSES_HINT} If they are right as they are, pass --force.",
        )


def classes_of(slots: Tensor) -> list[int]:
    used = slots[slots[..., layout.ROLE] != Role.EMPTY]
    return list(map(int, used[:, layout.CLASS].unique()))


def renumbered(slots: Tensor, numbers: dict[int, int]) -> Tensor:
    result, is_used = slots.clone(), slots[..., layout.ROLE] != Role.EMPTY
    for old, new in numbers.items():
        result[..., layout.CLASS].masked_fill_(is_used & (slots[..., layout.CLASS] == old), new)
    return result


def class_names(numbers: dict[int, int], categories: dict[int, str]) -> list[str] | None:
    """Return the names of the model's classes, or None if those are the labels' own numbers."""
    if not categories and all(old == new for old, new in numbers.items()):
        return None
    names = {new: categories.get(old, str(old)) for old, new in numbers.items()}
    return [names.get(number, f"output {number}") for number in range(max(names, default=0) + 1)]
