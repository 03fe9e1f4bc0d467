"""The union of campaigns on one model and its seeds. Their order, and repeats, change nothing."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzcore.corpus.schema.counters import LIMITS, Counters, ResumeState, SeedFlags
from fuzzcore.corpus.schema.findings import Dismissals, FindingRecord, closest
from fuzzcore.corpus.schema.header import Header, MutatorInfo, changes
from fuzzcore.corpus.schema.proofs import Claims
from fuzzcore.corpus.schema.queue import StoredQueue
from fuzzcore.corpus.schema.seeds import same_scores
from fuzzcore.corpus.state import CorpusState, State, component_keys
from fuzzcore.errors import InputError
from fuzzcore.inputs.features import without_origins

#: Given the union and a tracker's name, it joins these states of it. None if they do not merge.
Joiner = Callable[[CorpusState, str, Sequence[State]], State | None]

#: With other values of these, a finding of one campaign need not be one of the other.
_MUST_AGREE = ("task", "radius", "norm", "mean", "std", "black_box", "output", "threshold")


def union(sources: Mapping[str, CorpusState], join: Joiner) -> CorpusState:
    """`sources` are by name. What cannot be united is that of the one with the most samples."""
    names = sorted(sources, key=lambda name: _standing(sources[name]), reverse=True)
    parts = [sources[name] for name in names]
    for number, other in enumerate(parts):
        for name, part in zip(names[:number], parts, strict=False):
            if difference := difference_between(part, other):
                raise InputError(
                    f"{name} and {names[number]} cannot be merged: {difference}.",
                    "Merge campaigns on one model and its seeds, with the same radius and oracles.",
                )
    claims = Claims.merged([(part.header, part.claims) for part in parts])
    header = _header([part.header for part in parts])
    parts = [_rearranged(part, header) for part in parts]
    lead, origins = _with_all_seeds(parts), dict[str, Counters]()
    for name, tally in (item for part in parts for item in part.origins.items()):
        origins[name] = max(origins.get(name, tally), tally, key=lambda each: each.extent)
    entries, retired = ([e for p in parts for e in getattr(p, n)] for n in ("entries", "retired"))
    dismissals = Dismissals.union(part.dismissals for part in parts)
    kept = closest(entries, header.settings["findings_per_seed"], dismissals)
    marks = _marks(parts, sum(tally.queries for tally in origins.values()), entries, kept)
    queues = [part.queue for part in parts if part.queue is not None]
    united = replace(
        lead,
        class_names=max((part.class_names for part in parts), key=lambda own: len(own or ())),
        stopped="error" if any(p.stopped == "error" for p in parts) else lead.stopped or "signal",
        origins=origins,
        marks=marks,
        entries=kept,
        retired=closest(retired, len(retired)),
        dismissals=dismissals,
        claims=claims,
        queue=StoredQueue.union(queues) if queues else None,
    )
    states = {key: _state(united, parts, key, join) for key in component_keys(header)}
    return replace(united, states=states, progress=_progress(parts, united.tally.seconds))


def _marks(
    parts: Sequence[CorpusState],
    queries: int,
    entries: Sequence[FindingRecord],
    kept: Sequence[FindingRecord],
) -> SeedFlags:
    """The parts count as having run side by side, so what broke late in one is late in all."""
    marks = SeedFlags.empty(*parts[0].marks.tried.shape)
    code = next((int(part.marks.code[0]) for part in parts if part.marks.code[0]), 0)
    start = max(int(part.marks.start[0]) for part in parts)
    for part in parts:
        own = copy.deepcopy(part.marks.stretched(part.tally.queries, start, queries))
        own.move_to_code(code)
        marks.unite(own)
    names, keys = list(parts[0].header.components.mutators), {entry.key for entry in kept}
    held = Counter((entry.seed, entry.region) for entry in kept)
    for entry in entries:
        if entry.key not in keys:
            marks.crowded[names.index(entry.mutator), entry.seed] = held[entry.seed, entry.region]
    return marks


def _standing(part: CorpusState) -> tuple[object, ...]:
    found = sorted((entry.key, entry.rank) for entry in part.entries)
    return part.tally.extent, int(part.table.whole.sum()), len(found), part.header.id, found


def difference_between(one: CorpusState, other: CorpusState) -> str | None:
    a, b = one.header, other.header
    if a.model_id != b.model_id and not (a.fingerprint and a.fingerprint == b.fingerprint):
        return f"they test other models or weights ({a.model} and {b.model})"
    if a.labelled != b.labelled or not _have_same_seeds(one, other):
        return "their seeds or labels differ"
    if without_origins(a.space) != without_origins(b.space):
        return "the bounds, kinds or frozen features of their seeds differ"
    for key in _MUST_AGREE:
        if (ours := a.settings.get(key)) != (theirs := b.settings.get(key)):
            return f"--{key.replace('_', '-')} is {ours} in one and {theirs} in the other"
    for flag in a.others:
        ours, theirs = ([(o.digest, o.options) for o in h.others[flag]] for h in (a, b))
        if ours != theirs:
            return f"their models of --{flag} differ"
    if _specs(a, "oracle") != _specs(b, "oracle"):
        ours, theirs = (" and ".join(h.settings["oracle"]) for h in (a, b))
        return f"their oracles differ: {ours} in one, and {theirs} in the other"
    for kind in ("mutator", "coverage"):
        ours, theirs = _specs(a, kind), _specs(b, kind)
        for name in sorted(ours.keys() & theirs.keys()):
            if ours[name] != theirs[name]:
                return f"'{name}' is {ours[name]} in one and {theirs[name]} in the other"
    if change := next(changes(a, b), None):
        return str(change)
    if a.anatomy and b.anatomy and a.settings.get("layers") != b.settings.get("layers"):
        return "their --layers differ"
    ours, theirs = one.class_names or [], other.class_names or []
    if ours[: len(theirs)] != theirs[: len(ours)]:
        return "they number the classes differently, which --classes would have settled"
    both, scores = one.table.whole & other.table.whole, (one.table.scores, other.table.scores)
    is_steady = not (a.habits.get("is_unsteady") or b.habits.get("is_unsteady"))
    if a.outputs != b.outputs or (is_steady and not _are_close(*(s[both] for s in scores))):
        return "their models answer differently for the seeds"
    return None


def _are_close(one: Any, other: Any) -> bool:
    return bool(same_scores(one, other).all())


def _have_same_seeds(one: CorpusState, other: CorpusState) -> bool:
    if one.seeds.shape != other.seeds.shape or one.table.labels.shape != other.table.labels.shape:
        return False
    both = np.flatnonzero(one.table.whole & other.table.whole)
    labels = one.table.labels[both], other.table.labels[both]
    is_class = labels[0].dtype.kind == "i"
    return (np.array_equal(*labels) if is_class else _are_close(*labels)) and all(
        np.array_equal(one.seeds[seed], other.seeds[seed]) for seed in both
    )


def _specs(header: Header, kind: str) -> dict[str, str]:
    parts = header.components
    names = {"mutator": parts.mutators, "oracle": parts.oracles, "coverage": parts.trackers}
    return dict(zip(names[kind], header.settings[kind], strict=True))


def _header(headers: Sequence[Header]) -> Header:
    lead = headers[0]
    mutators, trackers = (
        {name: spec for header in headers for name, spec in _specs(header, kind).items()}
        for kind in ("mutator", "coverage")
    )
    scopes: dict[str, MutatorInfo] = {}
    for name, scope in (item for header in headers for item in header.components.mutators.items()):
        scopes[name] = replace(scope, idle=scope.idle and scopes.get(name, scope).idle)
    scopes = dict(sorted(scopes.items(), key=lambda item: item[1].idle))
    surveyed = next((header for header in headers if header.anatomy), lead)
    settings = {
        "mutator": [mutators[name] for name in scopes],
        "coverage": list(trackers.values()),
        "layers": surveyed.settings.get("layers"),
        "findings_per_seed": max(header.settings["findings_per_seed"] for header in headers),
    }
    components = replace(
        lead.components,
        mutators=scopes,
        trackers=list(trackers),
        claim=max((header.components.claim for header in headers), key=len),
        declared={k: v for header in headers[::-1] for k, v in header.components.declared.items()},
    )
    return replace(
        lead,
        revision=1 + max(header.revision for header in headers),
        settings=lead.settings | settings,
        components=components,
        profiled=any(header.profiled for header in headers),
        plugins=sorted({name for header in headers for name in header.plugins}),
        anatomy=surveyed.anatomy,
    )


def _rearranged(part: CorpusState, header: Header) -> CorpusState:
    """As a part of the campaign `header`, which may have more components."""
    own, united = part.header.components, header.components
    mutators = [list(united.mutators).index(name) for name in own.mutators]
    trackers, count = [united.trackers.index(name) for name in own.trackers], len(united.mutators)
    return replace(
        part,
        header=header,
        progress=part.progress if own == united else replace(part.progress, arrays={}),
        origins={name: tally.rearranged(mutators, count) for name, tally in part.origins.items()},
        marks=part.marks.rearranged(mutators, count),
        entries=[replace(entry, model=header.model_id) for entry in part.entries],
        queue=None if part.queue is None else part.queue.renumbered(mutators, trackers),
    )


def with_idle_mutator(contents: CorpusState, name: str, spec: str) -> CorpusState:
    """The campaign would go on exactly as before. The mutator's scope is left for its maker."""
    old = contents.header
    scopes = old.components.mutators | {name: MutatorInfo("transform", "", idle=True)}
    header = replace(
        old,
        revision=old.revision + 1,
        settings=old.settings | {"mutator": [*old.settings["mutator"], spec]},
        components=replace(old.components, mutators=scopes),
    )
    states = contents.states | {f"mutator/{name}": State(None, {})}
    own: dict[str, Any] = {"progress": contents.progress, "queue": contents.queue}
    return replace(_rearranged(replace(contents, queue=None), header), states=states, **own)


