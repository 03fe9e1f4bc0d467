"""Checks on every call of a component, so that a fault names the plugin at fault.

The engine trusts no component. A `Guarded` object gives one copies, and checks the type, the shape
and the range of whatever comes back. Mutators have their guard in `mutator_guard.py`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import (
    Cells,
    Samples,
    Trial,
    Verdict,
    copy_for_plugin,
)
from fuzzcore.contracts.components import Component, Oracle, Scheduler, Tracker
from fuzzcore.contracts.coverage_goals import CoverageGoals, LayerBounds
from fuzzcore.contracts.mutation import Queue
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.schema.findings import NONFINITE, NONFINITE_AGAINST, OUTCOMES
from fuzzcore.corpus.schema.queue import CELLS
from fuzzcore.engine import cures
from fuzzcore.engine.task_guard import TaskError
from fuzzcore.errors import (
    PLUGIN_ERRORS,
    ModelError,
    RunError,
    describe,
    log,
)
from fuzzcore.target.calls import Aborted, WatchedCall
from fuzzcore.target.layers import Reading
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.paths import without_folders

C = TypeVar("C", bound=Component)


def may_read_answers(component: object, task: Task) -> bool:
    """Return whether a component, or its class, may read this task's labels and scores."""
    return task.suits_every_component or getattr(component, "any_task", False)


