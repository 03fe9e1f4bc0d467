"""The union of campaigns on one model.

The first campaign's seeds come first, and its findings keep their ids. Nothing else depends on the
order of the campaigns, and naming one twice changes nothing.
"""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.agreement import require_same_answers, require_same_definition
from fuzzcore.corpus.alignment import SeedUnion
from fuzzcore.corpus.changes.counting import mutators_in, recounted, without_attempts
from fuzzcore.corpus.changes.definition import rearranged, redefined
from fuzzcore.corpus.changes.gallery import with_other_gallery
from fuzzcore.corpus.changes.geometry import united_space
from fuzzcore.corpus.changes.saving import with_edit
from fuzzcore.corpus.changes.seeds import ExampleReader, with_other_neighbours, with_space
from fuzzcore.corpus.schema.conditions import StoredScores
from fuzzcore.corpus.schema.counters import LIMITS, Counters, Outdated, ResumeState, SeedFlags
from fuzzcore.corpus.schema.dismissals import Dismissals
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header, MutatorInfo, context_of
from fuzzcore.corpus.schema.old_ids import OldIds
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.queue import CELLS, StoredQueue
from fuzzcore.corpus.schema.ranking import best_findings
from fuzzcore.corpus.state import ComponentState, CorpusState, component_keys
from fuzzcore.errors import InputError
from fuzzcore.inputs.features import without_inferred

#: A function that merges the states of one tracker, or returns None if that tracker cannot. It
#: takes the merged campaign, the tracker's name, the states, and whether those are of its seeds.
TrackerMerger = Callable[[CorpusState, str, Sequence[ComponentState], bool], ComponentState | None]


def union(
    sources: Mapping[str, CorpusState],
    examples: Mapping[str, ExampleReader],
    merge_tracker: TrackerMerger,
    into: str | None = None,
) -> tuple[CorpusState, ExampleReader]:
    """Merge campaigns, which are given by their names. Raise InputError if two do not fit.

    Whatever cannot be combined is taken from the campaign with the most samples. If the result
    is to replace the source `into`, that one's ids come before those of the first.

    Returns:
        The merged campaign, and a reader of its examples, which uses the sources' `examples`.
    """
    sources = {name: _up_to_date(part, sources) for name, part in sources.items()}
    require_same_definition(sources)
    seeds = SeedUnion(sources)
    require_same_answers(sources, seeds)
    if not seeds.table.usable.any():
        raise InputError("each seed is dropped in one of the campaigns.", "Undo some of the drops.")
    stored = {
        (int(seeds.places[name][finding.seed]), finding.checksum): (name, finding)
        for name, part in sources.items()
        for finding in part.every_finding
    }

    def example_of(finding: FindingRecord) -> NDArray[Any]:
        name, original = stored[finding.seed, finding.checksum]
        return examples[name](original)

    (first_name, first), space = next(iter(sources.items())), _space_of_all(sources)
    has_more = len(seeds.table) > len(first.table)
    parts, first_seeds = {}, first.header.first_seeds or (len(first.table) if has_more else None)
    for name, part in sources.items():
        if without_inferred(part.header.space) != without_inferred(space):
            part = with_space(part, space, examples[name])
        if not seeds.have_same_origin(name, first_name):
            part = _under_claim_of(first.header, part)
        were_kept, before = np.zeros_like(seeds.table.usable), len(part.table)
        were_kept[seeds.places[name]] = ~part.table.dropped
        part = seeds.aligned(name, part)
        if part.header.task.has_gallery and (seeds.places[name] != np.arange(before)).any():
            part = with_other_gallery(part)  # Its findings name seeds that have moved.
        if (were_kept == part.table.dropped).any():
            part = with_other_neighbours(part, were_kept, before, example_of)
        parts[name] = replace(part, header=replace(part.header, first_seeds=first_seeds))
    ids = OldIds(*(parts[name].every_finding for name in (into or first_name, *parts)))
    named = [_with_ids(part, ids) for part in parts.values()]
    merged = _united(named, len(first.table), seeds.is_common, merge_tracker)
    if more := len(merged.table) - len(first.table):
        merged = with_edit(merged, f"merged in {more:,} more seeds")
    return merged, example_of


def _with_ids(part: CorpusState, ids: OldIds) -> CorpusState:
    """Return a campaign whose findings have the ids that they will have in the merged one."""
    return replace(
        part,
        findings=list(map(ids.applied_to, part.findings)),
        retired=list(map(ids.applied_to, part.retired)),
        uncounted=list(map(ids.applied_to, part.uncounted)),
    )


