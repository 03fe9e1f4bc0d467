"""Adding and dropping seeds, and widening a table's bounds to hold new seeds."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.changes.counting import (
    ROUNDING,
    mutators_in,
    recounted,
    without_attempts,
    without_rates,
)
from fuzzcore.corpus.changes.gallery import with_other_gallery
from fuzzcore.corpus.changes.geometry import Space, distances, least_gaps, near_any, neighbours
from fuzzcore.corpus.schema.counters import Outdated
from fuzzcore.corpus.schema.dismissals import Dismissals, is_about
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.groups import filled
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.state import SCHEDULER, ComponentState, CorpusState
from fuzzcore.inputs.features import describe_bounds

#: Reads a finding's example, in its stored form.
ExampleReader = Callable[[FindingRecord], NDArray[Any]]

_EXAMPLES_AT_ONCE = 1024


def input_digest(stored: NDArray[Any]) -> bytes:
    """Return a digest of one input in stored form. Adding 0 makes -0.0 the same as 0.0."""
    return hashlib.sha256((stored + 0).tobytes()).digest()


def ids_by_input(table: SeedTable, seeds: NDArray[Any]) -> defaultdict[bytes, list[int]]:
    """Return the ids of the seeds that have each input, by its `input_digest`."""
    ids = defaultdict(list)
    for seed in np.flatnonzero(table.has_input).tolist():
        ids[input_digest(seeds[seed])].append(seed)
    return ids


def joined(old: SeedTable, new: SeedTable) -> SeedTable:
    """Return a table of both tables' seeds. Those of `new` take the next rows."""
    new = replace(new, rows=old.rows.max() + 1 + np.arange(len(new)))

    def both(name: str) -> NDArray[Any]:
        return np.concatenate([getattr(old, name), getattr(new, name)])

    has_names, has_input = old.names or new.names, both("has_input")
    names = [table.name(seed) for table in (old, new) if has_names for seed in range(len(table))]
    is_partly_tested = old.full_labels is not None or new.full_labels is not None
    has_clean_scores = old.clean_scores is not None and new.clean_scores is not None
    count = len(old) + len(new)
    table = SeedTable(
        rows=both("rows"),
        labels=both("labels"),
        scores=both("scores"),
        usable=both("usable"),
        names=names or None,
        targets=None if old.targets is None else both("targets"),
        lost=None if has_input.all() else ~has_input,
        full_labels=both("given_labels") if is_partly_tested else None,
        groups=filled(old.groups, count, new.groups, range(len(old), count)),
        clean_scores=both("clean_scores") if has_clean_scores else None,
    )
    return table.in_use(both("passing"), both("drop_counts"))


def with_seeds(state: CorpusState, table: SeedTable, inputs: NDArray[Any]) -> CorpusState:
    """Return the state with these seeds after its own. It needs no findings and no queue."""
    before, header = len(state.table), state.header
    places, after = np.arange(before), before + len(table)
    flags = state.seed_flags.placed(places, after)
    flags.added_at[before:] = state.counters.queries
    state = replace(
        state,
        header=replace(header, first_seeds=header.first_seeds or before),
        table=joined(state.table, table),
        seeds=np.concatenate([state.seeds, inputs]),
        seed_flags=flags,
        proofs=state.proofs.placed(places, after),
        scores=state.scores.placed(places, after),
    )
    if header.task.has_gallery:
        state = with_other_gallery(state)
    return _with_other_seeds(state, before, _affected(state, np.arange(before, after))[:before])


def with_drops(
    state: CorpusState, ids: NDArray[np.int64], example_of: ExampleReader
) -> CorpusState:
    """Return the state with each of these seeds dropped or, if it is dropped, taken back."""
    drops = state.table.drop_counts.copy()
    drops[ids] += 1
    were_kept = ~state.table.dropped
    state = replace(state, table=state.table.in_use(state.table.passing, drops))
    return with_other_neighbours(state, were_kept, len(state.table), example_of)


def with_other_neighbours(
    state: CorpusState, were_kept: NDArray[np.bool_], before: int, example_of: ExampleReader
) -> CorpusState:
    """Return the state after seeds have come and gone, without running the model.

    `were_kept` is `[seeds]`: those that the search knew, and had not dropped. It knew `before`.
    """
    is_kept = ~state.table.dropped
    gone, arrived = np.flatnonzero(were_kept & ~is_kept), np.flatnonzero(is_kept & ~were_kept)
    if state.header.task.has_gallery:
        state = with_other_gallery(state, None if len(arrived) else set(gone.tolist()))
    is_unconfirmed = np.zeros_like(is_kept)
    is_unconfirmed[[each.seed for each in state.uncounted if each.unconfirmed]] = True
    if state.counters.abstained.any() or is_unconfirmed.any():
        # The seeds that go may have excused failures, which the search must now find.
        state = without_attempts(state, mutators_in(state.header, "ball"), _affected(state, gone))
    # A seed that comes may excuse a finding, and one that goes may have excused it.
    state = _with_other_seeds(state, before, _affected(state, arrived) | is_unconfirmed)
    findings = (*state.findings, *state.uncounted)
    return with_unconfirmed(state, set(excused_by(state, arrived, findings, example_of)))