@dataclass(eq=False)
class Guarded(Generic[C]):
    """A component under the name that it has in this campaign."""

    kind: ClassVar[str]
    contract: ClassVar[type[Component]]
    #: The optional method by which such a component adds another's state to its own.
    merge_method: ClassVar[str] = ""

    name: str
    #: The package or the file that it comes from.
    origin: str
    component: C
    setup: Setup
    #: Whether the component has raised or broken its contract. Its state may then be inconsistent.
    has_faulted: bool = False

    @property
    def hides_answers(self) -> bool:
        """Whether labels and scores are hidden from the component, as it may not suit the task."""
        return not may_read_answers(self.component, self.setup.task_plugin)

    def implements(self, method: str) -> bool:
        """Return whether the component overrides this optional method of its contract."""
        return getattr(type(self.component), method) is not getattr(self.contract, method)

    @property
    def merges(self) -> bool:
        return bool(self.merge_method) and self.implements(self.merge_method)

    @contextmanager
    def attribute_errors(self) -> Iterator[None]:
        """Turn any error in the block, except a `ModelError`, into a `fault` of this component."""
        with WatchedCall(f"the {self.kind} '{self.name}'"):
            try:
                yield
            except (ModelError, TaskError):
                raise
            except Aborted:
                self.has_faulted = True
                raise
            except PLUGIN_ERRORS as error:
                cure = cures.for_error(error, self.component)
                raise self.fault(f"raised {describe(error)}", cure) from error

    def check_declarations(self) -> None:
        """Check, at start-up, the attributes that the engine relies on."""
        reads, known = getattr(self.component, "reads", ()), get_args(Reading)
        if not set(reads) <= set(known):
            cure = f'Write reads = ("{reads}",), with the comma.' if reads in known else ""
            raise self.fault(f"reads {reads!r}, not a tuple of some of {known}.", cure)

    def fault(self, what: str, cure: str = "") -> RunError:
        """Mark the component as faulted, and return the error to raise.

        `what` continues the sentence "the mutator 'name' ...". `cure` says what to change.
        """
        self.has_faulted = True
        advice = f"Fix the {self.kind}, or run without it. Nothing from that call was kept."
        return RunError(
            f"the {self.kind} '{self.name}' (from {self.origin}) {what}",
            "\n".join(filter(None, [cure, cures.for_unread_layers(self.component), advice])),
        )

    def _copy(self, samples: Samples) -> Any:
        return copy_for_plugin(samples, self.hides_answers)

    def _tensor(
        self, value: object, role: str, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        """Return a component's result as a detached tensor of `dtype` on the campaign's device.

        Raise a fault, which calls the result `role`, if its shape or its kind of dtype is wrong.
        """
        if not isinstance(value, Tensor):
            what = f"returned a {type(value).__name__} for {role}, not a torch tensor."
            raise self.fault(what, cures.for_type(value, role))
        if _family(value.dtype) != _family(dtype) or value.layout != torch.strided:
            what = f"returned {role} of {value.dtype}, not dense {_family(dtype)}."
            raise self.fault(what, cures.for_dtype(dtype, role))
        if value.shape != shape:
            got = shape_text(tuple(value.shape))
            what = f"returned {role} of shape {got}, not {shape_text(shape)}."
            raise self.fault(what, cures.for_shape(role, shape, self.component))
        return value.detach().to(self.setup.device, dtype).contiguous()

    def _finite(
        self, value: object, role: str, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        """Like `_tensor`, for a result that must hold no NaN and no infinity."""
        tensor = self._tensor(value, role, dtype, shape)
        # The sum is the quick test. It can also overflow, so the slow test has the last word.
        if not tensor.sum().isfinite() and not tensor.isfinite().all():
            raise self.fault(f"returned {role} that hold NaN or infinity.", cures.NOT_FINITE)
        return tensor

    def _positions(self, value: object, role: str, count: int, end: int) -> Tensor:
        """Return a result as `[count]` int64. Raise a fault unless each is from 0 to `end - 1`."""
        positions = self._tensor(value, role, torch.int64, (count,))
        if ((positions < 0) | (positions >= end)).any():
            raise self.fault(f"returned {role} outside 0 to {end - 1}.")
        return positions

    def _picks(self, value: object, count: int, queue: Queue) -> Tensor:
        """Return a result as positions in the queue. There must be from 1 to `count` of them."""
        size = min(max(1, size_of(value)), count)
        return self._positions(value, "queue positions", size, len(queue))

    def _numbers(self, value: object, role: str, count: int) -> Tensor:
        """Return a result as `[count]` float32. Any kind of real number or bool will do."""
        if isinstance(value, Tensor) and not value.is_complex():
            value = value.float()
        numbers = self._tensor(value, role, torch.float32, (count,))
        if numbers.isnan().any():
            raise self.fault(f"returned NaN for {role}.")
        return numbers

    def _filter(self, samples: Samples, choose: Callable[[Samples], object]) -> Samples:
        """Return the samples that the bool mask from `choose` keeps. A mask of None keeps all."""
        with self.attribute_errors():
            mask = choose(self._copy(samples)) if len(samples) else None
        if mask is None:
            return samples
        return samples.take(self._tensor(mask, "rows to keep", torch.bool, (len(samples),)))


class GuardedOracle(Guarded[Oracle]):
    """An oracle whose verdicts are checked and completed."""

    kind, contract = "oracle", Oracle
    _has_warned_of_severity = False

    def screen(self, samples: Samples) -> Samples:
        return (
            self._filter(samples, self.component.screen) if self.implements("screen") else samples
        )

    def conditions(self, samples: Samples) -> Tensor | None:
        with self.attribute_errors():
            rows = self.component.conditions(self._copy(samples))
        if rows is None:
            return None
        count = rows.shape[1] if isinstance(rows, Tensor) and rows.ndim == 3 else 1
        shape = len(samples), max(1, count), self.setup.outputs + 1
        return self._finite(rows, "conditions", torch.float64, shape)

    def describe(self, outcome: int) -> str:
        if outcome == NONFINITE:
            return "the model returns NaN or infinity"
        if outcome == NONFINITE_AGAINST:
            return "a model of --against returns NaN or infinity"
        with self.attribute_errors():
            return without_folders(str(self.component.describe(outcome) or f"outcome {outcome}"))

    def judge(self, trial: Trial) -> tuple[NDArray[Any], ...]:
        """Call the oracle, and return the fields of its `Verdict` as arrays, in their order.

        A row that abstains does not fail. Where the verdict leaves a field out, no row abstains,
        the task gives the outcome, and the severity and the slack are infinite.
        """
        with self.attribute_errors():
            verdict = self.component.judge(self._copy(trial))
        if not isinstance(verdict, Verdict):
            what = f"returned a {type(verdict).__name__}, not a fuzzcore.Verdict."
            raise self.fault(what, cures.VERDICT)
        if verdict.outcome is None:
            verdict = replace(verdict, outcome=self.setup.task_plugin.outcomes(trial))

        def column(name: str, dtype: torch.dtype, default: object = None) -> NDArray[Any]:
            value = getattr(verdict, name)
            if value is None and default is not None:
                return np.full(len(trial), default)
            return self._tensor(value, f"'{name}'", dtype, (len(trial),)).cpu().numpy()

        abstained = column("abstained", torch.bool, False)
        failed = column("failed", torch.bool) & ~abstained
        outcome = column("outcome", torch.int64)
        severity = column("severity", torch.float32, np.float32("inf"))
        if (failed & ((outcome < 0) | (outcome >= OUTCOMES))).any():
            raise self.fault(f"returned an outcome outside 0 to {OUTCOMES - 1}.")
        if np.isnan(severity[failed]).any():
            raise self.fault("returned a severity of NaN for a row that fails.")
        if failed.any() and severity[failed].max() < 0:
            self._warn_of_negative_severity()
        slack = column("slack", torch.float32, np.float32("inf"))
        return failed, abstained, outcome, severity, slack

    def _warn_of_negative_severity(self) -> None:
        # The built-in oracles take an allowance for rounding off their severities.
        if not (self._has_warned_of_severity or self.origin.startswith("fuzzcore ")):
            self._has_warned_of_severity = True
            log.warning(
                f"the oracle '{self.name}' fails samples with a severity below 0, and those are "
                "never stored.\nMake the severity grow from 0 as a row fails more clearly, or "
                "leave it out."
            )


class GuardedTracker(Guarded[Tracker]):
    """A tracker whose gains and cells are checked."""

    kind, contract, merge_method = "tracker", Tracker, "merge"
    _coverage: dict[str, float | None]

    @property
    def needs_profile(self) -> bool:
        return self.implements("profile")

    @property
    def can_rule_out(self) -> bool:
        """Whether it has a `rules_out` that was written for its `update`, and not for a base's."""
        classes = (vars(each) for each in type(self.component).__mro__)
        return "rules_out" in next(each for each in classes if {"update", "rules_out"} & set(each))

    def profile(self, trial: Trial) -> None:
        with self.attribute_errors():
            self.component.profile(self._copy(trial))

    def update(self, trial: Trial) -> Cells:
        """Update the tracker, and return its result as `Cells`, even if it gave only gains."""
        with self.attribute_errors():
            result = self.component.update(self._copy(trial))
        gains = result.gains if isinstance(result, Cells) else result
        gains = self._numbers(gains, "gains", len(trial)).clamp(0, 1e9)
        if not isinstance(result, Cells):
            return Cells(gains, gains.nonzero().squeeze(1))
        kept = size_of(result.rows)
        rows = self._positions(result.rows, "rows", kept, len(trial))
        cells, goals, gaps, radii = result.cells, result.goals, result.gaps, result.radii
        if cells is not None:
            cells = self._positions(cells, "cells", kept, CELLS)
            if len(cells.unique()) < kept:
                raise self.fault("returned two rows for one cell.")
        if goals is not None:
            goals = self._positions(goals, "goals", kept, self.setup.task_plugin.goal_count)
        if gaps is not None:
            gaps = self._numbers(gaps, "gaps", kept).clamp(0, 1e30)
        if radii is not None:
            radii = self._numbers(radii, "radii", kept).clamp(0, min(self.setup.radius, 1e30))
        if (as_seeds := result.as_seeds) is not None:
            as_seeds = self._tensor(as_seeds, "as_seeds", torch.bool, (kept,))
        return Cells(gains, rows, cells, goals, gaps, radii, as_seeds)

    def uncovered(self, in_any_way: bool = False) -> Tensor | None:
        """Return the result of `uncovered` or, with `in_any_way`, of `uncovered_neurons`."""
        with self.attribute_errors():
            neurons = (
                self.component.uncovered_neurons() if in_any_way else self.component.uncovered()
            )
        if neurons is None:
            return None
        count = sum(layer.neurons for layer in self.setup.layers)
        return self._tensor(neurons, "uncovered neurons", torch.bool, (count,))

    def rules_out(self, bounds: LayerBounds, neurons: slice) -> Tensor:
        with self.attribute_errors():
            mask = self.component.rules_out(LayerBounds._make(t.clone() for t in bounds), neurons)
        if mask is None:
            return torch.zeros_like(bounds.upper, dtype=torch.bool)
        return self._tensor(mask, "neurons to rule out", torch.bool, bounds.upper.shape).cpu()

    def coverage_goals(self) -> CoverageGoals | None:
        with self.attribute_errors():
            goals = self.component.coverage_goals()
        if goals is not None and not isinstance(goals, CoverageGoals):
            raise self.fault(f"returned a {type(goals).__name__}, not a fuzzcore.CoverageGoals.")
        return None if goals is None else _GuardedGoals(goals, self)

    def evicted(self, cells: Tensor) -> None:
        with self.attribute_errors():
            self.component.evicted(cells)

    def coverage(self) -> dict[str, float | None]:
        """Return the coverage as JSON. After a fault, return the last value that was read."""
        if not self.has_faulted:
            with self.attribute_errors():
                self._coverage = _coverage_json(*self.component.coverage())
        return self._coverage

    def by_layer(self) -> dict[str, dict[str, float | None]]:
        with self.attribute_errors():
            layers = self.component.by_layer().items()
            return {str(name): _coverage_json(*coverage) for name, coverage in layers}


class _GuardedGoals(CoverageGoals):
    """A tracker's goals, whose faults are the tracker's and not those of the mutator that asks."""

    def __init__(self, goals: CoverageGoals, tracker: GuardedTracker) -> None:
        self._goals, self._tracker = goals, tracker
        self.reads = tuple(goals.reads or tracker.component.reads)
        self.pairwise, self.hides_faults = goals.pairwise, goals.hides_faults

    def remaining(self) -> Tensor:
        with self._tracker.attribute_errors():
            counts = self._goals.remaining()
        return self._tracker._tensor(counts, "remaining goals", torch.int64, (size_of(counts),))

    def distances(self, trial: Trial, goals: Tensor) -> Tensor:
        with self._tracker.attribute_errors():
            distances = self._goals.distances(self._tracker._copy(trial), goals.clone())
        self._tracker._tensor(distances, "distances", torch.float32, goals.shape)
        return distances.float()

    def conditions(self, trial: Trial, goals: Tensor) -> Tensor:
        with self._tracker.attribute_errors():
            values = self._goals.conditions(self._tracker._copy(trial), goals.clone())
        shape = len(goals), max(1, size_of(values) // len(goals))
        self._tracker._tensor(values, "conditions", torch.float32, shape)
        return values.float()


class GuardedScheduler(Guarded[Scheduler]):
    """A scheduler whose picks are checked."""

    kind, contract = "scheduler", Scheduler

    def select(self, queue: Queue, count: int, rng: torch.Generator) -> Tensor:
        with self.attribute_errors():
            entries = self.component.select(queue, count, rng)
        return self._picks(entries, count, queue)

    def worth(self, queue: Queue) -> Tensor:
        with self.attribute_errors():
            worth = self.component.worth(queue)
        return self._numbers(worth, "the entries' worth", len(queue))


def _family(dtype: torch.dtype) -> str:
    """Return the group of types within which a result may be converted."""
    if dtype == torch.bool or dtype.is_complex:
        return str(dtype)
    return "floating point" if dtype.is_floating_point else "integers"


def size_of(value: object) -> int:
    return value.numel() if isinstance(value, Tensor) else 0


def _coverage_json(covered: float, total: int | None) -> dict[str, float | None]:
    """Return a tracker's coverage as plain Python numbers for JSON. NaN and infinity raise."""
    whole = int(covered)
    return {
        "covered": whole if whole == covered else float(covered),
        "total": None if total is None else int(total),
    }