def _space_of_all(sources: Mapping[str, CorpusState]) -> Any:
    spaces: list[Any] = [part.header.space for part in sources.values()]
    return reduce(united_space, spaces)


def _up_to_date(part: CorpusState, sources: Mapping[str, CorpusState]) -> CorpusState:
    """Return a campaign with the radius and the oracles that a later copy of it was given."""
    old = part.header
    later = [
        each
        for each in sources.values()
        if (each.header.id, each.header.model_id) == (old.id, old.model_id)
        and set(each.header.edits) > set(old.edits)
    ]
    if not later:
        return part
    latest = max(later, key=lambda each: len(each.header.edits))
    new, keys = latest.header.components, ("radius", "oracle")
    settings = old.settings | {key: latest.header.settings[key] for key in keys}
    if settings == old.settings or not np.array_equal(latest.seeds[: len(part.seeds)], part.seeds):
        return part
    mutators = {
        name: replace(info, region=new.mutators.get(name, info).region)
        for name, info in old.components.mutators.items()
    }
    components = replace(new, mutators=mutators, trackers=old.components.trackers)
    passing = latest.table.passing[: len(part.table)] & part.table.has_input
    return redefined(part, replace(old, settings=settings, components=components), passing)


def _under_claim_of(first: Header, part: CorpusState) -> CorpusState:
    """Return a campaign that began with other seeds than the first, under the first's claim.

    An oracle may have taken a limit from the seeds. What it found by another limit does not count
    until a resume has judged it again.
    """
    header, claim = part.header, first.components.claim
    if header.components.claim == claim or context_of(header) != context_of(first):
        return part
    doubted = [replace(each, unconfirmed=True) for each in (*part.findings, *part.uncounted)]
    proofs = part.proofs.reopened()
    for proof in proofs.all.values():
        text = proof.proof_spec.text.replace(header.components.claim, claim)
        proof.proof_spec = replace(proof.proof_spec, text=text)
    header = replace(header, components=replace(header.components, claim=claim))
    count = len(part.table)
    outdated = Outdated(count, verdicts=list(range(count)), passing=True)
    resume_state = part.resume_state.with_outdated(outdated)
    part = replace(without_attempts(part), header=header, proofs=proofs, resume_state=resume_state)
    return recounted(replace(part, findings=[], uncounted=doubted))


def _united(
    parts: list[CorpusState], first_seeds: int, have_same_seeds: bool, merge_tracker: TrackerMerger
) -> CorpusState:
    """Merge campaigns that `SeedUnion` has aligned. The first had `first_seeds` seeds."""
    first = parts[0]
    have_same_seeds &= not any(_seeds_known(part) for part in parts)
    # The states that are kept for each seed fit only the first campaign's ids.
    parts = sorted(parts, key=lambda p: (have_same_seeds or p is first, _priority(p)), reverse=True)
    proofs = StoredProofs.merged([(part.header, part.proofs) for part in parts])
    header = _merged_header([part.header for part in parts])
    parts = [_rearranged(part, header, have_same_seeds) for part in parts]
    # Campaigns that share a stream of random numbers share its work, which must count only once.
    streams: dict[str, Counters] = {}
    for name, counters in (item for part in parts for item in part.counters_by_stream.items()):
        streams[name] = max(streams.get(name, counters), counters, key=lambda c: c.sort_key)
    findings = [finding for part in parts for finding in part.findings]
    retired = [finding for part in parts for finding in part.retired]
    dismissals = Dismissals.union(part.dismissals for part in parts)
    kept = best_findings(findings, header.settings["findings_per_seed"], dismissals)
    queues = [part.queue for part in parts if part.queue is not None]
    has_error = any(part.stopped == "error" for part in parts)
    merged = replace(
        parts[0],
        class_names=max((part.class_names for part in parts), key=lambda each: len(each or ())),
        stopped="error" if has_error else (parts[0].stopped or "signal"),
        counters_by_stream=streams,
        seed_flags=_merged_flags(
            parts, sum(each.queries for each in streams.values()), findings, kept
        ),
        findings=kept,
        retired=best_findings(retired, len(retired)),
        uncounted=[finding for part in parts for finding in part.uncounted],
        dismissals=dismissals,
        proofs=proofs,
        scores=StoredScores.union(part.scores for part in parts),
        queue=StoredQueue.union(queues) if queues else None,
    )
    resume_state = _merged_resume_state(parts, merged.counters.seconds)
    if not have_same_seeds:
        every_seed = list(range(len(merged.table)))
        outdated = Outdated(_seeds_known(parts[0]) or first_seeds, verdicts=every_seed)
        resume_state = replace(
            resume_state, outdated=outdated | (resume_state.outdated or outdated)
        )
    if header.edits or not have_same_seeds:
        merged = recounted(_without_partial_attempts(merged))
    states = {
        key: _merged_state(merged, parts, key, merge_tracker, have_same_seeds)
        for key in component_keys(header)
    }
    return replace(merged, states=states, resume_state=resume_state)


