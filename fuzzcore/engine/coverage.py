"""Showing batches to the trackers, and queueing the rows that they value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fuzzcore.contracts.batches import Cells, Samples, Trial
from fuzzcore.corpus.schema.queue import CELLS
from fuzzcore.engine.guards import GuardedScheduler, GuardedTracker
from fuzzcore.engine.queue import InputQueue
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.executor import Executor
from fuzzcore.target.layers import Reading


def readings_for(trackers: Sequence[GuardedTracker]) -> list[Reading]:
    return sorted({reading for tracker in trackers for reading in tracker.component.reads})


def seed_samples(seeds: Seeds, batch_size: int) -> Iterator[Samples]:
    """The seeds themselves, a batch at a time."""
    for ids in torch.arange(len(seeds), device=seeds.labels.device).split(batch_size):
        yield Samples(seeds.inputs(ids), ids, torch.zeros_like(ids).float(), seeds)


def seed_trials(target: Executor, seeds: Seeds, readings: Sequence[Reading]) -> Iterator[Trial]:
    """The same with the model's answers. None of them counts as a failure."""
    for samples in seed_samples(seeds, target.batch_size):
        inputs, ids = samples.inputs, samples.seed_ids
        trial = samples.scored(target.run(inputs, readings), target.against(inputs))
        no = torch.zeros_like(ids, dtype=torch.bool)
        yield replace(trial, failed=no, abstained=no, goals=torch.full_like(ids, -1))


def show_profile(target: Executor, trackers: Sequence[GuardedTracker], profile: Seeds) -> None:
    if learners := [tracker for tracker in trackers if tracker.needs_profile]:
        for trial in seed_trials(target, profile, readings_for(learners)):
            for tracker in learners:
                tracker.profile(trial)


@dataclass(frozen=True)
class CoverageFeedback:
    target: Executor
    trackers: Sequence[GuardedTracker]
    scheduler: GuardedScheduler
    pool: InputQueue

    @property
    def pairwise(self) -> bool:
        return any(tracker.component.pairwise for tracker in self.trackers)

    def observe_seeds(self, seeds: Seeds, trackers: Sequence[GuardedTracker]) -> None:
        """Start from what the seeds cover, so that only what goes beyond them is a gain."""
        trackers = [tracker for tracker in trackers if not tracker.component.pairwise]
        usable = self.pool.usable
        for trial in seed_trials(self.target, seeds, readings_for(trackers)) if trackers else ():
            for number, tracker in enumerate(self.trackers):
                # The seeds are in the queue already, but a cell may start from one.
                if tracker in trackers and (valued := tracker.update(trial)).cells is not None:
                    valued = valued.take(usable[trial.seed_ids[valued.rows]])
                    self.pool.admit(number, valued, trial, None)
            self.trim()

    def score(self, trial: Trial, entries: Tensor) -> list[Cells]:
        """Each tracker's answer for rows whose parents are these queue `entries`."""
        trial = replace(trial, goals=self.pool.columns["goals"][entries])
        if self.pairwise:
            trial = replace(trial, parent=self._parents(entries))
        nothing = Cells(torch.zeros_like(trial.distances), entries[:0])
        return [
            nothing
            if tracker.component.pairwise and trial.parent is None
            else tracker.update(trial)
            for tracker in self.trackers
        ]

    def admit(self, trial: Trial, answers: Sequence[Cells], owner: int) -> None:
        joined = torch.zeros_like(trial.seed_ids, dtype=torch.bool)
        for number, valued in enumerate(answers):
            if valued.cells is None:  # a row joins once, however many trackers value it
                valued = valued.take(~joined[valued.rows])
                joined[valued.rows] = True
            self.pool.admit(number, valued, trial, owner)
        self.trim()

    def coverage(self) -> dict[str, dict[str, float | None]]:
        return {tracker.name: tracker.coverage() for tracker in self.trackers}

    def uncovered(self) -> Tensor | None:
        named = (tracker.uncovered() for tracker in self.trackers)
        return next((neurons for neurons in named if neurons is not None), None)

    def _parents(self, entries: Tensor) -> Trial | None:
        """None if the last few queries of a budget cannot pay for them."""
        distinct, places = entries.unique(return_inverse=True)
        if len(distinct) > self.target.queries_left:
            return None
        samples = self.pool.parents(distinct).as_samples(self.scheduler.setup.ball)
        readings = readings_for([t for t in self.trackers if t.component.pairwise])
        return samples.scored(self.target.run(samples.inputs, readings)).take(places)

    def trim(self) -> None:
        if self.pool.excess:
            keys = self.pool.evict(self.scheduler.worth(self.pool.queue()))
            for number, tracker in enumerate(self.trackers):
                if len(cells := keys[keys // CELLS == number] % CELLS):
                    tracker.evicted(cells)
