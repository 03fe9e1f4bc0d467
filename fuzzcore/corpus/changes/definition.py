"""Giving a campaign another radius, or other mutators, oracles and coverage criteria."""

import copy
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.changes.counting import (
    ROUNDING,
    mutators_in,
    recounted,
    without_attempts,
    without_breaks,
    without_rates,
)
from fuzzcore.corpus.changes.geometry import distances
from fuzzcore.corpus.schema.counters import Outdated
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header, MutatorInfo
from fuzzcore.corpus.schema.queue import CELLS, NONE, StoredQueue
from fuzzcore.corpus.state import ComponentState, CorpusState, component_keys

_FRESH = ComponentState(None, {})
#: The queue's inputs are measured this many values at a time.
_BLOCK_VALUES = 2**22


def redefined(state: CorpusState, header: Header, passing: NDArray[np.bool_]) -> CorpusState:
    """Return the campaign under a header with another radius or other components.

    The header must keep every mutator's name, since counters and findings refer to it. `passing` is
    `[seeds]`: those that its oracles let be fuzzed.
    """
    old = state.header
    state = _with_components(state, header)
    state = replace(state, table=state.table.in_use(passing, state.table.drop_counts))
    if old.settings["radius"] != header.settings["radius"]:
        state = _with_radius(state, old)
    before, after = old.specs_by_name("oracle"), header.specs_by_name("oracle")
    if before != after:
        others = [name for name, spec in after.items() if before.get(name) != spec]
        state = with_other_oracles(state, old, others)
    return recounted(state)


def rearranged(state: CorpusState, header: Header) -> CorpusState:
    """Return `state` with its mutators and trackers numbered as in `header`, which may have more.

    The queue must have no entries in the cells of a tracker that `header` lacks.
    """
    old, new = state.header.components, header.components
    mutators, count = [list(new.mutators).index(name) for name in old.mutators], len(new.mutators)
    trackers = [new.trackers.index(name) if name in new.trackers else 0 for name in old.trackers]
    return replace(
        state,
        header=header,
        counters_by_stream={
            name: each.rearranged(mutators, count)
            for name, each in state.counters_by_stream.items()
        },
        seed_flags=state.seed_flags.rearranged(mutators, count),
        queue=None if state.queue is None else state.queue.renumbered(mutators, trackers),
    )


def with_proof_mutator(state: CorpusState, name: str, spec: str) -> CorpusState:
    """Return the campaign with one more mutator, which only names the region of a proof.

    The search goes on exactly as before. The caller fills in the mutator's region and limits once
    it has made the mutator.
    """
    old = state.header
    mutators = old.components.mutators | {name: MutatorInfo("transform", "", proof_only=True)}
    header = old.with_mutators(mutators, old.specs_by_name("mutator") | {name: spec})
    # No mutator changes its number, so the queue stays as it is.
    return replace(
        rearranged(replace(state, queue=None), replace(header, revision=old.revision + 1)),
        states=state.states | {f"mutator/{name}": _FRESH},
        queue=state.queue,
    )


