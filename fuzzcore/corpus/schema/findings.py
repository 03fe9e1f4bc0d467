"""A finding as it is stored, and as it is handed to the user."""

import hashlib
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fuzzcore.corpus.schema.header import (
    EXAMPLE,
    EXCEPTION,
    FINDING,
    RETIRED,
    Count,
    Header,
    Region,
    typed,
)
from fuzzcore.corpus.schema.seeds import SeedTable, checked_inputs
from fuzzcore.corpus.storage.records import CorruptRecord, Record, expect
from fuzzcore.corpus.storage.snapshot import Snapshot

OUTCOMES = 2**31
#: The outcomes of a sample that no oracle failed, but that the model, or one of --against,
#: answered with NaN or infinity.
NONFINITE, NONFINITE_AGAINST = OUTCOMES - 1, OUTCOMES - 2
#: A class, or a row of values in which NaN and infinity are text.
_Answer = int | list[float | Literal["nan", "inf", "-inf"]]


@dataclass(frozen=True, slots=True)
class FindingRecord:
    """A finding without its example, which is a record of its own so that lists stay cheap."""

    oracle: str
    region: Region
    seed: int
    outcome: int
    symptom: str
    #: Each as `plain` gives it.
    label: _Answer
    predicted: _Answer
    against: list[_Answer]
    confidence: float | None
    distance: float
    mutator: str
    steps: str
    notes: list[float]
    #: Of its example, and the `Header.model_id` that it failed on. A salvage goes by them.
    checksum: int
    model: str
    #: Why it is retired: the present model gets it right, or neither that nor clearly wrong.
    fate: Literal["fixed", "moot"] | None = None
    #: Whether `minimize` has finished with this example.
    minimized: bool = False

    @property
    def key(self) -> str:
        return f"{self.oracle}/{self.region}/{self.seed}/{self.outcome}"

    @property
    def id(self) -> str:
        """For people. The letter keeps a spreadsheet from taking it for a number."""
        return "f" + hashlib.sha256(self.key.encode()).hexdigest()[:12]

    @property
    def keys(self) -> tuple[str, str]:
        """Of its two records."""
        start = RETIRED if self.fate else ""
        return start + FINDING + self.key, start + EXAMPLE + self.key

    @property
    def rank(self) -> tuple[object, ...]:
        """Of two with one key, the lower is kept."""
        return self.distance, not self.minimized, self.checksum, self.mutator

    def records(self, example: NDArray[Any] | None) -> dict[str, Record]:
        """Without an example, the stored one stays."""
        records = {self.keys[0]: Record({name: getattr(self, name) for name in self.__slots__})}
        return (
            records if example is None else records | {self.keys[1]: Record(arrays={"x": example})}
        )

    def example(self, records: Snapshot, header: Header) -> NDArray[Any]:
        return records.read(self.keys[1], lambda record: self.own_example(record, header))

    def own_example(self, record: Record, header: Header) -> NDArray[Any]:
        """For use within `parsing`."""
        expect(checksum_of(record.arrays["x"]) == self.checksum)
        return checked_inputs(record.arrays["x"], header)


def checksum_of(example: NDArray[Any]) -> int:
    return zlib.crc32(example.astype(example.dtype.newbyteorder("<"), copy=False).tobytes())


def entry_from(
    key: str, facts: Mapping[str, Any], header: Header, table: SeedTable
) -> FindingRecord:
    """For use within `parsing`."""
    entry, parts = typed(FindingRecord, facts), header.components
    expect(entry.keys[0] == key and parts.mutators[entry.mutator].region == entry.region)
    expect(entry.oracle in (*parts.oracles, EXCEPTION) and 0 <= entry.outcome < OUTCOMES)
    expect(0 <= entry.seed < len(table) and 0 <= entry.distance < np.inf)
    expect(entry.fate or (entry.model == header.model_id and table.usable[entry.seed]))
    return entry


def closest(
    entries: Iterable[FindingRecord], per_seed: int, dismissed: Container[FindingRecord] = ()
) -> list[FindingRecord]:
    """The best of each finding, and so many findings of each seed and region, in any order.

    A dismissed example yields to any other, and takes none of those slots.
    """
    kept: dict[str, FindingRecord] = {}
    used = Counter[object]()
    for entry in sorted(entries, key=lambda entry: (entry in dismissed, entry.rank, entry.key)):
        place, is_dismissed = (entry.seed, entry.region), entry in dismissed
        if entry.key not in kept and (is_dismissed or used[place] < per_seed):
            kept[entry.key] = entry
            used[place] += not is_dismissed
    return list(kept.values())


def read_entry(records: Snapshot, key: str, header: Header, table: SeedTable) -> FindingRecord:
    return records.read(key, lambda record: entry_from(key, record.facts, header, table))


