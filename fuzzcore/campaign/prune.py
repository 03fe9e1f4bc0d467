"""Cutting a campaign's queue down to what its coverage needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fuzzcore.campaign.model_paths import settings_for
from fuzzcore.campaign.resume import code_for, resumed
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.header import QUEUE
from fuzzcore.corpus.schema.queue import MAIN
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lock import require_folder, writing
from fuzzcore.engine import rebuild as replay
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.coverage import show_profile
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.util.result import Result


@dataclass(frozen=True)
class Pruning(Result):
    """Each attribute is a key of the JSON output: the queue's entries besides the seeds."""

    queue_before: int
    queue: int


def prune(corpus: Corpus, given: Mapping[str, Any]) -> Pruning:
    """Findings and coverage stay as they are."""
    require_folder(corpus.path)
    before, settings = corpus.summary(), settings_for(corpus.header, given, [corpus.path])
    code = code_for(corpus.header, settings, (), ["prune", corpus.path])
    with writing(corpus.path) as store, resumed(store, settings, code, True) as session:
        engine = session.engine

        def new_trackers() -> list[GuardedTracker]:
            trackers = code.choices.make(GuardedTracker, engine.setup)
            show_profile(engine.evaluator.target, trackers, engine.setup.seeds)
            return trackers

        replay.prune(engine, new_trackers)
        engine.limits = Limits(**before.limits)
        stored = engine.pool.stored()
        with snapshot(corpus.path) as records:
            session.pending |= dict.fromkeys(records.keys(QUEUE))
        session.pending.update(stored.records(MAIN))
        session.queues = {MAIN: len(stored)}
        return Pruning(before.queue, session.commit(store, before.stopped or "signal")[0].queue)
