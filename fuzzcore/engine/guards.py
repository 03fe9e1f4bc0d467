"""The engine trusts no component: each call is checked here, and a fault names its author."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.engine.batches import Cells, Mutants, Parents, Samples, Step, Trial, Verdict
from fuzzcore.engine.contracts import Component, Mutator, Oracle, Scheduler, Setup, Tracker
from fuzzcore.engine.pool import CELLS
from fuzzcore.engine.queue import Queue
from fuzzcore.engine.results import OUTCOMES
from fuzzcore.errors import FOREIGN_FAULTS, ModelError, RunError, describe
from fuzzcore.target.anatomy import Reading
from fuzzcore.units import shape_text

C = TypeVar("C", bound=Component)


@dataclass(eq=False)
class Guarded(Generic[C]):
    """A component under the name that it has in this campaign."""

    kind: ClassVar[str]
    contract: ClassVar[type[Component]]

    name: str
    origin: str
    component: C
    setup: Setup
    #: A component that broke in mid-call may be in no state worth saving.
    has_faulted: bool = False

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except FOREIGN_FAULTS as error:
            raise self.fault(f"raised {describe(error)}") from error

    def check_declarations(self) -> None:
        """At start-up: are the attributes that the engine relies on in order?"""

    def fault(self, what: str) -> RunError:
        self.has_faulted = True
        return RunError(
            f"the {self.kind} '{self.name}' (from {self.origin}) {what}",
            f"Fix the {self.kind}, or run without it. Nothing from that call was kept.",
        )

    def _tensor(
        self, value: object, role: str, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        """`value` as a plain tensor on the campaign's device, if it is what the contract asks."""
        if not isinstance(value, Tensor):
            raise self.fault(f"returned a {type(value).__name__} for {role}, not a torch tensor.")
        if _family(value.dtype) != _family(dtype) or value.layout != torch.strided:
            raise self.fault(f"returned {role} of {value.dtype}, not dense {_family(dtype)}.")
        if value.shape != shape:
            got = shape_text(tuple(value.shape))
            raise self.fault(f"returned {role} of shape {got}, not {shape_text(shape)}.")
        return value.detach().to(self.setup.device, dtype).contiguous()

    def _positions(self, value: object, role: str, count: int, end: int) -> Tensor:
        positions = self._tensor(value, role, torch.int64, (count,))
        if ((positions < 0) | (positions >= end)).any():
            raise self.fault(f"returned {role} outside 0 to {end - 1}.")
        return positions

    def _numbers(self, value: object, role: str, count: int) -> Tensor:
        """Any kind of real number or bool will do."""
        is_real = isinstance(value, Tensor) and not value.is_complex()
        numbers = self._tensor(value.float() if is_real else value, role, torch.float32, (count,))  # type: ignore[attr-defined]
        if numbers.isnan().any():
            raise self.fault(f"returned NaN for {role}.")
        return numbers


def _family(dtype: torch.dtype) -> str:
    if dtype == torch.bool or dtype.is_complex:
        return str(dtype)
    return "floating point" if dtype.is_floating_point else "integers"


class GuardedScheduler(Guarded[Scheduler]):
    kind, contract = "scheduler", Scheduler

    def select(self, queue: Queue, count: int, rng: torch.Generator) -> Tensor:
        with self.blamed():
            entries = self.component.select(queue, count, rng)
        return self._positions(entries, "queue positions", count, len(queue))

    def worth(self, queue: Queue) -> Tensor:
        with self.blamed():
            worth = self.component.worth(queue)
        return self._numbers(worth, "the entries' worth", len(queue))


