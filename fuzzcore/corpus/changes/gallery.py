"""A change of the seeds in a campaign whose task compares each answer with those for all seeds."""

from collections.abc import Container
from dataclasses import replace

from fuzzcore.corpus.changes.counting import recounted, without_attempts
from fuzzcore.corpus.changes.definition import with_new_goals
from fuzzcore.corpus.schema.counters import Outdated
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.state import CorpusState


def with_other_gallery(state: CorpusState, gone: Container[int] | None = None) -> CorpusState:
    """Return the state in which every seed and every finding is to be judged again.

    Any seed may now fail in a new way, so attempts, proofs and scores are forgotten. If the only
    change is that the seeds `gone` have left, a finding that matches another seed still counts.
    """

    def doubted(finding: FindingRecord) -> FindingRecord:
        match = finding.explanation.match if finding.explanation else None
        holds = gone is not None and match is not None and match not in gone
        return finding if holds else replace(finding, unconfirmed=True)

    state = replace(
        without_attempts(state),
        findings=list(map(doubted, state.findings)),
        uncounted=list(map(doubted, state.uncounted)),
        proofs=state.proofs.reopened(),
        scores=state.scores.reopened(),
        resume_state=state.resume_state.with_outdated(Outdated(passing=True)),
    )
    return recounted(with_new_goals(state, list(range(len(state.table)))))
