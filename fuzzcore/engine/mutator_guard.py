"""Checks on every call of a mutator. `guards.py` has what all components share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import (
    HIDDEN,
    Samples,
    Trial,
    refuse_answers,
    with_expected,
)
from fuzzcore.contracts.components import Mutator
from fuzzcore.contracts.coverage_goals import CoverageGoals
from fuzzcore.contracts.mutation import Mutants, Parents, Queue, Step
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.schema.header import MutatorInfo, Region
from fuzzcore.engine import cures
from fuzzcore.engine.global_random import drawn_since, global_states
from fuzzcore.engine.guards import Guarded, size_of
from fuzzcore.engine.label_motion import LabelMotion, loosens_labels, moves_labels
from fuzzcore.errors import (
    InputError,
    NotApplicable,
    OutOfMemory,
    describe,
    is_out_of_memory,
    log,
)
from fuzzcore.inputs.centring import Centring
from fuzzcore.util.paths import without_folders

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
    def has_amount(self) -> bool:
        """Whether the mutator's notes say how strongly a mutant's seed was transformed."""
        mutator = self.component
        has_parameters = mutator.note_size == Transformation.note_size and mutator.from_seeds
        return mutator.region != "ball" and isinstance(mutator, Transformation) and has_parameters

    @property
    def applies_draws(self) -> bool:
        """Whether the mutator is a transformation whose mutants come from `draw` and `apply`."""
        return type(self.component).mutate is Transformation.mutate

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

    def refuse_if_it_bends_labels(self) -> None:
        """Raise `NotApplicable` if it reports a `displacement` that the task cannot allow for."""
        mutator, task = self.component, self.setup.task_plugin
        if isinstance(mutator, Mutator) and moves_labels(task) and not loosens_labels(task):
            self._displacement(torch.zeros((1, mutator.note_size), device=self.setup.device))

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
        if centring := self._centring(lambda: parents.seeds):
            parents.inputs, parents.seeds = (centring.centre(parents.seeds) for _ in range(2))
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
        mutants = self._checked(result, len(parents), centring)
        if states:
            self._has_been_called = True
            self._warn_of_silent_mistakes(mutants.inputs, drawn_since(states))
        return mutants

    def simplify(self, seeds: Tensor, notes: Tensor) -> CheckedMutants | None:
        centring = self._centring(lambda: seeds)
        seeds = centring.centre(seeds) if centring else seeds.clone()
        with self.attribute_errors():
            result = self.component.simplify(seeds, notes.clone())
        return None if result is None else self._checked(result, len(seeds), centring)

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
        if centring := self._centring(lambda: image[None]):
            image = centring.centre(image[None])[0]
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
        shape = max(1, size_of(cases) // 3), 3
        cases = self._finite(cases, "cases", getattr(cases, "dtype", torch.float32), shape)
        with self.attribute_errors():
            order = self.component.extent(cases).argsort(stable=True)
        return torch.index_select(cases, 0, order)

    def draw(self, rows: int, rng: torch.Generator) -> Tensor:
        """Return `[rows, 3]` random parameters of a transformation."""
        assert isinstance(self.component, Transformation)
        with self.attribute_errors():
            drawn = self.component.draw(rows, rng)
        return self._finite(drawn, "parameters", torch.float32, (rows, 3))

    def extents(self, notes: Tensor) -> Tensor:
        """Return `[rows]`: the extent of each mutant, or infinity if the mutator has no amount."""
        if not self.has_amount:
            return torch.full((len(notes),), torch.inf, device=notes.device)
        assert isinstance(self.component, Transformation)
        with self.attribute_errors():
            extents = self.component.extent(notes.clone())
        numbers = self._numbers(extents, "extents", len(notes))
        return self._finite(numbers, "extents", torch.float32, (len(notes),))

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Return seeds under a transformation with these `[rows, 3]` parameters."""
        assert isinstance(self.component, Transformation)
        centring = self._centring(lambda: images)
        given = centring.centre(images) if centring else images
        with self.attribute_errors():
            changed = self.component.apply(given, parameters.clone())
        mutants = self._checked(Mutants(changed, notes=parameters), len(images), centring)
        return self.setup.space.hold(mutants.inputs, images)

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
        """Return the samples with their `owner`, and with labels by `expect` and `motion`."""
        task, notes = self.setup.task_plugin, samples.notes
        if self.is_owner:
            samples = replace(samples, owner=self.name)
        if self.implements("expect") and len(samples) and not self.hides_answers:
            has_values = task.answer_kind == "values"
            samples = with_expected(samples, lambda old: self.expect(old, notes), has_values)
        if motion := self.motion(samples):
            samples = with_expected(samples, lambda old: motion.applied_to(old, task))
        return samples

    def motion(self, samples: Samples) -> LabelMotion:
        """Return what the mutator has done to labels that have a place in these samples."""
        space, notes, rows = self.setup.space, samples.notes, len(samples)
        if not (rows and moves_labels(self.setup.task_plugin)):
            return LabelMotion()
        matrices, pixels = self._matrices(notes), self._displacement(notes)
        with self.attribute_errors():
            covers = self.component.covers(notes.clone())
        if covers is not None:
            shape = rows, size_of(covers) // (5 * rows), 5
            covers = self._finite(covers, "covers", torch.float32, shape)
        if centring := self._centring(lambda: samples.seeds):
            covers = None if covers is None else centring.restore_covers(covers, matrices)
            matrices = None if matrices is None else centring.around(matrices)
        motion = LabelMotion(matrices, pixels, covers)
        if not space.is_padded or matrices is None:
            return motion
        return motion.within(space.content(samples.seeds), self.setup.task_plugin, self.is_owner)

    def _displacement(self, notes: Tensor) -> Tensor | None:
        """Return `[rows]` pixels or None, for a task whose labels move with the image.

        Raises:
            NotApplicable: The task cannot allow for them.
        """
        with self.attribute_errors():
            pixels = self.component.displacement(notes.clone())
        if pixels is None:
            return None
        if not loosens_labels(self.setup.task_plugin):
            raise NotApplicable(
                f"the labels of the task {self.setup.task} move with the picture, and no matrix "
                f"describes how '{self.name}' moves it. A task allows for that with `loosen`."
            )
        return self._finite(pixels, "displacements", torch.float32, (len(notes),))

    def _matrices(self, notes: Tensor) -> Tensor | None:
        """Return the mutator's `matrices` as `[rows, steps, 2, 3]`, or None."""
        with self.attribute_errors():
            matrices = self.component.matrices(notes.clone())
        if matrices is None:
            return None
        steps = matrices.shape[1:2] if getattr(matrices, "ndim", 0) == 4 else ()
        matrices = self._finite(matrices, "matrices", torch.float32, (len(notes), *steps, 2, 3))
        return matrices if steps else matrices[:, None]

    def _centring(self, seeds: Callable[[], Tensor]) -> Centring | None:
        """Return how padded seeds are centred for a geometric transformation, or else None."""
        space = self.setup.space
        is_geometric = space.is_padded and getattr(self.component, "geometric", False)
        # An `admits` would judge the mutants in another place than where they were made.
        if is_geometric and self.has_amount and not self.implements("admits"):
            return Centring.of(space, seeds())
        return None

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

    def _checked(
        self, result: Tensor | Mutants, parents: int, centring: Centring | None
    ) -> CheckedMutants:
        """Check a mutator's result, and undo the `centring` that its parents were given."""
        result = result if isinstance(result, Mutants) else Mutants(result)
        rows = torch.arange(parents, device=self.setup.device)
        if result.parents is not None:
            rows = self._positions(result.parents, "parents", size_of(result.parents), parents)
        notes, size = torch.zeros((len(rows), 0), device=rows.device), self.component.note_size
        if size or result.notes is not None:
            notes = self._finite(result.notes, "notes", torch.float32, (len(rows), size))
        shape = (len(rows), *self.setup.shape)
        inputs = self._finite(result.inputs, "mutants", torch.float32, shape)
        if centring and len(rows):
            inputs = Centring(centring.offsets[rows]).restore(inputs, self._matrices(notes))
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


def step_without_model(rng: torch.Generator, tick: Callable[[], None]) -> Step:
    """Return a step in which every call of the model raises `HiddenAnswers`."""
    return Step(rng, refuse_answers, refuse_answers, refuse_answers, (), tick, refuse_answers)
