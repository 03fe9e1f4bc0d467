"""The closest examples so far of a batch of findings. Only the oracles decide what is one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples, Trial, join_trials
from fuzzcore.contracts.task import FindingMargin
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.engine.evaluator import Evidence
from fuzzcore.engine.results import LEAST_SEVERITY, Candidates, Evaluated, Results
from fuzzcore.triage.stored_findings import Replayer

#: If an example fails only in the search's own batch, it is tried again at these shares of the way
#: back to the stored example.
_RETREATS = (0.0, 0.03, 0.1, 0.3)
_MINIMISED = ", then minimised"


class Tried(NamedTuple):
    """Candidates that were run. Each tensor has one entry per candidate."""

    #: The candidates, on the grid.
    inputs: Tensor
    #: bool: whether the candidate has its finding's outcome.
    holds: Tensor
    #: How firmly it has that outcome. It is NaN where that is not known.
    margins: Tensor


class BestExamples:
    """The best example so far of each finding in a batch. All have one oracle and one region."""

    def __init__(
        self,
        replayer: Replayer,
        entries: Sequence[FindingRecord],
        examples: Sequence[NDArray[Any]],
        tick: Callable[[int], None],
    ) -> None:
        """`tick` is told of the queries that are about to be made, and may raise to stop."""
        self.entries, self.tick = entries, tick
        self.setup, self.target = replayer.harness.setup, replayer.harness.target
        self._evaluator, self._mutator = (
            replayer.evaluator,
            replayer.mutators.get(entries[0].mutator),
        )
        self._oracle = self._evaluator.oracle_names.index(entries[0].oracle)
        self._outcomes = np.array([entry.outcome for entry in entries])
        self._stored = replayer.samples(entries, examples)
        #: `[findings, ...]`: each one's seed, and its best example with its notes and its distance.
        self.seeds, self.inputs = self._stored.seeds, self._stored.inputs.clone()
        self.notes, self.seed_ids = self._stored.notes.clone(), self._stored.seed_ids
        every = torch.arange(len(entries), device=self.seeds.device)
        first = self.samples(self.inputs, every, self.notes)
        self.distances, self._changes = first.distances, self._count_changes(first, every)
        tick(len(entries))
        results, trials = self._evaluate(replace(first, tight=True))
        is_same = results.failed[self._oracle] & (results.outcome[self._oracle] == self._outcomes)
        #: The findings that reproduce, however barely: an earlier release asked for less severity.
        self.rows = every[torch.from_numpy(is_same).to(every.device)]
        #: What guides the search, if the task has a margin for these findings.
        self.margin = self._choose_margin(trials, np.where(is_same, self._outcomes, -1))

    def try_candidates(self, inputs: Tensor, rows: Tensor, notes: Tensor | None = None) -> Tried:
        """Run candidates for these findings, which may repeat, and keep the better ones."""
        self.tick(len(rows))
        samples = self.samples(inputs, rows, self.notes[rows] if notes is None else notes)
        results, trials = self._evaluate(samples)
        holds = self._have_outcome(results, rows) & self._are_admitted(samples)
        margins = torch.full_like(samples.distances, torch.nan)
        if self.margin:
            for trial in trials:
                margins[trial.mutant_rows] = self.margin.measure(trial, rows[trial.mutant_rows])
            if self.margin.is_exact:  # With less, rounding might give it another outcome.
                holds &= margins >= LEAST_SEVERITY
        distances, changes = samples.distances, self._count_changes(samples, rows)
        is_simpler = (changes < self._changes[rows]) | (samples.notes != self.notes[rows]).any(1)
        best = self.distances[rows]
        is_better = (distances < best) | ((distances == best) & is_simpler)
        # Of several for one finding, the closest wins, and then the simplest.
        (better,) = (holds & is_better & (distances > 0)).nonzero(as_tuple=True)
        better = better[changes[better].argsort(stable=True)]
        better = better[distances[better].argsort(stable=True)]
        better = better[np.unique(rows[better].cpu().numpy(), return_index=True)[1]]
        improved = rows[better]
        self.inputs[improved], self.notes[improved] = samples.inputs[better], samples.notes[better]
        self.distances[improved], self._changes[improved] = distances[better], changes[better]
        return Tried(samples.inputs, holds, margins)

    def confirmed(self) -> dict[int, Evidence]:
        """Return, by row, the improved examples that fail again in another batch."""
        stored, found = self._stored, dict[int, Evidence]()
        has_changed = (self.inputs != stored.inputs).flatten(1).any(1)
        (rows,) = (has_changed | (self.notes != stored.notes).any(1)).nonzero(as_tuple=True)
        for retreat in _RETREATS if stored.region == "ball" else _RETREATS[:1]:
            if len(rows):
                inputs = self.inputs[rows].lerp(stored.inputs[rows], retreat)
                found |= self._confirm(
                    self.samples(inputs, rows, self.notes[rows]), rows, retreat > 0
                )
                rows = rows[[row not in found for row in rows.tolist()]]
        return found

    def samples(self, inputs: Tensor, rows: Tensor, notes: Tensor) -> Samples:
        """Return candidates for these findings as samples, in bounds and on the grid."""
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

    def _evaluate(self, samples: Samples) -> tuple[Results, list[Trial]]:
        return self._evaluator.evaluate_all(self._expected(samples))

    def _expected(self, samples: Samples) -> Samples:
        return self._mutator.expected(samples) if self._mutator else samples

    def _choose_margin(self, trials: list[Trial], outcomes: NDArray[Any]) -> FindingMargin | None:
        """Ask the task for a margin, unless some example has no scores that could guide."""
        has_all = sum(map(len, trials)) == len(outcomes)
        if not has_all or self.target.traits.gives_labels or is_nonfinite(self.entries[0]):
            return None
        examples = join_trials(trials)
        examples = examples.take(examples.mutant_rows.argsort())
        reproduced = examples.take(self.rows)
        if reproduced.scores.isnan().any() or reproduced.against.isnan().any():
            return None
        wanted = torch.from_numpy(outcomes).to(self.setup.device)
        return self.setup.task_plugin.finding_margin(examples, wanted)

    def _are_admitted(self, samples: Samples) -> Tensor:
        """Return `[rows]` bool: the samples that a campaign would have run."""
        # Outside the ball, `simplify` has asked the mutator already.
        kept = self._evaluator.admit(samples, self._mutator if samples.region == "ball" else None)
        are_kept = torch.zeros_like(samples.seed_ids, dtype=torch.bool)
        return are_kept.index_fill_(0, kept.mutant_rows, True)

    def _count_changes(self, samples: Samples, rows: Tensor) -> Tensor:
        """Return the number of changed values, or of steps. Of two equally far, fewer is better."""
        if samples.region == "ball":
            return (samples.inputs - self.seeds[rows]).flatten(1).abs_().sign_().sum(1)
        return samples.notes.abs().sign().sum(1)

    def _have_outcome(self, results: Results, rows: Tensor) -> Tensor:
        """Return `[rows]` bool: whether each fails as its finding does, by enough to be stored."""
        is_same = results.outcome[self._oracle] == self._outcomes[rows.cpu().numpy()]
        return torch.from_numpy(results.significant[self._oracle] & is_same).to(rows.device)

    def _confirm(self, samples: Samples, rows: Tensor, is_untried: bool) -> dict[int, Evidence]:
        """Run one example for each of these findings, and return by row those that may be stored."""
        evaluator, is_valid = self._evaluator, samples.distances > 0
        if samples.region == "ball":
            is_valid &= self.setup.ball.contains(samples.inputs, samples.seeds)
            is_valid &= samples.distances <= self._stored.distances[rows] * (1 + 1e-6)
        if is_untried:
            is_valid &= self._are_admitted(samples)
        found: dict[int, Evidence] = {}
        for part in evaluator.evaluate(self._expected(samples), alone=evaluator.confirms_alone):
            places = part.samples.mutant_rows
            if self._oracle >= len(part.results.failed):  # The model no longer raises.
                continue
            holds = is_valid[places] & self._have_outcome(part.results, rows[places])
            (holding,) = holds.cpu().numpy().nonzero()
            candidates = Candidates(np.full_like(holding, self._oracle), holding)
            candidates = evaluator.confirm(part, candidates, runs_done=1)
            found |= self._evidence(part, candidates, rows[places][candidates.rows].tolist())
        return found

    def _evidence(
        self, part: Evaluated, candidates: Candidates, rows: Sequence[int]
    ) -> dict[int, Evidence]:
        """Return the findings of these rows with their new examples. Each keeps its origin."""
        # In the ball, the new example is no longer what its mutator made.
        mutator = self._mutator if part.samples.region != "ball" else None
        evidence = self._evaluator.evidence(part, candidates, mutator, self.entries[0].model)
        found = {}
        for row, (new, example) in zip(rows, evidence, strict=True):
            old = self.entries[row]
            found[row] = (
                replace(
                    new,
                    mutator=old.mutator,
                    distance=min(old.distance, new.distance),
                    steps=new.steps or old.steps.removesuffix(_MINIMISED) + _MINIMISED,
                    notes=new.notes if self._mutator else old.notes,
                ),
                example,
            )
        return found


def is_nonfinite(entry: FindingRecord) -> bool:
    """Return whether some model gave this finding no answer: it raised, or gave NaN or infinity."""
    answers = [entry.predicted, *entry.against]
    values = [value for answer in answers if isinstance(answer, list) for value in answer]
    return None in answers or -1 in answers or any(v in ("nan", "inf", "-inf") for v in values)
