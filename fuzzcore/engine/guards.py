"""Checks on every call of a component, so that a fault names the plugin at fault.

The engine trusts no component. A `Guarded` object gives one copies, and checks the type, the shape
and the range of whatever comes back.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import (
    HIDDEN,
    Cells,
    Samples,
    Trial,
    Verdict,
    copy_for_plugin,
    refuse_answers,
    with_expected,
)
from fuzzcore.contracts.components import Component, Mutator, Oracle, Scheduler, Tracker
from fuzzcore.contracts.coverage_goals import CoverageGoals, LayerBounds
from fuzzcore.contracts.mutation import Mutants, Parents, Queue, Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.schema.findings import NONFINITE, NONFINITE_AGAINST, OUTCOMES
from fuzzcore.corpus.schema.header import MutatorInfo, Region
from fuzzcore.corpus.schema.queue import CELLS
from fuzzcore.engine import cures
from fuzzcore.engine.global_random import drawn_since, global_states
from fuzzcore.engine.task_guard import TaskError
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
#: A pixel above this was probably meant as one of 255 levels.
_SURELY_LEVELS = 100


class CheckedMutants(NamedTuple):
    """The fields of `Mutants`, checked and filled in."""

    inputs: Tensor
    parents: Tensor
    notes: Tensor
    #: `[parents]`: what each parent has cost in all, or None if that is `Mutator.cost`.
    costs: Tensor | None
    gain: float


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
        size = min(max(1, _size_of(value)), count)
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


class GuardedMutator(Guarded[Mutator]):
    """A mutator whose mutants are checked, and held to its limits."""

    kind, contract, merge_method = "mutator", Mutator, "merge_state"
    #: If inputs are table rows: the mutator's last mutants, before they were brought in bounds.
    _unclipped: Tensor | None = None
    _has_read_notes = _has_warned_of_clipping = _has_been_called = False

    @property
    def is_owner(self) -> bool:
        """Whether the mutator leaves the ball and builds on its own mutants."""
        return self.component.region != "ball" and not self.component.from_seeds

    @property
    def lacks_admits(self) -> bool:
        """Whether the mutator has read parents' notes, but gets only seeds for lack of `admits`."""
        mutator = self.component
        wants_seeds = mutator.unguided or mutator.in_rounds or self.implements("from_seeds")
        return self._has_read_notes and mutator.from_seeds and not wants_seeds

    def check_declarations(self) -> None:
        mutator = self.component
        if isinstance(mutator, Transformation) and not hasattr(mutator, "_grain"):
            drawing = ("mutate", "draw", "amounts")
            if all(getattr(type(mutator), n) is getattr(Transformation, n) for n in drawing):
                raise self.fault("has no range to draw its amounts from.", cures.CALL_SUPER)
        with self.attribute_errors():
            queries, cost, rows = mutator.queries, mutator.cost, mutator.least_rows
            size, region, from_seeds = mutator.note_size, mutator.region, mutator.from_seeds
            has_valid_costs = isinstance(queries, int) and queries >= 0 and 1 <= cost < math.inf
        if not has_valid_costs:
            raise self.fault(f"declares queries={queries} and cost={cost}, not at least 0 and 1.")
        if not (isinstance(rows, int) and rows >= 1):
            raise self.fault(f"declares least_rows={rows!r}, not a whole number from 1.")
        if not (isinstance(size, int) and size >= 0 and region in get_args(Region)):
            raise self.fault(
                f"declares note_size={size!r} and region={region!r}, "
                "not a whole number and 'ball' or 'transform'."
            )
        if region != "ball" and not (self.implements("admits") or from_seeds):
            raise InputError(
                f"the mutator '{self.name}' (from {self.origin}) leaves the ball and builds on its "
                "own mutants, but has no `admits` that keeps them within its limits.",
                "Give it an `admits`, or set from_seeds = True.",
            )

    def info(self, proof_only: bool) -> MutatorInfo:
        """Return what the header stores about the mutator."""
        mutator = self.component
        info = MutatorInfo(mutator.region, str(mutator.limits), bool(mutator.additive), proof_only)
        uses_generator, needs_review = bool(mutator.uses_generator), bool(mutator.needs_review)
        return replace(info, uses_generator=uses_generator, needs_review=needs_review)

    def prepare(self, seed_ids: Tensor, step: Step) -> Tensor:
        """Return `[rows]` bool: the seeds that the mutator can search. It may refuse them all."""
        with self.attribute_errors():
            try:
                result: Any = self.component.prepare(seed_ids.clone(), step)
            except InputError as refusal:
                result = refusal
        if isinstance(result, InputError):
            cause = f"the mutator '{self.name}' refuses this campaign: {result.cause}"
            raise InputError(cause, result.hint) from result
        if result is None:
            return torch.ones_like(seed_ids, dtype=torch.bool)
        is_kept = self._tensor(result, "seeds to search", torch.bool, (len(seed_ids),))
        if not is_kept.any():
            raise InputError(f"the mutator '{self.name}' can search no seed.", "Leave it out.")
        return is_kept

    def pick_parents(self, queue: Queue, count: int, rng: torch.Generator) -> Tensor | None:
        with self.attribute_errors():
            entries = self.component.pick_parents(queue, count, rng)
        return None if entries is None else self._picks(entries, count, queue)

    def mutate(self, parents: Parents, step: Step) -> CheckedMutants:
        if self.hides_answers:
            parents.labels = parents.goals = HIDDEN
            step = step_without_model(step.rng, step.tick)
        states = None if self._has_been_called else global_states()
        with self.attribute_errors():
            try:
                result = self.component.mutate(parents, step)
            except (MemoryError, RuntimeError) as error:
                if is_out_of_memory(error) and len(parents) > 1:
                    raise OutOfMemory(f"'{self.name}' raised {describe(error)}") from error
                raise
        # `notes` is a cached property, so it is among the attributes only once it has been read.
        if "notes" in vars(parents) and not self._has_read_notes:
            self._has_read_notes = True
            if self.lacks_admits:
                log.warning(
                    f"the mutator '{self.name}' reads its parents' notes, but has no `admits`, so "
                    "its parents are always seeds.\nTo let it build on its own mutants, give it an "
                    "`admits` that says which of them keep its limits."
                )
        mutants = self._checked(result, len(parents))
        if states:
            self._has_been_called = True
            self._warn_of_silent_mistakes(mutants.inputs, drawn_since(states))
        return mutants

    def simplify(self, seeds: Tensor, notes: Tensor) -> CheckedMutants | None:
        with self.attribute_errors():
            result = self.component.simplify(seeds.clone(), notes.clone())
        return None if result is None else self._checked(result, len(seeds))

    def how_to_sweep(self) -> str:
        """Return the hint for a refused sweep, which names the options that a sweep needs.

        The user must set those options, since they change the claim that the sweep proves.
        """
        assert isinstance(self.component, Transformation)
        options = ",".join(f"{key}={text}" for key, text in self.component.sweep_options.items())
        advice = f"Give --mutator the options {options}. " if options else ""
        return advice + "`fuzzcore run` takes it as it is."

    def critical(self, image: Tensor) -> Tensor:
        """Return the `[cases, 3]` parameters for a sweep of this image, the mildest first."""
        assert isinstance(self.component, Transformation)
        cases: Any
        with self.attribute_errors():
            try:
                cases = self.component.critical(image)
            except (ValueError, InputError) as error:  # The transformation cannot be swept.
                cases = error
        if isinstance(cases, Exception):
            raise InputError(
                f"the mutator '{self.name}' cannot be swept: {cases}", self.how_to_sweep()
            ) from cases
        if isinstance(cases, Tensor) and cases.ndim == 1:
            cases = torch.nn.functional.pad(cases[:, None], (0, 2))
        if isinstance(cases, Tensor) and not cases.is_floating_point():
            cases = cases.float()
        shape = max(1, _size_of(cases) // 3), 3
        cases = self._finite(cases, "cases", getattr(cases, "dtype", torch.float32), shape)
        with self.attribute_errors():
            order = self.component.extent(cases).argsort(stable=True)
        return torch.index_select(cases, 0, order)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Return the images under a transformation with these `[rows, 3]` parameters."""
        assert isinstance(self.component, Transformation)
        with self.attribute_errors():
            changed = self.component.apply(images, parameters.clone())
        return self._checked(Mutants(changed, notes=parameters), len(images)).inputs

    def admitted(self, samples: Samples) -> Samples:
        """Return the samples within the mutator's limits, each with the answer that it should get.

        Outside the ball, `samples` must come from the mutants that it has just returned.
        """
        unclipped, self._unclipped = self._unclipped, None
        has_judged_inputs = False

        def admits(copy: Samples) -> Tensor | None:
            nonlocal has_judged_inputs
            mask = self.component.admits(copy)
            has_judged_inputs = mask is not None and "inputs" in vars(copy)
            return mask

        if self.implements("admits"):
            samples = self._filter(samples, admits)
        # Clipping can break a mutator's limits: a clipped swap is no swap. But clipped noise is
        # still noise, and an `admits` that reads the inputs has judged them as they now are.
        is_safe = samples.region == "ball" or has_judged_inputs or self.component.additive
        if unclipped is not None and not is_safe:
            samples = self._without_clipped(samples, unclipped)
        return self.expected(samples)

    def expected(self, samples: Samples) -> Samples:
        """Return the samples with their `owner`, and with labels by `expect` and `matrices`."""
        task, notes = self.setup.task_plugin, samples.notes
        if self.is_owner:
            samples = replace(samples, owner=self.name)
        if self.implements("expect") and len(samples) and not self.hides_answers:
            has_values = task.answer_kind == "values"
            samples = with_expected(samples, lambda old: self.expect(old, notes), has_values)
        if (moves := self.moves(notes) if len(samples) else None) is not None:
            samples = with_expected(samples, lambda old: reduce(task.move, moves.unbind(1), old))
        return samples

    def moves(self, notes: Tensor) -> Tensor | None:
        """Return the `[rows, steps, 2, 3]` matrices that move the labels, or None if they stay."""
        if not moves_labels(self.setup.task_plugin):
            return None
        with self.attribute_errors():
            matrices = self.component.matrices(notes.clone())
        if matrices is None:
            return None
        steps = matrices.shape[1:2] if getattr(matrices, "ndim", 0) == 4 else ()
        moves = self._finite(matrices, "matrices", torch.float32, (len(notes), *steps, 2, 3))
        return moves.view(len(notes), -1, 2, 3)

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

    def take_coverage_goals(self, goals: Sequence[CoverageGoals]) -> None:
        with self.attribute_errors():
            self.component.take_coverage_goals(tuple(goals))

    def observe_trial(self, trial: Trial) -> None:
        with self.attribute_errors():
            if len(trial):
                self.component.observe_trial(self._copy(trial))

    def _warn_of_silent_mistakes(self, first_mutants: Tensor, library: str | None) -> None:
        """Warn of what would spoil a campaign without an error. `library` is `drawn_since`'s."""
        mutator = self.component
        if library and not mutator.queries:  # Otherwise the model may have drawn the numbers.
            is_transformation = isinstance(mutator, Transformation)
            log.warning(
                f"the mutator '{self.name}' draws from {library}'s global generator, so the same "
                "--rng will not repeat this campaign.\n"
                + (cures.SEED_FROM_PARAMETERS if is_transformation else cures.USE_STEP_RNG)
            )
        is_image = self.setup.space.kind == "image"
        if is_image and mutator.region != "ball" and (first_mutants > _SURELY_LEVELS).any():
            log.warning(
                f"the mutator '{self.name}' returns values up to {first_mutants.max():g}, which "
                "are cut off at 1.\nAn image's values run from 0 to 1, so divide levels by 255."
            )

    def _checked(self, result: Tensor | Mutants, parents: int) -> CheckedMutants:
        result = result if isinstance(result, Mutants) else Mutants(result)
        rows = torch.arange(parents, device=self.setup.device)
        if result.parents is not None:
            rows = self._positions(result.parents, "parents", _size_of(result.parents), parents)
        notes, size = torch.zeros((len(rows), 0), device=rows.device), self.component.note_size
        if size or result.notes is not None:
            notes = self._finite(result.notes, "notes", torch.float32, (len(rows), size))
        shape = (len(rows), *self.setup.shape)
        inputs = self._finite(result.inputs, "mutants", torch.float32, shape)
        self._unclipped = inputs if self.setup.space.kind == "table" else None
        costs = None
        if result.queries is not None:
            costs = 1 + self._numbers(result.queries, "queries", parents).clamp(0, 1e9)
        if not (isinstance(result.gain, int | float) and 0 <= result.gain < math.inf):
            raise self.fault(f"returned a gain of {result.gain!r}, not a finite number from 0.")
        return CheckedMutants(inputs, rows, notes, costs, result.gain)

    def _without_clipped(self, samples: Samples, unclipped: Tensor) -> Samples:
        clipped = self.setup.space.were_clipped(unclipped[samples.mutant_rows], samples.inputs)
        if clipped is None or not clipped.any():
            return samples
        if not self._has_warned_of_clipping:
            self._has_warned_of_clipping = True
            log.warning(
                f"some mutants of '{self.name}' leave the bounds or change a frozen feature. They "
                "are rejected, since clipping them could break the mutator's limits.\n"
                "To test them too, widen the bounds with --features. If its changes are noise, "
                "which may be clipped, set additive = True in the mutator."
            )
        return samples.take(~clipped)

    def expect(self, answers: Tensor, notes: Tensor) -> Tensor:
        with self.attribute_errors():
            expected = self.component.expect(answers.clone(), notes.clone())
        role = "expected answers"
        if self.setup.task_plugin.has_classes:
            return self._positions(expected, role, len(answers), self.setup.outputs)
        return self._finite(expected, role, answers.dtype, tuple(answers.shape))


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
        kept = _size_of(result.rows)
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
        return self._tracker._tensor(counts, "remaining goals", torch.int64, (_size_of(counts),))

    def distances(self, trial: Trial, goals: Tensor) -> Tensor:
        with self._tracker.attribute_errors():
            distances = self._goals.distances(self._tracker._copy(trial), goals.clone())
        self._tracker._tensor(distances, "distances", torch.float32, goals.shape)
        return distances.float()

    def conditions(self, trial: Trial, goals: Tensor) -> Tensor:
        with self._tracker.attribute_errors():
            values = self._goals.conditions(self._tracker._copy(trial), goals.clone())
        shape = len(goals), max(1, _size_of(values) // len(goals))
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


def step_without_model(rng: torch.Generator, tick: Callable[[], None]) -> Step:
    """Return a step in which every call of the model raises `HiddenAnswers`."""
    return Step(rng, refuse_answers, refuse_answers, refuse_answers, (), tick, refuse_answers)


def moves_labels(task: Task) -> bool:
    """Return whether a task's labels have places in the image, which transformations move."""
    return type(task).move is not Task.move


def _family(dtype: torch.dtype) -> str:
    """Return the group of types within which a result may be converted."""
    if dtype == torch.bool or dtype.is_complex:
        return str(dtype)
    return "floating point" if dtype.is_floating_point else "integers"


def _size_of(value: object) -> int:
    return value.numel() if isinstance(value, Tensor) else 0


def _coverage_json(covered: float, total: int | None) -> dict[str, float | None]:
    """Return a tracker's coverage as plain Python numbers for JSON. NaN and infinity raise."""
    whole = int(covered)
    return {
        "covered": whole if whole == covered else float(covered),
        "total": None if total is None else int(total),
    }
