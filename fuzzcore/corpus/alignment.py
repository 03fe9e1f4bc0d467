"""Giving the campaigns of a merge one list of seeds. The first keeps its rows and its ids."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.changes.counting import without_rates
from fuzzcore.corpus.changes.seeds import ids_by_input, input_digest, joined
from fuzzcore.corpus.schema.dismissals import Dismissals
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.groups import filled, groups_at
from fuzzcore.corpus.schema.queue import CELLS, NONE, StoredQueue
from fuzzcore.corpus.schema.seeds import SeedTable, same_scores
from fuzzcore.corpus.state import SCHEDULER, CorpusState
from fuzzcore.errors import InputError

#: For each seed of one campaign, its id in another.
Places = NDArray[np.int64]
#: It separates a stream's own id from a digest of the seeds with which its campaign began.
STREAM_SEPARATOR = "@"


class SeedUnion:
    """The seeds of several campaigns, which are given by their names, each seed once."""

    def __init__(self, sources: Mapping[str, CorpusState]) -> None:
        """Raise InputError if two campaigns give one seed different labels."""
        (first_name, first), *others = sources.items()
        self.table, self.seeds = first.table, first.seeds
        self.places = {first_name: np.arange(len(first.table))}
        for name, part in others:
            self.places[name] = self._add(name, part)
        #: Whether every campaign has all the seeds, with the same ids.
        self.is_common = all(
            np.array_equal(places, np.arange(len(self.table))) for places in self.places.values()
        )
        self._origins = {name: self._origin(name, part) for name, part in sources.items()}
        streams = (stream for part in sources.values() for stream in part.counters_by_stream)
        has_renamed = any(STREAM_SEPARATOR in stream for stream in streams)
        self._renames_streams = has_renamed or len(set(self._origins.values())) > 1

    def have_same_origin(self, one: str, other: str) -> bool:
        """Return whether two campaigns began with the same seeds."""
        return self._origins[one] == self._origins[other]

    def aligned(self, name: str, part: CorpusState) -> CorpusState:
        """Return a campaign with these seeds. Its components' states are left as they are."""
        places, count = self.places[name], len(self.table)
        if not np.array_equal(np.sort(places[part.table.usable]), self.table.usable.nonzero()[0]):
            # A failure rate and a scheduler's state are about the seeds in use.
            states = part.states | {SCHEDULER: part.states[SCHEDULER].reset_copy()}
            part = replace(without_rates(part), states=states)
        if self._renames_streams:
            # Campaigns with one --rng begin with one id, but share no work unless they share seeds.
            suffix = STREAM_SEPARATOR + self._origins[name]
            streams = part.counters_by_stream.items()
            renamed = {n if STREAM_SEPARATOR in n else n + suffix: each for n, each in streams}
            part = replace(part, counters_by_stream=renamed)
        part = replace(part, table=self.table, seeds=self.seeds)
        if self.is_common:
            return part

        def moved(findings: list[FindingRecord]) -> list[FindingRecord]:
            return [replace(each, seed=int(places[each.seed])) for each in findings]

        components = part.header.components
        mutators = {
            mutator: replace(info, excluded=places[info.excluded].tolist())
            for mutator, info in components.mutators.items()
        }
        outdated = part.resume_state.outdated
        return replace(
            part,
            header=replace(part.header, components=replace(components, mutators=mutators)),
            resume_state=replace(
                part.resume_state,
                outdated=outdated
                and replace(outdated, verdicts=places[outdated.verdicts].tolist()),
            ),
            seed_flags=part.seed_flags.placed(places, count),
            findings=moved(part.findings),
            retired=moved(part.retired),
            uncounted=moved(part.uncounted),
            dismissals=_moved_dismissals(part.dismissals, places),
            proofs=part.proofs.placed(places, count),
            scores=part.scores.placed(places, count),
            queue=None if part.queue is None else _moved_queue(part.queue, places),
        )

    def _add(self, name: str, part: CorpusState) -> Places:
        """Take in a campaign's seeds, and return their ids here."""
        places = self._find(name, part)
        known, new = np.flatnonzero(places != NONE), np.flatnonzero(places == NONE)
        table, theirs, at = self.table, part.table, places[known]
        passing, drops, has_input = table.passing.copy(), table.drop_counts.copy(), table.has_input
        found = known[theirs.has_input[known] & ~has_input[at]]  # A salvage has lost these here.
        if len(found):
            self.seeds, has_input = self.seeds.copy(), has_input.copy()
            self.seeds[places[found]], has_input[places[found]] = part.seeds[found], True
        passing[at] |= theirs.passing[known]
        drops[at] = np.maximum(drops[at], theirs.drop_counts[known])
        groups = filled(table.groups, len(table), groups_at(theirs.groups, known), at.tolist())
        table = replace(table, lost=None if has_input.all() else ~has_input, groups=groups)
        self.table = table.in_use(passing, drops)
        if len(new):
            places[new] = len(table) + np.arange(len(new))
            self.table = joined(self.table, theirs.take(new))
            self.seeds = np.concatenate([self.seeds, part.seeds[new]])
        return places

    def _find(self, name: str, part: CorpusState) -> Places:
        """Return the id here of each of a campaign's seeds, or NONE for a seed that is new."""
        places = np.full(len(part.table), NONE)
        # A seed that a salvage has lost is known only by its place among the others.
        shared = min(len(part.table), len(self.table))
        both = np.flatnonzero(part.table.has_input[:shared] & self.table.has_input[:shared])
        if len(both) < shared and np.array_equal(part.seeds[both], self.seeds[both]):
            lost = np.setdiff1d(np.arange(shared), both)
            places[lost] = lost
        unmatched = ids_by_input(self.table, self.seeds)
        for seed in np.flatnonzero(part.table.has_input & (places == NONE)).tolist():
            twins = unmatched[input_digest(part.seeds[seed])]
            if twin := [n for n in twins if _have_same_label(self.table, n, part.table, seed)][:1]:
                places[seed] = twins.pop(twins.index(twin[0]))
            elif twins and not (part.table.dropped[seed] or self.table.dropped[twins].all()):
                raise InputError(
                    f"{name} cannot be merged: the labels of its seed {part.table.name(seed)} "
                    "differ from those that an earlier source gives the same input.",
                    "Drop the seed whose label is wrong, with `fuzzcore drop`.",
                )
        return places

    def _origin(self, name: str, part: CorpusState) -> str:
        """Return a digest of the seeds with which a campaign began."""
        digest = hashlib.sha256()
        for seed in self.places[name][: part.header.first_seeds]:
            digest.update(self.seeds[seed].tobytes())
        return digest.hexdigest()[:16]


