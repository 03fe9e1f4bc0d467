"""The closest examples so far of a batch of findings. Only the oracles decide what is one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.corpus.schema.findings import FindingRecord, checksum_of, plain
from fuzzcore.engine.results import LEAST_SEVERITY, Results
from fuzzcore.inputs.scores import TELLING_ROWS, are_probabilities, confidences
from fuzzcore.triage.rig import Rig

_RUNS_IF_UNSTEADY = 4
#: Where an example fails only in the search's own batch: how far back to try it again.
_RETREATS = (0.0, 0.03, 0.1, 0.3)
_MINIMISED = ", then minimised"


class Tried(NamedTuple):
    #: On the grid.
    inputs: Tensor
    #: Whether each has its finding's outcome, and how firmly.
    holds: Tensor
    leads: Tensor


class BestExamples:
    """For findings of one mutator and one oracle."""

    def __init__(
        self,
        rig: Rig,
        entries: Sequence[FindingRecord],
        examples: Sequence[NDArray[Any]],
        tick: Callable[[int], None],
    ) -> None:
        """`tick` is told of the queries that are about to be made, and may raise."""
        self.rig, self.entries, self.tick = rig, entries, tick
        self._first = rig.samples(entries, examples)
        self._mutator = rig.mutators.get(entries[0].mutator)
        self._oracle = [judge.name for judge in rig.judges].index(entries[0].oracle)
        self._outcomes = np.array([entry.outcome for entry in entries])
        self.seeds, self.inputs = self._first.seeds, self._first.inputs.clone()
        self.notes = self._first.notes.clone()
        every = torch.arange(len(entries), device=self.seeds.device)
        first = self.samples(self.inputs, every, self.notes)
        self.distances, self._bulks = first.distances, self._bulk(first, every)
        tick(len(entries))
        results, scores = rig.judge(replace(first, tight=True), entries[0].mutator)
        #: Those that reproduce, however barely: an earlier release asked for another severity.
        is_same = results.failed[self._oracle] & (results.outcome[self._oracle] == self._outcomes)
        self.rows = every[torch.from_numpy(is_same).to(every.device)]
        units = [rig.setup.seeds.score_unit, *(model.score_unit for model in rig.setup.against)]
        self.leads = Leads(entries, scores, units)
        self.has_leads = not (
            rig.target.gives_labels or is_nonfinite(entries[0]) or scores[self.rows].isnan().any()
        )

    def offer(self, inputs: Tensor, rows: Tensor, notes: Tensor | None = None) -> Tried:
        """Candidates for these rows, which may repeat. The closer ones that hold are kept."""
        self.tick(len(rows))
        samples = self.samples(inputs, rows, self.notes[rows] if notes is None else notes)
        results, scores = self.rig.judge(samples, self.entries[0].mutator)
        holds = self._holds(results, rows) & self._are_claimed(samples)
        leads = self.leads(scores, rows)
        if self.has_leads and self.leads.are_classes:  # or rounding might make it another class
            holds &= leads >= LEAST_SEVERITY
        distances, bulks, best = samples.distances, self._bulk(samples, rows), self.distances[rows]
        is_simpler = (bulks < self._bulks[rows]) | (samples.notes != self.notes[rows]).any(1)
        is_better = (distances < best) | ((distances == best) & is_simpler)
        (better,) = (holds & is_better & (distances > 0)).nonzero(as_tuple=True)
        better = better[bulks[better].argsort(stable=True)]
        better = better[distances[better].argsort(stable=True)]
        better = better[np.unique(rows[better].cpu().numpy(), return_index=True)[1]]
        won = rows[better]
        self.inputs[won], self.notes[won] = samples.inputs[better], samples.notes[better]
        self.distances[won], self._bulks[won] = distances[better], bulks[better]
        return Tried(samples.inputs, holds, leads)

    def confirmed(self) -> dict[int, tuple[FindingRecord, NDArray[Any]]]:
        """By row, those that have improved and, as a campaign asks, fail again in another batch."""
        first, found = self._first, dict[int, tuple[FindingRecord, NDArray[Any]]]()
        changed = (self.inputs != first.inputs).flatten(1).any(1)
        (rows,) = (changed | (self.notes != first.notes).any(1)).nonzero(as_tuple=True)
        for retreat in _RETREATS if first.region == "ball" else _RETREATS[:1]:
            if len(rows):
                inputs = self.inputs[rows].lerp(first.inputs[rows], retreat)
                samples = self.samples(inputs, rows, self.notes[rows])
                results, holds = self._again(samples, rows)
                if retreat:  # no offer has checked these
                    holds &= self._are_claimed(samples)
                found |= self._evidence(samples, results, rows, holds)
                rows = rows[~holds]
        return found

    def samples(self, inputs: Tensor, rows: Tensor, notes: Tensor) -> Samples:
        ball, seeds = self.rig.setup.ball, self.seeds.index_select(0, rows)
        inputs = ball.space.snap(ball.space.hold(inputs, seeds))
        return replace(
            self._first,
            _inputs=inputs,
            seed_ids=self._first.seed_ids[rows],
            distances=ball.distances(inputs, seeds),
            mutant_rows=torch.arange(len(rows), device=rows.device),
            notes=notes,
            tight=False,  # a new example must fail by the campaign's own rule
        )

    def _are_claimed(self, samples: Samples) -> Tensor:
        """`[rows]` bool: those that a campaign would have run. `simplify` asks `admits` itself."""
        kept = samples
        if self._mutator and samples.region == "ball":
            kept = self._mutator.admitted(kept)
        kept = self.rig.evaluator.screen(kept)
        are_kept = torch.zeros_like(samples.seed_ids, dtype=torch.bool)
        return are_kept.index_fill_(0, kept.mutant_rows, True)

    def _bulk(self, samples: Samples, rows: Tensor) -> Tensor:
        """Of two that are equally far, the one with fewer changes or steps is the simpler."""
        if samples.region == "ball":
            return (samples.inputs - self.seeds[rows]).flatten(1).abs_().sign_().sum(1)
        return samples.notes.abs().sign().sum(1)

    def _holds(self, results: Results, rows: Tensor) -> Tensor:
        is_same = results.outcome[self._oracle] == self._outcomes[rows.cpu().numpy()]
        return torch.from_numpy(results.significant[self._oracle] & is_same).to(rows.device)

    def _again(self, samples: Samples, rows: Tensor) -> tuple[Results, Tensor]:
        holds = samples.distances > 0
        if samples.region == "ball":
            holds &= self.rig.setup.ball.contains(samples.inputs, samples.seeds)
            holds &= samples.distances <= self._first.distances[rows] * (1 + 1e-6)
        for _ in range(_RUNS_IF_UNSTEADY if self.rig.target.is_unsteady else 1):
            results = self.rig.judge_firmly(samples, self.entries[0].mutator)
            holds &= self._holds(results, rows)
        return results, holds

    def _evidence(
        self, samples: Samples, results: Results, rows: Tensor, holds: Tensor
    ) -> dict[int, tuple[FindingRecord, NDArray[Any]]]:
        setup = self.rig.setup
        examples = setup.space.compact(samples.inputs).cpu().numpy()
        changes = setup.space.changes(samples.inputs, samples.seeds)
        sureness = confidences(results.scores, setup.seeds.scores[:TELLING_ROWS].cpu().numpy())
        evidence = {}
        for place in holds.nonzero()[:, 0].tolist():
            old, notes = self.entries[row := int(rows[place])], samples.notes[place].tolist()
            entry = replace(
                old,
                symptom=results.raised[place] or old.symptom,
                label=plain(results.labels[place]),
                predicted=plain(results.predicted[place]),
                against=plain(results.against[place]),
                confidence=sureness[place] if setup.task == "classification" else None,
                distance=min(old.distance, float(results.distances[place])),
                steps=changes[place] or self._steps(old, notes),
                notes=notes if self._mutator else old.notes,
                checksum=checksum_of(examples[place]),
            )
            evidence[row] = entry, examples[place]
        return evidence

    def _steps(self, old: FindingRecord, notes: Sequence[float]) -> str:
        """In the ball, the new example is no longer what its mutator made."""
        if self._mutator and old.region != "ball":
            return self._mutator.describe(notes)
        return old.steps.removesuffix(_MINIMISED) + _MINIMISED


def is_nonfinite(entry: FindingRecord) -> bool:
    """Whether some model's answer is NaN or infinite, so that its scores point nowhere."""
    return any(
        answer == -1 if isinstance(answer, int) else any(isinstance(v, str) for v in answer)
        for answer in (entry.predicted, *entry.against)
    )


