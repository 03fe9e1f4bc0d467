"""Refusing names and masks that do not belong to the model."""

import numpy as np
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.tasks.segmentation import masks
from fuzzcore_plugins.tasks.segmentation.label_reading import WHITE, Coding
from fuzzcore_plugins.tasks.segmentation.output_reading import Reading
from fuzzcore_plugins.tasks.segmentation.rule import Rule

#: The masks are not the model's if it gets less than this share of them right.
_LEAST_AGREEMENT = 0.2
_NUMBERING = (
    "If a value marks pixels to leave out, name it with --ignore. If the masks count from 1, pass "
    "--task segmentation:first=1. Masks must not be blurred, as JPEG and smooth resizing do."
)


def require_names(names: list[str] | None, classes: int) -> None:
    """Raise `InputError` unless there is a name for each class, or none at all."""
    if names and len(names) != classes:
        raise fuzzcore.InputError(
            f"the model has {classes:,} classes, and there are names for {len(names):,}.",
            "List all of its classes in its order with --classes, and the background too.",
        )


def values_for(coding: Coding, reading: Reading, options: fuzzcore.TaskOptions) -> Coding:
    """Return the coding with a value for each of the model's classes, or raise `InputError`."""
    (values, ignore), classes = coding, reading.classes
    if len(values) > classes:
        raise fuzzcore.InputError(
            f"the masks have values up to {values[-1]}, and the model has {classes:,} classes.",
            _NUMBERING,
        )
    if values == [0, WHITE]:
        if classes > 2 and not reading.is_bare:  # A bare mask does not say how many it has.
            raise fuzzcore.InputError(
                f"the masks have only 0 and {WHITE}, and the model has {classes:,} classes.",
                f"Save the model's class numbers in them. If {WHITE} marks pixels to leave out, "
                f"pass --ignore {WHITE}.",
            )
        return coding
    if len(values) < classes:
        values = [*values, *range((values[-1] or 0) + 1, (values[0] or 0) + classes)]
    if options.ignore is None and ignore == WHITE and WHITE in values:
        raise fuzzcore.InputError(
            f"the model has {classes:,} classes, so {WHITE} in a mask may be one of them.",
            "Pass --ignore with the value of the pixels to leave out, or -1 if there are none.",
        )
    return Coding(values, ignore)


def require_classes(labels: Tensor, classes: int) -> None:
    """Raise `InputError` if masks have a class that the model has not."""
    if (highest := int(labels.max())) >= classes:
        raise fuzzcore.InputError(
            f"the masks have the class {highest}, and the model has {classes:,} classes.",
            _NUMBERING,
        )


def require_agreement(references: Tensor, rule: Rule, advice: str) -> None:
    """Raise `InputError` if the model is wrong on most of the masks, or on most of their objects.

    `references` are the masks with the model's errors untested.
    """
    right, total = np.zeros((2, rule.classes), np.int64)
    for mask in references.cpu().numpy():
        truth = masks.classes_of(mask)
        # An error at an edge is not marked, so a tested pixel there shows nothing.
        is_known = masks.is_uniform(truth, rule.edge) | (mask < 0)
        right += rule.areas(np.where(is_known & (mask >= 0), truth, masks.NONE))
        total += rule.areas(np.where(is_known, truth, masks.NONE))
    is_object = np.arange(rule.classes) != rule.ground(total)
    for chosen, what in ((slice(None), "pixels"), (is_object, "objects' pixels")):
        if (hits := right[chosen].sum()) < _LEAST_AGREEMENT * (count := total[chosen].sum()):
            raise fuzzcore.InputError(
                f"the model gets only {hits / count:.0%} of the labelled {what} right.",
                f"{advice} {_NUMBERING} To fuzz it as it is, pass --force.",
            )
