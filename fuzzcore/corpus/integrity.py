"""`fuzzcore check`: finding damage in a corpus or a pack, and salvaging what is undamaged.

LMDB leaves the records of earlier commits in its file. An earlier version can stand in for a lost
seed, finding or counter, because later work does not make those wrong. The queue and the
components' states must fit each other, so they come only from the last commit.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.changes.counting import recounted
from fuzzcore.corpus.history import History
from fuzzcore.corpus.schema.conditions import Status, StoredScores
from fuzzcore.corpus.schema.counters import (
    LIMITS,
    PAIR_BASE,
    Counters,
    RecordCounts,
    ResumeState,
    RngStream,
    SeedFlags,
)
from fuzzcore.corpus.schema.dismissals import Dismissals
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import (
    CLASS_NAMES,
    COMPONENT,
    COUNTERS,
    DISMISSALS,
    FINDING,
    HEADER,
    HISTORY,
    PROOFS,
    RESUME_STATE,
    RETIRED,
    SEED_FLAGS,
    SEED_TABLE,
    SPARE,
    SUMMARY,
    UNCOUNTED,
    Header,
)
from fuzzcore.corpus.schema.migrations import migrated
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.queue import StoredQueue, part_names
from fuzzcore.corpus.schema.ranking import best_findings
from fuzzcore.corpus.schema.seeds import SeedTable, StoredSeeds
from fuzzcore.corpus.state import (
    SCHEDULER,
    ComponentState,
    CorpusState,
    checksum_errors,
    class_names_from,
    component_keys,
    validate,
)
from fuzzcore.corpus.storage.access import (
    DamagedCorpus,
    create,
    open_data_file,
    require_empty,
    snapshot,
)
from fuzzcore.corpus.storage.locks import keeping_idle
from fuzzcore.corpus.storage.pack import Pack
from fuzzcore.corpus.storage.pages import Tree, read_metas, scan_pages
from fuzzcore.corpus.storage.records import (
    Changes,
    CorruptRecord,
    Record,
    RecoveredRecord,
    Snapshot,
    Source,
    decode,
    parsing,
    verified,
)
from fuzzcore.corpus.summary import Summary
from fuzzcore.util.result import Result


@dataclass(frozen=True)
class Check(Result):
    """The result of `check`. Each attribute is a key of the JSON output.

    Attributes:
        whole: Whether nothing is damaged.
        records: The number of records that could be listed.
        damage: A description of each piece of damage.
        salvaged: None if no new corpus was made. Otherwise its `path` and `findings`, and what was
            lost: `findings_lost`, `seeds_lost`, `queue_lost` and `coverage_lost`.
    """

    whole: bool
    records: int
    damage: list[str]
    salvaged: dict[str, Any] | None = None


def check(corpus: str | os.PathLike[str], salvage: str | os.PathLike[str] | None = None) -> Check:
    """Check every record of a corpus or a pack for damage. Nothing in it is changed.

    Args:
        corpus: The folder of a corpus, or the file of a pack.
        salvage: A new or empty folder. All that is undamaged is copied there, as a corpus that
            can be resumed.

    Returns:
        A result with `whole`, which is true if nothing is damaged, the number of `records`, a list
        that describes the `damage`, and what was `salvaged`. Damage raises no error.

    Raises:
        InputError: The path is no corpus or pack, or its format is too new. With `salvage`, also
            if that folder is not empty or the campaign is running.
        RunError: The new corpus cannot be written.
    """
    path, count, damage = Path(corpus).expanduser(), 0, list[str]()
    try:
        with snapshot(path) as records:
            count, errors = len(records.keys()), checksum_errors(records)
            damage = [str(error) for error in errors]
            if errors:
                # Raised through the snapshot, which knows whether a writer may have caused it.
                raise errors[0]
            validate(records)
    except DamagedCorpus as error:
        damage = damage or [error.damage]
    salvaged = None
    if salvage is not None:
        try:
            with keeping_idle(path):
                salvaged = salvage_into(path, Path(salvage).expanduser())
        except CorruptRecord as error:
            damage.append(f"nothing can be salvaged: {error}")
    return Check(not damage, count, damage, salvaged)


T = TypeVar("T")


def salvage_into(path: Path, new: Path) -> dict[str, Any]:
    """Create the corpus `new` from what is left at `path`, and return what was kept and lost.

    Raise CorruptRecord if too little is left.
    """
    require_empty(new)
    with open_data_file(path) as file:
        recovered = _RecoveredRecords(path, file)
        state = _state(recovered)
        create(new, state.records(lambda finding: _examples(recovered, state.header, finding)[0]))
        counts = [summary.findings for summary in recovered.versions(SUMMARY, Summary.from_record)]
    stale = [key for key, component in state.states.items() if component.values is None]
    return {
        "path": str(new),
        "findings": len(state.findings),
        "findings_lost": max(0, max(counts) - len(state.findings)) if counts else None,
        "seeds_lost": int((~state.table.has_input).sum()),
        "queue_lost": state.queue is None,
        "coverage_lost": [key.partition("/")[2] for key in stale if key.startswith("tracker/")],
    }


class _Undamaged(Source):
    """A `Source` of the records that pass their checksums. `get` gives the first version found."""

    def __init__(self, records: Iterable[RecoveredRecord]) -> None:
        #: By key and then by checksum, a function that reads that version of the record.
        self.readers: dict[bytes, dict[bytes, Callable[[], bytes]]] = defaultdict(dict)
        for key, read in records:
            with suppress(CorruptRecord):
                checksum = verified(key, read())[:4]
                self.readers[key].setdefault(checksum, read)

    def get(self, key: bytes) -> bytes | None:
        return next((read() for read in self.readers.get(key, {}).values()), None)

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        return (key for key in self.readers if key.startswith(prefix))

    def verify(self) -> None:
        """Do nothing, because records are expected to be missing."""


class _RecoveredRecords:
    """Every version of every record that can still be read from a damaged file."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        last = list(Pack(file).recover() if path.is_file() else _last_commit(file))
        self._all = _Undamaged(last if path.is_file() else [*last, *scan_pages(file)])
        self._migrated: Changes = {}
        headers = [r for key in (HEADER, SPARE + HEADER) for r in self.versions(key, lambda r: r)]
        if not headers:
            raise CorruptRecord("both copies of its header are gone")
        with parsing(HEADER):
            header = max(headers, key=lambda r: (r.meta["format"], r.meta.get("revision", 0)))
        #: The records of the last commit alone.
        self.last_commit = migrated(Snapshot(path, _Undamaged(last), {HEADER: header}))
        #: The last commit's records, with an earlier version in place of each one that is lost.
        self.any_commit = migrated(Snapshot(path, self._all, {HEADER: header}))
        self._migrated = self.any_commit.changes

    def versions(self, key: str, parse: Callable[..., T], *arguments: object) -> list[T]:
        """Return `parse(record, *arguments)` for each valid version, the last commit's first."""
        readers = list(self._all.readers.get(key.encode(), {}).values())
        if key in self._migrated:  # the other versions are in the old format
            readers = [partial(self.any_commit.raw, key)]
        parsed = []
        for read in readers:
            with suppress(CorruptRecord), parsing(key):
                parsed.append(parse(decode(key.encode(), read()), *arguments))
        return parsed

    def last(self, key: str, parse: Callable[[Record], T], default: T) -> T:
        """Return the record `key` as the last commit stored it, or `default` if it is lost."""
        try:
            return self.last_commit.read(key, parse)
        except CorruptRecord:
            return default


