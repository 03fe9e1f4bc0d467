"""Which records a corpus has, and the ones that never change after the first commit."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.records import Record
from fuzzcore.corpus.store import Snapshot, damaged
from fuzzcore.errors import InputError

FORMAT = 1

HEADER = "header"
SEED_TABLE = "seeds"
SEED_BLOCK = "seeds/"
CLASS_NAMES = "classes"
SUMMARY = "summary"
PROGRESS = "progress"
ORIGIN = "origin/"
COMPONENT = "component/"
QUEUE = "queue"
QUEUE_BLOCK = "queue/"
FINDING_TOTALS = "findings"
FINDING = "finding/"
EXAMPLE = "example/"

_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Header:
    """What the campaign is. It names no path, and no code to load."""

    id: str
    #: The settings that define the campaign, with every default filled in.
    settings: dict[str, Any]
    space: dict[str, Any]
    outputs: int
    #: Whether the seeds came with labels.
    labelled: bool
    #: For people: the names of the files, without their folders.
    model: str
    weights: str | None
    plugins: list[str]
    weights_digest: str
    definition_digest: str
    #: Under `against` and `surrogate`, each model's `name`, weights' `digest` and `options`.
    others: dict[str, list[dict[str, Any]]]
    #: What the start learnt about the model: see `Target.habits`.
    habits: dict[str, Any]
    #: The model's layers and outputs, if a component needed to know them.
    anatomy: dict[str, Any] | None
    #: The releases of fuzzcore and torch that started it.
    versions: dict[str, str]

    def record(self) -> Record:
        return Record({"format": FORMAT} | asdict(self))


def read_header(snapshot: Snapshot) -> Header:
    record = snapshot.find(HEADER)
    if record is None:
        raise damaged(snapshot.path, "it has no header, so it is empty or another program's")
    facts = dict(record.facts)
    if (version := facts.pop("format", None)) != FORMAT:
        raise InputError(
            f"the corpus {snapshot.path} has format {version}, and this fuzzcore reads {FORMAT}.",
            "Upgrade fuzzcore.",
        )
    return Header(**facts)


@dataclass(frozen=True)
class SeedTable:
    """What is known about each seed, by id."""

    #: The seed's row in SEEDS.
    rows: NDArray[np.int64]
    #: Classes or, in regression, a row of values each.
    labels: NDArray[Any]
    #: What the model returns for the seed.
    scores: NDArray[np.float32]
    #: False where the seed itself already fails, and is skipped.
    usable: NDArray[np.bool_]
    names: list[str] | None
    #: The classes that a targeted attack is to reach.
    targets: NDArray[np.int64] | None = None

    def name(self, seed: int) -> str:
        return self.names[seed] if self.names else str(self.rows[seed])


def seed_records(table: SeedTable, compact: NDArray[Any]) -> dict[str, Record]:
    per_block = max(1, _BLOCK_BYTES // compact[0].nbytes)
    arrays = {name: value for name, value in vars(table).items() if isinstance(value, np.ndarray)}
    records = {SEED_TABLE: Record({"names": table.names, "per_block": per_block}, arrays)}
    for block, start in enumerate(range(0, len(compact), per_block)):
        records[f"{SEED_BLOCK}{block}"] = Record(arrays={"x": compact[start : start + per_block]})
    return records


class StoredSeeds:
    """A corpus's seeds. Their inputs are read a block at a time, as they are needed."""

    def __init__(self, snapshot: Snapshot) -> None:
        record = snapshot.get(SEED_TABLE)
        self.table = SeedTable(names=record.facts["names"], **record.arrays)
        self._per_block: int = record.facts["per_block"]
        self._cached: tuple[int, NDArray[Any]] | None = None

    def one(self, snapshot: Snapshot, seed: int) -> NDArray[Any]:
        block, row = divmod(seed, self._per_block)
        if self._cached is None or self._cached[0] != block:
            self._cached = block, snapshot.get(f"{SEED_BLOCK}{block}").arrays["x"]
        return np.asarray(self._cached[1][row])

    def all(self, snapshot: Snapshot) -> NDArray[Any]:
        first = self.one(snapshot, 0)
        compact = np.empty((len(self.table.rows), *first.shape), first.dtype)
        for seed in range(len(compact)):
            compact[seed] = self.one(snapshot, seed)
        return compact
