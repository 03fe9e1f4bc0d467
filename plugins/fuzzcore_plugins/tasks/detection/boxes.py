"""Arithmetic on boxes, which are x1, y1, x2, y2 along the last axis. The other axes broadcast."""

from torch import Tensor

#: Stands in for the area of an empty box, so that dividing by it gives 0.
_TINY_AREA = 1e-9


def sides(boxes: Tensor) -> Tensor:
    """Return each box's width and height. Neither is negative."""
    return (boxes[..., 2:4] - boxes[..., :2]).clamp(min=0)


def areas(boxes: Tensor) -> Tensor:
    return sides(boxes).prod(-1)


def intersections(one: Tensor, other: Tensor) -> Tensor:
    """Return the area that two boxes share."""
    width = one[..., 2].minimum(other[..., 2]) - one[..., 0].maximum(other[..., 0])
    height = one[..., 3].minimum(other[..., 3]) - one[..., 1].maximum(other[..., 1])
    return width.clamp_(min=0) * height.clamp_(min=0)


def ious(one: Tensor, other: Tensor) -> Tensor:
    """Return the intersection of two boxes over their union."""
    shared = intersections(one, other)
    return shared / (areas(one) + areas(other) - shared).clamp(min=_TINY_AREA)


def shares_inside(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return the share of each box's area that lies in a region."""
    return intersections(boxes, regions) / areas(boxes).clamp(min=_TINY_AREA)


def clipped(boxes: Tensor, region: Tensor) -> Tensor:
    return boxes[..., :4].clamp(region[..., [0, 1, 0, 1]], region[..., [2, 3, 2, 3]])


def overlaps_earlier(boxes: Tensor, most_iou: float) -> Tensor:
    """Return `[rows, earlier, later]` bool: which of `[rows, count, 4]` boxes overlap by more."""
    return (ious(boxes[:, :, None], boxes[:, None]) > most_iou).triu_(1)


def survivors(boxes: Tensor, classes: Tensor, most_iou: float) -> Tensor:
    """Return `[rows, count]` bool: the boxes that non-maximum suppression keeps within each class.

    The boxes must be in falling order of their scores. Each round settles at least one more box, so
    the result is that of the usual greedy method, for a whole batch at once (Zheng et al. 2021).
    A box that is listed with several classes keeps only its best.
    """
    is_first = ~(boxes[:, :, None, :4] == boxes[:, None, :, :4]).all(3).triu_(1).any(1)
    suppresses = overlaps_earlier(boxes, most_iou) & (classes[:, :, None] == classes[:, None])
    kept = is_first
    while not (settled := is_first & ~(suppresses & kept[:, :, None]).any(1)).equal(kept):
        kept = settled
    return kept
