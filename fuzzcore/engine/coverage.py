"""Showing batches to the trackers, and queueing the rows that they choose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fuzzcore.contracts.batches import Cells, Samples, Trial, make_trial, seed_samples
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.queue import CELLS
from fuzzcore.engine.guards import GuardedScheduler, GuardedTracker
from fuzzcore.engine.mutation import parent_samples
from fuzzcore.engine.queue import InputQueue
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.executor import Executor
from fuzzcore.target.layers import Reading


def readings_for(trackers: Sequence[GuardedTracker]) -> list[Reading]:
    """Return the kinds of values that these trackers need from the model's layers."""
    return sorted({reading for tracker in trackers for reading in tracker.component.reads})


def seed_batches(seeds: Seeds, batch_size: int) -> Iterator[Samples]:
    """Yield the seeds themselves as samples."""
    for ids in torch.arange(len(seeds), device=seeds.compact.device).split(batch_size):
        yield seed_samples(seeds, ids)


def seed_trials(target: Executor, seeds: Seeds, readings: Sequence[Reading]) -> Iterator[Trial]:
    """Yield the seeds with the model's answers. None of them counts as a failure."""
    for samples in seed_batches(seeds, target.batch_size):
        inputs, ids = samples.inputs, samples.seed_ids
        trial = make_trial(samples, target.run(inputs, readings), target.run_against(inputs))
        no = torch.zeros_like(ids, dtype=torch.bool)
        yield replace(trial, failed=no, abstained=no, goals=torch.full_like(ids, -1))


def show_profile(target: Executor, trackers: Sequence[GuardedTracker], profile: Seeds) -> None:
    """Show the profile data to the trackers that learn the model's usual values from it."""
    if learners := [tracker for tracker in trackers if tracker.needs_profile]:
        for trial in seed_trials(target, profile, readings_for(learners)):
            for tracker in learners:
                tracker.profile(trial)


@dataclass(frozen=True)
class CoverageFeedback:
    """A campaign's trackers, and the queue that they fill."""

    setup: Setup
    target: Executor
    trackers: Sequence[GuardedTracker]
    scheduler: GuardedScheduler
    queue: InputQueue

    @property
    def pairwise(self) -> bool:
        """Whether any tracker needs each sample's parent."""
        return any(tracker.component.pairwise for tracker in self.trackers)

    def observe_seeds(self, trackers: Sequence[GuardedTracker]) -> None:
        """Show these trackers the seeds, so that only what goes beyond the seeds is a gain.

        A seed that a tracker puts in a cell joins the queue. Pairwise trackers are left out.
        """
        trackers = [tracker for tracker in trackers if not tracker.component.pairwise]
        if not trackers:
            return
        usable = self.queue.usable
        for trial in seed_trials(self.target, self.setup.seeds, readings_for(trackers)):
            for tracker in trackers:
                gaining = tracker.update(trial)
                # The seeds are in the queue already, but a cell may start from one.
                if gaining.cells is not None:
                    gaining = gaining.take(usable[trial.seed_ids[gaining.rows]])
                    self.queue.add(self.trackers.index(tracker), gaining, trial, None)
            self.trim()

    def update(self, trial: Trial, entries: Tensor) -> list[Cells]:
        """Add a batch to each tracker's coverage, and return each tracker's gains and rows.

        `entries` are the queue positions of the parents, which are run too for pairwise trackers.
        """
        trial = replace(trial, goals=self.queue.columns["goals"][entries])
        if self.pairwise:
            trial = replace(trial, parent=self._run_parents(entries))
        nothing = Cells(torch.zeros_like(trial.distances), entries[:0])
        return [
            nothing
            if tracker.component.pairwise and trial.parent is None
            else tracker.update(trial)
            for tracker in self.trackers
        ]

    def enqueue(self, trial: Trial, gaining: Sequence[Cells], owner: int) -> None:
        """Queue the rows that `update` returned, under this `Engine.owner`, and trim the queue."""
        has_joined = torch.zeros_like(trial.seed_ids, dtype=torch.bool)
        for number, cells in enumerate(gaining):
            if cells.cells is None:  # A row joins once, however many trackers value it.
                cells = cells.take(~has_joined[cells.rows])
                has_joined[cells.rows] = True
            self.queue.add(number, cells, trial, owner)
        self.trim()

    def trim(self) -> None:
        """Drop the entries of least worth from a full queue, and tell their trackers."""
        if self.queue.excess:
            keys = self.queue.evict(self.scheduler.worth(self.queue.view()))
            for number, tracker in enumerate(self.trackers):
                if len(cells := keys[keys // CELLS == number] % CELLS):
                    tracker.evicted(cells)

    def totals(self) -> dict[str, dict[str, float | None]]:
        """Return each tracker's coverage by its name, as JSON."""
        return {tracker.name: tracker.coverage() for tracker in self.trackers}

    def _run_parents(self, entries: Tensor) -> Trial | None:
        """Run the model on these queue entries. Return None if too few queries are left."""
        distinct, places = entries.unique(return_inverse=True)
        if len(distinct) > self.target.budget.left:
            return None
        samples = parent_samples(self.setup, self.queue.parents(distinct))
        readings = readings_for([t for t in self.trackers if t.component.pairwise])
        return make_trial(samples, self.target.run(samples.inputs, readings)).take(places)
