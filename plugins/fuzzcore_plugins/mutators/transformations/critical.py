"""From the amounts at which an image changes to one amount for each image."""

import torch
from torch import Tensor

import fuzzcore

#: Closer than this, two amounts are one that was computed in two ways.
_SAME = 1e-12
#: An amount is taken this far inside its stretch, from the milder end, where there is room.
_NEAREST, _FARTHEST = 1e-5, 1e-3
_MOST_CHANGES = 50_000_000


def require_levels(setup: fuzzcore.Setup) -> int:
    if not setup.space.levels:
        raise ValueError("the seeds are not 8-bit images, so its results have no end.")
    return setup.space.levels


def halves_between(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Every k + 0.5 between each start and its end, where rounding changes: its row, and itself."""
    first, last = (starts.minimum(ends) - 0.501).ceil(), (starts.maximum(ends) - 0.499).floor()
    counts = (last - first + 1).clamp(min=0).long()
    if counts.sum() > _MOST_CHANGES:
        raise ValueError(f"it has over {_MOST_CHANGES:,} cases for one seed. Narrow its range.")
    rows = torch.repeat_interleave(counts)
    steps = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
    return rows, first[rows] + steps + 0.5


def level_changes(levels: Tensor, slopes: Tensor, low: float, high: float) -> Tensor:
    """The amounts at which some `levels + amount * slopes` rounds to another level."""
    ends = ((levels + amount * slopes).clamp(0, 255) for amount in (low, high))
    rows, halves = halves_between(*ends)
    return (halves - levels[rows]) / slopes[rows]


def one_in_each(changes: Tensor, low: float, high: float, neutral: float) -> Tensor:
    """The range's ends, and a short decimal from each stretch between these float64 amounts."""
    inner = changes[(changes > low) & (changes < high)].sort().values
    edges = torch.cat([inner.new_tensor([low]), inner, inner.new_tensor([high])])
    starts, ends = edges[:-1], edges[1:]
    is_kept = ends - starts > _SAME
    is_kept[[0, -1]] = (ends - starts)[[0, -1]] > _NEAREST  # the ends stand for themselves
    starts, ends = starts[is_kept], ends[is_kept]
    near = (0.3 * (ends - starts)).clamp(max=_NEAREST)
    far = (0.7 * (ends - starts)).clamp(max=_FARTHEST)
    least = torch.where(starts >= neutral, starts + near, ends - far)
    most = least + far - near
    amounts = (least + most) / 2
    for decimals in range(12, 1, -1):
        rounded = ((least + most) / 2).round(decimals=decimals)
        amounts = rounded.where((least <= rounded) & (rounded <= most), amounts)
    return torch.cat([edges.new_tensor([min(max(neutral, low), high), low, high]), amounts])
