"""The best example so far for each finding in a batch.

A strategy only proposes candidates. This module decides which count: a candidate must fail its
finding's oracle with the same outcome and trigger, and be a sample that the campaign could have
run. So a poor strategy may waste queries, but it cannot spoil a finding.

A "row" here is a finding's position in the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples, Trial, join_trials
from fuzzcore.contracts.task import FindingMargin
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.engine.evaluator import LEAST_SEVERITY, Candidates, Evidence, Results
from fuzzcore.engine.rebuild import stored_samples
from fuzzcore.engine.triggers import DependenceTest
from fuzzcore.target.layers import neuron_names
from fuzzcore.target.queries import OutOfQueries
from fuzzcore.triage.stored_findings import Replayer

#: A best example lies on the decision boundary, so it may pass in any batch but the search's own.
#: Confirmation moves it these shares of the way back to the stored example, until it fails.
_RETREATS = (0.0, 0.03, 0.1, 0.3)
#: Without a margin, nothing shows that an example fails only by a rounding error. It then moves
#: back by the first of those shares anyway, unless its distance would grow by more than this share.
_SAFETY_COST = 0.02
_STEPS_SUFFIX = ", then minimised"


class Tried(NamedTuple):
    """Candidates that were run. Each tensor has one entry per candidate."""

    #: The candidates, in bounds and on the grid.
    inputs: Tensor
    #: bool: whether the candidate is a valid example of its finding.
    fails: Tensor
    #: The candidate's margin for its finding's outcome, or NaN where that is not known.
    margins: Tensor


class BestExamples:
    """The best example so far of each finding in a batch. All have one oracle and one region."""

    def __init__(
        self,
        replayer: Replayer,
        findings: Sequence[FindingRecord],
        examples: Sequence[NDArray[Any]],
        before_queries: Callable[[], None],
    ) -> None:
        """Run the stored examples. `before_queries` is called before each run, and may raise."""
        self.findings, self.before_queries = findings, before_queries
        self.setup, self.target = replayer.harness.setup, replayer.harness.target
        self._evaluator = replayer.evaluator
        #: The findings' mutator, or None if `minimize` did not need to load it.
        self.mutator = replayer.mutators.get(findings[0].mutator)
        self._oracle = self._evaluator.oracle_names.index(findings[0].oracle)
        self._outcomes = np.array([finding.outcome for finding in findings])
        self._stored = stored_samples(replayer.harness.current, findings, examples, self.mutator)
        #: `[findings, ...]`: each finding's seed, and its best example with its mutator's notes.
        self.seeds, self.seed_ids = self._stored.seeds, self._stored.seed_ids
        self.inputs, self.notes = self._stored.inputs.clone(), self._stored.notes.clone()
        all_rows = self._stored.mutant_rows
        samples = self.samples(self.inputs, all_rows, self.notes)
        self.distances, self._change_counts = samples.distances, self._count_changes(samples)
        #: `[findings]`: each best example's extent, which is infinite if there is no amount.
        self.extents = self._measure_extents(samples)
        before_queries()
        results, trials = self._evaluator.evaluate_all(self._expected(replace(samples, tight=True)))
        # Any severity will do here, since an old corpus may hold less severe failures.
        reproduces = results.failed[self._oracle] & (
            results.outcome[self._oracle] == self._outcomes
        )
        #: The rows whose stored example still fails. Only these are searched.
        self.rows = all_rows[reproduces]
        #: What guides the search, if the task has a margin for these findings.
        self.margin = self._choose_margin(trials, np.where(reproduces, self._outcomes, -1))

    def try_candidates(self, inputs: Tensor, rows: Tensor, notes: Tensor | None = None) -> Tried:
        """Run one candidate for each of `rows`, which may repeat, and keep the improvements.

        `notes` are the mutator's notes for the candidates. By default they are the best examples'.
        """
        self.before_queries()
        samples = self.samples(inputs, rows, self.notes[rows] if notes is None else notes)
        results, trials = self._evaluator.evaluate_all(self._expected(samples))
        fails = self._have_outcome(results, rows) & self._are_admitted(samples)
        margins = torch.full_like(samples.distances, torch.nan)
        if self.margin:
            for trial in trials:
                margins[trial.mutant_rows] = self.margin.measure(trial, rows[trial.mutant_rows])
            if self.margin.is_exact:  # With a smaller margin, rounding might change the outcome.
                fails &= margins >= LEAST_SEVERITY
        fails = self._keep_triggers(self._expected(samples), results, rows, fails)
        # A candidate is better if it is milder. Next comes being closer, and then being simpler.
        distances, counts = samples.distances, self._count_changes(samples)
        extents = self._measure_extents(samples)
        has_other_notes = (samples.notes != self.notes[rows]).any(1)
        is_simpler = (counts < self._change_counts[rows]) | has_other_notes
        is_better = (distances < self.distances[rows]) | (
            (distances == self.distances[rows]) & is_simpler
        )
        is_better = is_better.where(extents == self.extents[rows], extents < self.extents[rows])
        better = (fails & is_better & (distances > 0)).nonzero()[:, 0]
        # Sort in that order, and take the first candidate for each finding.
        columns = [each[better].cpu().numpy() for each in (counts, distances, extents)]
        better = better[np.lexsort(columns)]
        better = better[np.unique(rows[better].cpu().numpy(), return_index=True)[1]]
        improved = rows[better]
        self.inputs[improved], self.notes[improved] = samples.inputs[better], samples.notes[better]
        self.distances[improved], self._change_counts[improved] = distances[better], counts[better]
        self.extents[improved] = extents[better]
        return Tried(samples.inputs, fails, margins)

    def confirmed(self) -> dict[int, Evidence]:
        """Run the improved examples again, and return by row the evidence of those that fail.

        An example in the ball that passes is retried nearer to the stored example. If the queries
        run out, this returns what is confirmed so far.
        """
        stored, evidence = self._stored, dict[int, Evidence]()
        has_changed = (self.inputs != stored.inputs).flatten(1).any(1)
        rows = (has_changed | (self.notes != stored.notes).any(1)).nonzero()[:, 0]
        with suppress(OutOfQueries):
            if self.margin is None and stored.region == "ball" and len(rows):
                distances = self._retreated(rows, _RETREATS[1]).distances
                if len(safer := rows[distances <= (1 + _SAFETY_COST) * self.distances[rows]]):
                    evidence.update(self._confirm(safer, _RETREATS[1]))
            # A blend of two transformed inputs is not one that the mutator could make.
            for retreat in _RETREATS if stored.region == "ball" else _RETREATS[:1]:
                if len(rows := rows[[row not in evidence for row in rows.tolist()]]):
                    evidence.update(self._confirm(rows, retreat))
        return evidence

    def samples(self, inputs: Tensor, rows: Tensor, notes: Tensor) -> Samples:
        """Return candidates for these rows as samples, in bounds and on the grid."""
        ball, seeds = self.setup.ball, self.seeds.index_select(0, rows)
        inputs = ball.space.snap(ball.space.hold(inputs, seeds))
        return Samples(
            inputs,
            self.seed_ids[rows],
            ball.distances(inputs, seeds),
            self._stored._all_seeds,
            region=self._stored.region,
            mutant_rows=torch.arange(len(rows), device=rows.device),
            notes=notes,
        )

    def _expected(self, samples: Samples) -> Samples:
        """Return the samples with the right answers that their mutator expects."""
        return self.mutator.expected(samples) if self.mutator else samples

    def _choose_margin(self, trials: list[Trial], outcomes: NDArray[Any]) -> FindingMargin | None:
        """Return the task's margin for the findings, or None if an example has no usable scores."""
        all_answered = sum(map(len, trials)) == len(outcomes)
        if not all_answered or self.target.traits.gives_labels or is_nonfinite(self.findings[0]):
            return None
        examples = join_trials(trials)
        examples = examples.take(examples.mutant_rows.argsort())
        reproduced = examples.take(self.rows)
        if reproduced.scores.isnan().any() or reproduced.against.isnan().any():
            return None
        return self.setup.task_plugin.finding_margin(examples, self.rows.new_tensor(outcomes))

    def _are_admitted(self, samples: Samples) -> Tensor:
        """Return `[samples]` bool: whether a campaign would have run each sample."""
        # For a transformation, `simplify` has asked the mutator already.
        admitted = self._evaluator.admit(
            samples, self.mutator if samples.region == "ball" else None
        )
        return torch.isin(samples.mutant_rows, admitted.mutant_rows)

    def _measure_extents(self, samples: Samples) -> Tensor:
        """Return `[samples]`: the extents, which are all infinite if there is no amount."""
        if self.mutator and samples.region != "ball":
            return self.mutator.extents(samples.notes)
        return torch.full_like(samples.distances, torch.inf)

    def _count_changes(self, samples: Samples) -> Tensor:
        """Return `[samples]`: how many values changed, or a transformation's non-zero notes."""
        changes = samples.inputs - samples.seeds if samples.region == "ball" else samples.notes
        return changes.flatten(1).abs().sign_().sum(1)

    def _have_outcome(self, results: Results, rows: Tensor) -> Tensor:
        """Return `[rows]` bool: which results have their finding's outcome and enough severity."""
        is_same = results.outcome[self._oracle] == self._outcomes[rows.cpu().numpy()]
        return torch.from_numpy(results.significant[self._oracle] & is_same).to(rows.device)

    def _keep_triggers(
        self, samples: Samples, results: Results, rows: Tensor, fails: Tensor
    ) -> Tensor:
        """Return `fails` without the samples that do not depend on their finding's trigger."""
        triggers = [self.findings[row].trigger for row in rows.tolist()]
        places = [place for place in fails.nonzero()[:, 0].tolist() if triggers[place]]
        if not places:
            return fails
        names = neuron_names(self.setup.layers)
        columns = rows.new_tensor([names.get(triggers[place], -1) for place in places])
        held = torch.arange(len(names), device=rows.device) == columns[:, None]
        outcomes = self._outcomes[rows.cpu().numpy()]
        oracles = np.full_like(outcomes, self._oracle)
        test = DependenceTest(self._evaluator, samples, oracles, outcomes, results.scores)
        return fails.index_put((rows.new_tensor(places),), test(rows.new_tensor(places), held))

    def _retreated(self, rows: Tensor, share: float) -> Samples:
        """Return these rows' best examples, moved `share` of the way back to the stored ones."""
        inputs = self.inputs[rows].lerp(self._stored.inputs[rows], share)
        return self.samples(inputs, rows, self.notes[rows])

    def _confirm(self, rows: Tensor, retreat: float) -> Iterator[tuple[int, Evidence]]:
        """Run these rows' best examples again, and yield each row that fails with its evidence.

        Each example is first moved the share `retreat` of the way back to the stored example.
        """
        samples, evaluator = self._retreated(rows, retreat), self._evaluator
        is_valid = samples.distances > 0
        if samples.region == "ball":
            is_valid &= self.setup.ball.contains(samples.inputs, samples.seeds)
            is_valid &= samples.distances <= self._stored.distances[rows] * (1 + 1e-6)
        if retreat:  # `try_candidates` has not seen these inputs.
            is_valid &= self._are_admitted(samples)
        # In the ball, the new example is not the mutator's work, so the mutator cannot describe it.
        describer = None if samples.region == "ball" else self.mutator
        for part in evaluator.evaluate(self._expected(samples), alone=True):
            # The finding is a crash, but the model did not raise on this part of the batch.
            if self._oracle >= len(part.results.failed):
                continue
            part_rows = rows[part.samples.mutant_rows]
            fails = is_valid[part.samples.mutant_rows] & self._have_outcome(part.results, part_rows)
            fails = self._keep_triggers(part.samples, part.results, part_rows, fails)
            failing = np.flatnonzero(fails.cpu().numpy())
            candidates = Candidates(np.full_like(failing, self._oracle), failing)
            candidates = evaluator.confirm(part, candidates, runs_done=1)
            evidence = evaluator.evidence(part, candidates, describer, model_id="")
            for row, (new, example) in zip(
                part_rows[candidates.rows].tolist(), evidence, strict=True
            ):
                old = self.findings[row]
                # Rounding must not make an example farther, but a milder one may really be so.
                distance = min(old.distance, new.distance) if new.extent is None else new.distance
                # The record describes the new example, with the old id, model, mutator and trigger.
                record = replace(
                    new,
                    model=old.model,
                    mutator=old.mutator,
                    trigger=old.trigger,
                    has_own_id=old.has_own_id,
                    distance=distance,
                    steps=new.steps or old.steps.removesuffix(_STEPS_SUFFIX) + _STEPS_SUFFIX,
                    relabelling=new.relabelling if describer else old.relabelling,
                    notes=new.notes if self.mutator else old.notes,
                )
                yield row, (record, example)


def is_nonfinite(finding: FindingRecord) -> bool:
    """Return whether some model gave this finding no answer: it raised, or gave NaN or infinity."""
    answers = [finding.predicted, *finding.against]
    values = [value for answer in answers if isinstance(answer, list) for value in answer]
    return None in answers or -1 in answers or any(v in ("nan", "inf", "-inf") for v in values)
