"""Verifying each seed's L-infinity ball."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.corpus.schema.proofs import ProofStatus
from fuzzcore.engine.results import Candidates
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import expand
from fuzzcore.verification.job import ProofRun
from fuzzcore.verification.solver.falsify import Falsifier
from fuzzcore.verification.solver.problem import Property
from fuzzcore.verification.solver.solver import Solver

#: Every seed gets this long before any gets longer, so that hard ones do not hold up the rest.
_FIRST_SECONDS = 2.0
#: The share of a value by which its float32 form may be off.
_FLOAT32_STEP = 2.0**-23
_TRIES_ON_GRID = 3


class RobustnessVerifier:
    def __init__(self, job: ProofRun) -> None:
        self._job, self._setup, self._terms = job, job.engine.setup, job.claim.proof_spec
        self._ball = Ball(self._setup.space, "linf", self._terms.radius or 0)
        self._standings = job.claim.seeds["standing"]
        self._target = job.engine.target
        self._is_alone = self._are_alone() & job.usable
        if self._is_alone.sum() == job.usable.sum():
            raise InputError(
                f"no seed has another input within {self._ball}, so there is nothing to prove."
                + self._ball.describe_bounds(),
                "Pass a larger --radius, or free some features with --features.",
            )
        some = np.flatnonzero(job.usable)[:4].tolist()
        self._solver = Solver.of(
            self._target, self._setup.shape, list(map(self._property, some)), self._terms.bounds
        )
        self._solver.check(self._property(some[0]))  # before a corpus is written
        #: Whether the claim had work on another network, which is now forgotten.
        self.has_lapsed = job.claim.set_model(basis=self._solver.network.digest())

    def learn(self, seed: int, example: NDArray[Any] | None) -> None:
        """Of a stored finding. One within this ball leaves nothing to verify."""
        if self._standings[seed] != ProofStatus.BROKEN and example is not None:
            inputs = expand(torch.tensor(example[None], device=self._setup.device))
            if self._ball.contains(inputs, self._seed(seed)):
                self._standings[seed] = ProofStatus.BROKEN

    def run(self) -> None:
        job, seeds, most = self._job, self._job.claim.seeds, self._terms.time or math.inf
        if alone := int(self._is_alone.sum()):
            log.info(f"{alone:,} seeds have no other input within {self._ball}, so stay unknown.")
        for seconds in sorted({min(_FIRST_SECONDS, most), most}):
            is_open = job.usable & ~self._is_alone & (self._standings < ProofStatus.PROVED)
            todo = np.flatnonzero(is_open & (seeds["seconds"] < seconds)).tolist()
            for done, seed in enumerate(todo):
                task = f"Verifying, for up to {seconds:g}s a seed"
                self._solver.tick = partial(job.tick, task, done, len(todo))
                self._standings[seed] = self._decide(seed, seconds)
                seeds["seconds"][seed] = seconds
                job.mark_tried(seed)

    def _are_alone(self) -> NDArray[np.bool_]:
        """`[seeds]`: whether its box holds no other float32 input than the seed itself."""
        parts, rows = [], self._target.step_rows
        for start in range(0, len(self._setup.seeds), rows):
            seeds = self._setup.seeds.inputs(slice(start, start + rows))
            lower, upper = self._ball.box(seeds.double())
            below, above = (seeds.nextafter(seeds + way) for way in (-torch.inf, torch.inf))
            parts.append(((below < lower) & (above > upper)).flatten(1).all(1))
        return torch.cat(parts).cpu().numpy()

    def _decide(self, seed: int, seconds: float) -> ProofStatus:
        claim = self._property(seed)
        decision = self._solver.decide([claim], seconds)
        if decision.example is None:
            return ProofStatus.PROVED if decision.verdict == "unsat" else ProofStatus.UNDECIDED
        if self._is_found_on_grid(seed, claim, decision.example):
            return ProofStatus.BROKEN
        # An oracle may abstain, or screen the input out, where its conditions fail.
        samples = self._job.samples(self._fed(decision.example[None]), self._ids(seed, 1))
        samples = self._job.engine.evaluator.admit(samples)
        if not samples:
            return ProofStatus.UNDECIDED
        results = self._job.engine.evaluator.judge(samples).results
        self._job.engine.note_other_answers(results)
        return ProofStatus.OFF_GRID if results.failed.any() else ProofStatus.UNDECIDED

    def _is_found_on_grid(self, seed: int, claim: Property, example: Tensor) -> bool:
        """Rounded or, failing that, after more steps within the grid's own box."""
        ends = self._on_grid(seed, torch.stack([claim.lower, claim.upper])).inputs.cpu().double()
        inner = replace(claim, lower=ends[0].flatten(), upper=ends[1].flatten())
        search = Falsifier(
            self._target, self._setup.shape, self._solver.network, inner, lambda: None
        )
        goals, inputs = torch.arange(len(claim.clauses)), example[None]
        evaluator = self._job.engine.evaluator
        for attempt in range(_TRIES_ON_GRID):
            samples = self._on_grid(seed, inputs)
            if samples := evaluator.admit(samples.take(samples.distances > 0)):
                part = evaluator.judge(samples)
                if self._job.confirm_and_keep(
                    part, Candidates(*part.results.significant.nonzero())
                ):
                    return True
            inputs = search.descend(inputs.expand(len(goals), -1), goals, 2.0**-attempt)[0]
        return False

    def _on_grid(self, seed: int, inputs: Tensor) -> Samples:
        ids = self._ids(seed, len(inputs))
        confined = self._ball.confine(self._fed(inputs), self._setup.seeds.inputs(ids))[0]
        return self._job.samples(confined, ids)

    def _property(self, seed: int) -> Property:
        inputs = self._seed(seed)
        samples = self._job.samples(inputs, self._ids(seed, 1))
        conditions = []
        for oracle in self._job.engine.evaluator.oracles:
            if (own := oracle.conditions(samples)) is None:
                raise InputError(
                    f"the oracle '{oracle.name}' is not linear in the model's outputs, "
                    "so it cannot be verified.",
                    "Use label or metamorphic:tolerance=T, in a new corpus.",
                )
            conditions.append(own[0].cpu())
        rows = torch.cat(conditions)
        lower, upper = self._ball.box(inputs.double())
        lower, upper = lower.flatten().cpu(), upper.flatten().cpu()
        padding = _FLOAT32_STEP * lower.abs().maximum(upper.abs()) * (lower < upper)
        clauses = torch.arange(len(rows))[:, None]
        return Property(lower, upper, rows[:, :-1], rows[:, -1], clauses, True, padding)

    def _seed(self, seed: int) -> Tensor:
        return self._setup.seeds.inputs(slice(seed, seed + 1))

    def _ids(self, seed: int, count: int) -> Tensor:
        return torch.full((count,), seed, device=self._setup.device)

    def _fed(self, inputs: Tensor) -> Tensor:
        return inputs.to(self._setup.device, torch.float32).view(-1, *self._setup.shape)
