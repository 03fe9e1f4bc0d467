"""What `conditions` has measured: each seed's score at each level of each transformation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.header import SCORES, Header, digest
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.storage.records import (
    Record,
    Snapshot,
    by_key,
    expect,
    from_json,
    stored_as,
    stored_dataclass,
)


class Status(IntEnum):
    """What is known of one seed at one level."""

    OPEN = 0
    SCORED = 1
    #: The model raised, or returned NaN or infinity.
    INVALID = 2
    #: The transformation's `admits` has rejected the sample.
    REJECTED = 3


@stored_dataclass(frozen=True)
class Level:
    """One amount of one transformation."""

    #: The mutator's name.
    condition: str = stored_as("condition")
    #: It counts from 1 or -1, away from the neutral amount.
    number: int = stored_as("level")
    amount: float = stored_as("amount")
    #: The amount with its unit.
    text: str = stored_as("text")
    #: A digest of the transformation's code. It is "" for a built-in one.
    code: str = stored_as("code")


#: The level that stands for the unchanged seeds.
CLEAN = Level("", 0, 0.0, "", "")


@stored_dataclass(frozen=True)
class Metric:
    """The task's score."""

    name: str = stored_as("name")
    #: Whether a lower score is better.
    is_error: bool = stored_as("is_error")
    #: Whether the score of some seeds is the mean of their own scores.
    is_mean: bool = stored_as("is_mean")


def scored_seeds(table: SeedTable) -> NDArray[np.bool_]:
    """Return `[seeds]`: those that a score is about. Seeds that already fail are among them."""
    return table.has_input & ~table.dropped


def digest_of_seeds(table: SeedTable) -> str:
    """Return a digest of which seeds are scored, and of how they are grouped."""
    return digest(np.packbits(scored_seeds(table)).tolist(), list(table.groups.items()))


@dataclass
class LevelScores:
    """The seeds' results at one level."""

    #: `[seeds]`: a `Status`.
    statuses: NDArray[np.int8]
    #: `[seeds]`: each seed's part in the score, so that their mean is the score. NaN is none.
    values: NDArray[np.float32]
    #: Only for a score that is no mean. `[groupings, seeds]`: each one's part in its group's score.
    grouped: NDArray[np.float32] | None = None
    #: Only for a score that is no mean, whose parts depend on all seeds: their `digest_of_seeds`.
    basis: str = ""

    @classmethod
    def new(cls, seeds: int) -> Self:
        return cls(np.zeros(seeds, np.int8), np.full(seeds, np.nan, np.float32))

    @property
    def are_samples(self) -> NDArray[np.bool_]:
        """`[seeds]`: those that the model was given at this level."""
        return np.asarray((self.statuses == Status.SCORED) | (self.statuses == Status.INVALID))

    def merged_with(self, other: Self) -> Self:
        if self.basis or other.basis:
            return self if self.basis else other
        is_open = self.statuses == Status.OPEN
        return type(self)(
            np.where(is_open, other.statuses, self.statuses),
            np.where(is_open, other.values, self.values),
        )


