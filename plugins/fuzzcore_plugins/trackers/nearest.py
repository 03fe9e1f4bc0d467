"""TensorFuzz's criterion."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import fuzzcore

_BLOCK_VALUES = 2**21
_MOST_POINTS, _MOST_VALUES = 20_000, 2**22


def _squares(points: Tensor, others: Tensor) -> Tensor:
    """In float64, where the shortcut through a matrix product loses nothing that matters."""
    points, others = points.double(), others.double()
    squares = torch.addmm(others.square().sum(1), points, others.T, alpha=-2)
    return squares.add_(points.square().sum(1, keepdim=True))


class Nearest(fuzzcore.Tracker):
    """Outputs that lie far from all that were kept before (TensorFuzz). It needs no hooks.

    distance: the squared L2 distance between logits that counts as far.
    most: the outputs to keep, after which nothing is new. By default 20,000, or 16 MB of them.
    """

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
        """The rows that were kept. Each is far from the earlier ones of its own batch too."""
        rows = points.isfinite().all(1).nonzero().squeeze(1)
        if len(self._kept) == self._most:
            return rows[:0]
        for block in filter(len, self._kept.split(max(1, _BLOCK_VALUES // len(points)))):
            rows = rows[_squares(points[rows], block).amin(1) > self._distance]
        is_near = (_squares(points[rows], points[rows]) <= self._distance).cpu().numpy()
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
        # Workers share all but their latest points, and measuring those again would take seconds.
        known = set(map(bytes, self._kept.cpu().numpy()))
        rows = [row for row, x in enumerate(state["kept"].cpu().numpy()) if bytes(x) not in known]
        for points in filter(len, state["kept"][rows].split(1024)):
            self._keep_far(points)