def _last_commit(file: BinaryIO) -> Iterable[RecoveredRecord]:
    """Return the last commit's readable records, or none if its meta pages or free list are bad."""
    with suppress(CorruptRecord):
        older, newer = sorted(read_metas(file))
        tree = Tree(file, newer)
        tree.read_free_list(older)
        return tree.recover()
    return ()


def _state(recovered: _RecoveredRecords) -> CorpusState:
    """Return a consistent campaign from the recovered records, marked as stopped by an error."""
    header = recovered.any_commit.read(HEADER, Header.from_record)
    table, seeds = _seeds(recovered, header)
    findings = _findings(recovered, header, table)
    dismissals = Dismissals.union(recovered.versions(DISMISSALS, Dismissals.from_record))
    per_seed = header.settings["findings_per_seed"]
    uncounted = [each for each in findings if each.uncounted]
    # An earlier commit may hold a finding as counted that a change has left out since.
    doubted = {(each.key, each.checksum) for each in uncounted if each.unconfirmed}
    current = [each for each in findings if not (each.retired_as or each.uncounted)]
    current = [each for each in current if (each.key, each.checksum) not in doubted]
    current = best_findings(current, per_seed, dismissals)
    versions = recovered.versions(PROOFS, StoredProofs.from_record, header, table)
    if header.edits:  # An earlier commit's proofs may be of other oracles or bounds.
        is_whole = PROOFS in recovered.last_commit
        versions = [each if is_whole else each.reopened() for each in versions[:1]]
    proofs = StoredProofs.union(versions)
    proofs.reopen_seeds_without([*current, *uncounted])
    streams = {}
    for key in recovered.any_commit.keys(COUNTERS):
        if found := recovered.versions(key, Counters.from_record, header):
            counters = max(found, key=lambda each: each.sort_key)
            streams[key.removeprefix(COUNTERS)] = counters.without_rates(bool(header.edits))
    seconds = sum(counters.seconds for counters in streams.values())
    blank = ResumeState(
        stream=RngStream("", "", 0),
        limits=dict.fromkeys(LIMITS),
        last_finding=None,
        last_progress=seconds,
        fixed=0,
        record_counts=RecordCounts(),
    )
    resume_state = recovered.last(RESUME_STATE, ResumeState.from_record, blank)
    if resume_state.last_progress > seconds:  # lost counters have lowered the total time
        resume_state = replace(resume_state, last_progress=seconds, last_finding=None)
    states = {
        key: recovered.last(COMPONENT + key, ComponentState.from_record, ComponentState(None, {}))
        for key in component_keys(header)
    }
    if table.lost is not None:  # a scheduler's state depends on which seeds are in use
        states[SCHEDULER] = ComponentState(None, {})
    if header.edits and resume_state is blank:  # Nothing says which seeds the states were made for.
        states = dict.fromkeys(states, ComponentState(None, {}))
    state = CorpusState(
        header=header,
        table=table,
        seeds=seeds,
        class_names=max(
            recovered.versions(CLASS_NAMES, class_names_from),
            key=lambda names: len(names or ()),
            default=None,
        ),
        resume_state=resume_state.for_copy(),
        stopped="error",
        history=recovered.last(HISTORY, History.from_record, History()),
        counters_by_stream=streams,
        seed_flags=_flags(
            recovered, header, table, current, sum(c.queries for c in streams.values())
        ),
        findings=current,
        retired=[finding for finding in findings if finding.retired_as],
        dismissals=dismissals,
        proofs=proofs,
        scores=_scores(recovered, header, table, current),
        states=states,
        queue=_queue(
            recovered.last_commit, header, table, seeds, resume_state.record_counts.queues
        ),
        uncounted=uncounted,
    )
    return recounted(state) if header.edits else state