def _with_components(state: CorpusState, header: Header) -> CorpusState:
    """Return the state with only what still applies of its components' states and their queue."""
    old, kinds = state.header, {"mutator": "mutator", "oracle": "oracle", "coverage": "tracker"}
    before, after = (
        {f"{kinds[key]}/{n}": spec for key in kinds for n, spec in each.specs_by_name(key).items()}
        for each in (old, header)
    )
    mutators = header.components.mutators
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    changed |= {
        f"mutator/{name}"
        for name, info in old.components.mutators.items()
        if info.is_removed != mutators[name].is_removed
    }
    if (queue := state.queue) is not None:
        # NONE is -1, so it picks the extra item at the end of each list.
        of_mutator = np.array(
            [*(f"mutator/{n}" in changed for n in old.components.mutators), False]
        )
        of_tracker = np.array(
            [*(f"tracker/{n}" in changed for n in old.components.trackers), False]
        )
        is_gone = of_mutator[queue.columns["owners"]] | of_tracker[queue.columns["keys"] // CELLS]
        queue = queue.take(~is_gone)
    states = {k: _FRESH if k in changed else state.states[k] for k in component_keys(header)}
    # A tracker may keep goals for each mutator that builds on its own mutants.
    declared = old.components.declared | header.components.declared
    has_new_goals = any(declared[key].admits for key in changed & declared.keys())
    state = replace(
        rearranged(replace(state, queue=queue), header),
        states=states,
        resume_state=state.resume_state.with_outdated(Outdated(goals=has_new_goals)),
    )
    is_new = np.array([m.searches and f"mutator/{n}" in changed for n, m in mutators.items()])
    state = without_attempts(without_rates(state, is_new), is_new)
    is_transformation = mutators_in(header, "transform")
    if (is_new & is_transformation).any():
        # A gate counts the samples of all transformations together, and this one has had none.
        return without_attempts(state, is_transformation)
    return state


def _with_radius(state: CorpusState, old: Header) -> CorpusState:
    header, in_ball = state.header, mutators_in(state.header, "ball")
    was_in_ball = {name for name, info in old.components.mutators.items() if info.region == "ball"}
    in_ball |= [name in was_in_ball for name in header.components.mutators]
    state = without_rates(without_attempts(state, in_ball), in_ball)
    if header.settings["radius"] < old.settings["radius"]:
        proofs = copy.deepcopy(state.proofs)
        for proof in proofs.all.values():  # A counterexample holds, wherever the ball ends.
            proof.seeds["standing"] = proof.statuses(header, state.findings)
        # Coverage may have been reached outside the new ball.
        trackers = {f"tracker/{name}": _FRESH for name in header.components.trackers}
        state = replace(
            without_breaks(state, in_ball), proofs=proofs, states=state.states | trackers
        )
    suspects = {each.seed for each in state.uncounted if each.unconfirmed}
    if header.components.compares_seeds:
        suspects = set(range(len(state.table)))
    queue = None if state.queue is None else _in_ball(state.queue, state, old.settings["radius"])
    return with_new_goals(replace(state, queue=queue), sorted(suspects))


def _in_ball(queue: StoredQueue, state: CorpusState, old_radius: float) -> StoredQueue:
    """Return the queue without the entries that lie outside the ball, and with the new radius."""
    columns, radius = queue.columns, state.header.settings["radius"]
    stays = np.ones(len(columns["slots"]), np.bool_)
    entries = np.flatnonzero((columns["slots"] != NONE) & (columns["owners"] == NONE))
    rows = max(1, _BLOCK_VALUES // state.seeds[0].size)
    for part in (entries[start : start + rows] for start in range(0, len(entries), rows)):
        inputs, seeds = queue.inputs[columns["slots"][part]], state.seeds[columns["seed_ids"][part]]
        stays[part] = distances(state.header, inputs, seeds) <= radius * ROUNDING
    before, after = (np.float32(min(each, 1e30)) for each in (old_radius, radius))
    radii = np.where(columns["radii"] < before, columns["radii"].clip(max=after), after)
    return replace(queue, columns=columns | {"radii": radii}).take(stays)


def with_other_oracles(state: CorpusState, old: Header, others: Collection[str]) -> CorpusState:
    """Return the state in which nothing is known by the new oracles but the findings.

    The findings of the oracles called `others`, which have changed, count once they are confirmed.
    """

    def doubted(findings: list[FindingRecord]) -> list[FindingRecord]:
        return [replace(e, unconfirmed=True) if e.oracle in others else e for e in findings]

    proofs, claims = state.proofs.reopened(), (old.components.claim, state.header.components.claim)
    for proof in proofs.all.values():
        proof.proof_spec = replace(proof.proof_spec, text=proof.proof_spec.text.replace(*claims))
    state = replace(
        without_rates(without_attempts(without_breaks(state))),
        findings=doubted(state.findings),
        uncounted=doubted(state.uncounted),
        proofs=proofs,
    )
    outdated = Outdated(seeds=len(state.table))  # The oracles may skip other seeds.
    state = replace(state, resume_state=state.resume_state.with_outdated(outdated))
    return with_new_goals(state, list(range(len(state.table))))


def with_new_goals(state: CorpusState, suspects: list[int]) -> CorpusState:
    """Return the state for a search that starts again, once these seeds' findings are judged."""
    flags = replace(state.seed_flags, start=np.array([state.counters.queries], np.int64))
    resume_state = state.resume_state.with_outdated(Outdated(goals=True, verdicts=suspects))
    return replace(state, seed_flags=flags, resume_state=resume_state)
