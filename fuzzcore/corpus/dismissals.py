"""The findings that a person has judged unreal."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import Count, typed


@dataclass(frozen=True)
class Dismissals:
    #: By a finding's key: how often it was dismissed or restored. A merge keeps the greater, so
    #: an undoing outlasts an older copy's dismissal, whatever the clocks say.
    turns: Counter[str] = field(default_factory=Counter)

    def __contains__(self, entry: Entry) -> bool:
        return self.turns[entry.key] % 2 == 1

    def turned(self, entries: Iterable[Entry]) -> Self:
        return type(self)(self.turns + Counter({entry.key for entry in entries}))

    @classmethod
    def union(cls, parts: Iterable[Self]) -> Self:
        turns = Counter[str]()
        for part in parts:
            turns |= part.turns
        return cls(turns)

    def count(self, entries: Iterable[Entry]) -> tuple[int, int]:
        """Those that are dismissed, and the seeds that have no others."""
        seeds: dict[bool, list[int]] = {True: [], False: []}
        for entry in entries if self.turns else ():
            seeds[entry in self].append(entry.seed)
        return len(seeds[True]), len(set(seeds[True]).difference(seeds[False]))

    def record(self) -> Record:
        return Record({"turns": dict(sorted(self.turns.items()))})

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(Counter(typed(dict[str, Count], record.facts["turns"])))
