"""A detector's labels as a tensor, and how transformations change them.

Labels are `[rows, slots, columns]`. A slot holds an object, or a region in which nothing is judged.
It keeps its place in every mutant of a seed. A moved box is a parallelogram, stored as its centre
and half of each of its two edges, so that it loses nothing by being moved again.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore_plugins.tasks.detection import boxes

#: The columns after the centre and the two half edges. PLAY is the pixels by which each side may be
#: off. VISIBLE is the share that is not hidden. With IS_OPEN, the object may reach beyond its box.
CLASS, ROLE, PLAY, VISIBLE, IS_OPEN = range(6, 11)
COLUMNS = 11
#: The slots that a seed leaves free, for what transformations add.
SPARE_SLOTS = 32
#: An object is tested only while this share of it is visible, and is a label down to the second.
_VISIBLE_TO_TEST, VISIBLE_TO_LABEL = 0.9, 0.25
#: Above this visible share, only rounding has taken anything off an object.
_WHOLE = 0.9999
#: An object that shrinks to fewer pixels across than this is excused.
_LEAST_SIDE = 4
#: An object this near to the border may go on beyond it. Resampling blurs an edge by the second.
_NEAR_BORDER, _RESAMPLING = 2, 1
_EVERYWHERE = 1e5
#: The corners of a rectangle, of each half of it and of each diagonal.
_POLYGONS = [
    [0, 1, 2, 3],
    [0, 1, 2, 2],
    [1, 2, 3, 3],
    [2, 3, 0, 0],
    [3, 0, 1, 1],
    [0, 2] * 2,
    [1, 3] * 2,
]


class Role(IntEnum):
    """What a slot holds."""

    EMPTY = 0
    #: An object that the model must find.
    TESTED = 1
    #: An object that the model misses on the seed.
    MISSED = 2
    #: An object that a transformation has partly hidden.
    EXCUSED = 3
    #: As the labels say.
    CROWD = 4
    DIFFICULT = 5
    #: A box that the model gives on the seed, and that is false or uncertain.
    TOLERATED = 6
    #: An occluder, padding or, if it has a class, a pasted object.
    COVER = 7
    #: The seed's own border, after a move. What lies outside was made up by the transformation.
    FRAME = 8
    #: An object that the model must find, but is not sure of on the seed. It counts against a gate.
    WEAK = 9


#: The roles of objects that must stay, and of all objects that are in plain view.
MUST_STAY = Role.TESTED, Role.WEAK
IN_VIEW = *MUST_STAY, Role.MISSED


class Extent(NamedTuple):
    """The least and the greatest box that an object can have."""

    inner: Tensor
    outer: Tensor

    def ious(self, found: Tensor) -> Tensor:
        """Return the IoU of each found box with the nearest box that the object can have."""
        starts = found[..., :2].clamp(self.outer[..., :2], self.inner[..., :2])
        ends = found[..., 2:4].clamp(self.inner[..., 2:], self.outer[..., 2:])
        return boxes.ious(found, torch.cat([starts, ends], -1))


def slots_of(corners: Tensor, classes: Tensor, roles: Tensor) -> Tensor:
    """Return `[..., COLUMNS]` slots for upright `[..., 4]` boxes. Those that are EMPTY are 0."""
    slots = corners.new_zeros((*corners.shape[:-1], COLUMNS))
    slots[..., :2] = (corners[..., :2] + corners[..., 2:4]) / 2
    slots[..., [2, 5]] = boxes.sides(corners) / 2
    slots[..., CLASS], slots[..., ROLE], slots[..., VISIBLE] = classes, roles, 1
    return slots.masked_fill_(roles[..., None] == Role.EMPTY, 0)


def has_role(labels: Tensor, *roles: Role) -> Tensor:
    return torch.isin(labels[..., ROLE], labels.new_tensor(roles))


def in_use(labels: Tensor) -> Tensor:
    """Return the labels without the last slots that are empty in every row, but at least one."""
    used = labels[..., ROLE].any(0).nonzero()
    return labels[:, : int(used[-1]) + 1 if len(used) else 1]


def hulls(labels: Tensor) -> Tensor:
    """Return `[..., 4]`: the upright box around each slot."""
    half = labels[..., 2:4].abs() + labels[..., 4:6].abs()
    return torch.cat([labels[..., :2] - half, labels[..., :2] + half], -1)


def shape_hulls(labels: Tensor) -> Tensor:
    """Return `[slots, shapes, 4]`: the upright boxes around the plain shapes that fit each slot.

    Those are the ellipse, the rectangle, its four halves and its two diagonals.
    """
    centres, across, down = labels[:, None, :6].split(2, 2)
    corners = torch.cat([across + down, across - down, -across - down, down - across], 1)
    polygons = corners[:, torch.tensor(_POLYGONS, device=labels.device)]
    half = across.hypot(down)
    starts = torch.cat([-half, polygons.amin(2)], 1)
    return torch.cat([centres + starts, centres + torch.cat([half, polygons.amax(2)], 1)], 2)


def extents(labels: Tensor) -> Extent:
    """Return the bounds on each object's true box.

    An object fills its box only in part, so once that is rotated, its own box is smaller than the
    hull. But it still touches all four edges, which keeps its box from being too small.
    A partly hidden object may have been cut into pieces, so any box within it will do.
    """
    centres, play = labels[..., :2], labels[..., PLAY, None]
    across, down = labels[..., 2:4].abs(), labels[..., 4:6].abs()
    least = ((across - down).abs() - play).clamp(min=0)
    least = least.where(labels[..., VISIBLE, None] > _WHOLE, -across - down)
    most = across + down + play + _EVERYWHERE * labels[..., IS_OPEN, None]
    return Extent(*(torch.cat([centres - half, centres + half], -1) for half in (least, most)))


def contains(frames: Tensor, found: Tensor) -> Tensor:
    """Return whether all four corners of each found box lie in a slot's parallelogram."""
    (x, y, ux, uy, vx, vy), half = frames[..., :6].unbind(-1), boxes.sides(found) / 2
    dx, dy = found[..., 0] + half[..., 0] - x, found[..., 1] + half[..., 1] - y
    area = (ux * vy - uy * vx).abs()
    is_inside = [
        (dx * ey - dy * ex).abs() + half[..., 0] * ey.abs() + half[..., 1] * ex.abs()
        <= area + _NEAR_BORDER * ex.hypot(ey)
        for ex, ey in ((ux, uy), (vx, vy))
    ]
    return is_inside[0] & is_inside[1]


