"""What must stay true of each seed, given what the detector finds on it."""

import torch
from torch import Tensor

from fuzzcore_plugins.tasks.detection import boxes, candidates, layout
from fuzzcore_plugins.tasks.detection.candidates import LOGIT, SATURATED
from fuzzcore_plugins.tasks.detection.layout import Role
from fuzzcore_plugins.tasks.detection.rule import Rule

#: Of the seeds on which the model has any box, it must be sure of one on this share.
_LEAST_SURE = 0.5


def own_answers(predicted: Tensor, rule: Rule, count: int) -> Tensor:
    """Return `count` slots a seed: its confident detections as tested, the others as tolerated."""
    corners = boxes.clipped(predicted, rule.canvas.to(predicted))
    is_confident = predicted[..., LOGIT] >= rule.threshold + rule.margin
    is_confident &= boxes.areas(corners) > 0
    classes = predicted[..., candidates.CLASS]
    roles = torch.where(is_confident, Role.TESTED, Role.TOLERATED) * (classes >= 0)
    slots = layout.slots_of(corners, classes, roles)
    # A full list may have had to leave detections out, so a further slot makes it overflow.
    slots = torch.cat([slots, slots[:, -1:]], 1)
    empty = slots.new_zeros((len(slots), count, layout.COLUMNS))
    return layout.appended(empty, slots, layout.SPARE_SLOTS)


def right_answers(predicted: Tensor, given: Tensor, rule: Rule, least: float) -> Tensor:
    """Return the labels with the model's false boxes, and with its weak and missed objects marked.

    An object whose logit is below `least` counts as missed.
    """
    references, extras = given.clone(), given.new_zeros((*predicted.shape[:2], layout.COLUMNS))
    for slots, found, extra in zip(references, predicted, extras, strict=True):
        found = found[found[:, LOGIT] >= rule.threshold]
        logits, is_used = rule.matched(slots, found)
        is_tested = layout.has_role(slots, Role.TESTED)
        slots[is_tested & (logits < rule.threshold + rule.margin), layout.ROLE] = Role.WEAK
        slots[is_tested & (logits < least), layout.ROLE] = Role.MISSED
        roles = Role.TOLERATED * ~(is_used | rule.is_in_crowd(slots, found))
        corners = boxes.clipped(found, rule.canvas.to(found))
        extra[: len(found)] = layout.slots_of(corners, found[:, candidates.CLASS], roles)
    return layout.appended(references, extras, layout.SPARE_SLOTS)


def least_to_test(scores: Tensor, rule: Rule) -> float:
    """Return the least logit from which the loss of a box is clear, for a model that runs NMS.

    Such a model may drop its weak boxes too. A missing box has then fallen only below the weakest
    that the seeds' `scores` show.
    """
    ranked = scores[:, : candidates.RANKS]
    weakest = ranked.where(ranked > -SATURATED, rule.threshold).amin().clamp(max=rule.threshold)
    return max(rule.threshold, float(weakest) + rule.margin)


def are_varied(references: Tensor) -> bool:
    """Return whether the seeds have objects that must stay, and not the same ones in all."""
    is_tested = layout.has_role(references, *layout.MUST_STAY)
    has_box = (is_tested | layout.has_role(references, Role.TOLERATED)).any(1)
    objects = references[..., : layout.ROLE] * is_tested[..., None]
    is_sure = is_tested.any(1).sum() >= _LEAST_SURE * has_box.sum()
    return bool(is_sure and (objects != objects[0]).any())
