"""Whether one corpus holds all the work of another, so that its pack may replace the other's."""

from collections import defaultdict
from collections.abc import Sequence

from fuzzcore.corpus.claims import Claim, Claims
from fuzzcore.corpus.contents import Contents
from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.tally import Tally
from fuzzcore.corpus.union import difference_between

#: A distance is float32, and a new model or `minimize` computes it again.
_ROUNDING = 1 + 1e-6


def lacking(new: Contents, old: Contents) -> str | None:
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


def _is_same_campaign(new: Contents, old: Contents) -> bool:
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


def _work(tally: Tally | None) -> tuple[int, int]:
    return (0, 0) if tally is None else (int(tally.samples.sum()), tally.queries)


def _by_place(entries: Sequence[Entry]) -> defaultdict[tuple[int, str], list[Entry]]:
    places = defaultdict[tuple[int, str], list[Entry]](list)
    for entry in entries:
        places[entry.seed, entry.region].append(entry)
    return places


def _has_as_close(ours: Sequence[Entry], theirs: Sequence[Entry]) -> bool:
    """On another model an example may have another outcome, and so share a key with a closer."""
    places = _by_place(ours)
    return all(
        any(own.distance <= old.distance * _ROUNDING for own in places[old.seed, old.region])
        for old in theirs
    )


def _has_findings(ours: Sequence[Entry], theirs: Sequence[Entry], per_seed: int) -> bool:
    """Each is there with as good an example, or has lost its slot to closer findings."""
    places = _by_place(ours)

    def has(old: Entry) -> bool:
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
