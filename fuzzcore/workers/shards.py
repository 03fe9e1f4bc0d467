"""Dividing a campaign among workers. A lane is one worker's share, with an origin of its own."""

import math
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import Counters
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.state import ComponentState
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.workers.pool import Worker


@dataclass
class Shard:
    worker: Worker
    #: `[seeds]`: those that it searches.
    seeds: NDArray[np.bool_]
    #: Its share of what is left of the limits on samples and queries.
    samples: float
    queries: float
    tally: Counters
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: Its components' as of its last stretch, and the findings that it has not heard of.
    states: dict[str, ComponentState] = field(default_factory=dict)
    news: list[FindingRecord] = field(default_factory=list)
    stretches: int = 0
    needs_brief: bool = True
    is_spent: bool = False
    #: The times in a row that its worker died.
    deaths: int = 0
    task: Future[bytes] | None = None

    def limits(self, seconds: float) -> Limits:
        left = self.samples - self.tally.samples.sum(), self.queries - self.tally.queries, seconds
        return Limits(*(None if math.isinf(amount) else float(amount) for amount in left))


def shards_for(workers: Sequence[Worker], engine: Engine, usable: NDArray[np.bool_]) -> list[Shard]:
    """Each seed is in one lane, so that no two search for the same thing.

    Unless a failure rate is estimated: unequal workers would then skew it. Or there are too few.
    """
    is_estimate = engine.scheduler.component.unguided and any(
        mutator.component.unguided for mutator in engine.mutators
    )
    # Shuffled, since the seeds' own order may fall in step with the classes.
    ids = np.random.default_rng(0).permutation(np.flatnonzero(usable))
    shares, spent = 1 if is_estimate else min(len(workers), len(ids)), engine.usage()

    def part_of(limit: str, number: int) -> float:
        left = engine.limits.left(limit, spent)
        return left if math.isinf(left) else (left + len(workers) - 1 - number) // len(workers)

    return [
        Shard(
            worker,
            np.isin(np.arange(len(usable)), ids[number % shares :: shares]),
            part_of("samples", number),
            part_of("queries", number),
            Counters.empty(len(engine.mutators)),
        )
        for number, worker in enumerate(workers)
    ]