_LEAST_SHARE = 1e-30


class Leads:
    def __init__(
        self, entries: Sequence[FindingRecord], scores: Tensor, units: Sequence[float]
    ) -> None:
        """`scores` are the examples' own: `[rows, models, outputs]`. Each model has a unit."""
        self._outcomes = torch.tensor([entry.outcome for entry in entries], device=scores.device)
        self._classes = scores.argmax(2, keepdim=True)
        self._are_shares = [are_probabilities(own.cpu().numpy()) for own in scores.unbind(1)]
        self._units = units
        outputs = scores.shape[2]
        #: Whether every outcome is a class. Otherwise it is taken for an output's direction.
        self.are_classes = all(e.outcome % outputs in (e.predicted, *e.against) for e in entries)

    def __call__(self, scores: Tensor, rows: Tensor) -> Tensor:
        if self.are_classes:
            return self._margins(scores, rows)
        values = scores[:, 1:] - scores[:, :1] if scores.shape[1] > 1 else scores
        outcomes, values = self._outcomes[rows], values.flatten(1)
        chosen = values.gather(1, (outcomes // 2 % values.shape[1])[:, None]).squeeze(1)
        return chosen * (2 * (outcomes % 2) - 1)

    def _margins(self, scores: Tensor, rows: Tensor) -> Tensor:
        """Every model is to keep its answer. Margins do not depend on the scale of its scores."""
        columns = zip(scores.unbind(1), self._are_shares, self._units, strict=True)
        logits = torch.stack(
            [s.clamp(min=_LEAST_SHARE).log() if log else s / unit for s, log, unit in columns], 1
        )
        classes = self._classes[rows]
        others = logits.scatter(2, classes, -torch.inf).amax(2)
        return (logits.gather(2, classes).squeeze(2) - others).amin(1)
