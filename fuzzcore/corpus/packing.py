"""Packing a corpus and unpacking it. A pack is never overwritten if that would lose work."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fuzzcore.corpus.agreement import difference_between, have_same_model
from fuzzcore.corpus.alignment import STREAM_SEPARATOR
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.conditions import StoredScores
from fuzzcore.corpus.schema.counters import ResumeState
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import (
    CLASS_NAMES,
    COUNTERS,
    DISMISSALS,
    EXAMPLE,
    FINDING,
    HEADER,
    PROOFS,
    RESUME_STATE,
    RETIRED,
    SCORES,
    SEED_TABLE,
    SUMMARY,
    UNCOUNTED,
)
from fuzzcore.corpus.schema.migrations import fully_redacted
from fuzzcore.corpus.schema.proofs import StoredProof
from fuzzcore.corpus.state import CorpusState, require_undamaged
from fuzzcore.corpus.storage.access import create, snapshot, sync_folder
from fuzzcore.corpus.storage.pack import write_pack
from fuzzcore.corpus.storage.records import Snapshot, encoded
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, RunError
from fuzzcore.util.files import atomic_write
from fuzzcore.util.paths import portable_spec

#: The factor by which a float32 distance may grow when a new model or `minimize` computes it again.
_DISTANCE_TOLERANCE = 1 + 1e-6


def pack(corpus: str | os.PathLike[str], file: str | os.PathLike[str]) -> int:
    """Write a corpus's last commit to one compressed file, which any machine can read and resume.

    The campaign may be running.

    Args:
        corpus: The folder of a corpus, or the file of another pack.
        file: The path to write. An existing file is replaced only if it is a pack of the same
            campaign, and all of its work is in `corpus` too.

    Returns:
        The size of the pack in bytes.

    Raises:
        InputError: `corpus` is missing or damaged, or `file` must not be replaced.
        RunError: The file cannot be written.
    """
    source, path = Path(corpus).expanduser(), Path(file).expanduser()
    was_killed = Corpus(source).summary().stopped == "error"
    with snapshot(source) as records:
        records = fully_redacted(records)
        if was_killed:  # the campaign could not store that itself, and must not pass a gate
            summary = replace(records.read(SUMMARY, Summary.from_record), stopped="error")
            records = records.with_changes({SUMMARY: summary.record()})
        state, stamp = require_undamaged(records), _stamp(path)
        if stamp and (reason := _reason_to_keep(path, state)):
            raise InputError(
                f"{path} exists, and is not an earlier pack of this campaign: {reason}.",
                "Pass another -o, or delete it first. `fuzzcore merge` unites two copies.",
            )
        write(records, path, stamp)
    return path.stat().st_size


def write(records: Snapshot, path: Path, known: object = None) -> object:
    """Write `records` as a pack, and return a stamp of the new file.

    Raise RunError if the file at `path` is no pack, or holds work that `records` lack. Pass the
    stamp as `known` next time, so that this check is skipped while the file is unchanged.
    """
    with atomic_write(path) as file:
        write_pack(file, _portable_records(records))
        file.flush()
        # This is checked as late as possible, since another job may write to the same path.
        is_unknown = _stamp(path) not in (None, known)
        if is_unknown and (reason := _reason_to_keep(path, CorpusState.read(records))):
            raise RunError(
                f"{path} is not replaced: {reason}.",
                "Give each campaign a file of its own. The corpus itself is saved.",
            )
        stamp = _stamp(file.fileno())
    sync_folder(path.parent)
    return stamp


def unpack(file: Path, corpus: Path) -> None:
    """Check the pack `file`, and create a new corpus from it."""
    with snapshot(file) as records:
        require_undamaged(records)
        create(corpus, _portable_records(records))


def has_unmerged_work(file: Path, corpus: Path) -> bool:
    """Return whether anything would be lost by replacing `file` with a pack of `corpus`."""
    with snapshot(corpus) as records:
        state = CorpusState.read(fully_redacted(records))
    return _reason_to_keep(file, state) is not None


def _reason_to_keep(file: Path, state: CorpusState) -> str | None:
    """Return why a pack of `state` must not replace `file`, or None if it may."""
    if not file.is_file():
        return "it is no pack"
    try:
        with snapshot(file) as records:
            missing = _missing_work(state, CorpusState.read(fully_redacted(records)))
    except InputError:
        return "it is no pack that can be read"
    return f"it holds {missing}" if missing else None


def _stamp(file: Path | int) -> object:
    """Return a value that changes whenever the file does, or None if there is no file."""
    try:
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _portable_records(records: Snapshot) -> Iterator[tuple[str, bytes]]:
    """Yield the encoded records for a copy, marked as stopped and as needing a new stream."""
    records = fully_redacted(records)
    summary = records.read(SUMMARY, Summary.from_record)
    changed = {
        RESUME_STATE: records.read(RESUME_STATE, ResumeState.from_record).for_copy().record(),
        SUMMARY: replace(summary, stopped=summary.stopped or "signal").record(),
    }
    for key in sorted(records.keys(), key=_write_order):
        yield key, encoded(key, changed[key]) if key in changed else records.raw(key)


def _write_order(key: str) -> tuple[int, str]:
    """Return a sort key that puts the header and seeds first, and each example by its finding.

    A pack that is cut short then keeps what matters most.
    """
    if key.startswith((EXAMPLE, RETIRED + EXAMPLE, UNCOUNTED + EXAMPLE)):
        key = key.replace(EXAMPLE, FINDING, 1)
    order: tuple[str, ...] = (
        HEADER,
        SEED_TABLE,
        CLASS_NAMES,
        DISMISSALS,
        PROOFS,
        SCORES,
        SUMMARY,
        COUNTERS,
    )
    order += FINDING, ""
    return next(place for place, start in enumerate(order) if key.startswith(start)), key


def _missing_work(new: CorpusState, old: CorpusState) -> str | None:
    """Return in words what `old` holds and `new` does not, or None if `new` has all of it."""
    if not _is_same_campaign(new, old):
        return f"another campaign, on {old.header.model}"
    work = _work_by_stream(new)
    if any(each > work[name] for name, each in _work_by_stream(old).items()):
        return "more fuzzing"
    ids = np.flatnonzero(old.table.has_input)
    has_room = len(new.table) >= len(old.table) and new.table.has_input[ids].all()
    if not (has_room and np.array_equal(new.seeds[ids], old.seeds[ids])):
        return "more seeds"
    if not set(new.header.edits) >= set(old.header.edits):
        return "changes to the campaign"
    if not new.dismissals.includes(old.dismissals):
        return "dismissals"
    # A dismissed example is no loss if another example of its finding has replaced it.
    keys = {finding.key for finding in new.every_finding}
    findings, retired = (
        [finding for finding in found if finding not in new.dismissals or finding.key not in keys]
        for found in ([*old.findings, *old.uncounted], old.retired)
    )
    if new.header.model_id != old.header.model_id or new.header.edits != old.header.edits:
        # A new model or a change may have judged every finding again, and reopened every proof.
        theirs = [*findings, *retired]
        if new.header.model_id == old.header.model_id:
            # An example that the change has excused may have given way to a farther one.
            theirs = [each for each in theirs if each.key not in keys or each.minimized]
        return None if _has_equally_good(new.every_finding, theirs) else "other or closer findings"
    per_seed = old.header.settings["findings_per_seed"]
    if not (
        _has_findings([*new.findings, *new.uncounted], findings, per_seed)
        and _has_findings(new.retired, retired, len(new.retired) + 1)
    ):
        return "other or closer findings"
    if StoredScores.union([new.scores, old.scores]).work > new.scores.work:
        return "more scores"
    has_proofs = all(_has_proofs(new.proofs.all.get(n), c) for n, c in old.proofs.all.items())
    return None if has_proofs else "proofs"


def _is_same_campaign(new: CorpusState, old: CorpusState) -> bool:
    """Return whether `new` can be a later state of the campaign `old`.

    Stream ids cannot tell: campaigns with equal --rng and components begin with the same id.
    """
    ours, theirs = new.header, old.header
    if portable_spec(ours.task.spec) != portable_spec(theirs.task.spec):
        return False
    # A merge takes the id of only one of its sources, so different ids rule nothing out.
    if have_same_model(ours, theirs):
        has_same_start = np.array_equal(new.seeds[:1], old.seeds[:1]) or old.table.lost is not None
        may_be_later = has_same_start and bool(len(new.seeds) == len(old.seeds) or ours.edits)
        return ours.id == theirs.id or (may_be_later and difference_between(new, old) is None)
    # With another model, `new` must have come from `old` by --new-model.
    is_descendant = (
        all(ours.settings[key] == theirs.settings[key] for key in ("radius", "norm"))
        and np.array_equal(new.seeds, old.seeds)
        and any(finding.model == theirs.model_id for finding in new.retired)
    )
    return ours.revision > theirs.revision and (ours.id == theirs.id or is_descendant)


def _work_by_stream(state: CorpusState) -> defaultdict[str, tuple[int, int]]:
    """Return the samples and the queries of each stream, by the id that it had before any merge."""
    work = defaultdict[str, tuple[int, int]](lambda: (0, 0))
    for name, counters in state.counters_by_stream.items():
        own = name.partition(STREAM_SEPARATOR)[0]
        work[own] = max(work[own], (int(counters.samples.sum()), counters.queries))
    return work


def _by_seed_and_region(
    findings: Sequence[FindingRecord],
) -> defaultdict[tuple[int, str], list[FindingRecord]]:
    groups = defaultdict[tuple[int, str], list[FindingRecord]](list)
    for finding in findings:
        groups[finding.seed, finding.region].append(finding)
    return groups


def _is_as_good(new: FindingRecord, old: FindingRecord, tolerance: float = 1) -> bool:
    """Return whether an example of the same seed and region could have displaced the `old` one."""
    is_as_close = new.distance <= old.distance * tolerance
    if old.region == "ball":
        return is_as_close
    if new.mutator != old.mutator:  # In format 1, any mutator could displace another's example.
        return is_as_close and not (new.has_own_id or old.has_own_id)
    if new.extent is None:
        return is_as_close
    if old.extent is None:  # Since format 1, only a milder example can have replaced the old one.
        return is_as_close or new.minimized or not old.minimized
    return new.extent < old.extent or (new.extent == old.extent and is_as_close)


def _has_equally_good(ours: Sequence[FindingRecord], theirs: Sequence[FindingRecord]) -> bool:
    """Return whether each of `theirs` has one as good in `ours`, for the same seed and region.

    Keys are not compared. On another model an example may have another outcome, and so may have
    been replaced by a better example with that outcome.
    """
    groups = _by_seed_and_region(ours)
    return all(
        any(_is_as_good(new, old, _DISTANCE_TOLERANCE) for new in groups[old.seed, old.region])
        for old in theirs
    )


def _has_findings(
    ours: Sequence[FindingRecord], theirs: Sequence[FindingRecord], per_seed: int
) -> bool:
    """Return whether each of `theirs` is in `ours` with as good an example.

    A finding may be missing if `ours` has `per_seed` findings as good in its group.
    """
    groups = _by_seed_and_region(ours)

    def has(old: FindingRecord) -> bool:
        better = [new for new in groups[old.seed, old.region] if _is_as_good(new, old)]
        same = (each for each in better if each.key == old.key or each.stored_key == old.stored_key)
        if (new := next(same, None)) is None:
            return len(better) >= per_seed
        is_as_simple = new.checksum == old.checksum or new.minimized or not old.minimized
        return new.rank < old.rank or is_as_simple

    return all(map(has, theirs))


def _has_proofs(new: StoredProof | None, old: StoredProof) -> bool:
    """Return whether `new` has come at least as far as `old` on every seed."""
    if new is None:
        return False
    if new.proof_spec.model_identity != old.proof_spec.model_identity:
        return True  # proofs about other code do not apply, so they are no loss
    merged = new.merged_with(old).seeds
    return all((merged[key] == new.seeds[key]).all() for key in ("standing", "cursor"))