def read_entries(
    records: Snapshot, header: Header, table: SeedTable, expected: int, retired: bool = False
) -> list[FindingRecord]:
    keys = records.keys(RETIRED * retired + FINDING)
    if len(keys) != expected:
        raise CorruptRecord(
            f"it has {len(keys):,} of its {expected:,} {'retired ' * retired}findings"
        )
    entries = (read_entry(records, key, header, table) for key in keys)
    return sorted(entries, key=lambda e: (e.seed, e.oracle, e.region, e.outcome))


def plain(answer: NDArray[Any]) -> Any:
    """Classes or values as JSON, which can hold NaN and infinity only as text."""
    if answer.dtype.kind == "f" and not np.isfinite(answer).all():
        answer = np.where(np.isfinite(answer), answer.astype(object), answer.astype(str))
    return answer.tolist()


def _answer(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    return float(stored[0]) if len(stored) == 1 else tuple(map(float, stored))


@dataclass(frozen=True, eq=False)
class Finding:
    """One distinct way in which a seed breaks, with the closest example found."""

    #: What `dismiss` takes. It stays the same when a closer example is found.
    id: str
    #: The failing input and its seed: float32, in the units that mutators see.
    input: NDArray[np.float32] = field(repr=False)
    seed: NDArray[np.float32] = field(repr=False)
    #: The seed's row in SEEDS.
    seed_index: int
    seed_name: str
    #: The right answer for this input, and the model's. Each is a class (-1 for NaN) or, in
    #: regression, a value, or a tuple of them where there are several outputs.
    label: Any
    predicted: Any
    #: The probability of `predicted`, if the model is a classifier with scores.
    confidence: float | None
    #: The answer of each model of --against.
    against: tuple[Any, ...]
    #: What the oracle tells findings apart by. For `label` and `adjacency` it is `predicted`.
    outcome: int
    #: That outcome in words.
    symptom: str
    distance: float
    mutator: str
    #: What was done to the seed, in words.
    steps: str
    oracle: str
    region: str
    dismissed: bool


def finding_from(
    entry: FindingRecord,
    example: NDArray[Any],
    seed: NDArray[Any],
    table: SeedTable,
    dismissed: bool,
) -> Finding:
    return Finding(
        id=entry.id,
        input=_expand(example),
        seed=_expand(seed),
        seed_index=int(table.rows[entry.seed]),
        seed_name=table.name(entry.seed),
        label=_answer(entry.label),
        predicted=_answer(entry.predicted),
        confidence=entry.confidence,
        against=tuple(map(_answer, entry.against)),
        outcome=entry.outcome,
        symptom=entry.symptom,
        distance=entry.distance,
        mutator=entry.mutator,
        steps=entry.steps,
        oracle=entry.oracle,
        region=entry.region,
        dismissed=dismissed,
    )


def _expand(compact: NDArray[Any]) -> NDArray[np.float32]:
    values = compact.astype(np.float32)
    return values / np.float32(255) if compact.dtype == np.uint8 else values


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


def transformation_of(entry: FindingRecord) -> str:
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
            self.judged
            and isinstance(entry, FindingRecord)
            and (judged := self.judged.get(entry.key))
        ):
            return False
        own = judged.get(transformation_of(entry))
        return own is not None and own.holds and entry.distance >= _CLOSEST_SHARE * own.distance

    def adding(self, entries: Iterable[FindingRecord]) -> Self:
        judged = {key: dict(each) for key, each in self.judged.items()}
        for entry in entries:
            own, kind = judged.setdefault(entry.key, {}), transformation_of(entry)
            if (old := own.get(kind)) and old.holds:
                own[kind] = Judgement(old.turns, min(old.distance, entry.distance))
            else:
                own[kind] = Judgement(old.turns + 1 if old else 1, entry.distance)
        return type(self)(judged)

    def without(self, entries: Iterable[FindingRecord]) -> Self:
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

    def names_mutator(self, entry: FindingRecord, mutator: str) -> bool:
        """Whether an example that this transformation made for the finding was dismissed."""
        judged = self.judged.get(entry.key, {})
        return any(own.holds and kind.partition(" ")[0] == mutator for kind, own in judged.items())

    def seeds(self, entries: Iterable[FindingRecord]) -> dict[int, list[FindingRecord]]:
        """The seeds whose findings are all dismissed, with those findings."""
        dismissed, others = defaultdict(list), set()
        for entry in entries if self.judged else ():
            if entry in self:
                dismissed[entry.seed].append(entry)
            else:
                others.add(entry.seed)
        return {seed: own for seed, own in dismissed.items() if seed not in others}

    def count(self, entries: Iterable[FindingRecord]) -> int:
        return sum(entry in self for entry in entries) if self.judged else 0

    def record(self) -> Record:
        judged = {key: dict(sorted(self.judged[key].items())) for key in sorted(self.judged)}
        return Record({"judged": judged})

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(typed(dict[str, dict[str, Judgement]], record.facts["judged"]))
