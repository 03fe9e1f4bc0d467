"""The union of campaigns on one model and its seeds.

The result does not depend on the order of the campaigns, and naming one twice changes nothing.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzcore.corpus.identity import Identity, ModelDigests, identify
from fuzzcore.corpus.schema.counters import LIMITS, Counters, ResumeState, SeedFlags
from fuzzcore.corpus.schema.findings import Dismissals, FindingRecord, closest
from fuzzcore.corpus.schema.header import Header, MutatorInfo, changes
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.queue import StoredQueue
from fuzzcore.corpus.schema.seeds import same_scores
from fuzzcore.corpus.state import SCHEDULER, ComponentState, CorpusState, component_keys
from fuzzcore.errors import InputError
from fuzzcore.inputs.features import without_inferred
from fuzzcore.settings.declarations import Trait, flag_name, settings_with

#: A function that merges the states of one tracker. It takes the merged campaign, the tracker's
#: name and the states, and returns None if that tracker cannot merge.
TrackerMerger = Callable[[CorpusState, str, Sequence[ComponentState]], ComponentState | None]


def union(sources: Mapping[str, CorpusState], merge_tracker: TrackerMerger) -> CorpusState:
    """Merge campaigns, which are given by their names. Raise InputError if two do not fit.

    Whatever cannot be combined is taken from the campaign with the most samples.
    """
    names = sorted(sources, key=lambda name: _priority(sources[name]), reverse=True)
    for number, later in enumerate(names):
        for earlier in names[:number]:
            if difference := difference_between(sources[earlier], sources[later]):
                raise InputError(
                    f"{earlier} and {later} cannot be merged: {difference}.",
                    "Merge campaigns on one model and its seeds, with the same radius and oracles.",
                )
    parts = [sources[name] for name in names]
    proofs = StoredProofs.merged([(part.header, part.proofs) for part in parts])
    header = _merged_header([part.header for part in parts])
    parts = [_rearranged(part, header) for part in parts]
    # Campaigns that share a stream of random numbers share its work, which must count only once.
    streams: dict[str, Counters] = {}
    for name, counters in (item for part in parts for item in part.counters_by_stream.items()):
        streams[name] = max(streams.get(name, counters), counters, key=lambda c: c.sort_key)
    findings = [finding for part in parts for finding in part.findings]
    retired = [finding for part in parts for finding in part.retired]
    dismissals = Dismissals.union(part.dismissals for part in parts)
    kept = closest(findings, header.settings["findings_per_seed"], dismissals)
    queues = [part.queue for part in parts if part.queue is not None]
    has_error = any(part.stopped == "error" for part in parts)
    merged = replace(
        _with_all_seeds(parts),
        class_names=max((part.class_names for part in parts), key=lambda each: len(each or ())),
        stopped="error" if has_error else (parts[0].stopped or "signal"),
        counters_by_stream=streams,
        seed_flags=_merged_flags(
            parts, sum(each.queries for each in streams.values()), findings, kept
        ),
        findings=kept,
        retired=closest(retired, len(retired)),
        dismissals=dismissals,
        proofs=proofs,
        queue=StoredQueue.union(queues) if queues else None,
    )
    return replace(
        merged,
        states={k: _merged_state(merged, parts, k, merge_tracker) for k in component_keys(header)},
        resume_state=_merged_resume_state(parts, merged.counters.seconds),
    )


def _priority(part: CorpusState) -> tuple[object, ...]:
    """Return a key that is greatest for the campaign with the most samples, and breaks all ties."""
    found = sorted((finding.key, finding.sort_key) for finding in part.findings)
    return (
        part.counters.sort_key,
        int(part.table.has_input.sum()),
        len(found),
        part.header.id,
        found,
    )


def difference_between(one: CorpusState, other: CorpusState) -> str | None:
    """Return in words why two campaigns cannot be merged, or None if they can."""
    a, b = one.header, other.header
    if not have_same_model(a, b):
        return f"they test other models or weights ({a.model} and {b.model})"
    if a.task.spec != b.task.spec:
        return f"--task is {a.task.spec} in one and {b.task.spec} in the other"
    if a.task.code != b.task.code:
        return f"the code of the task '{a.task.name}' differs"
    if a.labelled != b.labelled or not _have_same_seeds(one, other):
        return "their seeds or labels differ"
    if without_inferred(a.space) != without_inferred(b.space):
        return "the bounds, kinds or frozen features of their seeds differ"
    for key in settings_with(Trait.SAME_IN_MERGE):
        ours, theirs = a.settings.get(key), b.settings.get(key)
        if ours != theirs:
            return f"{flag_name(key)} is {ours} in one and {theirs} in the other"
    for flag in a.extra_models:
        ours, theirs = ([(o.digest, o.options) for o in h.extra_models[flag]] for h in (a, b))
        if ours != theirs:
            return f"their models of --{flag} differ"
    if a.specs_by_name("oracle") != b.specs_by_name("oracle"):
        ours, theirs = (" and ".join(h.settings["oracle"]) for h in (a, b))
        return f"their oracles differ: {ours} in one, and {theirs} in the other"
    for kind in ("mutator", "coverage"):
        ours, theirs = a.specs_by_name(kind), b.specs_by_name(kind)
        for name in sorted(ours.keys() & theirs.keys()):
            if ours[name] != theirs[name]:
                return f"'{name}' is {ours[name]} in one and {theirs[name]} in the other"
    if change := next(changes(a, b), None):
        return str(change)
    if a.layer_map and b.layer_map and a.settings.get("layers") != b.settings.get("layers"):
        return "their --layers differ"
    ours, theirs = one.class_names or [], other.class_names or []
    if ours[: len(theirs)] != theirs[: len(ours)]:
        return "they number the classes differently, which --classes would have settled"
    both = one.table.has_input & other.table.has_input
    ours, theirs = one.table.scores[both], other.table.scores[both]
    # Either header may have seen that the model is nondeterministic.
    verdicts = (identify(x, ModelDigests.of(y), scores=(ours, theirs)) for x, y in ((a, b), (b, a)))
    if Identity.SAME not in verdicts:
        return "their models answer differently for the seeds"
    return None


def have_same_model(one: Header, other: Header) -> bool:
    """Return whether two campaigns test one model: with the same id, or the same model file.

    `resume --new-model` gives a model a new id, even if its weights are the same.
    """
    return one.model_id == other.model_id or ModelDigests.of(one).is_same_file(other)


def _have_same_seeds(one: CorpusState, other: CorpusState) -> bool:
    """Return whether the seeds that neither campaign has lost have equal inputs and labels."""
    ours, theirs = one.table.labels, other.table.labels
    if one.seeds.shape != other.seeds.shape:
        return False
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    both = np.flatnonzero(one.table.has_input & other.table.has_input)
    shape = len(both), math.prod(ours.shape[1:])
    ours, theirs = ours[both].reshape(shape), theirs[both].reshape(shape)
    # Labels may be the model's own answers, so in any task floats may differ by rounding.
    are_equal = same_scores(ours, theirs) if ours.dtype == np.float32 else ours == theirs
    return bool(are_equal.all()) and all(np.array_equal(one.seeds[n], other.seeds[n]) for n in both)


def _merged_header(headers: Sequence[Header]) -> Header:
    """Return the first header as a new revision, with the mutators, trackers and plugins of all."""
    first = headers[0]
    mutator_specs, tracker_specs = (
        {name: spec for header in headers for name, spec in header.specs_by_name(kind).items()}
        for kind in ("mutator", "coverage")
    )
    # A mutator searches if it did so in any campaign, and those that search come first.
    mutators: dict[str, MutatorInfo] = {}
    for name, info in (item for header in headers for item in header.components.mutators.items()):
        mutators[name] = replace(
            info, proof_only=info.proof_only and mutators.get(name, info).proof_only
        )
    mutators = dict(sorted(mutators.items(), key=lambda item: item[1].proof_only))
    with_layers = next((header for header in headers if header.layer_map), first)
    settings = {
        "mutator": [mutator_specs[name] for name in mutators],
        "coverage": list(tracker_specs.values()),
        "layers": with_layers.settings.get("layers"),
        "findings_per_seed": max(header.settings["findings_per_seed"] for header in headers),
    }
    components = replace(
        first.components,
        mutators=mutators,
        trackers=list(tracker_specs),
        claim=max((header.components.claim for header in headers), key=len),
        declared={k: v for header in headers[::-1] for k, v in header.components.declared.items()},
    )
    return replace(
        first,
        revision=1 + max(header.revision for header in headers),
        settings=first.settings | settings,
        components=components,
        profiled=any(header.profiled for header in headers),
        plugins=sorted({name for header in headers for name in header.plugins}),
        layer_map=with_layers.layer_map,
    )


def _rearranged(part: CorpusState, header: Header) -> CorpusState:
    """Return `part` with its mutators and trackers numbered as in `header`, which may have more."""
    old, new = part.header.components, header.components
    mutators = [list(new.mutators).index(name) for name in old.mutators]
    trackers, count = [new.trackers.index(name) for name in old.trackers], len(new.mutators)
    return replace(
        part,
        header=header,
        resume_state=part.resume_state if old == new else replace(part.resume_state, arrays={}),
        counters_by_stream={
            name: each.rearranged(mutators, count) for name, each in part.counters_by_stream.items()
        },
        seed_flags=part.seed_flags.rearranged(mutators, count),
        findings=[replace(finding, model=header.model_id) for finding in part.findings],
        queue=None if part.queue is None else part.queue.renumbered(mutators, trackers),
    )


def with_proof_mutator(state: CorpusState, name: str, spec: str) -> CorpusState:
    """Return the campaign with one more mutator, which only names the region of a proof.

    The search goes on exactly as before. The caller fills in the mutator's region and limits once
    it has made the mutator.
    """
    old = state.header
    mutators = old.components.mutators | {name: MutatorInfo("transform", "", proof_only=True)}
    header = replace(
        old,
        revision=old.revision + 1,
        settings=old.settings | {"mutator": [*old.settings["mutator"], spec]},
        components=replace(old.components, mutators=mutators),
    )
    # No mutator changes its number, so the queue and the resume state stay as they are.
    return replace(
        _rearranged(replace(state, queue=None), header),
        states=state.states | {f"mutator/{name}": ComponentState(None, {})},
        resume_state=state.resume_state,
        queue=state.queue,
    )


def _with_all_seeds(parts: Sequence[CorpusState]) -> CorpusState:
    """Return the first campaign, with any seeds that a salvage lost filled in from the others."""
    first = parts[0]
    seeds, usable, present = first.seeds, first.table.usable, first.table.has_input
    for part in parts[1:]:
        found = part.table.has_input & ~present
        if found.any():
            seeds = seeds.copy()
            seeds[found] = part.seeds[found]
        usable, present = usable | part.table.usable, present | found
    table = replace(first.table, usable=usable, lost=None if present.all() else ~present)
    return replace(first, seeds=seeds, table=table)


def _merged_flags(
    parts: Sequence[CorpusState],
    queries: int,
    findings: Sequence[FindingRecord],
    kept: Sequence[FindingRecord],
) -> SeedFlags:
    """Unite the seed flags, and set `findings_when_full` for the `findings` that are not `kept`.

    The campaigns count as having run side by side. So a seed that broke late in one campaign broke
    late among the merged `queries` too.
    """
    merged = SeedFlags.empty(*parts[0].seed_flags.tried.shape)
    code = next((int(part.seed_flags.code[0]) for part in parts if part.seed_flags.code[0]), 0)
    start = max(int(part.seed_flags.start[0]) for part in parts)
    for part in parts:
        flags = copy.deepcopy(part.seed_flags.rescaled(part.counters.queries, start, queries))
        flags.move_to_code(code)
        merged.unite(flags)
    # A tracker that only one campaign has may have seen fewer seeds than those of the others.
    merged.seeds_shown[0] = min(part.seed_flags.seeds_shown[0] for part in parts)
    names, keys = list(parts[0].header.components.mutators), {finding.key for finding in kept}
    slots = Counter(finding.group for finding in kept)
    for finding in findings:
        if finding.key not in keys:
            mutator, seed = names.index(finding.mutator), finding.seed
            merged.findings_when_full[mutator, seed] = max(1, slots[seed, finding.region, ""])
    return merged


def _merged_state(
    merged: CorpusState, parts: Sequence[CorpusState], key: str, merge_tracker: TrackerMerger
) -> ComponentState:
    """Return the merged state of the component `key`. Only a tracker's states are combined.

    Any other component gets its state in the first campaign that has the component.
    """
    holders = [part for part in parts if key in part.states]
    first = holders[0].states[key]
    if key == SCHEDULER and not np.array_equal(holders[0].table.usable, merged.table.usable):
        return first.reset_copy()  # a scheduler's state depends on which seeds are in use
    if not key.startswith("tracker/"):
        return first
    states = list({part.states[key].digest: part.states[key] for part in holders}.values())
    if len(states) == 1:
        return first
    known = [state for state in states if state.values is not None]
    if known and (state := merge_tracker(merged, key.removeprefix("tracker/"), known)):
        return state
    # The tracker cannot merge. Unless the first campaign did all the work, a resume rebuilds it.
    has_all_work = all(
        name in holders[0].counters_by_stream
        and counters.sort_key <= holders[0].counters_by_stream[name].sort_key
        for name, counters in merged.counters_by_stream.items()
    )
    return first if has_all_work else max(states, key=lambda state: state.covered).reset_copy()


def _merged_resume_state(parts: Sequence[CorpusState], seconds: float) -> ResumeState:
    """Return the resume state of a merged campaign that has run for `seconds` in all.

    Each limit is the greatest of the parts', or None if any part has none. The time since the last
    finding, and since the last progress, is the shortest of any part.
    """

    def latest(times: Sequence[float | None]) -> Any:
        ends = (part.counters.seconds for part in parts)
        ages = [end - time for time, end in zip(times, ends, strict=True) if time is not None]
        return seconds - min(ages) if ages else None

    limits: dict[str, Any] = {n: [part.resume_state.limits[n] for part in parts] for n in LIMITS}
    return replace(
        parts[0].resume_state.for_copy(),
        limits={name: None if None in each else max(each) for name, each in limits.items()},
        last_finding=latest([part.resume_state.last_finding for part in parts]),
        last_progress=latest([part.resume_state.last_progress for part in parts]),
    )