def _seeds_known(part: CorpusState) -> int | None:
    return (part.resume_state.outdated or Outdated()).seeds


def _without_partial_attempts(merged: CorpusState) -> CorpusState:
    """Forget the transformations' attempts on each seed that one of them has never had.

    A gate counts their samples together, so it would take that one as tried too.
    """
    header = merged.header
    searches = [each.searches for each in header.components.mutators.values()]
    in_region, tried = mutators_in(header, "transform"), merged.seed_flags.attempted
    if (in_region & searches).sum() < 2:
        return merged
    return without_attempts(merged, in_region, np.asarray(~tried[in_region & searches].all(0)))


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


def _merged_header(headers: Sequence[Header]) -> Header:
    """Return the first header as a new revision, with the mutators, trackers and plugins of all."""
    first = headers[0]
    mutator_specs, tracker_specs = (
        {name: spec for header in headers for name, spec in header.specs_by_name(kind).items()}
        for kind in ("mutator", "coverage")
    )
    # A mutator searches if it did so in any campaign, unless it was removed since.
    mutators: dict[str, MutatorInfo] = {}
    for name, info in (item for header in headers for item in header.components.mutators.items()):
        known = mutators.get(name, info)
        mutators[name] = replace(
            info,
            proof_only=info.proof_only and known.proof_only,
            removals=max(info.removals, known.removals),
            excluded=sorted({*info.excluded, *known.excluded}),
        )
    if first.components.searching and not any(each.searches for each in mutators.values()):
        raise InputError("each mutator is removed in one of the campaigns.", "Add one to either.")
    first = first.with_mutators(mutators, mutator_specs)
    with_layers = next((header for header in headers if header.layer_map), first)
    settings = {
        "coverage": list(tracker_specs.values()),
        "layers": with_layers.settings.get("layers"),
        "findings_per_seed": max(header.settings["findings_per_seed"] for header in headers),
    }
    components = replace(
        first.components,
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
        edits=sorted({edit for header in headers for edit in header.edits}, key=lambda e: e.time),
    )


def _rearranged(part: CorpusState, header: Header, have_same_seeds: bool) -> CorpusState:
    """Return `part` with its mutators and trackers numbered as in `header`, which may have more."""
    is_alike = have_same_seeds and part.header.components == header.components
    return replace(
        rearranged(part, header),
        resume_state=part.resume_state if is_alike else replace(part.resume_state, arrays={}),
        findings=[replace(finding, model=header.model_id) for finding in part.findings],
        uncounted=[replace(finding, model=header.model_id) for finding in part.uncounted],
    )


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
            merged.findings_when_full[mutator, seed] = max(1, slots[*finding.group[:2], ""])
    return merged


def _merged_state(
    merged: CorpusState,
    parts: Sequence[CorpusState],
    key: str,
    merge_tracker: TrackerMerger,
    have_same_seeds: bool,
) -> ComponentState:
    """Return the merged state of the component `key`. Only a tracker's states are combined.

    Any other component gets its state in the first campaign that has the component.
    """
    holders = [part for part in parts if key in part.states]
    first, name = holders[0].states[key], key.removeprefix("tracker/")
    if not key.startswith("tracker/"):
        return first if have_same_seeds or holders[0] is parts[0] else first.reset_copy()
    states = list({part.states[key].digest: part.states[key] for part in holders}.values())
    if len(states) == 1 and have_same_seeds:
        return first
    known = [state for state in states if state.values is not None]
    if not have_same_seeds:
        keys = np.empty(0, np.int64) if merged.queue is None else merged.queue.columns["keys"]
        has_cells = (keys // CELLS == merged.header.components.trackers.index(name)).any()
        state = merge_tracker(merged, name, known, False) if known and not has_cells else None
        return state or max(states, key=lambda state: state.covered).reset_copy()
    if known and (state := merge_tracker(merged, name, known, True)):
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
    outdated = [each for part in parts if (each := part.resume_state.outdated)]
    return replace(
        parts[0].resume_state.for_copy(),
        outdated=reduce(Outdated.__or__, outdated) if outdated else None,
        limits={name: None if None in each else max(each) for name, each in limits.items()},
        last_finding=latest([part.resume_state.last_finding for part in parts]),
        last_progress=latest([part.resume_state.last_progress for part in parts]),
    )
