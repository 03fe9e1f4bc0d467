"""When a detector fails: an object that it found on the seed is lost, or a false one appears.

The rule is Armory's, with a margin on the score and on the overlap, so that only a clear change
counts. It looks at the candidates before NMS, so that a finding holds whatever NMS the user runs.
"""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from fuzzcore_plugins.tasks.detection import boxes, candidates, layout
from fuzzcore_plugins.tasks.detection.candidates import LOGIT
from fuzzcore_plugins.tasks.detection.layout import Role

#: A lost object has no box with this share of the IoU that finding it takes.
_LOST_IOU = 0.8
#: A box is no new object if it has this IoU with a known one, or the second with one of its class.
_ON_OBJECT, _NEAR_OBJECT = 0.3, 0.1
#: Nor is it one if this share of it lies in an object of its class, or in a crowd or a cover.
_INSIDE = 0.5
#: A false box is sought among the confident candidates, and this many more.
_WEAKER_CANDIDATES = 64
#: A lost object is the graver failure. A false box counts as this many times as far from its goal,
#: and as so much less severe, so that the search and a finding both put lost objects first.
LOSS_PREFERENCE = 4


class Kind(IntEnum):
    VANISHED, APPEARED, RELABELLED, MOVED = range(4)


@dataclass(frozen=True)
class Rule:
    """The limits by which detections are judged. Scores are logits."""

    #: The model reports a box from this score on.
    threshold: float
    #: A score must pass the threshold by this much to count as changed.
    margin: float
    #: A box finds an object from this IoU on.
    iou: float
    #: NMS drops a box that has a higher IoU than this with a better one.
    nms: float
    #: The box of the whole image.
    canvas: Tensor

    def matched(self, slots: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        """Pair each of a seed's objects with the best of its detections that is still free.

        Args:
            slots: `[slots, COLUMNS]`: one seed's labels.
            found: `[detections, 6]`: its detections that reach the threshold.

        Returns:
            `[slots]`: the logit of each one's partner, or minus infinity. `[detections]` bool:
            those that have a partner.
        """
        overlaps = boxes.ious(layout.hulls(slots), found[:, None])
        is_alike = slots[:, layout.CLASS] == found[:, None, candidates.CLASS]
        overlaps *= is_alike & layout.has_role(slots, Role.TESTED, Role.DIFFICULT)
        logits, is_used = torch.full_like(slots[:, 0], -torch.inf), found[:, 0] < -torch.inf
        for detection in (overlaps >= self.iou).any(1).nonzero()[:, 0].tolist():
            best, slot = overlaps[detection].masked_fill(logits.isfinite(), 0).max(0)
            if best >= self.iou:
                logits[slot], is_used[detection] = found[detection, LOGIT], True
        return logits, is_used

    def is_in_crowd(self, slots: Tensor, found: Tensor) -> Tensor:
        """Return `[detections]` bool: those that lie in a crowd. The arguments are `matched`'s."""
        crowds = layout.hulls(slots[layout.has_role(slots, Role.CROWD)])
        return (boxes.shares_inside(found[:, None], crowds) >= _INSIDE).any(1)

    def loss_margins(self, objects: Tensor, details: Tensor) -> Tensor:
        """Return `[rows, count]`: how far the best score of each object lies below the band.

        Args:
            objects: `[rows, count, COLUMNS]` slots. One that is not tested gets minus infinity.
            details: The rows' candidates.
        """
        is_tested = layout.has_role(objects, *layout.MUST_STAY)
        is_alike = objects[..., None, layout.CLASS] == details[:, None, :, candidates.CLASS]
        rows, slots, places = (is_alike & is_tested[..., None]).nonzero(as_tuple=True)
        found = boxes.clipped(details.detach()[rows, places], self.canvas)
        is_on = layout.extents(objects[rows, slots]).ious(found) >= _LOST_IOU * self.iou
        is_alike[rows, slots, places] = is_on
        is_alike[..., -1] = True  # A box that is no candidate may have up to the last one's score.
        logits = details[:, None, :, LOGIT].where(is_alike, -torch.inf)
        # Several boxes find one object, and all must fall. So each of them gets a gradient.
        smooth = logits.logsumexp(2)
        best = logits.detach().amax(2) + (smooth - smooth.detach())
        return (self.threshold - self.margin - best).where(is_tested, -torch.inf)

    def false_boxes(self, slots: Tensor, details: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margin of the best candidate that is no known object, and that candidate.

        Args:
            slots: The rows' labels.
            details: The rows' candidates, or their detections.
        """
        confident = int((details[..., LOGIT] >= self.threshold - self.margin).sum(1).amax())
        details = details[:, : confident + _WEAKER_CANDIDATES]
        found, slots = details.detach(), layout.in_use(slots)
        is_known = self._is_known(slots, found) | (found[..., candidates.CLASS] < 0)
        is_known |= boxes.overlaps_earlier(found, self.nms).any(1)
        lowest = details[:, -1:, LOGIT].clamp(max=self.threshold - self.margin)
        logits, places = torch.where(is_known, lowest - 1, details[..., LOGIT]).max(1)
        margins = logits - self.threshold - self.margin
        margins = margins * torch.where(margins > 0, 1 / LOSS_PREFERENCE, LOSS_PREFERENCE)
        return margins, found[range(len(found)), places]

    def have_crossed(
        self, slots: Tensor, losses: Tensor, gains: Tensor, ranked: Tensor | None
    ) -> Tensor:
        """Return `[rows, 1 + slots]` bool: the goals that were sure, and are past the threshold.

        `losses` and `gains` are the margins. `ranked` has the seeds' best logits, unless the slots
        already hold every box of theirs that was near the threshold.
        """
        is_false = gains > -LOSS_PREFERENCE * self.margin
        if ranked is not None:
            is_false &= ~((ranked >= self.threshold - self.margin) & (ranked < self.threshold)).any(
                1
            )
        is_lost = (losses > -self.margin) & layout.has_role(slots, Role.TESTED)
        return torch.cat([is_false[:, None], is_lost], 1)

    def kinds(self, slots: Tensor, lost: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """Say how each row has lost the object in the slot `lost`.

        Returns:
            `[rows]` kinds, and `[rows]` places in `predicted` of the box that took the object's
            place. That means nothing for an object that has vanished.
        """
        slots, found = layout.in_use(slots)[:, :, None], boxes.clipped(predicted, self.canvas)
        overlaps = layout.extents(slots).ious(found[:, None])
        is_alike = slots[..., layout.CLASS] == predicted[:, None, :, candidates.CLASS]
        is_free = ~(is_alike & (overlaps >= self.iou)).any(1)
        is_free &= predicted[..., LOGIT] >= self.threshold
        rows = torch.arange(len(slots), device=slots.device)
        overlaps, is_alike = overlaps[rows, lost] * is_free, is_alike[rows, lost]
        other, others = overlaps.masked_fill(is_alike, 0).max(1)
        same, sames = overlaps.masked_fill(~is_alike, 0).max(1)
        kinds = torch.where(same >= _NEAR_OBJECT, Kind.MOVED, Kind.VANISHED)
        is_relabelled = other >= self.iou
        return kinds.masked_fill(is_relabelled, Kind.RELABELLED), others.where(is_relabelled, sames)

    def _is_known(self, slots: Tensor, found: Tensor) -> Tensor:
        """Return `[rows, candidates]` bool: the boxes that are no new objects, by the labels."""
        slots, corners = slots[:, :, None], boxes.clipped(found, self.canvas)[:, None]
        extent, is_frame = layout.extents(slots), layout.has_role(slots, Role.FRAME)
        overlaps = extent.ious(corners)
        around = layout.hulls(slots) + slots[..., layout.PLAY, None] * slots.new_tensor(
            [-1, -1, 1, 1]
        )
        is_near = (overlaps >= _NEAR_OBJECT) | (boxes.shares_inside(corners, around) >= _INSIDE)
        # What is left of a hidden object may look like anything.
        is_region = layout.has_role(slots, Role.CROWD, Role.COVER, Role.EXCUSED)
        is_alike = slots[..., layout.CLASS] == found[:, None, :, candidates.CLASS]
        is_on = (overlaps >= _ON_OBJECT) | (is_near & (is_alike | is_region))
        is_on &= slots[..., layout.ROLE] != Role.EMPTY
        if is_frame.any():
            is_on = is_on.where(~is_frame, ~layout.contains(slots, corners))
        return is_on.any(1) | (boxes.areas(corners[:, 0]) == 0)