def appended(labels: Tensor, new: Tensor, spare: int = 0) -> Tensor:
    """Return the labels with those of `[rows, count, COLUMNS]` slots that are not EMPTY.

    `spare` slots stay free. In a row without room, the last slot covers the whole image instead, so
    that no box is called false for lack of a slot.
    """
    is_new, last = new[..., ROLE] != Role.EMPTY, labels.shape[1] - spare - 1
    places = labels[..., ROLE].count_nonzero(1)[:, None] + is_new.cumsum(1) - 1
    rows, columns = (is_new & (places < last)).nonzero(as_tuple=True)
    labels = labels.index_put((rows, places[rows, columns]), new[rows, columns])
    everything = labels.new_tensor([-_EVERYWHERE, -_EVERYWHERE, _EVERYWHERE, _EVERYWHERE])
    whole = slots_of(everything, labels.new_tensor(-1), labels.new_tensor(Role.COVER))
    labels[(is_new & (places >= last)).any(1), last] = whole
    return labels


def moved(labels: Tensor, matrices: Tensor, canvas: Tensor) -> Tensor:
    """Return the labels after `[rows, 2, 3]` matrices. `canvas` is the box of the whole image."""
    before, linear = hulls(labels), matrices[:, None, :, :2]

    def transformed(slots: Tensor) -> Tensor:
        vectors = slots[..., :6].unflatten(-1, (3, 2)) @ linear.mT
        vectors[..., 0, :] += matrices[:, None, :, 2]
        return torch.cat([vectors.flatten(-2), slots[..., 6:]], -1)

    after = transformed(labels)
    roles = torch.full_like(matrices[:, :1, 0], Role.FRAME)
    frames = transformed(slots_of(canvas.expand(len(labels), 1, -1), roles * 0 - 1, roles))
    shows_border = ~contains(
        frames, canvas + canvas.new_tensor([-1, -1, 1, 1]) * (_NEAR_BORDER - 0.01)
    )
    # A border that is filled from the image's edge makes the objects at that edge larger.
    is_at_border = ((before - canvas) * canvas.new_tensor([1, 1, -1, -1]) < _NEAR_BORDER).any(-1)
    after[..., IS_OPEN] = after[..., IS_OPEN].maximum(is_at_border & shows_border)
    is_resampled = (matrices != matrices.round()).flatten(1).any(1, keepdim=True)
    after[..., PLAY] = after[..., PLAY] * linear.abs().sum(-1).amax(-1) + _RESAMPLING * is_resampled
    least_sides = [boxes.sides(each).amin(-1) for each in (before, hulls(after))]
    has_shrunk = least_sides[1] < (0.99 * least_sides[0]).clamp(max=_LEAST_SIDE)
    # What was outside before has been counted already.
    lost = boxes.shares_inside(before, canvas) - boxes.shares_inside(hulls(after), canvas)
    after = _partly_hidden(after, lost.clamp(min=0), has_shrunk)
    after = after.masked_fill(labels[..., ROLE, None] == Role.EMPTY, 0)
    return appended(after, frames * shows_border[..., None])