def _with_all_seeds(parts: Sequence[CorpusState]) -> CorpusState:
    """The first, with the seeds that a salvage lost filled in from the others."""
    lead = parts[0]
    seeds, usable, whole = lead.seeds, lead.table.usable, lead.table.whole
    for part in parts[1:]:
        if (found := part.table.whole & ~whole).any():
            seeds = seeds.copy()
            seeds[found] = part.seeds[found]
        usable, whole = usable | part.table.usable, whole | found
    table = replace(lead.table, usable=usable, lost=None if whole.all() else ~whole)
    return replace(lead, seeds=seeds, table=table)


def _state(united: CorpusState, parts: Sequence[CorpusState], key: str, join: Joiner) -> State:
    having = [part for part in parts if key in part.states]
    first, (kind, _, name) = having[0].states[key], key.partition("/")
    if kind != "tracker":
        has_same_seeds = np.array_equal(having[0].table.usable, united.table.usable)
        return first if has_same_seeds or name else first.forgotten()
    states = list({part.states[key].digest: part.states[key] for part in having}.values())
    if len(states) == 1:
        return first
    known = [state for state in states if state.values is not None]
    if known and (joined := join(united, name, known)):
        return joined
    is_descendant = all(
        origin in having[0].origins and tally.extent <= having[0].origins[origin].extent
        for origin, tally in united.origins.items()
    )
    return first if is_descendant else max(states, key=lambda state: state.covered).forgotten()


def _progress(parts: Sequence[CorpusState], seconds: float) -> ResumeState:
    """The last news are as recent as in any of them, and the limits the widest."""

    def latest(name: str) -> Any:
        times = [(getattr(part.progress, name), part.tally.seconds) for part in parts]
        return max(
            (seconds - (end - time) for time, end in times if time is not None), default=None
        )

    limits: dict[str, Any] = {n: [part.progress.limits[n] for part in parts] for n in LIMITS}
    return replace(
        parts[0].progress.elsewhere(),
        limits={name: None if None in each else max(each) for name, each in limits.items()},
        last_finding=latest("last_finding"),
        last_news=latest("last_news"),
    )
