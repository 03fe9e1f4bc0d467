"""Packing a corpus, and unpacking it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fuzzcore.corpus.integrity import require_whole
from fuzzcore.corpus.merge import difference_between
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.counters import Counters, ResumeState
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import (
    CLAIMS,
    CLASS_NAMES,
    DISMISSALS,
    EXAMPLE,
    FINDING,
    HEADER,
    ORIGIN,
    PROGRESS,
    RETIRED,
    SEED_TABLE,
    SUMMARY,
)
from fuzzcore.corpus.schema.migrations import fully_redacted
from fuzzcore.corpus.schema.proofs import Claim, Claims
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lock import create, sync_folder
from fuzzcore.corpus.storage.pack import write_pack
from fuzzcore.corpus.storage.snapshot import Snapshot, encoded
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, RunError
from fuzzcore.util.files import atomic_write


def pack(corpus: str | os.PathLike[str], file: str | os.PathLike[str]) -> int:
    """Write the corpus's last commit to one portable file, and return its size in bytes.

    Only a pack that this one includes is replaced.
    """
    source, path = Path(corpus).expanduser(), Path(file).expanduser()
    was_killed = Corpus(source).summary().stopped == "error"
    with snapshot(source) as records:
        records = (
            _ended_in_error(fully_redacted(records)) if was_killed else fully_redacted(records)
        )
        contents, stamp = require_whole(records), _stamp(path)
        if stamp and (lost := _lost(path, contents)):
            raise InputError(
                f"{path} exists, and is not an earlier pack of this campaign: {lost}.",
                "Pass another -o, or delete it first. `fuzzcore merge` unites two copies.",
            )
        write(records, path, stamp)
    return path.stat().st_size


def _ended_in_error(records: Snapshot) -> Snapshot:
    """A killed campaign could not say so itself, and its pack must not pass a gate."""
    summary = replace(records.read(SUMMARY, Summary.from_record), stopped="error")
    return replace(records, changes={**records.changes, SUMMARY: summary.record()})


def write(records: Snapshot, path: Path, known: object = None) -> object:
    """Returns a stamp of the new file. Pass it as `known` next time, to save reading that file."""
    with atomic_write(path) as file:
        write_pack(file, _portable(records))
        file.flush()
        # As late as can be, since another job may write to the same path.
        if _stamp(path) not in (None, known) and (lost := _lost(path, CorpusState.read(records))):
            raise RunError(
                f"{path} is not replaced: {lost}.",
                "Give each campaign a file of its own. The corpus itself is saved.",
            )
        stamp = _stamp(file.fileno())
    sync_folder(path.parent)
    return stamp


def unpack(file: Path, corpus: Path) -> None:
    with snapshot(file) as records:
        require_whole(records)
        create(corpus, _portable(records))


def has_unmerged_work(file: Path, corpus: Path) -> bool:
    """Whether anything would be lost by replacing `file` with a pack of `corpus`."""
    with snapshot(corpus) as records:
        contents = CorpusState.read(fully_redacted(records))
    return _lost(file, contents) is not None


def _lost(file: Path, contents: CorpusState) -> str | None:
    """Why `file` must not be replaced by a pack of `contents`."""
    if not file.is_file():
        return "it is no pack"
    try:
        with snapshot(file) as records:
            what = lacking(contents, CorpusState.read(fully_redacted(records)))
    except InputError:
        return "it is no pack that can be read"
    return what and f"it holds {what}"


def _stamp(file: Path | int) -> object:
    """It changes whenever the file does. None if there is no file."""
    try:
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _portable(records: Snapshot) -> Iterator[tuple[str, bytes]]:
    records = fully_redacted(records)
    summary = records.read(SUMMARY, Summary.from_record)
    changed = {
        PROGRESS: records.read(PROGRESS, ResumeState.from_record).elsewhere().record(),
        SUMMARY: replace(summary, stopped=summary.stopped or "signal").record(),
    }
    for key in sorted(records.keys(), key=_urgency):
        yield key, encoded(key, changed[key]) if key in changed else records.raw(key)


def _urgency(key: str) -> tuple[int, str]:
    """A pack that is cut short should still have its seeds, and then whole findings."""
    key = key.replace(EXAMPLE, FINDING, 1) if key.startswith((EXAMPLE, RETIRED + EXAMPLE)) else key
    order = HEADER, SEED_TABLE, CLASS_NAMES, DISMISSALS, CLAIMS, SUMMARY, ORIGIN, FINDING, ""
    return next(place for place, start in enumerate(order) if key.startswith(start)), key


#: A distance is float32, and a new model or `minimize` computes it again.
_ROUNDING = 1 + 1e-6


def lacking(new: CorpusState, old: CorpusState) -> str | None:
    """What `old` holds and `new` does not, in words."""
    if not _is_same_campaign(new, old):
        return f"another campaign, on {old.header.model}"
    if any(_work(tally) > _work(new.origins.get(name)) for name, tally in old.origins.items()):
        return "more fuzzing"
    if (old.table.whole & ~new.table.whole).any():
        return "more seeds"
    if not new.dismissals.includes(old.dismissals):
        return "dismissals"
    # A dismissed example yields to any real one with its key.
    keys = {entry.key for entry in (*new.entries, *new.retired)}
    entries, retired = (
        [entry for entry in own if entry not in new.dismissals or entry.key not in keys]
        for own in (old.entries, old.retired)
    )
    if new.header.model_id != old.header.model_id:
        # A new model has judged every finding again, and reopened every proof.
        is_found = _has_as_close([*new.entries, *new.retired], [*entries, *retired])
        return None if is_found else "other or closer findings"
    if not (
        _has_findings(new.entries, entries, old.header.settings["findings_per_seed"])
        and _has_findings(new.retired, retired, len(new.retired) + 1)
    ):
        return "other or closer findings"
    return None if _has_claims(new.claims, old.claims) else "proofs"


def _is_same_campaign(new: CorpusState, old: CorpusState) -> bool:
    """Origins cannot tell, since all campaigns with one --rng share the first."""
    ours, theirs = new.header, old.header
    if ours.model_id == theirs.model_id or ours.fingerprint == theirs.fingerprint is not None:
        # A merge takes the id of one of its sources.
        return ours.id == theirs.id or difference_between(new, old) is None
    if ours.revision <= theirs.revision:
        return False
    is_alike = all(ours.settings[key] == theirs.settings[key] for key in ("radius", "norm"))
    is_alike &= new.seeds.shape == old.seeds.shape and bool((new.seeds == old.seeds).all())
    is_alike &= any(entry.model == theirs.model_id for entry in new.retired)
    return ours.id == theirs.id or is_alike


def _work(tally: Counters | None) -> tuple[int, int]:
    return (0, 0) if tally is None else (int(tally.samples.sum()), tally.queries)


def _by_place(
    entries: Sequence[FindingRecord],
) -> defaultdict[tuple[int, str], list[FindingRecord]]:
    places = defaultdict[tuple[int, str], list[FindingRecord]](list)
    for entry in entries:
        places[entry.seed, entry.region].append(entry)
    return places


def _has_as_close(ours: Sequence[FindingRecord], theirs: Sequence[FindingRecord]) -> bool:
    """On another model an example may have another outcome, and so share a key with a closer."""
    places = _by_place(ours)
    return all(
        any(own.distance <= old.distance * _ROUNDING for own in places[old.seed, old.region])
        for old in theirs
    )


def _has_findings(
    ours: Sequence[FindingRecord], theirs: Sequence[FindingRecord], per_seed: int
) -> bool:
    """Each is there with as good an example, or has lost its slot to closer findings."""
    places = _by_place(ours)

    def has(old: FindingRecord) -> bool:
        closer = [own for own in places[old.seed, old.region] if own.distance <= old.distance]
        if own := next((own for own in closer if own.key == old.key), None):
            is_as_simple = own.checksum == old.checksum or own.minimized >= old.minimized
            return own.distance < old.distance or is_as_simple
        return len(closer) >= per_seed

    return all(map(has, theirs))


def _has_claims(ours: Claims, theirs: Claims) -> bool:
    """A proof about other code has lapsed, and is no loss."""

    def has(own: Claim | None, old: Claim) -> bool:
        if own is None or own.terms.subject != old.terms.subject:
            return own is not None
        united = own.united(old).seeds
        return all((united[key] == own.seeds[key]).all() for key in ("standing", "cursor"))

    return all(has(ours.all.get(name), old) for name, old in theirs.all.items())
