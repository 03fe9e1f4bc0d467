"""The prover of `verify` with seeds: it decides whether any input in a seed's ball fails.

The ball is one of the L-infinity norm, and so a box. The oracles state linear conditions on the
scores, and the solver either proves them for the whole box or finds a counterexample.

A counterexample has real values, but a finding must lie on the grid. So the counterexample is
rounded, and improved by a few gradient steps if that is needed. If no input on the grid is found to
fail, the seed is refuted off the grid, and has no finding.
"""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.corpus.schema.proofs import ProofStatus
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.engine.evaluator import Candidates
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import expand
from fuzzcore.verification.context import ProofContext
from fuzzcore.verification.solver.falsify import Falsifier
from fuzzcore.verification.solver.problem import Property
from fuzzcore.verification.solver.solver import Solver

#: Every seed gets this long before any gets longer, so that hard seeds do not hold up the rest.
_FIRST_SECONDS = 2.0
#: The share of a value by which its float32 form may be off.
_FLOAT32_STEP = 2.0**-23
_TRIES_ON_GRID = 3


class RobustnessVerifier:
    """Verifies the ball of each open seed.

    The constructor traces the model, and raises `InputError` if the model cannot be verified. So a
    refusal comes before a corpus is written.
    """

    def __init__(self, context: ProofContext, corpus: Path | None = None) -> None:
        """With `corpus`, seeds that have a stored finding in the ball are marked as broken."""
        self.context, self._setup, self._engine = context, context.setup, context.engine
        proof_spec, usable = context.proof.proof_spec, context.session.table.usable
        self._ball = Ball(self._setup.space, "linf", proof_spec.radius or 0)
        #: `[seeds]`: a view of each seed's `ProofStatus` in the proof.
        self._statuses = context.proof.seeds["standing"]
        #: `[seeds]`: the usable seeds whose ball holds some other input. The rest stay unknown.
        self._can_vary = usable & ~self._are_single_points()
        if not self._can_vary.any():
            raise InputError(
                f"no seed has another input within {self._ball}, so there is nothing to prove."
                + self._ball.describe_bounds(),
                "Pass a larger --radius, or free some features with --features.",
            )
        some = [self._property(seed) for seed in np.flatnonzero(usable)[:4].tolist()]
        self._solver = Solver.of(self._engine.target, self._setup.shape, some, proof_spec.bounds)
        self._solver.check(some[0])
        #: Whether the proof's stored results were for another traced network, and so were dropped.
        self.was_outdated = context.proof.set_model(basis=self._solver.network.digest())
        if corpus and len(self._engine.findings):
            self._mark_broken_seeds(corpus)

    def claim(self) -> str:
        oracles_claim = self.context.session.header.components.claim
        return f"Every input within {self._ball} of a seed {oracles_claim}."

    def run(self) -> None:
        """Try each open seed briefly, and then give the whole time limit to those that are left."""
        context, limit = self.context, self.context.proof.proof_spec.time or math.inf
        seconds_tried = context.proof.seeds["seconds"]
        if fixed := int(context.session.table.usable.sum() - self._can_vary.sum()):
            log.info(f"{fixed:,} seeds have no other input within {self._ball}, so stay unknown.")
        for seconds in sorted({min(_FIRST_SECONDS, limit), limit}):
            is_open = self._can_vary & (self._statuses < ProofStatus.PROVED)
            seeds = np.flatnonzero(is_open & (seconds_tried < seconds)).tolist()
            for done, seed in enumerate(seeds):
                activity = f"Verifying, for up to {seconds:g}s a seed"
                self._solver.tick = partial(context.tick, activity, done, len(seeds))
                self._statuses[seed] = self._decide(seed, seconds)
                seconds_tried[seed] = seconds
                context.mark_tried(seed)

    def _mark_broken_seeds(self, corpus: Path) -> None:
        """Mark as broken each seed that has a finding in its ball, since it needs no verifying."""
        findings, header = self._engine.findings, self.context.session.header
        with snapshot(corpus) as records:
            for finding in findings.records():
                unsaved = findings.unsaved.get(finding.key)
                example = unsaved[1] if unsaved else finding.example(records, header)
                if example is not None and self._statuses[finding.seed] != ProofStatus.BROKEN:
                    inputs = expand(torch.tensor(example[None], device=self._setup.device))
                    if self._ball.contains(inputs, self.context.seed_input(finding.seed)):
                        self._statuses[finding.seed] = ProofStatus.BROKEN

    def _are_single_points(self) -> NDArray[np.bool_]:
        """Return `[seeds]`: whether a seed's box holds no float32 input but the seed itself."""
        parts = []
        for compact in self._setup.seeds.compact.split(self._engine.target.step_rows):
            seeds = expand(compact)
            lower, upper = self._ball.box(seeds.double())
            below, above = seeds.nextafter(seeds - torch.inf), seeds.nextafter(seeds + torch.inf)
            parts.append(((below < lower) & (above > upper)).flatten(1).all(1))
        return torch.cat(parts).cpu().numpy()

    def _property(self, seed: int) -> Property:
        """Return the solver's property for a seed: all oracles' conditions hold in the whole ball.

        Raise `InputError` if an oracle has no linear conditions.
        """
        samples, conditions = self._samples(seed, self.context.seed_input(seed)), []
        for oracle in self._engine.evaluator.oracles:
            if (linear := oracle.conditions(samples)) is None:
                raise InputError(
                    f"the oracle '{oracle.name}' is not linear in the model's outputs, "
                    "so it cannot be verified.",
                    "Use label or metamorphic:tolerance=T, in a new corpus.",
                )
            conditions.append(linear[0].cpu())
        rows = torch.cat(conditions)
        lower, upper = (end.flatten().cpu() for end in self._ball.box(samples.inputs.double()))
        # Rounding to float32 may move a value that can vary to just outside the box.
        padding = _FLOAT32_STEP * lower.abs().maximum(upper.abs()).where(lower < upper, 0)
        clauses = torch.arange(len(rows))[:, None]  # Any one condition that fails is a failure.
        return Property(lower, upper, rows[:, :-1], rows[:, -1], clauses, True, padding)

    def _decide(self, seed: int, seconds: float) -> ProofStatus:
        """Give one seed to the solver for up to `seconds`, and return the seed's new status.

        If a counterexample leads to a failure on the grid, that failure is stored as a finding.
        """
        prop, evaluator = self._property(seed), self._engine.evaluator
        decision = self._solver.decide([prop], seconds)
        if decision.example is None:
            return ProofStatus.PROVED if decision.verdict == "unsat" else ProofStatus.UNDECIDED
        if self._find_on_grid(seed, prop, decision.example):
            return ProofStatus.BROKEN
        # Where an oracle's conditions fail, it may still screen the input out, or abstain.
        if samples := evaluator.admit(self._samples(seed, decision.example[None])):
            results = evaluator.judge(samples).results
            self._engine.note_other_answers(results)
            if self.context.refuting(results).any():
                return ProofStatus.OFF_GRID
        return ProofStatus.UNDECIDED

    def _find_on_grid(self, seed: int, prop: Property, example: Tensor) -> bool:
        """Look for a finding near a counterexample, store it, and return whether there is one.

        The first try is the rounded counterexample. Later tries take ever smaller gradient steps,
        within the largest box whose corners are on the grid.
        """
        ends = self._on_grid(seed, torch.stack([prop.lower, prop.upper])).inputs.cpu().double()
        inner = replace(prop, lower=ends[0].flatten(), upper=ends[1].flatten())
        falsifier = Falsifier(
            self._engine.target, self._setup.shape, self._solver.network, inner, lambda: None
        )
        clauses, inputs = torch.arange(len(prop.clauses)), example[None]
        for attempt in range(_TRIES_ON_GRID):
            samples = self._on_grid(seed, inputs)
            if samples := self._engine.evaluator.admit(samples.take(samples.distances > 0)):
                part = self._engine.evaluator.judge(samples)
                candidates = Candidates(*part.results.significant.nonzero())
                if self.context.confirm_and_keep(part, candidates):
                    return True
            inputs = falsifier.descend(inputs.expand(len(clauses), -1), clauses, 2.0**-attempt)[0]
        return False

    def _samples(self, seed: int, inputs: Tensor) -> Samples:
        """Return inputs, which may be flat and in float64, as samples of one seed."""
        batch = inputs.to(self._setup.device, torch.float32).view(-1, *self._setup.shape)
        return self.context.samples(batch, torch.full((len(batch),), seed, device=batch.device))

    def _on_grid(self, seed: int, inputs: Tensor) -> Samples:
        """Like `_samples`, but move each input onto the grid, within the seed's ball."""
        samples = self._samples(seed, inputs)
        confined = self._ball.confine(samples.inputs, samples.seeds)[0]
        return self.context.samples(confined, samples.seed_ids)
