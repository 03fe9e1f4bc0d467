"""Confirmed leads as the corpus keeps them: what was done, and what went wrong, also in words."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from numpy.typing import NDArray

from fuzzcore.corpus.findings import Entry, checksum_of, plain
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.findings import Leads
from fuzzcore.engine.guards import GuardedMutator
from fuzzcore.engine.results import Results
from fuzzcore.quality.confidence import TELLING_ROWS, confidences


class Judge(Protocol):
    name: str

    def describe(self, outcome: int) -> str: ...


def evidence_for(
    leads: Leads,
    samples: Samples,
    results: Results,
    mutator: GuardedMutator,
    judges: Sequence[Judge],
    model_id: str,
) -> list[tuple[Entry, NDArray[Any]]]:
    """Each with its example, in stored form."""
    if not leads:
        return []
    setup, evidence = mutator.setup, []
    # The ball admitted its samples by exact arithmetic; float32 may round the root up.
    farthest = setup.radius if samples.region == "ball" else torch.inf
    chosen = samples.take(torch.from_numpy(leads.rows).to(setup.device))
    examples = setup.space.compact(chosen.inputs).cpu().numpy()
    changes = [""] * len(leads)
    if len(setup.shape) == 1:
        changes = setup.space.changes(chosen.inputs, chosen.seeds)
    sureness: list[Any] = [None] * len(leads)
    if setup.task == "classification":
        usual = setup.seeds.scores[:TELLING_ROWS].cpu().numpy()
        sureness = confidences(results.scores[leads.rows], usual)
    columns = leads.oracles, leads.rows, chosen.notes.tolist(), changes, sureness, examples
    for number, row, notes, change, confidence, example in zip(*columns, strict=True):
        judge, outcome = judges[number], int(results.outcome[number, row])
        entry = Entry(
            oracle=judge.name,
            region=samples.region,
            seed=int(results.seed_ids[row]),
            outcome=outcome,
            symptom=results.raised[row] or judge.describe(outcome),
            label=plain(results.labels[row]),
            predicted=plain(results.predicted[row]),
            against=plain(results.against[row]),
            confidence=confidence,
            distance=min(float(results.distances[row]), farthest),
            mutator=mutator.name,
            steps=change or mutator.describe(notes),
            notes=notes,
            checksum=checksum_of(example),
            model=model_id,
        )
        evidence.append((entry, example.copy()))
    return evidence
