"""One claim of a running session: how a prover shows progress, stops, and stores what it finds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.campaign.session import Search, Session
from fuzzcore.corpus.claims import Claim
from fuzzcore.corpus.schema import CLAIMS
from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.engine import Engine
from fuzzcore.engine.findings import Leads
from fuzzcore.engine.guards import GuardedMutator
from fuzzcore.engine.pulse import Halt, Pulse
from fuzzcore.engine.results import Results
from fuzzcore.inputs.gather import Progress
from fuzzcore.target.target import OutOfQueries


@dataclass
class Job:
    session: Session
    #: Of the claim's mutator.
    name: str
    progress: Progress
    pulse: Pulse | None = None

    @property
    def engine(self) -> Engine:
        return self.session.engine

    @property
    def claim(self) -> Claim:
        return self.session.claims.all[self.name]

    @property
    def number(self) -> int:
        return list(self.session.header.components.mutators).index(self.name)

    @property
    def mutator(self) -> GuardedMutator:
        return self.engine.mutators[self.number]

    @property
    def usable(self) -> NDArray[np.bool_]:
        return self.session.table.usable

    def tick(self, task: str, done: int, total: int) -> None:
        """Call it where the claim is in order. It may commit, and at a signal it raises."""
        assert self.pulse
        self.pulse.book(self.number)
        self.progress(task, done, total)
        if self.pulse.interrupted():
            raise Halt("signal")
        if self.pulse.is_due:
            self.pulse.save()

    def samples(self, inputs: Tensor, ids: Tensor, notes: Tensor | None = None) -> Samples:
        setup, rows = self.engine.setup, torch.arange(len(ids), device=ids.device)
        return Samples(
            *(inputs, ids, setup.ball.distances(inputs, setup.seeds.inputs(ids)), setup.seeds),
            region=self.mutator.component.region,
            mutant_rows=rows,
            notes=inputs.new_zeros((len(ids), 0)) if notes is None else notes,
        )

    def keep(self, samples: Samples, results: Results, leads: Leads) -> None:
        """Count the samples, and store the confirmed leads."""
        results.count(self.engine.tally, self.number, is_unguided=False)
        self.mark_tried(results.seed_ids)
        self.note_classes(samples, results)
        self.engine.keep(self.number, samples, results, leads)

    def note_classes(self, samples: Samples, results: Results) -> None:
        """Remember whether any input got another class than its seed, for the gate."""
        if results.predicted.ndim == 1:
            before = self.engine.setup.seeds.scores[samples.seed_ids].argmax(1).cpu().numpy()
            is_other = (results.predicted >= 0) & (results.predicted != before)
            self.engine.marks.other_class[0] |= is_other.any()

    def mark_tried(self, seeds: NDArray[np.int64] | int) -> None:
        for mark in (self.engine.marks.attempted, self.engine.marks.tried):
            mark[self.number, seeds] = True


class Prover(Protocol):
    def run(self) -> None:
        """It raises Halt if it stops early."""


def proving(session: Session, work: Sequence[tuple[Job, Prover]]) -> Search:
    """In the place of the fuzzing loop. What it spends does not count against that one's limits."""
    engine = session.engine
    before, limits, last_news = engine.spent(), engine.limits, engine.last_news

    def prepare_commit() -> None:
        now = engine.spent()
        engine.limits = replace(limits.after(now.since(before)), plateau=limits.plateau)
        engine.last_news = last_news + now.time - before.time
        session.pending[CLAIMS] = session.claims.record(session.header)

    def search(interrupted: Callable[[], bool], commit: Callable[[], float]) -> Stopped | None:
        def save() -> float:
            prepare_commit()
            return commit()

        pulse = Pulse(engine.tally, interrupted, save)
        try:
            for job, prover in work:
                job.pulse = pulse
                prover.run()
                pulse.book(job.number)
        except Halt as halt:
            return halt.stopped
        except OutOfQueries:
            return "queries"
        finally:
            prepare_commit()
        return "done"

    prepare_commit()
    return search
