"""Confirmed leads as the corpus keeps them: what was done, and what went wrong, also in words."""

from collections.abc import Sequence

import torch

from fuzzcore.corpus.findings import Entry, plain
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.findings import Leads
from fuzzcore.engine.guards import GuardedMutator, GuardedOracle
from fuzzcore.engine.results import Results


def entries_for(
    leads: Leads,
    samples: Samples,
    results: Results,
    mutator: GuardedMutator,
    oracles: Sequence[GuardedOracle],
) -> list[Entry]:
    # The ball admitted its samples by exact arithmetic; float32 may round the root up.
    farthest = mutator.setup.radius if samples.region == "ball" else torch.inf
    all_notes = samples.notes.cpu().numpy()[leads.rows].tolist()
    changes, entries = [""] * len(leads), []
    if leads and len(mutator.setup.shape) == 1:
        chosen = samples.take(torch.from_numpy(leads.rows).to(samples.seed_ids.device))
        changes = mutator.setup.space.changes(chosen.inputs, chosen.seeds)
    for number, row, notes, change in zip(
        leads.oracles, leads.rows, all_notes, changes, strict=True
    ):
        oracle, outcome = oracles[number], int(results.outcome[number, row])
        entry = Entry(
            oracle=oracle.name,
            region=samples.region,
            seed=int(results.seed_ids[row]),
            outcome=outcome,
            symptom=oracle.describe(outcome),
            label=plain(results.labels[row]),
            predicted=plain(results.predicted[row]),
            against=plain(results.against[row]),
            distance=min(float(results.distances[row]), farthest),
            mutator=mutator.name,
            steps=change or mutator.describe(notes),
            notes=notes,
        )
        entries.append(entry)
    return entries
