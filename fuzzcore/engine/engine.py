"""A campaign's components and state, on which the loop works."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuzzcore.corpus.queue import NONE
from fuzzcore.corpus.tally import Marks, Tally
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.confirm import Confirmer
from fuzzcore.engine.evidence import Judge, evidence_for
from fuzzcore.engine.examiner import Examiner
from fuzzcore.engine.feedback import Feedback
from fuzzcore.engine.findings import Findings, Leads
from fuzzcore.engine.guards import GuardedMutator, GuardedScheduler
from fuzzcore.engine.isolation import Isolator
from fuzzcore.engine.limits import Limits, Spent
from fuzzcore.engine.pacing import Pacing
from fuzzcore.engine.pool import Pool
from fuzzcore.engine.results import Results
from fuzzcore.engine.rounds import Rounds
from fuzzcore.engine.setup import Setup


@dataclass
class Engine:
    setup: Setup
    pool: Pool
    scheduler: GuardedScheduler
    mutators: Sequence[GuardedMutator]
    pacing: Pacing
    rounds: Rounds
    examiner: Examiner
    isolator: Isolator
    confirmer: Confirmer
    feedback: Feedback
    findings: Findings
    rng: torch.Generator
    #: This origin's counters, and the sum of all earlier origins'.
    tally: Tally
    past: Tally
    limits: Limits
    model_id: str
    #: The campaign's time at the last new finding or coverage.
    last_news: float = 0.0
    #: The steps in a row that gave no sample.
    empty_steps: int = 0

    @property
    def marks(self) -> Marks:
        return self.findings.marks

    def spent(self) -> Spent:
        target = self.examiner.target
        self.tally.queries += target.take_queries()
        self.tally.surrogate_queries += sum(model.take_queries() for model in target.surrogates)
        seconds = self.past.seconds + self.tally.seconds
        return Spent(
            samples=int(self.past.samples.sum() + self.tally.samples.sum()),
            queries=self.past.queries + self.tally.queries,
            time=seconds,
            plateau=seconds - self.last_news,
        )

    def owner(self, mutator: int) -> int:
        return NONE if self.mutators[mutator].component.region == "ball" else mutator

    def keep(self, mutator: int, samples: Samples, results: Results, leads: Leads) -> int:
        """Store confirmed leads. Returns the number of new findings."""
        judges: list[Judge] = [*self.examiner.oracles, self.isolator]
        evidence = evidence_for(
            leads, samples, results, self.mutators[mutator], judges, self.model_id
        )
        if evidence:
            self.findings.add_pairs(results.pairs[leads.rows])
        return self.findings.keep(evidence, self.spent()) if evidence else 0

    def achieved(self) -> object:
        """Changes with each new finding, and whenever coverage grows."""
        return self.findings.last_new_seconds, self.feedback.coverage()
