"""Copying what is whole of a damaged corpus or pack into a new corpus.

LMDB leaves records of earlier commits in its file. Those can stand in for lost ones, where
whatever was once true stays true: seeds, findings and counters. The queue and coverage cannot.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import (
    LIMITS,
    PAIR_BASE,
    Counters,
    RecordCounts,
    ResumeState,
    RngStream,
    SeedFlags,
)
from fuzzcore.corpus.schema.findings import Dismissals, FindingRecord, closest, entry_from
from fuzzcore.corpus.schema.header import (
    CLAIMS,
    CLASS_NAMES,
    COMPONENT,
    DISMISSALS,
    FINDING,
    HEADER,
    HISTORY,
    MARKS,
    ORIGIN,
    PROGRESS,
    RETIRED,
    SEED_TABLE,
    SPARE,
    SUMMARY,
    Header,
)
from fuzzcore.corpus.schema.history import History
from fuzzcore.corpus.schema.migrations import current
from fuzzcore.corpus.schema.proofs import Claims
from fuzzcore.corpus.schema.queue import StoredQueue, part_names
from fuzzcore.corpus.schema.seeds import SeedTable, StoredSeeds
from fuzzcore.corpus.state import CorpusState, State, class_names_from, component_keys
from fuzzcore.corpus.storage.access import data_of
from fuzzcore.corpus.storage.lock import create, require_empty
from fuzzcore.corpus.storage.pack import Pack
from fuzzcore.corpus.storage.records import CorruptRecord, Record, decode, parsing, verified
from fuzzcore.corpus.storage.recovery import Tree, read_metas, scan_pages
from fuzzcore.corpus.storage.snapshot import Snapshot
from fuzzcore.corpus.summary import Summary

T = TypeVar("T")
_Found = Iterable[tuple[bytes, Callable[[], bytes]]]
#: By key, a way to read the copies of a finding's example.
_Examples = dict[str, Callable[[], list[NDArray[Any]]]]


class _Whole:
    """As a source of records: for each key, the versions that pass their checksums."""

    def __init__(self, found: _Found) -> None:
        self.versions: dict[bytes, list[Callable[[], bytes]]] = defaultdict(list)
        seen = set()
        for key, read in found:
            with suppress(CorruptRecord):
                if (mark := (key, verified(key, read())[:4])) not in seen:
                    seen.add(mark)
                    self.versions[key].append(read)

    def get(self, key: bytes) -> bytes | None:
        return self.versions[key][0]() if key in self.versions else None

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        return iter(sorted(key for key in self.versions if key.startswith(prefix)))

    def verify(self) -> None:
        pass


class _Remains:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        latest = list(Pack(file).survivors() if path.is_file() else _last_commit(file))
        self._all = _Whole(latest if path.is_file() else [*latest, *scan_pages(file)])
        self._changes: dict[str, Record | bytes | None] = {}
        headers = [*self.each(HEADER, lambda r: r), *self.each(SPARE + HEADER, lambda r: r)]
        if not headers:
            raise CorruptRecord("both copies of its header are gone")
        with parsing(HEADER):
            header = max(headers, key=lambda r: (r.facts["format"], r.facts.get("revision", 0)))
        #: Of the last commit alone, and with earlier records in the place of its lost ones.
        self.latest = current(Snapshot(path, _Whole(latest), {HEADER: header}))
        self.any = current(Snapshot(path, self._all, {HEADER: header}))
        self._changes = dict(self.any.changes)

    def each(self, key: str, parse: Callable[[Record], T]) -> list[T]:
        """Every version that makes sense, that of the last commit first."""
        reads, parsed = self._all.versions.get(key.encode(), []), []
        for read in [partial(self.any.raw, key)] if key in self._changes else reads:
            with suppress(CorruptRecord), parsing(key):
                parsed.append(parse(decode(key.encode(), read())))
        return parsed

    def last(self, key: str, parse: Callable[[Record], T], otherwise: T) -> T:
        try:
            return self.latest.read(key, parse)
        except CorruptRecord:
            return otherwise


def _last_commit(file: BinaryIO) -> _Found:
    """Nothing, unless it is certain which that is, and which pages it uses."""
    with suppress(CorruptRecord):
        older, newer = sorted(read_metas(file))
        tree = Tree(file, newer)
        tree.read_free_list(older)
        return tree.survivors()
    return ()


def salvage(path: Path, new: Path) -> dict[str, Any]:
    """Returns what was kept and lost. Raises Flaw if too little is left."""
    require_empty(new)
    with data_of(path) as file:
        remains = _Remains(path, file)
        contents, examples = _contents(remains)
        create(new, contents.records(lambda entry: examples[entry.keys[0]]()[0]))
        known = [summary.findings for summary in remains.each(SUMMARY, Summary.from_record)]
    stale = [key for key, state in contents.states.items() if state.values is None]
    return {
        "path": str(new),
        "findings": len(contents.entries),
        "findings_lost": max(0, max(known) - len(contents.entries)) if known else None,
        "seeds_lost": int((~contents.table.whole).sum()),
        "queue_lost": contents.queue is None,
        "coverage_lost": [key.partition("/")[2] for key in stale if key.startswith("tracker/")],
    }


def _contents(remains: _Remains) -> tuple[CorpusState, _Examples]:
    header = remains.any.read(HEADER, Header.from_record)
    table, seeds = _seeds(remains, header)
    entries, examples = _entries(remains, header, table)
    dismissals = Dismissals.union(remains.each(DISMISSALS, Dismissals.from_record))
    per_seed = header.settings["findings_per_seed"]
    live = closest([entry for entry in entries if not entry.fate], per_seed, dismissals)
    mutators = len(header.components.mutators)
    origins = {}
    for key in remains.any.keys(ORIGIN):
        if found := remains.each(key, lambda r: Counters.from_record(r, mutators, header.model_id)):
            origins[key.removeprefix(ORIGIN)] = max(found, key=lambda tally: tally.extent)
    seconds = sum(tally.seconds for tally in origins.values())
    blank = ResumeState(
        RngStream("", "", 0), dict.fromkeys(LIMITS), None, seconds, 0, RecordCounts()
    )
    progress = remains.last(PROGRESS, ResumeState.from_record, blank)
    if progress.last_news > seconds:  # with its counters, a part of its time is lost
        progress = replace(progress, last_news=seconds, last_finding=None)
    contents = CorpusState(
        header=header,
        table=table,
        seeds=seeds,
        class_names=max(
            remains.each(CLASS_NAMES, class_names_from),
            key=lambda names: len(names or ()),
            default=None,
        ),
        progress=progress.elsewhere(),
        stopped="error",
        history=remains.last(HISTORY, History.from_record, History()),
        origins=origins,
        marks=_marks(remains, header, table, live, sum(t.queries for t in origins.values())),
        entries=live,
        retired=[entry for entry in entries if entry.fate],
        dismissals=dismissals,
        claims=Claims.union(
            remains.each(CLAIMS, lambda r: Claims.from_record(r, header, table))
        ).shown_by(live),
        states={
            key: remains.last(COMPONENT + key, State.from_record, State(None, {}))
            for key in component_keys(header)
        },
        queue=_queue(remains, header, table, seeds, progress),
    )
    if table.lost is not None:  # a scheduler's state counts on the number of seeds
        contents.states["scheduler"] = State(None, {})
    return contents, examples


def _seeds(remains: _Remains, header: Header) -> tuple[SeedTable, NDArray[Any]]:
    keys = SEED_TABLE, SPARE + SEED_TABLE
    copies = [s for key in keys for s in remains.each(key, lambda r: StoredSeeds(r, header))]
    if not copies:
        raise CorruptRecord("both copies of its table of seeds are gone")
    stored, blocks = copies[0], {}
    for number in stored.blocks:
        with suppress(CorruptRecord):
            blocks[number] = stored.block(remains.any, number)
    is_whole = np.isin(np.arange(len(stored.table)) // stored.per_block, list(blocks))
    usable = stored.table.usable & is_whole
    if not usable.any():
        raise CorruptRecord("all of its seeds are gone")
    present = np.concatenate(list(blocks.values()))
    seeds = np.zeros((len(is_whole), *present.shape[1:]), present.dtype)
    seeds[is_whole] = present
    lost = ~(is_whole & stored.table.whole)
    return replace(stored.table, usable=usable, lost=lost if lost.any() else None), seeds


def _entries(
    remains: _Remains, header: Header, table: SeedTable
) -> tuple[list[FindingRecord], _Examples]:
    """Of each finding, the closest version that has its own example."""
    entries, examples, is_whole = [], {}, table.whole

    def example_of(entry: FindingRecord) -> list[NDArray[Any]]:
        return remains.each(entry.keys[1], lambda record: entry.own_example(record, header))

    def versions(key: str) -> list[FindingRecord]:
        return remains.each(key, lambda record: entry_from(key, record.facts, header, table))

    for key in (*remains.any.keys(FINDING), *remains.any.keys(RETIRED + FINDING)):
        if whole := [
            entry for entry in versions(key) if is_whole[entry.seed] and example_of(entry)
        ]:
            entries.append(best := min(whole, key=lambda entry: entry.rank))
            examples[key] = partial(example_of, best)
    return entries, dict(examples)


def _marks(
    remains: _Remains, header: Header, table: SeedTable, entries: list[FindingRecord], queries: int
) -> SeedFlags:
    """A seed counts as broken only if a finding shows it, so that the search returns to it."""
    names = list(header.components.mutators)
    size = len(names), len(table)
    marks = remains.last(MARKS, lambda r: SeedFlags.from_record(r, *size), SeedFlags.empty(*size))
    marks.broken &= np.isin(np.arange(len(table)), [entry.seed for entry in entries])
    pairs = []
    for entry in entries:
        for mark in (marks.attempted, marks.tried, marks.broken):
            mark[names.index(entry.mutator), entry.seed] = True
        label, predicted = entry.label, entry.predicted
        if isinstance(label, int) and isinstance(predicted, int) and 0 <= predicted != label:
            pairs.append(label * PAIR_BASE + predicted)
    # Where the time of a break is lost, it counts as recent.
    marks.broken_at[marks.broken_at == 0] = queries
    marks.broken_at *= marks.broken.any(0)
    marks.attempted &= table.usable
    marks.tried &= table.usable
    marks.pairs = np.union1d(marks.pairs, np.array(pairs, np.int64))
    return marks


def _queue(
    remains: _Remains, header: Header, table: SeedTable, seeds: NDArray[Any], progress: ResumeState
) -> StoredQueue | None:
    names = part_names(remains.latest)
    with suppress(CorruptRecord):
        if names and len(names) == progress.inventory.queues:
            parts = [StoredQueue.read(remains.latest, name, header, seeds) for name in names]
            return StoredQueue.union(parts).of_seeds(table.usable)
    return None