def _scores(
    recovered: _RecoveredRecords, header: Header, table: SeedTable, findings: list[FindingRecord]
) -> StoredScores:
    """Return the last commit's scores. Where examples may be lost, the seeds are open again."""
    try:
        scores = StoredScores.read(recovered.last_commit, header, table)
        flags = recovered.last_commit.read(SEED_FLAGS, SeedFlags.from_record, header, len(table))
    except CorruptRecord:
        return StoredScores()
    names, is_lost = list(header.components.mutators), flags.broken.copy()
    for finding in findings:
        is_lost[names.index(finding.mutator), finding.seed] = False
    for level, each in scores.levels.items():
        if level.condition:
            each.statuses[is_lost[names.index(level.condition)]] = Status.OPEN
    return scores


def _seeds(recovered: _RecoveredRecords, header: Header) -> tuple[SeedTable, NDArray[Any]]:
    """Return the seed table and the seeds' inputs. The seeds of a damaged block are lost."""
    keys = SEED_TABLE, SPARE + SEED_TABLE
    copies = [copy for key in keys for copy in recovered.versions(key, StoredSeeds, header)]
    if not copies:
        raise CorruptRecord("both copies of its table of seeds are gone")
    stored, blocks = copies[0], {}
    for number in stored.blocks:
        with suppress(CorruptRecord):
            blocks[number] = stored.block(recovered.any_commit, number)
    is_read = np.isin(np.arange(len(stored.table)) // stored.per_block, list(blocks))
    usable = stored.table.usable & is_read
    if not usable.any():
        raise CorruptRecord("all of its seeds are gone")
    inputs = np.concatenate(list(blocks.values()))
    seeds = np.zeros((len(is_read), *inputs.shape[1:]), inputs.dtype)
    seeds[is_read] = inputs
    lost = ~(is_read & stored.table.has_input)
    return replace(stored.table, usable=usable, lost=lost if lost.any() else None), seeds


def _examples(
    recovered: _RecoveredRecords, header: Header, finding: FindingRecord
) -> list[NDArray[Any]]:
    """Return every readable copy of the example of this version of a finding. There may be none."""
    return recovered.versions(finding.keys[1], finding.example_from, header)


def _findings(
    recovered: _RecoveredRecords, header: Header, table: SeedTable
) -> list[FindingRecord]:
    """Return the best version of each finding that still has its example and its seed."""
    findings, has_seed, records = [], table.has_input, recovered.any_commit
    for key in (key for kind in ("", RETIRED, UNCOUNTED) for key in records.keys(kind + FINDING)):
        versions = recovered.versions(key, FindingRecord.from_record, key, header, table)
        versions = [each for each in versions if each.has_sound_masks(header)]
        complete = [e for e in versions if has_seed[e.seed] and _examples(recovered, header, e)]
        if complete and header.edits:  # Earlier versions may have been measured in other bounds.
            findings.append(complete[0])
        elif complete:
            findings.append(min(complete, key=lambda finding: finding.sort_key))
    return findings


def _flags(
    recovered: _RecoveredRecords,
    header: Header,
    table: SeedTable,
    findings: list[FindingRecord],
    queries: int,
) -> SeedFlags:
    """Return seed flags that agree with the findings that were saved.

    A seed counts as broken only if it still has a finding, so that the search returns to the
    others. `queries` is the campaign's total, which stands in for a lost `broken_at`.
    """
    names = list(header.components.mutators)
    empty = SeedFlags.empty(len(names), len(table))
    flags = recovered.last(
        SEED_FLAGS, lambda r: SeedFlags.from_record(r, header, len(table)), empty
    )
    flags.broken &= np.isin(np.arange(len(table)), [finding.seed for finding in findings])
    pairs = []
    for finding in findings:
        for flag in (flags.attempted, flags.tried, flags.broken):
            flag[names.index(finding.mutator), finding.seed] = True
        if header.task.has_classes and finding.predicted not in (-1, finding.label):
            pairs.append(finding.label * PAIR_BASE + finding.predicted)
    # Where the time of a break is lost, the break counts as recent.
    flags.broken_at[flags.broken_at == 0] = queries
    flags.broken_at[~flags.broken.any(0)] = 0
    flags.attempted &= table.usable
    flags.tried &= table.usable
    flags.pairs = np.union1d(flags.pairs, np.array(pairs, np.int64))
    return flags


def _queue(
    records: Snapshot, header: Header, table: SeedTable, seeds: NDArray[Any], expected_parts: int
) -> StoredQueue | None:
    """Return the queue's entries for the usable seeds, or None if any part of it is lost."""
    names = part_names(records)
    with suppress(CorruptRecord):
        if names and len(names) == expected_parts:
            parts = [StoredQueue.read(records, name, header, seeds) for name in names]
            return StoredQueue.union(parts).of_seeds(table.usable)
    return None