def loosened(labels: Tensor, pixels: Tensor, canvas: Tensor) -> Tensor:
    """Return the labels after a distortion that moves no point by more than `[rows]` pixels."""
    is_used, reach = labels[..., ROLE] != Role.EMPTY, pixels[:, None]
    hull, labels = hulls(labels), labels.clone()
    labels[..., PLAY] += reach * is_used
    # A distortion may squeeze a small object away, or push one at the border out of the image.
    depth = boxes.sides(boxes.clipped(hull, canvas)).amin(-1)
    return _partly_hidden(labels, torch.zeros_like(depth), depth < 2 * reach)


def covered(labels: Tensor, covers: Tensor) -> Tensor:
    """Return the labels under `[rows, count, 5]` covers, as `Mutator.covers` gives them."""
    hull, regions = hulls(labels)[:, :, None], covers[:, None, :, :4]
    hidden = boxes.shares_inside(hull, regions)
    # A cover that lies across a long object leaves two pieces, however little it hides.
    spans = (regions[..., :2] <= hull[..., :2]) & (regions[..., 2:] >= hull[..., 2:])
    is_within = (regions[..., :2] > hull[..., :2]) & (regions[..., 2:] < hull[..., 2:])
    is_split = ((hidden > 0) & (spans & is_within.flip(-1)).any(-1)).any(2)
    roles = Role.COVER * (boxes.areas(covers) > 0)
    labels = _partly_hidden(labels, hidden.sum(2), is_split)
    return appended(labels, slots_of(covers, covers[..., 4], roles))


def visible_boxes(labels: Tensor, canvas: Tensor) -> Tensor:
    """Return `[rows, slots, 4]`: the hulls, less the sides that the border or a cover cuts off."""
    hull = boxes.clipped(hulls(labels), canvas)
    is_cover = has_role(labels, Role.COVER)
    own, regions = hull[:, :, None], hull[:, None]
    reaches = torch.cat([regions[..., :2] <= own[..., :2], regions[..., 2:] >= own[..., 2:]], -1)
    cuts = reaches & (reaches.sum(-1, keepdim=True) == 3) & is_cover[:, None, :, None]
    cuts &= ~reaches.roll(2, -1) & ~is_cover[..., None, None]
    ends = regions.roll(2, -1).where(cuts, own)
    return torch.cat([ends[..., :2].amax(2), ends[..., 2:].amin(2)], -1)


def _partly_hidden(labels: Tensor, hidden: Tensor, is_spoilt: Tensor) -> Tensor:
    """Take `[rows, slots]` shares off what is visible, and excuse objects that lose too much."""
    labels = labels.clone()
    labels[..., VISIBLE] = (labels[..., VISIBLE] - hidden).clamp(min=0)
    is_excused = is_spoilt | (labels[..., VISIBLE] < _VISIBLE_TO_TEST)
    is_excused &= has_role(labels, *IN_VIEW)
    labels[..., ROLE].masked_fill_(is_excused, Role.EXCUSED)
    return labels
