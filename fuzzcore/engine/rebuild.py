"""Running stored inputs again: to rebuild coverage, to prune the queue, or on a new model."""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples, Trial, make_trial, seed_samples, with_answers
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Region
from fuzzcore.corpus.schema.queue import CELLS, NONE
from fuzzcore.engine.coverage import readings_for, show_profile
from fuzzcore.engine.evaluator import Candidates, Evaluator
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.engine.mutation import parent_samples
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.inputs.seeds import Seeds, expand

#: Reads a finding's example, in its stored form.
ExampleReader = Callable[[FindingRecord], NDArray[Any]]


def stored_samples(
    seeds: Seeds,
    records: Sequence[FindingRecord],
    examples: Sequence[NDArray[Any]],
    mutator: GuardedMutator | None,
) -> Samples:
    """Return the examples of some findings as samples. The findings must share one region.

    If the `mutator` that made them all is given, the samples have the findings' notes and the
    answers that the mutator expects.
    """
    device = seeds.compact.device
    notes = [record.notes if mutator else [] for record in records]
    samples = Samples(
        expand(torch.tensor(np.stack(examples), device=device)),
        torch.tensor([record.seed for record in records], device=device),
        torch.tensor([record.distance for record in records], dtype=torch.float32, device=device),
        seeds,
        region=records[0].region,
        tight=True,
        mutant_rows=torch.arange(len(records), device=device),
        notes=torch.tensor(notes, dtype=torch.float32, device=device),
    )
    return mutator.expected(samples) if mutator else samples


def rebuild_coverage(
    engine: Engine,
    trackers: Sequence[GuardedTracker],
    example_of: ExampleReader,
    most_rows: float = math.inf,
) -> None:
    """Rebuild the coverage of fresh trackers, by running the seeds, the queue and the findings.

    The queue entries in these trackers' cells are dropped, and the cells are filled again. Besides
    the seeds, at most `most_rows` inputs are run: the newest entries, and the closest findings.
    """
    if not trackers:
        return
    queue, coverage, space = engine.queue, engine.coverage, engine.setup.space
    numbers = [coverage.trackers.index(tracker) for tracker in trackers]
    # The queue's mutants are copied out first, since the queue changes as they are shown.
    mutants, findings = (queue.columns["slots"] != NONE).nonzero()[:, 0], engine.findings.records()
    rows_per_input = 2 if coverage.pairwise else 1
    if (share := most_rows / rows_per_input / max(1, len(mutants) + len(findings))) < 1:
        mutants = mutants[math.ceil((1 - share) * len(mutants)) :]
        findings.sort(key=lambda each: each.distance_key)
        findings = findings[: int(share * len(findings))]
    queued = [
        (owner, replace(samples, _inputs=space.compact(samples.inputs)))
        for owner, samples in _queued_batches(engine, mutants)
    ]
    tracker_of_entry = queue.columns["keys"] // CELLS
    queue.keep(~torch.isin(tracker_of_entry, tracker_of_entry.new_tensor(numbers)))
    show_profile(engine.target, trackers, engine.setup.seeds)
    if share < 1 and any(each.component.reads and each.component.can_wait for each in trackers):
        engine.seed_flags.seeds_shown[0] = 0  # Queries are short, so the seeds can come later.
    coverage.observe_seeds(trackers, may_wait=share < 1)

    def show(trial: Trial, owner: int) -> None:
        for number, tracker in zip(numbers, trackers, strict=True):
            gaining = tracker.update(trial)
            if gaining.cells is not None:
                queue.add(number, gaining, trial, owner)

    for owner, samples in queued:
        for trial in _trials(engine, replace(samples, _inputs=expand(samples.inputs)), trackers):
            # A new model may fail an entry that is no finding yet, so its goal must stay open.
            show(replace(trial, failed=torch.zeros_like(trial.failed)), owner)
    for mutator, samples, _ in _finding_batches(engine, findings, example_of):
        for trial in _trials(engine, samples, trackers):
            show(trial, engine.owner(mutator))
    coverage.trim()


def prune_queue(engine: Engine, new_trackers: Callable[[], Sequence[GuardedTracker]]) -> None:
    """Drop the mutants that add no coverage to the other entries. Entries in cells always stay.

    `new_trackers` makes fresh trackers, and is called once for each of the two passes.
    """
    queue = engine.queue
    # Each entry was queued because it added to the older ones, so a pass from the oldest would keep
    # them all. The first pass therefore goes from the newest to the oldest.
    for is_newest_first in (True, False):
        trackers = new_trackers()
        stays = (queue.columns["keys"] != NONE) | (queue.columns["slots"] == NONE)
        optional = (~stays).nonzero()[:, 0]
        if not len(optional):
            return
        for entries in (stays.nonzero()[:, 0], optional.flip(0) if is_newest_first else optional):
            for _, batch in _queued_batches(engine, entries):
                for trial in _trials(engine, batch, trackers):
                    for tracker in trackers:
                        stays[trial.mutant_rows[tracker.update(trial).gains > 0]] = True
        queue.keep(stays)