def with_unconfirmed(state: CorpusState, keys: Container[str]) -> CorpusState:
    """Return the state in which these findings do not count, until they are judged again."""
    both = (*state.findings, *state.uncounted)
    findings = [replace(each, unconfirmed=True) if each.key in keys else each for each in both]
    return recounted(replace(state, findings=findings, uncounted=[]))


def excused_by(
    state: CorpusState,
    ids: NDArray[np.int64],
    findings: Iterable[FindingRecord],
    example_of: ExampleReader,
) -> Iterator[str]:
    """Yield the keys of the findings that one of the seeds `ids` would excuse, as `adjacency` does.

    That seed has another label, and is as near to the example as the finding's own seed. A claim
    may also excuse all that lies within the radius. This needs no model.
    """
    header, by_group = state.header, defaultdict(list)
    if not (header.components.compares_seeds and len(ids)):
        return
    least = header.settings["radius"] if "within the radius" in header.components.claim else 0
    groups = state.table.labels if header.task.has_classes else np.arange(len(state.table))
    gaps, group_of = least_gaps(header, state.seeds, ids, groups).tolist(), groups.tolist()
    for finding in findings:
        # By the triangle inequality, most examples need not be read.
        reach = (finding.distance + max(least, finding.distance)) * ROUNDING
        if finding.region == "ball" and gaps[finding.seed] <= reach:
            by_group[group_of[finding.seed]].append(finding)
    for group, members in by_group.items():
        others = state.seeds[ids[groups[ids] != group]]
        for start in range(0, len(members), _EXAMPLES_AT_ONCE):
            some = members[start : start + _EXAMPLES_AT_ONCE]
            examples = np.stack(list(map(example_of, some)))
            own = distances(header, examples, state.seeds[[finding.seed for finding in some]])
            is_excused = near_any(header, examples, others, own.clip(min=least))
            yield from (finding.key for finding in compress(some, is_excused))


def with_space(state: CorpusState, space: Space, example_of: ExampleReader) -> CorpusState:
    """Return the state in a table's space with wider bounds.

    Distances are shares of the bounds, so they shrink, and each ball holds all that it held. What
    was searched or proved is only a part of the new ball.
    """
    old, header = state.header, replace(state.header, space=dict(space))

    def measured(findings: list[FindingRecord]) -> list[FindingRecord]:
        if not findings:
            return []
        examples, seeds = np.stack(list(map(example_of, findings))), [e.seed for e in findings]
        pairs = zip(findings, distances(header, examples, state.seeds[seeds]).tolist(), strict=True)
        return [replace(each, distance=min(distance, each.distance)) for each, distance in pairs]

    groups = [measured(each) for each in (state.findings, state.retired, state.uncounted)]
    judged = {key: dict(kinds) for key, kinds in state.dismissals.judged.items()}
    for before, after in zip(state.every_finding, (e for g in groups for e in g), strict=True):
        ratio = after.distance / before.distance if before.distance else 1
        for kind, each in state.dismissals.judged.get(before.shared_key, {}).items():
            if is_about(kind, before):
                judged[before.shared_key][kind] = each._replace(distance=ratio * each.distance)
    proofs = state.proofs.reopened()
    for proof in proofs.all.values():
        spec = proof.proof_spec
        was, now = (describe_bounds(each.space, "linf", spec.radius) for each in (old, header))
        proof.proof_spec = replace(spec, text=spec.text.replace(was, now))
    suspects = list(range(len(state.table))) if header.components.compares_seeds else []
    state = replace(
        without_rates(without_attempts(state)),
        header=header,
        findings=groups[0],
        retired=groups[1],
        uncounted=groups[2],
        dismissals=Dismissals(judged),
        proofs=proofs,
        resume_state=state.resume_state.with_outdated(Outdated(goals=True, verdicts=suspects)),
    )
    return recounted(state)


def _affected(state: CorpusState, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return `[seeds]`: those near which an oracle's verdicts may depend on the seeds `ids`."""
    if not state.header.components.compares_seeds:
        return np.zeros_like(state.table.usable)
    return neighbours(state.header, state.seeds, ids)


def _with_other_seeds(state: CorpusState, before: int, suspects: NDArray[np.bool_]) -> CorpusState:
    """Return the state after the seeds in use have changed. There were `before` seeds in all."""
    outdated = Outdated(seeds=before, verdicts=np.flatnonzero(suspects).tolist())
    return replace(
        without_rates(state),  # A failure rate is over the seeds in use, each with equal weight.
        states=state.states | {SCHEDULER: ComponentState(None, {})},
        resume_state=state.resume_state.with_outdated(outdated),
    )
