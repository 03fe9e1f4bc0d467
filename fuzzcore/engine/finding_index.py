"""Grouping failures into findings, and keeping the best example of each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import SeedFlags
from fuzzcore.corpus.schema.dismissals import Dismissals
from fuzzcore.corpus.schema.findings import OUTCOMES, FindingRecord
from fuzzcore.corpus.schema.header import Region
from fuzzcore.corpus.schema.old_ids import OldIds
from fuzzcore.corpus.storage.records import Record
from fuzzcore.engine.budget import Usage
from fuzzcore.engine.evaluator import Candidates, Evidence, Results

_FREE = -1
#: The rank that every failure beats.
_WORST = np.inf, np.inf


class FindingIndex:
    """An index of the corpus's findings. An example stays in memory only until the next commit.

    A *group* is one seed, in the ball or under one mutator outside it, with one trigger or none. It
    has at most `per_seed` findings. Within a group, a finding's *key* stands for its oracle and its
    outcome. The example with the lower `FindingRecord.rank` is the better one.
    """

    def __init__(
        self, seeds: int, oracles: Sequence[str], mutators: Mapping[str, Region], per_seed: int
    ) -> None:
        self._seeds, self._oracles, self._per_seed = seeds, oracles, per_seed
        self._mutators, self._regions = list(mutators), list(mutators.values())
        self._ordinary_groups = (1 + len(mutators)) * seeds
        #: Set these before any finding is loaded.
        self.dismissals, self.old_ids = Dismissals(), OldIds()
        #: The findings by group, and then by key.
        self._groups: defaultdict[int, dict[int, FindingRecord]] = defaultdict(dict)
        #: `[groups]`: each group's row in the next three arrays. Most groups stay empty, and those
        #: all have row 0.
        self._rows, self._last_row = np.zeros(self._ordinary_groups, np.int32), 0
        #: `[rows, slots]`: the same keys as an array, so that a whole batch is checked at once.
        self._keys = np.full((1, 1), _FREE, np.int64)
        #: `[rows, slots, 2]`: the rank that a failure must beat to replace each example.
        self._to_beat = np.zeros((1, 1, 2), np.float32)
        #: `[rows, 2]`: the rank that a failure with a new key must beat. Its distance is finite
        #: once the group is full.
        self._to_enter = np.full((1, 2), np.inf, np.float32)
        #: The numbers of the groups with a trigger. They follow those of all other groups.
        self._trigger_groups: dict[tuple[int, str], int] = {}
        #: The seeds that have a finding with each trigger.
        self.seeds_by_trigger: defaultdict[str, set[int]] = defaultdict(set)
        #: `[mutators]`: the number of findings whose example each mutator made.
        self.by_mutator = np.zeros(len(mutators), np.int64)
        self.seed_flags = SeedFlags.empty(len(mutators), seeds)
        #: The changes since the last commit, by `FindingRecord.key`. A finding without an example
        #: was displaced, and is to be deleted.
        self.unsaved: dict[str, tuple[FindingRecord, NDArray[Any] | None]] = {}
        #: The stored records that have been given their extents since the last commit.
        self.completed: dict[str, Record] = {}
        #: The keys in `unsaved` that are new findings, and not only better examples.
        self.new_keys: set[str] = set()
        #: The campaign's time at the last new finding.
        self.last_new_seconds: float | None = None

    def __len__(self) -> int:
        return int(self.by_mutator.sum())

    def candidates(
        self, mutator: int, results: Results, extents: NDArray[np.float32] | None = None
    ) -> Candidates:
        """Return the failures of a batch that would add something, the best for each finding.

        A failure adds a finding or a better example, a class pair, or a seed that this mutator
        had not broken. `extents` is `[rows]`, or None if the mutator has no amount.
        """
        oracles, rows = results.significant.nonzero()
        if not len(rows):
            return Candidates(oracles, rows)
        seeds, ranks = results.seed_ids[rows], np.full((len(rows), 2), np.inf, np.float32)
        ranks[:, 1] = results.distances[rows]
        if extents is not None:
            ranks[:, 0] = extents[rows]
        keys = oracles * OUTCOMES + results.outcome[oracles, rows]
        ordinary = seeds + self._first_group(self._regions[mutator], mutator)
        groups, triggers = ordinary.copy(), results.triggers[oracles, rows]
        for place in triggers.nonzero()[0]:
            groups[place] = self._group(int(ordinary[place]), triggers[place])
        at = self._rows[groups]
        matches = self._keys[at] == keys[:, None]
        is_known = matches.any(1)
        to_beat = np.where(
            is_known[:, None], self._to_beat[at, matches.argmax(1)], self._to_enter[at]
        )
        is_lower = ranks < to_beat
        is_better = np.where(ranks[:, 0] == to_beat[:, 0], is_lower[:, 1], is_lower[:, 0])
        self._note_no_room(mutator, ordinary[~is_known & ~is_better])
        pairs = results.pairs[rows]
        is_new_pair = (pairs >= 0) & ~np.isin(pairs, self.seed_flags.pairs)
        (useful,) = (is_better | is_new_pair | ~self.seed_flags.broken[mutator, seeds]).nonzero()
        useful = useful[np.lexsort((ranks[useful, 1], ranks[useful, 0]))]
        _, best = np.unique(np.stack([groups, keys])[:, useful], axis=1, return_index=True)
        return Candidates(oracles, rows).take(useful[np.sort(best)])

    def keep(self, evidence: Iterable[Evidence], usage: Usage) -> int:
        """Add confirmed findings for the next commit to store, and return how many are new."""
        flags, new = self.seed_flags, 0
        for found, example in evidence:
            record = self.old_ids.applied_to(found)
            flags.broken[self._mutators.index(record.mutator), record.seed] = True
            flags.broken_at[record.seed] = flags.broken_at[record.seed] or usage.queries
            is_kept, old = self._insert(record)
            if not is_kept:
                continue
            is_reopened = old in self.dismissals and record not in self.dismissals
            if old is None or old.key != record.key or is_reopened:
                self.new_keys.add(record.key)
                self.last_new_seconds = usage.time
                new += 1
            if old is not None:
                self.unsaved[old.key] = old, None
            self.unsaved[record.key] = record, example
        return new

    def add_pairs(self, pairs: NDArray[np.int64]) -> None:
        self.seed_flags.pairs = np.union1d(self.seed_flags.pairs, pairs[pairs >= 0])

    def records(self) -> list[FindingRecord]:
        return [record for group in self._groups.values() for record in group.values()]

    def load(self, records: Iterable[FindingRecord]) -> None:
        """Index stored findings. None is dropped, even if its group then exceeds `per_seed`.

        That can happen after a dismissal is undone.
        """
        for record in records:
            self._insert(record, is_stored=True)

    def recount_dismissed(self, records: Iterable[FindingRecord]) -> None:
        """Take note that these findings, which are in the index, have been dismissed."""
        for record in records:
            self._update_arrays(self._group(self._ordinary_group(record), record.trigger))

    def changes(self) -> dict[str, Record | None]:
        """Return the records that the next commit writes, and None for those that it deletes."""
        changes: dict[str, Record | None] = {**self.completed}
        for record, example in self.unsaved.values():
            changes |= dict.fromkeys(record.keys) if example is None else record.records(example)
        return changes

    def mark_saved(self) -> None:
        self.unsaved.clear()
        self.completed.clear()
        self.new_keys.clear()

    def _first_group(self, region: Region, mutator: int) -> int:
        """Return the group of seed 0 without a trigger. In the ball, all mutators share it."""
        return 0 if region == "ball" else (1 + mutator) * self._seeds

    def _ordinary_group(self, record: FindingRecord) -> int:
        """Return the group that a finding would be in if it had no trigger."""
        return self._first_group(record.region, self._mutators.index(record.mutator)) + record.seed

    def _group(self, ordinary: int, trigger: str) -> int:
        """Return the number of the group that is like the group `ordinary`, with this trigger."""
        if not trigger:
            return ordinary
        following = self._ordinary_groups + len(self._trigger_groups)
        number = self._trigger_groups.setdefault((ordinary, trigger), following)
        if number == len(self._rows):
            self._rows = np.pad(self._rows, (0, 1 + len(self._trigger_groups)))
        return number

    def _note_no_room(self, mutator: int, groups: NDArray[np.int64]) -> None:
        """Record that a failure of this mutator was not kept, given its group without a trigger.

        A gate must know, in case all the findings that filled a group are dismissed later.
        """
        sizes = (self._keys[self._rows[groups]] != _FREE).sum(1)
        self.seed_flags.findings_when_full[mutator, groups % self._seeds] = sizes.clip(1)

    def _rank(self, record: FindingRecord) -> tuple[object, ...]:
        """Return a key that sorts the better example first: not dismissed, and then by rank."""
        return record in self.dismissals, *map(np.float32, record.rank)

    def _insert(
        self, record: FindingRecord, is_stored: bool = False
    ) -> tuple[bool, FindingRecord | None]:
        """Try to add a finding. Return whether it was added, and the finding that it replaced."""
        ordinary = self._ordinary_group(record)
        number = self._group(ordinary, record.trigger)
        key = self._oracles.index(record.oracle) * OUTCOMES + record.outcome
        group, old_key = self._groups[number], key
        needs_slot = not (key in group or is_stored or record in self.dismissals)
        if needs_slot and np.isfinite(self._to_enter[self._rows[number], 1]):
            # The group is full, so the record competes with its worst finding that is not
            # dismissed. Ties go by key, since a resume changes the order.
            old_key = max((r.rank, k) for k, r in group.items() if r not in self.dismissals)[1]
        old = group.get(old_key)
        wins = old is None or self._rank(record) < self._rank(old)
        if old and old_key != key:
            loser = old if wins else record
            self._note_no_room(self._mutators.index(loser.mutator), np.array([ordinary]))
        if not wins:
            return False, None
        if old:
            del group[old_key]
            self.by_mutator[self._mutators.index(old.mutator)] -= 1
        group[key] = record
        if record.trigger:
            self.seeds_by_trigger[record.trigger].add(record.seed)
        self.by_mutator[self._mutators.index(record.mutator)] += 1
        self._update_arrays(number)
        return True, old

    def _update_arrays(self, number: int) -> None:
        """Update group `number` in `_keys`, `_to_beat` and `_to_enter`."""
        group, counted, to_beat = self._groups[number], [], []
        for record in group.values():
            is_dismissed = record in self.dismissals
            if not is_dismissed:
                counted.append(record.rank)
            # Another kind of change, or a much closer example, reopens a dismissed finding even if
            # it ranks worse.
            to_beat.append(_WORST if is_dismissed and record.region != "ball" else record.rank)
        row = self._make_room(number, len(group))
        self._keys[row, : len(group)] = list(group)
        self._to_beat[row, : len(group)] = to_beat
        self._to_enter[row] = max(counted) if len(counted) >= self._per_seed else _WORST

    def _make_room(self, number: int, slots: int) -> int:
        """Return the row of group `number`, after growing the arrays if they lack it or `slots`."""
        if not self._rows[number]:
            self._last_row += 1
            self._rows[number] = self._last_row
        height, width = self._keys.shape
        more_rows = 0, height if self._last_row == height else 0
        more_slots = 0, width if slots > width else 0
        if any(more_rows + more_slots):
            self._keys = np.pad(self._keys, (more_rows, more_slots), constant_values=_FREE)
            self._to_beat = np.pad(self._to_beat, (more_rows, more_slots, (0, 0)))
            self._to_enter = np.pad(self._to_enter, (more_rows, (0, 0)), constant_values=np.inf)
        return int(self._rows[number])
