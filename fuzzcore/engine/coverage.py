"""Showing batches to the trackers, and queueing the rows that they choose."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fuzzcore.contracts.batches import Cells, Samples, Trial, make_trial, seed_samples
from fuzzcore.contracts.coverage_goals import CoverageGoals
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.queue import CELLS
from fuzzcore.engine.guards import GuardedScheduler, GuardedTracker
from fuzzcore.engine.inactive_neurons import InactiveNeurons
from fuzzcore.engine.mutation import parent_samples
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.engine.queue import InputQueue
from fuzzcore.engine.silent_neurons import SilentNeurons
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.executor import Executor
from fuzzcore.target.layers import Reading
from fuzzcore.target.outputs import Answer
from fuzzcore.target.queries import OutOfQueries

#: While other trackers guide the search, those that read layers are shown one seed for this many
#: queries of the search.
_WORK_PER_SEED_SHOWN = 20
#: In such a search, a mutator that solves for coverage goals waits until this many seeds were due.
_SEEDS_BEFORE_SOLVING = 256
#: The first visit to a seed declares about this many queries.
_WORK_PER_FIRST_VISIT = 10
#: Beside a tracker that has goals, other gains count this much. Any noise switches on a few of a
#: large model's neurons, and must not draw the work away from findings.
_BESIDE_GOALS = 0.01


def readings_for(trackers: Sequence[GuardedTracker]) -> list[Reading]:
    """Return the kinds of values that these trackers need from the model's layers."""
    return sorted({reading for tracker in trackers for reading in tracker.component.reads})


def seed_batches(seeds: Seeds, batch_size: int, part: slice = slice(None)) -> Iterator[Samples]:
    """Yield the seeds themselves, or a part of them, as samples."""
    for ids in torch.arange(len(seeds), device=seeds.compact.device)[part].split(batch_size):
        yield seed_samples(seeds, ids)


def seed_trials(
    target: Executor, seeds: Seeds, readings: Sequence[Reading], part: slice = slice(None)
) -> Iterator[Trial]:
    """Run the seeds, and yield them with the model's answers."""
    for samples in seed_batches(seeds, target.batch_size, part):
        yield _seed_trial(target, samples, target.run(samples.inputs, readings))