def _have_same_label(one: SeedTable, seed: int, other: SeedTable, other_seed: int) -> bool:
    ours, theirs = one.labels[seed].reshape(1, -1), other.labels[other_seed].reshape(1, -1)
    # Labels may be the model's own answers, so in any task floats may differ by rounding.
    return bool((same_scores(ours, theirs) if ours.dtype == np.float32 else ours == theirs).all())


def _moved_dismissals(dismissals: Dismissals, places: Places) -> Dismissals:
    judged = {}
    for key, kinds in dismissals.judged.items():
        oracle, region, seed, rest = key.split("/", 3)
        judged[f"{oracle}/{region}/{places[int(seed)]}/{rest}"] = kinds
    return Dismissals(judged)


def _moved_queue(queue: StoredQueue, places: Places) -> StoredQueue:
    """Return the queue with its seeds' new ids.

    A cell's number may stand for a seed, so each entry gets a cell of its own, until its tracker is
    rebuilt.
    """
    columns: dict[str, Any] = queue.columns | {"seed_ids": places[queue.columns["seed_ids"]]}
    keys = columns["keys"] = columns["keys"].copy()
    for row in np.flatnonzero(keys != NONE).tolist():
        slot = columns["slots"][row]
        content = zlib.crc32(b"" if slot == NONE else queue.inputs[slot].tobytes())
        keys[row] += (int(columns["seed_ids"][row]) << 32 | content) % CELLS - keys[row] % CELLS
    return replace(queue, columns=columns, is_saved=False)
