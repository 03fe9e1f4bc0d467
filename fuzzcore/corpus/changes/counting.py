"""Which findings and which attempts still count after a change."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import PAIR_BASE, SeedFlags
from fuzzcore.corpus.schema.findings import FindingRecord, Uncounted
from fuzzcore.corpus.schema.header import EXCEPTION, Header
from fuzzcore.corpus.schema.ranking import best_findings
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.state import CorpusState

#: A distance in float32 may be this many times the true one.
ROUNDING = 1 + 3e-7

Mask = NDArray[np.bool_]


def why_left_out(header: Header, table: SeedTable) -> Callable[[FindingRecord], Uncounted | None]:
    """Return a function that says why the campaign's claim leaves a finding out, if it does."""
    oracles, dropped = {*header.components.oracles, EXCEPTION}, table.dropped
    farthest = header.settings["radius"] * ROUNDING

    def reason(finding: FindingRecord) -> Uncounted | None:
        if finding.oracle not in oracles:
            return "oracle"
        if finding.region == "ball" and finding.distance > farthest:
            return "radius"
        return "dropped" if dropped[finding.seed] else None

    return reason


def recounted(state: CorpusState) -> CorpusState:
    """Return the state with each finding counted or not, and with seed flags that agree.

    No finding is lost. If one has two examples, an example that counts replaces one that does not.
    """
    header, usable, radius = state.header, state.table.usable, state.header.settings["radius"]
    left_out, counted, others = why_left_out(header, state.table), [], []
    for finding in (*state.findings, *state.uncounted):
        reason = left_out(finding)
        if finding.model != header.model_id and not finding.unconfirmed:
            finding = replace(finding, unconfirmed=True)
        if not reason and (finding.unconfirmed or not usable[finding.seed]):
            reason = "unconfirmed" if usable[finding.seed] else "skipped"
        if reason != finding.uncounted:
            finding = replace(finding, uncounted=reason)
        if reason:
            others.append(finding)
        elif finding.region == "ball" and finding.distance > radius:
            counted.append(replace(finding, distance=radius))
        else:
            counted.append(finding)
    counted = best_findings(counted, len(counted), state.dismissals)
    best = {finding.key: finding for finding in counted}
    for finding in sorted(others, key=lambda each: (each.unconfirmed, each.sort_key)):
        best.setdefault(finding.key, finding)
    uncounted = [finding for finding in best.values() if finding.uncounted]
    state = replace(state, findings=counted, uncounted=uncounted)
    return replace(state, seed_flags=_agreeing_flags(state))


def mutators_in(header: Header, region: str) -> Mask:
    """Return `[mutators]`: those whose mutants lie in this region."""
    return np.array([each.region == region for each in header.components.mutators.values()])


def without_attempts(
    state: CorpusState, mutators: Mask | bool = True, seeds: Mask | bool = True
) -> CorpusState:
    """Return the state in which a gate needs new attempts by these mutators on these seeds."""
    flags = copy.deepcopy(state.seed_flags)
    cells = np.zeros_like(flags.tried) | np.asarray(mutators)[..., None] & seeds
    _forget_attempts(state.header, flags, cells)
    return replace(state, seed_flags=flags)


def without_breaks(state: CorpusState, mutators: Mask | bool = True) -> CorpusState:
    """Return the state without what these mutators have broken. `recounted` marks what holds."""
    flags = copy.deepcopy(state.seed_flags)
    _forget_breaks(flags, np.zeros_like(flags.tried) | np.asarray(mutators)[..., None])
    flags.pairs = flags.pairs[:0]
    return replace(state, seed_flags=flags)


def without_rates(state: CorpusState, mutators: Mask | bool = True) -> CorpusState:
    """Return the state in which the failure rates of these mutators are estimated anew."""
    streams = state.counters_by_stream.items()
    return replace(state, counters_by_stream={n: c.without_rates(mutators) for n, c in streams})


def _forget_attempts(header: Header, flags: SeedFlags, cells: Mask) -> None:
    """Forget the search in these `[mutators, seeds]` cells. A proof keeps its own record."""
    is_proof = np.array([each.proof_only for each in header.components.mutators.values()])
    cells = cells & ~is_proof[:, None]
    for grid in (flags.judged, flags.steps, flags.zero_gradient, flags.visits):
        grid[cells] = 0
    flags.tried &= ~cells | flags.broken
    in_ball = cells[mutators_in(header, "ball")].any(0)
    for row in (flags.nearness, flags.random_nearness, flags.random_slack):
        row[in_ball] = 0


def _forget_breaks(flags: SeedFlags, cells: Mask) -> None:
    for grid in (flags.broken, flags.failed, flags.on_target, flags.findings_when_full):
        grid[cells] = 0


def _agreeing_flags(state: CorpusState) -> SeedFlags:
    """Return flags in which a seed is broken if, and only if, it has a finding.

    A dropped seed keeps its flags, for the day when it is taken back. The totals leave it out.
    """
    header, flags = state.header, copy.deepcopy(state.seed_flags)
    numbers = {name: number for number, name in enumerate(header.components.mutators)}
    waiting = (each for each in state.uncounted if each.uncounted == "dropped")
    has_made = np.zeros_like(flags.broken)
    by_region = {region: np.zeros_like(state.table.usable) for region in ("ball", "transform")}
    for finding in (*state.findings, *(each for each in waiting if not each.unconfirmed)):
        has_made[numbers[finding.mutator], finding.seed] = True
        by_region[finding.region][finding.seed] = True
    may_be_broken = np.stack([by_region[m.region] for m in header.components.mutators.values()])
    is_lost = flags.broken & ~may_be_broken & ~has_made
    for region in by_region:  # The search of a broken seed may have been short.
        members = mutators_in(header, region)
        cells = members[:, None] & is_lost[members].any(0)
        _forget_breaks(flags, cells)
        _forget_attempts(header, flags, cells)
    for grid in (flags.attempted, flags.tried, flags.broken):
        grid |= has_made
    is_broken = flags.broken.any(0)
    flags.broken_at[is_broken & (flags.broken_at == 0)] = 1
    flags.broken_at[~is_broken] = 0
    if header.task.has_classes:
        kept = np.setdiff1d(flags.pairs, _pairs(state.uncounted))
        flags.pairs = np.union1d(kept, _pairs(state.findings))
    return flags


def _pairs(findings: Iterable[FindingRecord]) -> NDArray[np.int64]:
    wrong = (each for each in findings if each.predicted not in (-1, each.label))
    return np.array([each.label * PAIR_BASE + each.predicted for each in wrong], np.int64)
