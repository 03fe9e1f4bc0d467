"""A tracker's guard."""

import torch
from torch import Tensor

from fuzzcore.corpus.queue import CELLS
from fuzzcore.engine.batches import Cells, Trial
from fuzzcore.engine.contracts import Tracker
from fuzzcore.engine.guards.base import Guarded, count_of


class GuardedTracker(Guarded[Tracker]):
    kind, contract = "tracker", Tracker
    _coverage: dict[str, float | None]

    def check_declarations(self) -> None:
        self._check_reads(self.component.reads)

    @property
    def needs_profile(self) -> bool:
        return type(self.component).profile is not Tracker.profile

    @property
    def merges(self) -> bool:
        return type(self.component).merge is not Tracker.merge

    def profile(self, trial: Trial) -> None:
        with self.blamed():
            self.component.profile(trial.copy())

    def update(self, trial: Trial) -> Cells:
        with self.blamed():
            result = self.component.update(trial.copy())
        gains = result.gains if isinstance(result, Cells) else result
        gains = self._numbers(gains, "gains", len(trial)).clamp(0, 1e9)
        if not isinstance(result, Cells):
            return Cells(gains, gains.nonzero().squeeze(1))
        kept = count_of(result.rows)
        rows = self._positions(result.rows, "rows", kept, len(trial))
        cells, goals, gaps, radii = result.cells, result.goals, result.gaps, result.radii
        if cells is not None:
            cells = self._positions(cells, "cells", kept, CELLS)
            if len(cells.unique()) < kept:
                raise self.fault("returned two rows for one cell.")
        if goals is not None:
            per_output = 2 if self.setup.task == "regression" else 1
            goals = self._positions(goals, "goals", kept, per_output * self.setup.outputs)
        if gaps is not None:
            gaps = self._numbers(gaps, "gaps", kept).clamp(0, 1e30)
        if radii is not None:
            radii = self._numbers(radii, "radii", kept).clamp(0, min(self.setup.radius, 1e30))
        return Cells(gains, rows, cells, goals, gaps, radii)

    def uncovered(self) -> Tensor | None:
        with self.blamed():
            neurons = self.component.uncovered()
        if neurons is None:
            return None
        count = sum(layer.neurons for layer in self.setup.layers)
        return self._tensor(neurons, "uncovered neurons", torch.bool, (count,))

    def evicted(self, cells: Tensor) -> None:
        with self.blamed():
            self.component.evicted(cells)

    def coverage(self) -> dict[str, float | None]:
        """After a fault, as it last was: the totals must still be saved."""
        if not self.has_faulted:
            with self.blamed():
                self._coverage = _plain(*self.component.coverage())
        return self._coverage

    def by_layer(self) -> dict[str, dict[str, float | None]]:
        with self.blamed():
            return {str(name): _plain(*part) for name, part in self.component.by_layer().items()}


def _plain(covered: float, total: int | None) -> dict[str, float | None]:
    """As JSON, also from tensors and NumPy's numbers."""
    whole = int(covered)  # refuses NaN and infinity
    return {
        "covered": whole if whole == covered else float(covered),
        "total": None if total is None else int(total),
    }
