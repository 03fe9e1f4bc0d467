"""Where a campaign stands, besides its counts: what its next step depends on."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from numpy.typing import NDArray
from pydantic import Field

from fuzzcore.corpus.records import Record, expect
from fuzzcore.corpus.schema import Count, typed

LIMITS = ("samples", "queries", "time", "plateau")


@dataclass(frozen=True)
class Origin:
    """One stream of random numbers. It goes on only in its place, so copies never repeat it."""

    id: str
    #: A digest of the host, the path and the kind of device. Empty if it is to go on nowhere.
    place: str
    #: Seeds the order of the rounds.
    shuffle: Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class Inventory:
    """How many records there must be. A checksum cannot tell that a whole one is gone."""

    origins: Count = 0
    queues: Count = 0
    findings: Count = 0
    retired: Count = 0


@dataclass(frozen=True)
class Progress:
    origin: Origin
    #: Totals over the campaign's whole life. None is no limit.
    limits: dict[str, int | float | None]
    #: The campaign's seconds at its last new finding, and at that or new coverage.
    last_finding: float | None
    last_news: float
    #: The retired findings that a new model gets right.
    fixed: Count
    inventory: Inventory
    #: The generator's state under `rng`, and the mutators' recent yields under `pacing`.
    arrays: dict[str, Any] = field(default_factory=dict)

    def elsewhere(self) -> Self:
        """For a copy, which must start an origin of its own."""
        return replace(self, origin=replace(self.origin, place=""))

    def record(self) -> Record:
        facts = vars(self) | {"origin": vars(self.origin), "inventory": vars(self.inventory)}
        arrays: dict[str, NDArray[Any]] = facts.pop("arrays")
        return Record(facts, arrays)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        progress = typed(cls, record.facts | {"arrays": record.arrays})
        expect(progress.limits.keys() == set(LIMITS))
        return progress