class GuardedMutator(Guarded[Mutator]):
    kind, contract = "mutator", Mutator

    def check_declarations(self) -> None:
        with self.blamed():
            queries, cost = self.component.queries, self.component.cost
            is_sound = isinstance(queries, int) and queries >= 0 and 1 <= cost < math.inf
        if not is_sound:
            raise self.fault(f"declares queries={queries} and cost={cost}, not at least 0 and 1.")

    def mutate(self, parents: Parents, step: Step) -> tuple[Tensor, Tensor]:
        """Finite mutants of the right shape, and the row of each one's parent."""
        with self.blamed():
            result = self.component.mutate(parents, step)
        rows = torch.arange(len(parents), device=self.setup.device)
        if isinstance(result, Mutants):
            rows = self._positions(result.parents, "parents", _count(result.parents), len(parents))
            result = result.inputs
        inputs = self._tensor(result, "mutants", torch.float32, (len(rows), *self.setup.shape))
        # The sum is the quick test; it can also overflow, so the slow one has the last word.
        if not inputs.sum().isfinite() and not inputs.isfinite().all():
            raise self.fault("returned mutants that hold NaN or infinity.")
        return inputs, rows

    def learn(self, gains: Tensor) -> None:
        with self.blamed():
            self.component.learn(gains.clone())


class GuardedTracker(Guarded[Tracker]):
    kind, contract = "tracker", Tracker
    _coverage: dict[str, float | None]

    def check_declarations(self) -> None:
        known = get_args(Reading)
        if not set(self.component.reads) <= set(known):
            raise self.fault(f"reads {self.component.reads!r}, not a tuple of some of {known}.")

    @property
    def needs_profile(self) -> bool:
        return type(self.component).profile is not Tracker.profile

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
        kept = _count(result.rows)
        rows = self._positions(result.rows, "rows", kept, len(trial))
        cells, goals, gaps, radii = result.cells, result.goals, result.gaps, result.radii
        if cells is not None:
            cells = self._positions(cells, "cells", kept, CELLS)
            if len(cells.unique()) < kept:
                raise self.fault("returned two rows for one cell.")
        if goals is not None:
            goals = self._positions(goals, "goals", kept, self.setup.classes)
        if gaps is not None:
            gaps = self._numbers(gaps, "gaps", kept).clamp(0, 1e30)
        if radii is not None:
            radii = self._numbers(radii, "radii", kept).clamp(0, min(self.setup.radius, 1e30))
        return Cells(gains, rows, cells, goals, gaps, radii)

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


def _count(value: object) -> int:
    return value.numel() if isinstance(value, Tensor) else 0


def _plain(covered: float, total: int | None) -> dict[str, float | None]:
    """As JSON, also from tensors and NumPy's numbers."""
    whole = int(covered)  # refuses NaN and infinity
    return {
        "covered": whole if whole == covered else float(covered),
        "total": None if total is None else int(total),
    }


@dataclass(frozen=True)
class Ruling:
    """A verdict that was checked and completed, on the host."""

    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]


class GuardedOracle(Guarded[Oracle]):
    """Oracles get copies, so that what is stored is what the model was given."""

    kind, contract = "oracle", Oracle

    def screen(self, samples: Samples) -> Samples:
        if type(self.component).screen is Oracle.screen or not len(samples):
            return samples
        with self.blamed():
            keep = self.component.screen(samples.copy())
        if keep is None:
            return samples
        return samples.take(self._tensor(keep, "rows to keep", torch.bool, (len(samples),)))

    def judge(self, trial: Trial) -> Ruling:
        with self.blamed():
            verdict = self.component.judge(trial.copy())
        if not isinstance(verdict, Verdict):
            raise self.fault(f"returned a {type(verdict).__name__}, not a fuzzcore.Verdict.")

        def column(name: str, dtype: torch.dtype, default: Tensor | None = None) -> NDArray[Any]:
            value = getattr(verdict, name)
            value = default if value is None else value
            return self._tensor(value, f"'{name}'", dtype, (len(trial),)).cpu().numpy()

        abstained = column("abstained", torch.bool, torch.zeros_like(trial.predicted).bool())
        failed = column("failed", torch.bool) & ~abstained
        outcome = column("outcome", torch.int64, trial.predicted)
        severity = column("severity", torch.float32, torch.full_like(trial.distances, torch.inf))
        if (failed & ((outcome < 0) | (outcome >= OUTCOMES))).any():
            raise self.fault(f"returned an outcome outside 0 to {OUTCOMES - 1}.")
        if np.isnan(severity[failed]).any():
            raise self.fault("returned a severity of NaN for a row that fails.")
        return Ruling(failed, abstained, outcome, severity)