def rejudge(
    engine: Engine,
    records: Sequence[FindingRecord],
    example_of: ExampleReader,
    removed: Container[str],
    answered: Callable[[Samples, Sequence[FindingRecord]], Samples],
    earlier: Evaluator | None = None,
    old_labels: Tensor | None = None,
) -> list[FindingRecord]:
    """Judge an old model's findings again, and add those that still fail to the engine's index.

    `answered` gives the right answers to the examples of the mutators that are `removed`.

    Returns:
        The other findings, each retired as "fixed" or, if that is not certain, as "moot". To count
        as fixed, a finding must also pass `earlier`, which judges by the old model's limits. It
        must pass with the seeds' `old_labels` too, which may test what the new ones leave out.
    """
    usable, retired = engine.queue.usable.cpu().numpy(), []
    flags = engine.seed_flags
    flags.start[0] = engine.usage().queries
    for mutator, batch, old in _finding_batches(engine, records, example_of):
        is_removed = old[0].mutator in removed
        batch = answered(batch, old) if is_removed else batch
        is_fixed, is_kept = np.zeros((2, len(old)), np.bool_)
        with engine.target.on_reference():
            parts = engine.evaluator.evaluate(batch, engine.coverage.readings, alone=True)
        for part in map(engine.with_triggers, parts):
            rows, is_usable = part.samples.mutant_rows.cpu().numpy(), usable[part.results.seed_ids]
            candidates = Candidates(*(part.results.significant & is_usable).nonzero())
            confirmed = engine.evaluator.confirm(part, candidates)
            stored = [old[row] for row in rows[confirmed.rows]] if is_removed else ()
            engine.keep(mutator, part, confirmed, stored)
            is_kept[rows[confirmed.rows]] = True
            passes = part.results.passed & is_usable
            if earlier and passes.any():
                passes &= earlier.judge(part.samples).results.passed
            if old_labels is not None and part.trial is not None:
                trial, labels = part.trial, old_labels[part.samples.seed_ids]
                is_same = (labels == engine.setup.seeds.labels[trial.seed_ids]).view(len(rows), -1)
                before: Any = with_answers(trial, labels, trial.seed_scores)
                before = before if is_removed else engine.mutators[mutator].expected(before)
                holds = ~engine.setup.task_plugin.judge(before).failed & (not is_removed)
                passes &= (is_same.all(1) | holds).cpu().numpy()
            is_fixed[rows] = passes
        for row in np.flatnonzero(~is_kept):
            retired.append(replace(old[row], retired_as="fixed" if is_fixed[row] else "moot"))
    flags.attempted |= flags.broken
    flags.tried |= flags.broken
    return retired


def _finding_batches(
    engine: Engine, records: Sequence[FindingRecord], example_of: ExampleReader
) -> Iterator[tuple[int, Samples, list[FindingRecord]]]:
    """Yield findings in batches of one mutator and one region, each with that mutator's number."""
    rows = engine.target.step_rows
    for (number, mutator), region in itertools.product(
        enumerate(engine.mutators), get_args(Region)
    ):
        its_records = [r for r in records if (r.mutator, r.region) == (mutator.name, region)]
        for start in range(0, len(its_records), rows):
            part = its_records[start : start + rows]
            examples = list(map(example_of, part))
            yield number, stored_samples(engine.setup.seeds, part, examples, mutator), part


def _queued_batches(engine: Engine, entries: Tensor) -> Iterator[tuple[int, Samples]]:
    """Yield `(owner, samples)` batches of these entries. `mutant_rows` are queue positions."""
    queue, owners = engine.queue, engine.queue.columns["owners"][entries]
    for owner in owners.unique().tolist():
        for part in entries[owners == owner].split(engine.target.step_rows):
            note_size = 0 if owner == NONE else engine.mutators[owner].component.note_size
            parents = queue.parents(part, note_size)
            samples = parent_samples(engine.setup, parents)
            samples = replace(samples, notes=parents.notes, mutant_rows=part)
            if owner != NONE:
                samples = engine.mutators[owner].expected(replace(samples, region="transform"))
            yield owner, samples


def _trials(engine: Engine, batch: Samples, trackers: Sequence[GuardedTracker]) -> Iterator[Trial]:
    """Run a batch, and yield its trials for these trackers. Rows that crash are left out.

    Parents are not stored, so a pairwise tracker gets each row's seed as its parent.
    """
    readings = readings_for(trackers)
    for _, trial, _ in engine.evaluator.evaluate(batch, readings):
        if trial is not None:
            parent = None
            if any(tracker.component.pairwise for tracker in trackers):
                seeds = seed_samples(engine.setup.seeds, trial.seed_ids)
                parent = make_trial(seeds, engine.target.run(seeds.inputs, readings))
            yield replace(trial, goals=torch.full_like(trial.seed_ids, NONE), parent=parent)
