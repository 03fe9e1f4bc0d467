"""`fuzzcore prune`: cutting a campaign's queue down to what its coverage needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fuzzcore.campaign.model_paths import load_stored_models, settings_for
from fuzzcore.campaign.resume import resumed_session
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.header import QUEUE
from fuzzcore.corpus.schema.queue import MAIN
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lock import require_folder, writing
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.coverage import show_profile
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.engine.rebuild import prune_queue
from fuzzcore.util.result import Result


@dataclass(frozen=True)
class Pruning(Result):
    """The result of `prune`. Each attribute is a key of the JSON output."""

    #: The queue's entries besides the seeds, before pruning.
    queue_before: int
    #: The same afterwards.
    queue: int


def prune(corpus: Corpus, given: Mapping[str, Any]) -> Pruning:
    """Drop the entries that add no coverage. Findings and coverage stay as they are."""
    require_folder(corpus.path)
    before, settings = corpus.summary(), settings_for(corpus.header, given, [corpus.path])
    models = load_stored_models(corpus.header, settings, command=["prune", corpus.path])
    with writing(corpus.path) as store, resumed_session(store, settings, models, True) as session:
        engine = session.engine

        def new_trackers() -> list[GuardedTracker]:
            trackers = models.specs.make(GuardedTracker, engine.setup)
            show_profile(engine.target, trackers, engine.setup.seeds)
            return trackers

        prune_queue(engine, new_trackers)
        engine.limits = Limits(**before.limits)
        # The queue is written anew, so that the freed slots leave the corpus.
        stored = engine.queue.stored()
        with snapshot(corpus.path) as records:
            session.pending |= dict.fromkeys(records.keys(QUEUE))
        session.pending.update(stored.records(MAIN))
        session.queue_sizes = {MAIN: len(stored)}
        return Pruning(before.queue, session.commit(store, before.stopped or "signal")[0].queue)
