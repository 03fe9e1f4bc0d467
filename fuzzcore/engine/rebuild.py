"""Running stored inputs again: to rebuild coverage, to prune the queue, or on a new model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples, Trial
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.queue import CELLS, NONE
from fuzzcore.engine.coverage import readings_for, show_profile
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.finding_index import Candidates
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.inputs.seeds import expand

Examples = Callable[[FindingRecord], NDArray[Any]]


def samples_of(
    engine: Engine, entries: Sequence[FindingRecord], example_of: Examples
) -> Iterator[tuple[int, Samples, list[FindingRecord]]]:
    """Findings in batches of one mutator's, each with the answer that it should get."""
    setup, by_mutator = engine.setup, defaultdict(list)
    for entry in entries:
        by_mutator[entry.mutator].append(entry)
    for number, mutator in enumerate(engine.mutators):
        own, rows = by_mutator[mutator.name], engine.evaluator.target.step_rows
        for part in (own[start : start + rows] for start in range(0, len(own), rows)):
            columns: list[Any] = [np.stack([example_of(entry) for entry in part])]
            columns += ([getattr(e, name) for e in part] for name in ("seed", "distance", "notes"))
            compact, ids, distances, notes = (torch.tensor(c, device=setup.device) for c in columns)
            samples = Samples(
                *(expand(compact), ids, distances.float(), setup.seeds),
                region=mutator.component.region,
                mutant_rows=torch.arange(len(part), device=setup.device),
                notes=notes.float(),
                tight=True,
            )
            yield number, mutator.expected(samples), part


def _queued(engine: Engine, entries: Tensor) -> Iterator[tuple[int, Samples]]:
    """Entries of the queue in batches of one owner's. Their `mutant_rows` are their places."""
    pool, owners = engine.pool, engine.pool.columns["owners"][entries]
    for owner in owners.unique().tolist():
        for part in entries[owners == owner].split(engine.evaluator.target.step_rows):
            size = 0 if owner == NONE else engine.mutators[owner].component.note_size
            parents = pool.parents(part, size)
            samples = parents.as_samples(engine.setup.ball)
            samples = replace(samples, notes=parents.notes, mutant_rows=part)
            if owner != NONE:
                samples = engine.mutators[owner].expected(replace(samples, region="transform"))
            yield owner, samples


def _trials(engine: Engine, batch: Samples, trackers: Sequence[GuardedTracker]) -> Iterator[Trial]:
    """Each row's seed stands in for its parent, which is not stored."""
    readings, target = readings_for(trackers), engine.evaluator.target
    for _, trial, _ in engine.isolator.examine(batch, readings):
        if trial is not None:
            parent = None
            if any(tracker.component.pairwise for tracker in trackers):
                seeds = Samples(
                    trial.seeds, trial.seed_ids, 0 * trial.distances, engine.setup.seeds
                )
                parent = seeds.scored(target.run(seeds.inputs, readings))
            yield replace(trial, goals=torch.full_like(trial.seed_ids, NONE), parent=parent)


def rebuild(engine: Engine, stale: Sequence[GuardedTracker], example_of: Examples) -> None:
    """Show new trackers the seeds, the queue and the findings. They fill their cells anew."""
    if not stale:
        return
    pool, feedback, space = engine.pool, engine.feedback, engine.setup.space
    numbers = torch.tensor([feedback.trackers.index(t) for t in stale], device=engine.setup.device)
    # Taken out first, since the queue changes as they are shown.
    waiting = [
        (owner, replace(samples, _inputs=space.compact(samples.inputs)))
        for owner, samples in _queued(engine, (pool.columns["slots"] != NONE).nonzero()[:, 0])
    ]
    pool.keep(~torch.isin(pool.columns["keys"] // CELLS, numbers))
    show_profile(engine.evaluator.target, stale, engine.setup.seeds)
    feedback.observe_seeds(engine.setup.seeds, stale)

    def batches() -> Iterator[tuple[int, Samples]]:
        for owner, samples in waiting:
            yield owner, replace(samples, _inputs=expand(samples.inputs))
        for mutator, samples, _ in samples_of(engine, engine.findings.entries(), example_of):
            yield engine.owner(mutator), samples

    for owner, batch in batches():
        for trial in _trials(engine, batch, stale):
            for number, tracker in zip(numbers.tolist(), stale, strict=True):
                if (valued := tracker.update(trial)).cells is not None:
                    pool.admit(number, valued, trial, owner)
    feedback.trim()


def prune(engine: Engine, new_trackers: Callable[[], Sequence[GuardedTracker]]) -> None:
    """Drop the entries that cover nothing beyond the seeds and the rest. Cells stay."""
    pool = engine.pool
    # An entry was new when it came, so the newest go first. Then the survivors, the other way.
    for is_backwards in (True, False):
        trackers = new_trackers()
        stays = (pool.columns["keys"] != NONE) | (pool.columns["slots"] == NONE)
        loose = (~stays).nonzero()[:, 0]
        if not len(loose):
            return
        for entries in (stays.nonzero()[:, 0], loose.flip(0) if is_backwards else loose):
            for _, batch in _queued(engine, entries):
                for trial in _trials(engine, batch, trackers):
                    for valued in (tracker.update(trial) for tracker in trackers):
                        stays[trial.mutant_rows[valued.gains > 0]] = True
        pool.keep(stays)


def rejudge(
    engine: Engine,
    entries: Sequence[FindingRecord],
    example_of: Examples,
    earlier: Evaluator | None = None,
) -> list[FindingRecord]:
    """Keep those that fail on the engine's model, as they now fail. Returns the rest, retired.

    To count as fixed, a finding must also pass the `earlier` oracles.
    """
    usable, retired = engine.pool.usable.cpu().numpy(), list[FindingRecord]()
    engine.marks.start[0] = engine.spent().queries
    for mutator, batch, part in samples_of(engine, entries, example_of):
        fates: list[Any] = ["moot"] * len(part)
        for samples, trial, results in list(engine.isolator.examine(batch)):
            rows = samples.mutant_rows.cpu().numpy()
            results = replace(results, failed=results.failed & usable[results.seed_ids])
            leads = Candidates(*results.significant.nonzero())
            if trial is not None:
                leads = engine.confirmer.confirm(samples, results, leads)
            engine.keep(mutator, samples, results, leads)
            passes = ~(results.failed | results.abstained).any(0) & usable[results.seed_ids]
            if earlier and passes.any():
                before = earlier.examine(samples)[1]
                passes &= ~(before.failed | before.abstained).any(0)
            for row in rows[passes]:
                fates[row] = "fixed"
            for row in rows[leads.rows]:
                fates[row] = None
        retired += (replace(e, fate=fate) for e, fate in zip(part, fates, strict=True) if fate)
    engine.marks.attempted |= engine.marks.broken
    engine.marks.tried |= engine.marks.broken
    return retired
