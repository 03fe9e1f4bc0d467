"""What every guard does: blame, and check tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Cells, Samples, Trial, Verdict
from fuzzcore.contracts.components import Component, Mutator, Oracle, Scheduler, Tracker
from fuzzcore.contracts.mutation import Mutants, Parents, Queue, Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.schema.findings import NONFINITE, NONFINITE_AGAINST, OUTCOMES
from fuzzcore.corpus.schema.header import MutatorInfo, Region
from fuzzcore.corpus.schema.queue import CELLS
from fuzzcore.errors import (
    PLUGIN_ERRORS,
    InputError,
    ModelError,
    OutOfMemory,
    RunError,
    describe,
    is_out_of_memory,
    log,
)
from fuzzcore.target.calls import Aborted, WatchedCall
from fuzzcore.target.layers import Reading
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.paths import without_folders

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
    def attribute_errors(self) -> Iterator[None]:
        with WatchedCall(f"the {self.kind} '{self.name}'"):
            try:
                yield
            except ModelError:
                raise
            except Aborted:
                self.has_faulted = True  # its state may be half changed
                raise
            except PLUGIN_ERRORS as error:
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

    def _check_reads(self, reads: tuple[str, ...]) -> None:
        if not set(reads) <= set(known := get_args(Reading)):
            raise self.fault(f"reads {reads!r}, not a tuple of some of {known}.")

    def _kept(self, samples: Samples, choose: Callable[[Samples], object]) -> Samples:
        with self.attribute_errors():
            keep = choose(samples.copy()) if len(samples) else None
        if keep is None:
            return samples
        return samples.take(self._tensor(keep, "rows to keep", torch.bool, (len(samples),)))


def _family(dtype: torch.dtype) -> str:
    if dtype == torch.bool or dtype.is_complex:
        return str(dtype)
    return "floating point" if dtype.is_floating_point else "integers"


def count_of(value: object) -> int:
    return value.numel() if isinstance(value, Tensor) else 0


class GuardedMutator(Guarded[Mutator]):
    kind, contract = "mutator", Mutator
    #: For rows of values: what the mutator last returned, before it was brought in bounds.
    _made: Tensor | None = None
    #: Whether it has asked for its parents' notes, and whether any mutant was dropped as clipped.
    reads_notes = has_clipped = False

    @property
    def has_admits(self) -> bool:
        return type(self.component).admits is not Mutator.admits

    @property
    def lacks_admits(self) -> bool:
        """Whether it seems meant to build on its own mutants, but is only ever given seeds."""
        own = self.component
        by_choice = own.unguided or own.in_rounds or type(own).from_seeds is not Mutator.from_seeds
        return self.reads_notes and own.from_seeds and not by_choice

    def check_declarations(self) -> None:
        with self.attribute_errors():
            queries, cost = self.component.queries, self.component.cost
            is_sound = isinstance(queries, int) and queries >= 0 and 1 <= cost < math.inf
        if not is_sound:
            raise self.fault(f"declares queries={queries} and cost={cost}, not at least 0 and 1.")
        if not (isinstance(rows := self.component.least_rows, int) and rows >= 1):
            raise self.fault(f"declares least_rows={rows!r}, not a whole number from 1.")
        with self.attribute_errors():
            size, region = self.component.note_size, self.component.region
        if not (isinstance(size, int) and size >= 0 and region in get_args(Region)):
            raise self.fault(
                f"declares note_size={size!r} and region={region!r}, "
                "not a whole number and 'ball' or 'transform'."
            )
        with self.attribute_errors():
            compounds = region != "ball" and not (self.has_admits or self.component.from_seeds)
        if compounds:
            raise InputError(
                f"the mutator '{self.name}' (from {self.origin}) leaves the ball and builds on its "
                "own mutants, but has no `admits` that keeps them within its limits.",
                "Give it an `admits`, or set from_seeds = True.",
            )

    def scope(self, idle: bool) -> MutatorInfo:
        own = self.component
        return MutatorInfo(own.region, str(own.limits), bool(own.additive), idle)

    def mutate(self, parents: Parents, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Finite mutants of the right shape, the row of each one's parent, and their notes."""
        with self.attribute_errors():
            try:
                result = self.component.mutate(parents, step)
            except (MemoryError, RuntimeError) as error:
                if is_out_of_memory(error) and len(parents) > 1:
                    raise OutOfMemory(f"'{self.name}' raised {describe(error)}") from error
                raise
        if "notes" in vars(parents) and not self.reads_notes:
            self.reads_notes = True
            if self.lacks_admits:
                log.warning(
                    f"the mutator '{self.name}' reads its parents' notes, but has no `admits`, so "
                    "its parents are always seeds.\nTo let it build on its own mutants, give it an "
                    "`admits` that says which of them keep its limits."
                )
        return self._checked(result, len(parents))

    def simplify(self, seeds: Tensor, notes: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        with self.attribute_errors():
            result = self.component.simplify(seeds.clone(), notes.clone())
        return None if result is None else self._checked(result, len(seeds))

    def how_to_sweep(self) -> str:
        """The end of a refusal. A sweep sets no option itself, or it would prove another claim."""
        assert isinstance(self.component, Transformation)
        options = ",".join(f"{key}={text}" for key, text in self.component.sweep_options.items())
        advice = f"Give --mutator the options {options}. " if options else ""
        return advice + "`fuzzcore run` takes it as it is."

    def critical(self, image: Tensor) -> Tensor:
        """A transformation's `[cases, 3]` parameters, the mildest first."""
        assert isinstance(self.component, Transformation)
        with self.attribute_errors():
            try:
                cases = self.component.critical(image)
            except (ValueError, InputError) as error:
                cases = error  # type: ignore[assignment]
        if isinstance(cases, Exception):
            raise InputError(
                f"the mutator '{self.name}' cannot be swept: {cases}",
                self.how_to_sweep(),
            ) from cases
        if isinstance(cases, Tensor) and cases.ndim == 1:
            cases = torch.nn.functional.pad(cases[:, None], (0, 2))
        if isinstance(cases, Tensor) and not cases.is_floating_point():
            cases = cases.float()
        shape = max(1, count_of(cases) // 3), 3
        cases = self._tensor(cases, "cases", getattr(cases, "dtype", torch.float32), shape)
        if not cases.isfinite().all():
            raise self.fault("returned cases that hold NaN or infinity.")
        with self.attribute_errors():
            return cases[self.component.extent(cases).argsort(stable=True)]

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        assert isinstance(self.component, Transformation)
        with self.attribute_errors():
            changed = self.component.apply(images, parameters.clone())
        return self._checked(Mutants(changed, notes=parameters), len(images))[0]

    def _checked(self, result: Tensor | Mutants, parents: int) -> tuple[Tensor, Tensor, Tensor]:
        result = result if isinstance(result, Mutants) else Mutants(result)
        rows = torch.arange(parents, device=self.setup.device)
        if result.parents is not None:
            rows = self._positions(result.parents, "parents", count_of(result.parents), parents)
        notes = torch.zeros((len(rows), 0), device=rows.device)
        if (size := self.component.note_size) or result.notes is not None:
            notes = self._tensor(result.notes, "notes", torch.float32, (len(rows), size))
            if not notes.isfinite().all():
                raise self.fault("returned notes that hold NaN or infinity.")
        inputs = self._tensor(
            result.inputs, "mutants", torch.float32, (len(rows), *self.setup.shape)
        )
        # The sum is the quick test; it can also overflow, so the slow one has the last word.
        if not inputs.sum().isfinite() and not inputs.isfinite().all():
            raise self.fault("returned mutants that hold NaN or infinity.")
        self._made = inputs if len(self.setup.shape) == 1 else None
        return inputs, rows, notes

    def admitted(self, samples: Samples) -> Samples:
        """Those within its own limits, each with the answer that it should get.

        Outside the ball, `samples` must come from the mutants that it has just returned.
        """
        made, self._made, saw_inputs = self._made, None, False

        def admits(lent: Samples) -> Tensor | None:
            nonlocal saw_inputs
            verdict = self.component.admits(lent)
            saw_inputs = verdict is not None and "inputs" in vars(lent)
            return verdict

        if self.has_admits:
            samples = self._kept(samples, admits)
        # A clipped swap is no swap. Clipped noise is still noise, and an `admits` that reads the
        # inputs has judged them as they now are.
        if made is not None and samples.region != "ball" and not saw_inputs:
            samples = samples if self.component.additive else self._unclipped(samples, made)
        return self.expected(samples)

    def _unclipped(self, samples: Samples, made: Tensor) -> Samples:
        clipped = self.setup.space.were_clipped(made[samples.mutant_rows], samples.inputs)
        if clipped is None or not clipped.any():
            return samples
        if not self.has_clipped:
            self.has_clipped = True
            log.warning(
                f"some mutants of '{self.name}' leave the bounds or change a frozen feature. They "
                "are rejected, since clipping them could break the mutator's limits.\n"
                "To test them too, widen the bounds with --features. If its changes are noise, "
                "which may be clipped, set additive = True in the mutator."
            )
        return samples.take(~clipped)

    def expected(self, samples: Samples) -> Samples:
        if type(self.component).expect is not Mutator.expect and len(samples):
            samples = samples.expecting(self._expect)
        return samples

    def _expect(self, answers: Tensor, notes: Tensor) -> Tensor:
        with self.attribute_errors():
            expected = self.component.expect(answers.clone(), notes.clone())
        role = "expected answers"
        if self.setup.task == "classification":
            return self._positions(expected, role, len(answers), self.setup.classes)
        expected = self._tensor(expected, role, torch.float32, tuple(answers.shape))
        if not expected.isfinite().all():
            raise self.fault(f"returned {role} that hold NaN or infinity.")
        return expected

    def aims(self, notes: Tensor) -> NDArray[np.int64] | None:
        with self.attribute_errors():
            aims = self.component.aims(notes.clone())
        if aims is None:
            return None
        return self._tensor(aims, "aims", torch.int64, (len(notes),)).cpu().numpy()

    def describe(self, notes: Sequence[float]) -> str:
        with self.attribute_errors():
            return without_folders(str(self.component.describe(notes) or self.name))

    def learn(self, gains: Tensor) -> None:
        with self.attribute_errors():
            self.component.learn(gains.clone())


@dataclass(frozen=True)
class Ruling:
    """A verdict that was checked and completed, on the host."""

    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]


def _usual_outcomes(trial: Trial) -> Tensor:
    if not trial.predicted.is_floating_point():
        return trial.predicted
    errors = trial.predicted - trial.labels
    worst = errors.abs().argmax(1, keepdim=True)
    return (2 * worst + (errors.gather(1, worst) > 0)).squeeze(1)


class GuardedOracle(Guarded[Oracle]):
    """Oracles get copies, so that what is stored is what the model was given."""

    kind, contract = "oracle", Oracle

    def check_declarations(self) -> None:
        self._check_reads(self.component.reads)

    def screen(self, samples: Samples) -> Samples:
        if type(self.component).screen is Oracle.screen:
            return samples
        return self._kept(samples, self.component.screen)

    def conditions(self, samples: Samples) -> Tensor | None:
        with self.attribute_errors():
            rows = self.component.conditions(samples.copy())
        if rows is None:
            return None
        count = rows.shape[1] if isinstance(rows, Tensor) and rows.ndim == 3 else 1
        shape = len(samples), max(1, count), self.setup.outputs + 1
        if not (rows := self._tensor(rows, "conditions", torch.float64, shape)).isfinite().all():
            raise self.fault("returned conditions that hold NaN or infinity.")
        return rows

    def describe(self, outcome: int) -> str:
        if outcome == NONFINITE:
            return "the model returns NaN or infinity"
        if outcome == NONFINITE_AGAINST:
            return "a model of --against returns NaN or infinity"
        with self.attribute_errors():
            return without_folders(str(self.component.describe(outcome) or f"outcome {outcome}"))

    def judge(self, trial: Trial) -> Ruling:
        with self.attribute_errors():
            verdict = self.component.judge(trial.copy())
        if not isinstance(verdict, Verdict):
            raise self.fault(f"returned a {type(verdict).__name__}, not a fuzzcore.Verdict.")

        def column(name: str, dtype: torch.dtype, default: Tensor | None = None) -> NDArray[Any]:
            value = getattr(verdict, name)
            value = default if value is None else value
            return self._tensor(value, f"'{name}'", dtype, (len(trial),)).cpu().numpy()

        abstained = column("abstained", torch.bool, torch.zeros_like(trial.seed_ids).bool())
        failed = column("failed", torch.bool) & ~abstained
        outcome = column("outcome", torch.int64, _usual_outcomes(trial))
        severity = column("severity", torch.float32, torch.full_like(trial.distances, torch.inf))
        if (failed & ((outcome < 0) | (outcome >= OUTCOMES))).any():
            raise self.fault(f"returned an outcome outside 0 to {OUTCOMES - 1}.")
        if np.isnan(severity[failed]).any():
            raise self.fault("returned a severity of NaN for a row that fails.")
        return Ruling(failed, abstained, outcome, severity)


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
        with self.attribute_errors():
            self.component.profile(trial.copy())

    def update(self, trial: Trial) -> Cells:
        with self.attribute_errors():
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
        with self.attribute_errors():
            neurons = self.component.uncovered()
        if neurons is None:
            return None
        count = sum(layer.neurons for layer in self.setup.layers)
        return self._tensor(neurons, "uncovered neurons", torch.bool, (count,))

    def evicted(self, cells: Tensor) -> None:
        with self.attribute_errors():
            self.component.evicted(cells)

    def coverage(self) -> dict[str, float | None]:
        """After a fault, as it last was: the totals must still be saved."""
        if not self.has_faulted:
            with self.attribute_errors():
                self._coverage = _plain(*self.component.coverage())
        return self._coverage

    def by_layer(self) -> dict[str, dict[str, float | None]]:
        with self.attribute_errors():
            return {str(name): _plain(*part) for name, part in self.component.by_layer().items()}


def _plain(covered: float, total: int | None) -> dict[str, float | None]:
    """As JSON, also from tensors and NumPy's numbers."""
    whole = int(covered)  # refuses NaN and infinity
    return {
        "covered": whole if whole == covered else float(covered),
        "total": None if total is None else int(total),
    }


class GuardedScheduler(Guarded[Scheduler]):
    kind, contract = "scheduler", Scheduler

    def select(self, queue: Queue, count: int, rng: torch.Generator) -> Tensor:
        with self.attribute_errors():
            entries = self.component.select(queue, count, rng)
        return self._positions(entries, "queue positions", count, len(queue))

    def worth(self, queue: Queue) -> Tensor:
        with self.attribute_errors():
            worth = self.component.worth(queue)
        return self._numbers(worth, "the entries' worth", len(queue))
