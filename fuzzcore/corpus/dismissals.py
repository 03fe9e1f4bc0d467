"""The examples that a person has judged unreal."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import Count, typed

#: An example at under this share of the judged distance has not been judged.
_CLOSEST_SHARE = 0.5
_AMOUNTS = re.compile(r"[-+]?\d[\d./]*(e[-+]?\d+)?|\b(left|right|up|down)\b")


class Judgement(NamedTuple):
    #: How often it was dismissed or restored. Odd means dismissed. A merge keeps the greater, so
    #: that an undoing outlasts an older copy's dismissal, whatever the clocks say.
    turns: Count
    #: Of the closest example that was judged.
    distance: Annotated[float, Field(ge=0)]

    @property
    def holds(self) -> bool:
        return self.turns % 2 == 1

    @property
    def order(self) -> tuple[int, float]:
        """Of two for the same finding and transformation, the greater includes the other."""
        return self.turns, -self.distance


def transformation_of(entry: Entry) -> str:
    """Empty in the ball. Else the mutator and, since a chain has many, its steps less amounts."""
    if entry.region == "ball":
        return ""
    return " ".join([entry.mutator, *_AMOUNTS.sub("", entry.steps).split()])


@dataclass(frozen=True)
class Dismissals:
    #: By a finding's key, and then by `transformation_of` the example.
    judged: dict[str, dict[str, Judgement]] = field(default_factory=dict)

    def __contains__(self, entry: object) -> bool:
        if not (
            self.judged and isinstance(entry, Entry) and (judged := self.judged.get(entry.key))
        ):
            return False
        own = judged.get(transformation_of(entry))
        return own is not None and own.holds and entry.distance >= _CLOSEST_SHARE * own.distance

    def adding(self, entries: Iterable[Entry]) -> Self:
        judged = {key: dict(each) for key, each in self.judged.items()}
        for entry in entries:
            own, kind = judged.setdefault(entry.key, {}), transformation_of(entry)
            if (old := own.get(kind)) and old.holds:
                own[kind] = Judgement(old.turns, min(old.distance, entry.distance))
            else:
                own[kind] = Judgement(old.turns + 1 if old else 1, entry.distance)
        return type(self)(judged)

    def without(self, entries: Iterable[Entry]) -> Self:
        judged = dict(self.judged)
        for key in {entry.key for entry in entries} & judged.keys():
            judged[key] = {
                kind: old._replace(turns=old.turns + 1) if old.holds else old
                for kind, old in judged[key].items()
            }
        return type(self)(judged)

    @classmethod
    def union(cls, parts: Iterable[Self]) -> Self:
        judged: dict[str, dict[str, Judgement]] = defaultdict(dict)
        for key, kinds in (item for part in parts for item in part.judged.items()):
            for kind, new in kinds.items():
                judged[key][kind] = max(judged[key].get(kind, new), new, key=lambda j: j.order)
        return cls(dict(judged))

    def includes(self, other: Self) -> bool:
        """Whether every dismissal and undoing of `other` is here too, or was overruled here."""
        return self.union([self, other]) == self

    def names_mutator(self, entry: Entry, mutator: str) -> bool:
        """Whether an example that this transformation made for the finding was dismissed."""
        judged = self.judged.get(entry.key, {})
        return any(own.holds and kind.partition(" ")[0] == mutator for kind, own in judged.items())

    def seeds(self, entries: Iterable[Entry]) -> dict[int, list[Entry]]:
        """The seeds whose findings are all dismissed, with those findings."""
        dismissed, others = defaultdict(list), set()
        for entry in entries if self.judged else ():
            if entry in self:
                dismissed[entry.seed].append(entry)
            else:
                others.add(entry.seed)
        return {seed: own for seed, own in dismissed.items() if seed not in others}

    def count(self, entries: Iterable[Entry]) -> int:
        return sum(entry in self for entry in entries) if self.judged else 0

    def record(self) -> Record:
        judged = {key: dict(sorted(self.judged[key].items())) for key in sorted(self.judged)}
        return Record({"judged": judged})

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(typed(dict[str, dict[str, Judgement]], record.facts["judged"]))
