"""Judging stored findings again, after a change that may have altered the oracles' verdicts."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.header import claim_of_all, with_declarations
from fuzzcore.campaign.preflight.model import choose_usable_seeds, without_failing_seeds
from fuzzcore.campaign.stored_answers import StoredAnswers
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.changes.counting import recounted, without_rates
from fuzzcore.corpus.changes.definition import with_other_oracles
from fuzzcore.corpus.changes.seeds import ExampleReader
from fuzzcore.corpus.schema.counters import Outdated
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header, claim_changes
from fuzzcore.corpus.schema.old_ids import OldIds
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.evaluator import Candidates, Evaluated, Evaluator
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.engine.rebuild import stored_samples
from fuzzcore.errors import InputError, log
from fuzzcore.target.executor import Executor


def with_current_claims(
    state: CorpusState, old: Header, specs: ComponentSpecs, oracles: Sequence[GuardedOracle]
) -> CorpusState:
    """Return the state under the claims that the oracles make now, if those differ from `old`'s.

    A plugin's oracle may take a limit from the seeds or the radius. It is then another oracle.
    """
    header = with_declarations(state.header, specs, [], oracles)
    if not (changes := list(claim_changes(old, header))):
        return state
    for what, before, after in changes:
        log.info(f"{what} has changed from {before} to {after}, so its findings are judged again.")
    header = replace(header, components=replace(header.components, claim=claim_of_all(oracles)))
    resume_state = state.resume_state.with_outdated(Outdated(passing=True))
    state = replace(state, header=header, resume_state=resume_state)
    return recounted(with_other_oracles(state, old, header.components.oracles))


def passing_seeds(
    table: SeedTable, setup: Setup, target: Executor, oracles: Sequence[GuardedOracle]
) -> NDArray[np.bool_]:
    """Return `[seeds]`: those that the task and these oracles let be fuzzed."""
    accepted = choose_usable_seeds(target, setup.task_plugin, setup.seeds, setup.space)
    passing = without_failing_seeds(accepted, setup, target, oracles) & table.has_input
    if not (passing & ~table.dropped).any():
        raise InputError("these oracles fail every seed that is in use.", "Choose others.")
    return passing


def rechecked(
    state: CorpusState,
    evaluator: Evaluator,
    mutators: Sequence[GuardedMutator],
    example_of: ExampleReader,
    most_findings: float = math.inf,
) -> CorpusState:
    """Return the state after the findings of the seeds in `Outdated.verdicts` were judged again.

    A finding that no longer fails is kept as unconfirmed. An example that fails another oracle
    becomes a finding of that oracle too. A finding stays as it is if only its mutator can tell the
    right answer, and is not among the `mutators`. The seeds that would take it beyond
    `most_findings` are left for later.
    """
    outdated = state.resume_state.outdated
    if not (outdated and outdated.verdicts):
        return state
    if outdated.passing:
        passing = passing_seeds(state.table, evaluator.setup, evaluator.target, evaluator.oracles)
        table = state.table.in_use(passing, state.table.drop_counts)
        state, outdated = (
            replace(without_rates(state), table=table),
            replace(outdated, passing=False),
        )
    infos, is_suspect = state.header.components.mutators, np.zeros_like(state.table.usable)
    counts = Counter(each.seed for each in (*state.findings, *state.uncounted))
    done = int((np.cumsum([counts[seed] for seed in outdated.verdicts]) <= most_findings).sum())
    is_suspect[outdated.verdicts[:done]] = True
    is_suspect &= state.table.passing
    by_name = {each.name: each for each in mutators if not infos[each.name].is_removed}
    answers = StoredAnswers(state, evaluator.setup, evaluator.setup.seeds)
    suspects, findings = list[FindingRecord](), list[FindingRecord]()
    for finding in (*state.findings, *state.uncounted):
        is_due = is_suspect[finding.seed] and (finding.mutator in by_name or answers.knows(finding))
        (suspects if is_due else findings).append(finding)
    ids = OldIds(state.every_finding)
    for batch in _batches(suspects, evaluator.target.step_rows):
        mutator = by_name.get(batch[0].mutator)
        samples = stored_samples(
            evaluator.setup.seeds, batch, list(map(example_of, batch)), mutator
        )
        if mutator is None:
            samples = answers.applied_to(samples, batch)
        # The claim is about the whole ball, and not only about the example's own distance.
        samples = evaluator.admit(replace(samples, tight=False))
        with evaluator.target.on_reference():
            parts = evaluator.evaluate(samples, alone=True) if samples else []
        holding = {row for part in parts for row in _holding(evaluator, part, batch)}
        findings += (
            finding if row in holding else replace(finding, unconfirmed=True)
            for row, finding in enumerate(batch)
        )
        for part in parts:
            new = _new_findings(evaluator, part, batch, holding, state.header.model_id)
            findings += map(ids.applied_to, new)
    proofs = state.proofs.placed(np.arange(len(state.table)), len(state.table))
    proofs.reopen_seeds_without([each for each in findings if not each.unconfirmed])
    resume_state = replace(
        state.resume_state, outdated=replace(outdated, verdicts=outdated.verdicts[done:])
    )
    return recounted(
        replace(state, findings=findings, uncounted=[], proofs=proofs, resume_state=resume_state)
    )


def _batches(findings: list[FindingRecord], rows: int) -> Iterator[list[FindingRecord]]:
    """Yield the findings in batches that have one mutator and one region each."""

    def kind(finding: FindingRecord) -> tuple[str, str, int]:
        return finding.mutator, finding.region, len(finding.notes)

    for _, group in itertools.groupby(sorted(findings, key=kind), kind):
        while batch := list(itertools.islice(group, rows)):
            yield batch


def _holding(
    evaluator: Evaluator, part: Evaluated, batch: Sequence[FindingRecord]
) -> Iterator[int]:
    """Yield the positions in `batch` of the confirmed findings whose verdict is still the same."""
    results, names = part.results, evaluator.oracle_names[: len(part.results.failed)]
    for row, position in enumerate(part.samples.mutant_rows.tolist()):
        finding = batch[position]
        if finding.unconfirmed or finding.oracle not in evaluator.oracle_names:
            continue
        if finding.oracle in names:
            cell = names.index(finding.oracle), row
            if results.abstained[cell]:
                continue
            if results.failed[cell] and results.outcome[cell] == finding.outcome:
                yield position
                continue
        if evaluator.target.traits.nondeterministic:  # One more run of such a model shows nothing.
            yield position


def _new_findings(
    evaluator: Evaluator,
    part: Evaluated,
    batch: Sequence[FindingRecord],
    holding: set[int],
    model_id: str,
) -> Iterator[FindingRecord]:
    """Yield a finding for each confirmed failure of a batch, but not for those `holding`."""
    positions, is_new = part.samples.mutant_rows.tolist(), part.results.significant
    for row, position in enumerate(positions):
        if position in holding:
            is_new[:, row] &= np.not_equal(
                evaluator.oracle_names[: len(is_new)], batch[position].oracle
            )
    confirmed = evaluator.confirm(part, Candidates(*is_new.nonzero()))
    evidence = evaluator.evidence(part, confirmed, None, model_id)
    for (new, _), row in zip(evidence, confirmed.rows, strict=True):
        old = batch[positions[row]]
        is_same = (new.oracle, new.outcome) == (old.oracle, old.outcome)
        yield replace(
            new.described_like(old),
            trigger=old.trigger if is_same else "",
            minimized=old.minimized and is_same,
        )
