"""The findings that a person has judged to be no real failures."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Self

from pydantic import Field, FiniteFloat

from fuzzcore.corpus.schema.findings import FINDING_STRUCT, FindingRecord
from fuzzcore.corpus.schema.header import (
    Count,
)
from fuzzcore.corpus.storage.records import (
    Record,
    from_json,
)

#: A new example counts again if its distance or its extent is below this share of the dismissed
#: example's.
_LEAST_SHARE = 0.5
#: A transformation's notes are this many numbers, of which the first is its amount.
_PARAMETERS = 3
#: The numbers and the directions in a description of steps.
_AMOUNTS = re.compile(r"[-+]?\d[\d./]*(e[-+]?\d+)?|\b(left|right|up|down)\b")


class Judgement(NamedTuple):
    """A person's verdict on one finding and transformation. It is stored as a list."""

    #: How often the finding was dismissed or restored. A merge keeps the greater count, so that
    #: restoring beats the dismissal in an older copy without any timestamps. Odd means dismissed.
    toggles: Count
    #: The distance of the closest example that was dismissed.
    distance: Annotated[float, Field(ge=0)]
    #: The extent and the notes of the mildest example that was dismissed. The notes give the extent
    #: later if the example is of format 1. Both are left out if there is no amount.
    extent: FiniteFloat | None = None
    notes: tuple[FiniteFloat, ...] = ()

    @classmethod
    def of(cls, finding: FindingRecord, toggles: int) -> Self:
        """Return a judgement of a finding's current example."""
        if finding.region == "ball" or len(finding.notes) != _PARAMETERS:
            return cls(toggles, finding.distance)
        return cls(toggles, finding.distance, finding.extent, tuple(finding.notes))

    @property
    def is_dismissed(self) -> bool:
        return self.toggles % 2 == 1

    def covers(self, finding: FindingRecord) -> bool:
        """Return whether this dismisses an example: one that is not much closer or much milder."""
        if not self.is_dismissed or finding.distance < _LEAST_SHARE * self.distance:
            return False
        judged, new = self.extent, finding.extent
        if judged is not None and new is not None:
            return not _is_much_milder(new, judged)
        if finding.distance >= self.distance or not (self.notes and finding.notes):
            return True
        # After a merge, only one side may have an extent. The other's differs from it by no more
        # than the amounts do, so the worst case is assumed until the mutator is loaded.
        gap = abs(finding.notes[0] - self.notes[0])
        if new is not None:
            return not _is_much_milder(new, new + gap)
        return judged is None or not _is_much_milder(judged - gap, judged)

    def joined(self, other: "Judgement") -> "Judgement":
        """Return the later of two judgements or, if neither is, one that covers both examples."""
        if self.toggles != other.toggles:
            return max(self, other, key=lambda each: each.toggles)
        if self.extent is None or other.extent is None:
            return min(self, other, key=lambda e: (e.distance, e.extent is None, e.notes))
        milder = min(self, other, key=lambda each: (each.extent, each.notes))
        return milder._replace(distance=min(self.distance, other.distance))


def _is_much_milder(extent: float, judged: float) -> bool:
    # A plugin's extents may be negative, and an example must still be covered by its own dismissal.
    return extent < min(judged, _LEAST_SHARE * judged)


def mutator_of(kind: str) -> str:
    """Return the mutator's name in a result of `transformation_of`, or "" for the ball."""
    return kind.partition(" ")[0]


def is_about(kind: str, finding: FindingRecord) -> bool:
    """Return whether a kind that is stored under a finding's `shared_key` is that finding's."""
    return finding.region == "ball" or mutator_of(kind) == finding.mutator


def transformation_of(finding: FindingRecord) -> str:
    """Return the kind of change that made an example, which is "" in the ball.

    A kind is the mutator's name and its steps without numbers or directions. The name alone is not
    enough, because the mutator `chain` combines different transformations.
    """
    if finding.region == "ball":
        return ""
    return " ".join([finding.mutator, *_AMOUNTS.sub("", finding.steps).split()])


@dataclass(frozen=True)
class Dismissals:
    """The examples that a person has judged to be no real failures.

    `finding in dismissals` tells whether a finding's current example is covered by a dismissal.
    """

    #: By a finding's `shared_key`, and then by `transformation_of` the example. The latter names
    #: the mutator, so a dismissal holds whichever id its finding has.
    judged: dict[str, dict[str, Judgement]] = field(default_factory=dict)

    def __contains__(self, finding: object) -> bool:
        # Most corpora have no dismissals, and the first test saves building the key.
        if (
            not self.judged
            or not isinstance(finding, (FindingRecord, FINDING_STRUCT))
            or finding.shared_key not in self.judged
        ):
            return False
        judgement = self.judged[finding.shared_key].get(transformation_of(finding))
        return judgement is not None and judgement.covers(finding)

    def adding(self, findings: Iterable[FindingRecord]) -> Self:
        """Return the dismissals with `findings` dismissed too."""
        judged = {key: dict(kinds) for key, kinds in self.judged.items()}
        for finding in findings:
            kinds, kind = judged.setdefault(finding.shared_key, {}), transformation_of(finding)
            old = kinds.get(kind, Judgement(0, finding.distance))
            toggles = old.toggles if old.is_dismissed else old.toggles + 1
            kinds[kind] = old.joined(Judgement.of(finding, toggles))
        return type(self)(judged)

    def without(self, findings: Iterable[FindingRecord]) -> Self:
        """Return the dismissals with those of `findings` undone, for every kind of example."""
        judged = {key: dict(kinds) for key, kinds in self.judged.items()}
        for finding in findings:
            kinds = judged.get(finding.shared_key, {})
            for kind, old in kinds.items():
                if old.is_dismissed and is_about(kind, finding):
                    kinds[kind] = old._replace(toggles=old.toggles + 1)
        return type(self)(judged)

    @classmethod
    def union(cls, parts: Iterable[Self]) -> Self:
        """Return the latest judgement of each finding and transformation in any of `parts`."""
        judged: dict[str, dict[str, Judgement]] = defaultdict(dict)
        for key, kinds in (item for part in parts for item in part.judged.items()):
            for kind, new in kinds.items():
                judged[key][kind] = judged[key].get(kind, new).joined(new)
        return cls(dict(judged))

    def includes(self, other: Self) -> bool:
        """Return whether every judgement of `other` is here too, or was overruled here."""
        return self.union([self, other]) == self

    def dismissed_seeds(self, findings: Iterable[FindingRecord]) -> dict[int, list[FindingRecord]]:
        """Return the seeds whose findings are all dismissed, each with those findings."""
        by_seed = defaultdict(list)
        for finding in findings if self.judged else ():  # every commit asks, so skip needless work
            by_seed[finding.seed].append(finding)
        return {seed: found for seed, found in by_seed.items() if self.count(found) == len(found)}

    def count(self, findings: Iterable[FindingRecord]) -> int:
        """Return how many of `findings` are dismissed."""
        return sum(finding in self for finding in findings) if self.judged else 0

    def record(self) -> Record:
        judged = {
            key: {kind: each if each.notes else each[:2] for kind, each in sorted(kinds.items())}
            for key, kinds in sorted(self.judged.items())
        }
        return Record({"judged": judged})

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(from_json(dict[str, dict[str, Judgement]], record.meta["judged"]))
