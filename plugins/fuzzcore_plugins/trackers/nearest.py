"""TensorFuzz's criterion, which keeps the outputs that are far from their nearest neighbour."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import fuzzcore

#: The most distances that are computed at once.
_BLOCK_VALUES = 2**21
#: By default the tracker keeps at most this many outputs, with at most this many values in all.
_MOST_POINTS, _MOST_VALUES = 20_000, 2**22


def _squared_distances(points: Tensor, others: Tensor) -> Tensor:
    """Return `[points, others]` squared L2 distances.

    A matrix product is the fast way to get them. It is accurate enough only in float64.
    """
    points, others = points.double(), others.double()
    squares = torch.addmm(others.square().sum(1), points, others.T, alpha=-2)
    return squares.add_(points.square().sum(1, keepdim=True))


class Nearest(fuzzcore.Tracker):
    """Outputs that lie far from all that were kept before (TensorFuzz). It reads no layers.

    distance: the squared L2 distance between logits that counts as far.
    most: the number of outputs to keep, after which nothing counts as new. By default it is
      20,000, or as many as fit in 16 MB.
    """

    any_task = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        distance: Annotated[float, Field(gt=0)] = 1.0,
        most: Annotated[int, Field(ge=1)] | None = None,
    ) -> None:
        self._distance = distance
        self._most = most or min(_MOST_POINTS, _MOST_VALUES // setup.outputs)
        self._kept = torch.empty((0, setup.outputs), device=setup.device)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        gains = torch.zeros_like(trial.distances)
        gains[self._keep_far(trial.logits)] = 1
        return gains

    def _keep_far(self, points: Tensor) -> Tensor:
        """Keep the `[rows, outputs]` points that are far from all kept ones. Return their rows.

        Points that are not finite are skipped, and no more than `most` are kept in all.
        """
        rows = points.isfinite().all(1).nonzero().squeeze(1)
        if len(self._kept) == self._most:
            return rows[:0]
        for block in filter(len, self._kept.split(max(1, _BLOCK_VALUES // len(points)))):
            rows = rows[_squared_distances(points[rows], block).amin(1) > self._distance]
        # A point must also be far from the earlier points of this batch that are kept.
        is_near = (_squared_distances(points[rows], points[rows]) <= self._distance).cpu().numpy()
        is_kept = np.ones(len(rows), np.bool_)
        for row in np.flatnonzero(is_near.sum(1) > 1):
            if is_kept[row]:
                is_kept[row + 1 :] &= ~is_near[row, row + 1 :]
        rows = rows[torch.from_numpy(is_kept).to(rows.device)][: self._most - len(self._kept)]
        self._kept = torch.cat([self._kept, points[rows]])
        return rows

    def coverage(self) -> fuzzcore.Coverage:
        return fuzzcore.Coverage(len(self._kept), None)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept = state["kept"]

    def merge(self, state: dict[str, Any]) -> None:
        # Workers already share all but their latest points. Skip the shared points, because
        # measuring them again would take seconds.
        known = set(map(bytes, self._kept.cpu().numpy()))
        rows = [row for row, x in enumerate(state["kept"].cpu().numpy()) if bytes(x) not in known]
        for points in filter(len, state["kept"][rows].split(1024)):
            self._keep_far(points)