def _seed_trial(target: Executor, seeds: Samples, answer: Answer) -> Trial:
    """Return seeds with this answer, and those of --against. None of them counts as a failure."""
    trial = make_trial(seeds, answer, target.run_against(seeds.inputs))
    no = torch.zeros_like(seeds.seed_ids, dtype=torch.bool)
    return replace(trial, failed=no, abstained=no, goals=torch.full_like(seeds.seed_ids, -1))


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
    #: The neurons that no seed switches on, if any component reads the layers.
    inactive: InactiveNeurons | None
    #: The mutators that solve for coverage goals, and whether the campaign has no others.
    solvers: Sequence[GuardedMutator]
    only_solves: bool
    #: The goals of the trackers, as far as the solvers have them.
    _goals: list[CoverageGoals] = field(default_factory=list, init=False)

    @property
    def is_led(self) -> bool:
        """Whether a tracker that follows each seed leads the search, so that others can wait."""
        leads = (each.component.per_seed and not each.component.reads for each in self.trackers)
        return any(leads) and not self.only_solves

    @property
    def readings(self) -> list[Reading]:
        """What a batch of samples needs from the model's layers."""
        readings = {*readings_for(self.trackers), *(n for each in self._goals for n in each.reads)}
        # The peaks are not free, and many models have no inactive neuron.
        needs_peaks = self.inactive and self.inactive.mask.any()
        return sorted({*readings, "peaks"} if needs_peaks else readings)

    def offer_goals(self) -> None:
        """Give the solvers the inactive neurons and the trackers' goals. They start afresh."""
        if self.solvers and self.inactive:
            trackers = (t for t in self.trackers if not (self.is_led and t.component.can_wait))
            goals = (tracker.coverage_goals() for tracker in trackers)
            self._goals[:] = filter(None, goals)
            silent = SilentNeurons(self.inactive, self.target)
            for solver in self.solvers:
                solver.take_coverage_goals([self.inactive, silent, *self._goals])

    def is_too_early_to_solve(self, work: float) -> bool:
        """Return whether the search is too short yet for the solvers to have a turn."""
        seeds = min(len(self.setup.seeds), _SEEDS_BEFORE_SOLVING)
        is_short = self.is_led and work < _WORK_PER_SEED_SHOWN * seeds
        return is_short or bool(self.inactive and self.inactive.seeds_read < seeds)

    def is_too_early_for_triggers(self, work: float) -> bool:
        """Return whether the search is at its first visits to the seeds, which must stay cheap."""
        seeds = len(self.setup.seeds)
        is_unread = self.inactive is not None and self.inactive.seeds_read < seeds
        return is_unread and work < _WORK_PER_FIRST_VISIT * min(seeds, _SEEDS_BEFORE_SOLVING)

    @property
    def pairwise(self) -> bool:
        """Whether any tracker needs each sample's parent."""
        return any(tracker.component.pairwise for tracker in self.trackers)

    @property
    def waiting(self) -> list[GuardedTracker]:
        """The trackers that have not seen all seeds yet. They count coverage, but guide nothing."""
        if self.queue.seed_flags.seeds_shown[0] == len(self.setup.seeds):
            return []
        return [t for t in self.trackers if t.component.reads and t.component.can_wait]

    def observe_seeds(self, trackers: Sequence[GuardedTracker], may_wait: bool = False) -> None:
        """Show these trackers the seeds, so that only what goes beyond the seeds is a gain.

        Trackers that read no layers get the scores that are known already, if those suffice. With
        `may_wait`, one of them that follows each seed guides the search alone at first, and
        `show_more_seeds` does the rest. Pairwise trackers are left out.
        """
        target, seeds = self.target, self.setup.seeds
        singles = [tracker for tracker in trackers if not tracker.component.pairwise]
        leading = [tracker for tracker in singles if not tracker.component.reads]
        scores_suffice = (
            self.setup.task_plugin.suits_every_component and target.layer_map.outputs != "softmax"
        )
        may_wait &= self.is_led
        may_wait &= all(each.component.can_wait for each in singles if each not in leading)
        if scores_suffice and leading and (may_wait or leading == singles):
            known = (
                _seed_trial(target, part, target.known_answer(seeds.scores[part.seed_ids]))
                for part in seed_batches(seeds, target.batch_size)
            )
            self._show(leading, known)
            if leading != singles:
                return
        elif singles:
            self._run_seeds(singles, slice(None))
        if set(self.waiting) <= set(trackers):
            self.queue.seed_flags.seeds_shown[0] = len(seeds)
        if self.solvers and not may_wait:
            self.read_seeds(len(seeds))

    def show_more_seeds(self, work: float) -> None:
        """Run the next seeds for those that wait for them, if the search's `work` pays for it."""
        start, count = self._next_seed(), len(self.setup.seeds)
        end = min(count, int(work / _WORK_PER_SEED_SHOWN))
        is_batch = end >= min(count, start + self.target.batch_size)
        if (self.waiting or self.solvers) and is_batch and end - start < self.target.budget.left:
            self.read_seeds(end)

    def read_seeds(self, count: int) -> None:
        """Run those of the first `count` seeds that a tracker or `inactive` still waits for."""
        start, shown = self._next_seed(), self.queue.seed_flags.seeds_shown
        if count - start > self.target.budget.left:
            raise OutOfQueries
        if start < count:
            waiting = self.waiting
            self._run_seeds(waiting, slice(start, count))
            if waiting:
                shown[0] = max(shown[0], count)

    def _next_seed(self) -> int:
        shown = self.queue.seed_flags.seeds_shown[0] if self.waiting else len(self.setup.seeds)
        return int(min(shown, self.inactive.seeds_read) if self.inactive else shown)

    def _run_seeds(self, trackers: Sequence[GuardedTracker], part: slice) -> None:
        """Run some seeds, and show them to these trackers, to `inactive` and to the solvers."""
        usable = self.queue.usable
        readings = sorted({*self.readings, *(self.inactive.reads if self.inactive else ())})
        for trial in seed_trials(self.target, self.setup.seeds, readings, part):
            self._show(trackers, [trial])
            if self.inactive:
                self.inactive.read_seeds(trial)
            for solver in self.solvers:
                solver.observe_trial(trial.take(usable[trial.seed_ids]))

    def update(self, trial: Trial, entries: Tensor) -> list[Cells]:
        """Add a batch to each tracker's coverage, and return each tracker's gains and rows.

        `entries` are the queue positions of the parents, which are run too for pairwise trackers.
        """
        trial = replace(trial, goals=self.queue.columns["goals"][entries])
        if self.pairwise:
            trial = replace(trial, parent=self._run_parents(entries))
        nothing = Cells(torch.zeros_like(trial.distances), entries[:0])
        gaining, waiting = [], self.waiting
        for tracker in self.trackers:
            lacks_parents = tracker.component.pairwise and trial.parent is None
            cells = nothing if lacks_parents else tracker.update(trial)
            # What a waiting tracker gains may be covered by a seed that it has not seen.
            gaining.append(nothing if tracker in waiting and cells.cells is None else cells)
        if any(cells.goals is not None for cells in gaining):
            return [
                cells
                if cells.goals is not None
                else replace(cells, gains=cells.gains * _BESIDE_GOALS)
                for cells in gaining
            ]
        return gaining

    def show_solvers(self, trial: Trial, mutator: GuardedMutator) -> None:
        """Show the solvers a mutator's batch, once the trackers and the findings have it."""
        if not (self.solvers and self.inactive and trial.region == "ball"):
            return
        if mutator in self.solvers and self.inactive.mask.any():
            SilentNeurons(self.inactive, self.target).test(trial)
        for solver in self.solvers:
            solver.observe_trial(trial)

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

    def _show(self, trackers: Sequence[GuardedTracker], trials: Iterable[Trial]) -> None:
        """Show trackers some seeds. A seed that a tracker puts in a cell joins the queue."""
        usable = self.queue.usable
        for trial in trials:
            for tracker in trackers:
                gaining = tracker.update(trial)
                # The seeds are in the queue already, but a cell may start from one.
                if gaining.cells is not None:
                    gaining = gaining.take(usable[trial.seed_ids[gaining.rows]])
                    self.queue.add(self.trackers.index(tracker), gaining, trial, None)
            self.trim()

    def _run_parents(self, entries: Tensor) -> Trial | None:
        """Run the model on these queue entries. Return None if too few queries are left."""
        distinct, places = entries.unique(return_inverse=True)
        if len(distinct) > self.target.budget.left:
            return None
        samples = parent_samples(self.setup, self.queue.parents(distinct))
        readings = readings_for([t for t in self.trackers if t.component.pairwise])
        return make_trial(samples, self.target.run(samples.inputs, readings)).take(places)
