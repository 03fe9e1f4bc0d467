"""The findings that a person has judged to be no real failures."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from fuzzcore.corpus.schema.findings import FINDING_STRUCT, FindingRecord
from fuzzcore.corpus.schema.header import (
    Count,
)
from fuzzcore.corpus.storage.records import (
    Record,
    from_json,
)

#: A new example counts again if its distance is below this share of the dismissed example's.
_CLOSEST_SHARE = 0.5
#: The numbers and the directions in a description of steps.
_AMOUNTS = re.compile(r"[-+]?\d[\d./]*(e[-+]?\d+)?|\b(left|right|up|down)\b")


class Judgement(NamedTuple):
    """A person's verdict on one finding and transformation. It is stored as a list of two."""

    #: How often the finding was dismissed or restored. A merge keeps the greater count, so that
    #: restoring beats the dismissal in an older copy without any timestamps. Odd means dismissed.
    toggles: Count
    #: The distance of the closest example that was dismissed.
    distance: Annotated[float, Field(ge=0)]

    @property
    def is_dismissed(self) -> bool:
        return self.toggles % 2 == 1

    @property
    def sort_key(self) -> tuple[int, float]:
        """A key that is greater for the judgement that replaces the other in a merge."""
        return self.toggles, -self.distance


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

    #: By a finding's key, and then by `transformation_of` the example.
    judged: dict[str, dict[str, Judgement]] = field(default_factory=dict)

    def __contains__(self, finding: object) -> bool:
        # Most corpora have no dismissals, and the first test saves building the key.
        if (
            not self.judged
            or not isinstance(finding, (FindingRecord, FINDING_STRUCT))
            or finding.key not in self.judged
        ):
            return False
        judgement = self.judged[finding.key].get(transformation_of(finding))
        if judgement is None or not judgement.is_dismissed:
            return False
        return finding.distance >= _CLOSEST_SHARE * judgement.distance

    def adding(self, findings: Iterable[FindingRecord]) -> Self:
        """Return the dismissals with `findings` dismissed too."""
        judged = {key: dict(kinds) for key, kinds in self.judged.items()}
        for finding in findings:
            kinds, kind = judged.setdefault(finding.key, {}), transformation_of(finding)
            old = kinds.get(kind, Judgement(0, finding.distance))
            if old.is_dismissed:
                kinds[kind] = Judgement(old.toggles, min(old.distance, finding.distance))
            else:
                kinds[kind] = Judgement(old.toggles + 1, finding.distance)
        return type(self)(judged)

    def without(self, findings: Iterable[FindingRecord]) -> Self:
        """Return the dismissals with those of `findings` undone, for every transformation."""
        judged = dict(self.judged)
        for key in {finding.key for finding in findings} & judged.keys():
            judged[key] = {
                kind: old._replace(toggles=old.toggles + 1) if old.is_dismissed else old
                for kind, old in judged[key].items()
            }
        return type(self)(judged)

    @classmethod
    def union(cls, parts: Iterable[Self]) -> Self:
        """Return the latest judgement of each finding and transformation in any of `parts`."""
        judged: dict[str, dict[str, Judgement]] = defaultdict(dict)
        for key, kinds in (item for part in parts for item in part.judged.items()):
            for kind, new in kinds.items():
                judged[key][kind] = max(judged[key].get(kind, new), new, key=lambda j: j.sort_key)
        return cls(dict(judged))

    def includes(self, other: Self) -> bool:
        """Return whether every judgement of `other` is here too, or was overruled here."""
        return self.union([self, other]) == self

    def covers_mutator(self, finding: FindingRecord, mutator: str) -> bool:
        """Return whether any example that `mutator` made for this finding is dismissed."""
        return any(
            judgement.is_dismissed and kind.partition(" ")[0] == mutator
            for kind, judgement in self.judged.get(finding.key, {}).items()
        )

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
        judged = {key: dict(sorted(self.judged[key].items())) for key in sorted(self.judged)}
        return Record({"judged": judged})

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(from_json(dict[str, dict[str, Judgement]], record.meta["judged"]))
