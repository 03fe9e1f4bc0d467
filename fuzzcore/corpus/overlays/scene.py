"""What to draw on a seed and its mutant, and which of it stands out.

The report, a notebook and `show` all draw a `Scene`, so they agree on what a finding is about.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.explanations import Box, BoxRole, Explanation, Overlay
from fuzzcore.corpus.storage.records import CorruptRecord
from fuzzcore.inputs.classes import short_name

#: Besides the roles of other boxes: the finding's "subject", where it is "expected" on the
#: mutant, and the model's "wrong" answer.
Role = BoxRole | Literal["subject", "expected", "wrong"]
#: x1, y1, x2, y2.
Rectangle = tuple[float, float, float, float]
_Mask = NDArray[np.int16]
#: The most boxes on one picture, besides those that stand out.
_MOST_QUIET = 60
#: An area whose box takes more than this share of the picture stands out without that box.
_PLAIN_SHARE = 0.1


class Mark(NamedTuple):
    """A box that lies within its picture."""

    corners: Rectangle
    role: Role
    caption: str

    @property
    def stands_out(self) -> bool:
        return self.role in ("subject", "expected", "wrong")


@dataclass
class Layer:
    """What to draw on one picture."""

    #: Those that stand out come first.
    marks: list[Mark] = field(default_factory=list)
    #: `[height, width]`: each pixel's class, or -1.
    mask: _Mask | None = None
    #: `[height, width]` for each of "lost" and "gained": the pixels that should have the subject's
    #: class but do not, and the reverse. An area without pixels is left out.
    areas: dict[str, NDArray[np.bool_]] = field(default_factory=dict)


@dataclass
class Scene:
    """What to draw for one finding. It is false if there is nothing."""

    #: The height and the width of the model's input.
    size: tuple[int, int]
    class_names: Sequence[str]
    subject: int | None
    seed: Layer
    mutant: Layer
    #: Whether a mask is left out because it cannot be read.
    is_damaged: bool

    def __bool__(self) -> bool:
        return any(each.marks or each.mask is not None for each in (self.seed, self.mutant))

    @property
    def focus(self) -> Rectangle | None:
        """The rectangle around the mutant's boxes that stand out, or else around its areas."""
        corners = [mark.corners for mark in self.mutant.marks if mark.stands_out]
        if not corners and self.mutant.areas:
            rows, columns = np.any(list(self.mutant.areas.values()), 0).nonzero()
            corners.append((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))
        if not corners:
            return None
        x1, y1, x2, y2 = zip(*corners, strict=True)
        return float(min(x1)), float(min(y1)), float(max(x2)), float(max(y2))


def scene_of(explanation: Explanation, shape: Sequence[int], class_names: Sequence[str]) -> Scene:
    """Return what to draw on images of the shape `[channels, height, width]`."""
    size, subject = (shape[1], shape[2]), explanation.subject
    on_seed, expected, predicted = (each or Overlay() for each in explanation.overlays)
    masks, is_damaged = [], False
    for overlay in (on_seed, expected, predicted, explanation.area or Overlay()):
        try:
            masks.append(overlay.read_mask(size))
        except CorruptRecord:
            masks.append(None)
            is_damaged = True

    def mark(box: Box, role_of_subject: Role) -> Mark:
        x1, y1, x2, y2 = box.corners
        role = role_of_subject if box.is_subject else box.role
        return Mark((x1, y1, x2, y2), role, caption_of(box, class_names))

    seed_marks = [mark(box, "subject") for box in on_seed.boxes]
    marks = [mark(box, "wrong") for box in predicted.boxes]
    # These explain why an answer that has no label is no failure.
    marks += [mark(box, box.role) for box in expected.boxes if box.role == "crowd"]
    areas = _areas(explanation, *masks[1:])
    if explanation.box:
        x1, y1, x2, y2 = explanation.box
        is_plain = areas and (x2 - x1) * (y2 - y1) > _PLAIN_SHARE * size[0] * size[1]
        name = "" if subject is None else short_name(class_names, subject)
        if any(box.is_subject for box in (*on_seed.boxes, *expected.boxes)):
            marks.insert(0, Mark((x1, y1, x2, y2), "expected", f"{name} expected".strip()))
        elif not (is_plain or any(box.is_subject for box in predicted.boxes)):
            marks.insert(0, Mark((x1, y1, x2, y2), "subject", f"{name} {explanation.kind}".strip()))
    seed = Layer(_visible(seed_marks, size), masks[0])
    mutant = Layer(_visible(marks, size), masks[2], areas)
    return Scene(size, class_names, subject, seed, mutant, is_damaged)


def caption_of(box: Box, class_names: Sequence[str]) -> str:
    """Return a box's class, with its score, or with the word "crowd" or "difficult"."""
    name = short_name(class_names, box.label)
    if box.score is not None:
        return f"{name} {box.score:.2f}" if abs(box.score) < 100 else f"{name} {box.score:.3g}"
    return f"{name} ({box.role})" if box.role in ("crowd", "difficult") else name


def _visible(marks: Sequence[Mark], size: tuple[int, int]) -> list[Mark]:
    """Cut boxes to the picture, and leave out those that lie outside it."""
    kept, (height, width) = [], size
    for mark in sorted(marks, key=lambda each: not each.stands_out):
        x1, x2 = sorted(min(max(x, 0.0), width) for x in mark.corners[::2])
        y1, y2 = sorted(min(max(y, 0.0), height) for y in mark.corners[1::2])
        if x1 < width and y1 < height and x2 > 0 and y2 > 0:
            kept.append(mark._replace(corners=(x1, y1, x2, y2)))
    return kept[: _MOST_QUIET + sum(mark.stands_out for mark in kept[:_MOST_QUIET])]


def _areas(
    explanation: Explanation, expected: _Mask | None, predicted: _Mask | None, area: _Mask | None
) -> dict[str, NDArray[np.bool_]]:
    if explanation.subject is None or expected is None or predicted is None:
        return {}
    is_wrong = (expected != predicted) & (expected >= 0)
    if area is not None:
        is_wrong &= area >= 0
    elif explanation.box:
        x1, y1, x2, y2 = explanation.box
        y, x = np.arange(len(expected))[:, None], np.arange(expected.shape[1])
        is_wrong &= (x1 < x + 1) & (x < x2) & (y1 < y + 1) & (y < y2)
    masks = {"lost": expected, "gained": predicted}
    areas = {name: is_wrong & (mask == explanation.subject) for name, mask in masks.items()}
    return {name: pixels for name, pixels in areas.items() if pixels.any()}
