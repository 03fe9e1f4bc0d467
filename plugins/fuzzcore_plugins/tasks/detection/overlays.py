"""A detector's labels and answers as the boxes that a corpus stores for reports and exports."""

from typing import Any

from torch import Tensor

import fuzzcore
from fuzzcore_plugins.tasks.detection import boxes, candidates, layout
from fuzzcore_plugins.tasks.detection.layout import Role

#: A cover with a class is a pasted object.
_ROLE_NAMES: dict[float, Any] = {
    Role.TESTED: "tested",
    Role.WEAK: "tested",
    Role.MISSED: "untested",
    Role.EXCUSED: "untested",
    Role.COVER: "untested",
    Role.CROWD: "crowd",
    Role.DIFFICULT: "difficult",
}


def rounded(corners: Tensor) -> list[float]:
    return [round(value, 2) for value in corners[:4].tolist()]


def of_labels(slots: Tensor, canvas: Tensor, subject: int | None = None) -> list[fuzzcore.Box]:
    """Return the true objects that one image shows. `subject` is a finding's slot."""
    slots = layout.in_use(slots[None])
    corners, slots = layout.visible_boxes(slots, canvas)[0], slots[0]
    is_shown = (slots[:, layout.CLASS] >= 0) & (boxes.areas(corners) > 0)
    is_shown &= slots[:, layout.VISIBLE] >= layout.VISIBLE_TO_LABEL
    return [
        fuzzcore.Box(rounded(corners[slot]), int(number), _ROLE_NAMES[role], None, slot == subject)
        for slot, (number, role) in enumerate(slots[:, [layout.CLASS, layout.ROLE]].tolist())
        if role in _ROLE_NAMES and is_shown[slot]
    ]


def of_detections(found: Tensor, least: float, subject: int | None = None) -> list[fuzzcore.Box]:
    """Return one image's detections from the logit `least` on. `subject` is a place among them."""
    return [
        fuzzcore.Box(
            rounded(each),
            int(each[candidates.CLASS]),
            "found",
            round(float(each[candidates.LOGIT].sigmoid()), 4),
            place == subject,
        )
        for place, each in enumerate(found[found[:, candidates.LOGIT] >= least].nan_to_num())
    ]


def as_json(some: list[fuzzcore.Box]) -> dict[str, list[Any]]:
    """Return boxes in torchvision's form."""
    return {"boxes": [box.corners for box in some], "labels": [box.label for box in some]}