@dataclass
class StoredScores:
    """The scores of a corpus that `conditions` made. Any other corpus has no levels."""

    metric: Metric = field(default=Metric("score", is_error=False, is_mean=True))
    #: As in `ProofSpec`, the digests of the model's code and of any drift in its answers.
    model_identity: tuple[str, str] = ("", "")
    levels: dict[Level, LevelScores] = field(default_factory=dict)

    def is_done(self, level: Level, table: SeedTable) -> bool:
        """Return whether a level has its score for the seeds as they are now."""
        scores = self.levels[level]
        if (scores.statuses[scored_seeds(table)] == Status.OPEN).any():
            return False
        return self.metric.is_mean or scores.basis == digest_of_seeds(table)

    def progress(self, header: Header, table: SeedTable) -> dict[str, int] | None:
        """Return how many `levels` there are, the clean one too, and the number of `levels_done`.

        Return None unless `conditions` made the corpus.
        """
        if not header.levels:
            return None
        # A salvage may have lost the levels, which only the transformations can list again.
        lost = {"", *header.components.mutators} - {level.condition for level in self.levels}
        return {
            "levels": len(self.levels) + sum(header.levels if name else 1 for name in lost),
            "levels_done": sum(self.is_done(level, table) for level in self.levels),
        }

    @property
    def work(self) -> int:
        """The number of results."""
        return sum(int(np.count_nonzero(each.statuses)) for each in self.levels.values())

    def reopened(self) -> Self:
        """Return the same levels without any result, as a new model needs them."""
        levels = {level: LevelScores.new(len(each.values)) for level, each in self.levels.items()}
        return replace(self, levels=levels)

    def placed(self, places: NDArray[np.int64], seeds: int) -> Self:
        """Return a copy for `seeds` seeds, in which seed `i` becomes `places[i]`."""
        levels = {level: LevelScores.new(seeds) for level in self.levels}
        for level, new in levels.items():
            old = self.levels[level]
            new.statuses[places], new.values[places] = old.statuses, old.values
            if old.grouped is not None and len(places) == seeds:
                new.grouped, new.basis = old.grouped[:, places.argsort()], old.basis
        return replace(self, levels=levels)

    @classmethod
    def union(cls, parts: Iterable[Self]) -> Self:
        """Merge scores for the same seeds.

        Nothing tells which code is the current one, so results are dropped where the parts differ
        in the code of the model or of a transformation.
        """
        filled: Sequence[Self] = [part for part in parts if part.levels]
        if not filled:
            return cls()
        levels: dict[Level, LevelScores] = {}
        versions: dict[str, list[Level]] = {}
        for part in filled:
            for name in dict.fromkeys(level.condition for level in part.levels):
                own = [level for level in part.levels if level.condition == name]
                first = versions.setdefault(name, own)
                for level in first if first == own else ():
                    levels[level] = levels.get(level, part.levels[level]).merged_with(
                        part.levels[level]
                    )
                if first != own:
                    versions[name] = []
        kept = {level: each for level, each in levels.items() if versions[level.condition]}
        merged = replace(filled[0], levels=kept)
        return merged if len({part.model_identity for part in filled}) == 1 else merged.reopened()

    def records(self, header: Header) -> dict[str, Record]:
        """Return the record by its key, or nothing unless `conditions` made the corpus."""
        if not header.levels:
            return {}
        scores = self.levels.values()
        meta = {
            "model": header.model_id,
            "identity": self.model_identity,
            "metric": by_key(self.metric),
            "levels": list(self.levels),
            "bases": [each.basis for each in scores],
        }
        arrays: dict[str, NDArray[Any]] = {
            "statuses": np.array([each.statuses for each in scores], np.int8),
            "values": np.array([each.values for each in scores], np.float32),
        }
        arrays |= {f"grouped/{n}": e.grouped for n, e in enumerate(scores) if e.grouped is not None}
        return {SCORES: Record(meta, arrays)}

    @classmethod
    def from_record(cls, record: Record, header: Header, table: SeedTable) -> Self:
        """Parse stored scores. If they are about an earlier model, every level is reopened."""
        meta, statuses, values = record.meta, record.arrays["statuses"], record.arrays["values"]
        levels = from_json(list[Level], meta["levels"])
        bases = from_json(list[str], meta["bases"])
        grouped = [record.arrays[f"grouped/{n}"] if each else None for n, each in enumerate(bases)]
        expect(all(each is None or each.shape[1:] == (len(table),) for each in grouped))
        expect(statuses.dtype == np.int8 and values.dtype == np.float32)
        expect(not levels or statuses.shape == values.shape == (len(levels), len(table)))
        expect(np.isin(statuses, list(Status)).all() and len(set(levels)) == len(levels))
        expect(
            all(each == CLEAN or each.condition in header.components.mutators for each in levels)
        )
        rows = map(LevelScores, statuses.copy(), values.copy(), grouped, bases)
        scores = cls(
            from_json(Metric, meta["metric"]),
            from_json(tuple[str, str], meta["identity"]),
            dict(zip(levels, rows, strict=True)),
        )
        return scores if meta["model"] == header.model_id else scores.reopened()

    @classmethod
    def read(cls, records: Snapshot, header: Header, table: SeedTable) -> Self:
        return records.read(SCORES, cls.from_record, header, table) if header.levels else cls()
