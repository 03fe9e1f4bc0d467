"""A mutator's guard."""

import math
from collections.abc import Sequence
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.corpus.schema import Region, Scope
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.contracts import Mutator
from fuzzcore.engine.guards.base import Guarded, count_of
from fuzzcore.engine.mutation import Mutants, Parents, Step
from fuzzcore.engine.transformation import Transformation
from fuzzcore.errors import (
    InputError,
    OutOfMemory,
    describe,
    is_out_of_memory,
    log,
)
from fuzzcore.paths import without_folders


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
        with self.blamed():
            queries, cost = self.component.queries, self.component.cost
            is_sound = isinstance(queries, int) and queries >= 0 and 1 <= cost < math.inf
        if not is_sound:
            raise self.fault(f"declares queries={queries} and cost={cost}, not at least 0 and 1.")
        if not (isinstance(rows := self.component.least_rows, int) and rows >= 1):
            raise self.fault(f"declares least_rows={rows!r}, not a whole number from 1.")
        with self.blamed():
            size, region = self.component.note_size, self.component.region
        if not (isinstance(size, int) and size >= 0 and region in get_args(Region)):
            raise self.fault(
                f"declares note_size={size!r} and region={region!r}, "
                "not a whole number and 'ball' or 'transform'."
            )
        with self.blamed():
            compounds = region != "ball" and not (self.has_admits or self.component.from_seeds)
        if compounds:
            raise InputError(
                f"the mutator '{self.name}' (from {self.origin}) leaves the ball and builds on its "
                "own mutants, but has no `admits` that keeps them within its limits.",
                "Give it an `admits`, or set from_seeds = True.",
            )

    def scope(self, idle: bool) -> Scope:
        own = self.component
        return Scope(own.region, str(own.limits), bool(own.additive), idle)

    def mutate(self, parents: Parents, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Finite mutants of the right shape, the row of each one's parent, and their notes."""
        with self.blamed():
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
        with self.blamed():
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
        with self.blamed():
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
        with self.blamed():
            return cases[self.component.extent(cases).argsort(stable=True)]

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        assert isinstance(self.component, Transformation)
        with self.blamed():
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
        with self.blamed():
            expected = self.component.expect(answers.clone(), notes.clone())
        role = "expected answers"
        if self.setup.task == "classification":
            return self._positions(expected, role, len(answers), self.setup.classes)
        expected = self._tensor(expected, role, torch.float32, tuple(answers.shape))
        if not expected.isfinite().all():
            raise self.fault(f"returned {role} that hold NaN or infinity.")
        return expected

    def aims(self, notes: Tensor) -> NDArray[np.int64] | None:
        with self.blamed():
            aims = self.component.aims(notes.clone())
        if aims is None:
            return None
        return self._tensor(aims, "aims", torch.int64, (len(notes),)).cpu().numpy()

    def describe(self, notes: Sequence[float]) -> str:
        with self.blamed():
            return without_folders(str(self.component.describe(notes) or self.name))

    def learn(self, gains: Tensor) -> None:
        with self.blamed():
            self.component.learn(gains.clone())
