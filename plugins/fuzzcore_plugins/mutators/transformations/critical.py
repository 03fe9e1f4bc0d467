"""Helps transformations to list the cases of a sweep.

Pixel values and pixel positions are rounded, so a transformed image changes only at certain
amounts, its *change points*. One amount from each interval between them gives every image.
"""

import torch
from torch import Tensor

import fuzzcore

#: Change points that are closer than this are the same point, computed in two ways.
_SAME_POINT = 1e-12
#: The amount chosen from an interval lies between these two distances from the interval's end
#: that is nearer to the neutral amount, if the interval is long enough.
_MIN_OFFSET, _MAX_OFFSET = 1e-5, 1e-3
_MOST_POINTS = 50_000_000


def require_levels(setup: fuzzcore.Setup) -> int:
    """Return the number of steps of the seeds' grid. Raise ValueError if they have no grid."""
    if not setup.space.levels:
        raise ValueError("the seeds are not 8-bit images, so its results have no end.")
    return setup.space.levels


def rounding_points(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Find every k + 0.5, where rounding changes, between `[rows]` starts and their ends.

    Returns two `[points]` tensors: the row of each point, and the point. To allow for rounding
    errors, points just outside a range are included.
    """
    first, last = (starts.minimum(ends) - 0.501).ceil(), (starts.maximum(ends) - 0.499).floor()
    counts = (last - first + 1).clamp(min=0).long()
    if counts.sum() > _MOST_POINTS:
        raise ValueError(f"it has over {_MOST_POINTS:,} cases for one seed. Narrow its range.")
    rows = torch.repeat_interleave(counts)
    within_row = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
    return rows, first[rows] + within_row + 0.5


def level_change_points(levels: Tensor, slopes: Tensor, low: float, high: float) -> Tensor:
    """Return the amounts in low..high at which some `levels + amount * slopes` changes its level.

    Each value is clipped to 0..255 and rounded. Amounts just outside the range may be included.
    """
    rows, points = rounding_points(
        (levels + low * slopes).clamp(0, 255), (levels + high * slopes).clamp(0, 255)
    )
    return (points - levels[rows]) / slopes[rows]


def one_per_interval(change_points: Tensor, low: float, high: float, neutral: float) -> Tensor:
    """Return `[cases]` float64 amounts that give every image of the range low..high.

    They are the amount nearest to `neutral`, which is the amount that changes nothing, both ends of
    the range, and a short decimal from each interval between the float64 `change_points`.
    """
    inner = change_points[(change_points > low) & (change_points < high)].sort().values
    edges = torch.cat([inner.new_tensor([low]), inner, inner.new_tensor([high])])
    starts, ends = edges[:-1], edges[1:]
    is_kept = ends - starts > _SAME_POINT
    # The ends of the range are cases already, and stand for a very short first or last interval.
    is_kept[[0, -1]] = (ends - starts)[[0, -1]] > _MIN_OFFSET
    starts, ends = starts[is_kept], ends[is_kept]
    # Choose a window, least..most, near the end of the interval that faces `neutral`.
    near = (0.3 * (ends - starts)).clamp(max=_MIN_OFFSET)
    far = (0.7 * (ends - starts)).clamp(max=_MAX_OFFSET)
    least = torch.where(starts >= neutral, starts + near, ends - far)
    most = least + far - near
    # Round the window's middle to as few decimals as keep it inside, for a short description.
    amounts = middles = (least + most) / 2
    for decimals in range(12, 1, -1):
        rounded = middles.round(decimals=decimals)
        amounts = rounded.where((least <= rounded) & (rounded <= most), amounts)
    mildest = min(max(neutral, low), high)
    return torch.cat([edges.new_tensor([mildest, low, high]), amounts])
