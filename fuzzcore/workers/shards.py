"""Dividing a campaign into shards, and joining the shards' results into one session again."""

import math
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fuzzcore.campaign.component_state import load_state, state_of
from fuzzcore.campaign.model_paths import stored_settings
from fuzzcore.campaign.session import Session, components_of, states_of
from fuzzcore.corpus.history import History
from fuzzcore.corpus.schema.counters import Counters
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import COUNTERS, QUEUE
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.queue import StoredQueue, part_names
from fuzzcore.corpus.state import SCHEDULER, ComponentState, CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.settings.declarations import Settings, Trait, settings_with
from fuzzcore.workers.worker import InitialState, Request, SliceResult, pickle_settings


@dataclass
class Shard:
    """One worker's part of a campaign. The corpus stores its queue and counters under its `id`."""

    #: `[seeds]` bool: the seeds that this shard searches.
    seeds: NDArray[np.bool_]
    #: The shard's part of the limits on samples and queries. Each may be infinite.
    max_samples: float
    max_queries: float
    #: What the shard has spent and found in all its slices.
    counters: Counters
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: The states of the components that workers do not share, as of the last slice.
    states: dict[str, ComponentState] = field(default_factory=dict)
    #: Other shards' findings on this shard's seeds, which go out with the next request.
    unsent_findings: list[FindingRecord] = field(default_factory=list)
    #: The number of slices whose results were kept.
    slices: int = 0
    #: The whole campaign's queries when the last request was made.
    queries_at_request: int = 0
    needs_initial_state: bool = True
    #: Whether the shard has used up its samples or its queries.
    is_finished: bool = False


class ShardedSession:
    """A session that is divided into shards. It makes their requests and applies their results."""

    def __init__(self, session: Session, corpus: Path, settings: Settings) -> None:
        self._session, self._engine, self._corpus = session, session.engine, corpus
        # Workers get the header's settings, which have the defaults filled in, and leave out the
        # preset's components that do not fit the model.
        stored = stored_settings(session.header).items()
        self._settings = replace(
            settings,
            **{key: value for key, value in stored if key not in settings_with(Trait.RESUMABLE)},
        )
        self._pickled_settings = pickle_settings(self._settings)
        self._seeds = self._engine.setup.seeds.compact.cpu().numpy()
        self._components = components_of(self._engine)
        #: The trackers whose coverage all workers share.
        self._shared_trackers = {
            key: each
            for key, each in self._components.items()
            if isinstance(each, GuardedTracker) and each.merges and not each.component.per_seed
        }
        self._shards: list[Shard] = []

    def divide(self, count: int) -> list[Shard]:
        """Return `count` new shards, which split the seeds, the queue and the remaining budget.

        The next commit stores the shards' parts of the queue in place of the old parts. The session
        must have no unsaved changes, since the queue is read from the corpus.
        """
        session, mutators = self._session, len(self._engine.mutators)
        self._shards = [
            Shard(
                seeds=seeds,
                max_samples=self._share_of_limit("samples", number, count),
                max_queries=self._share_of_limit("queries", number, count),
                counters=Counters.empty(mutators),
            )
            for number, seeds in enumerate(self._split_seeds(count))
        ]
        with snapshot(self._corpus) as records:
            queue = StoredQueue.union(
                [
                    StoredQueue.read(records, name, session.header, self._seeds)
                    for name in part_names(records)
                ]
            )
            session.pending |= dict.fromkeys(records.keys(QUEUE))  # This deletes the old parts.
        session.queue_sizes, session.workers = {}, count
        for shard in self._shards:
            part = queue.of_seeds(shard.seeds)
            session.pending.update(part.records(shard.id))
            session.queue_sizes[shard.id] = len(part)
        return self._shards

    def request(self, shard: Shard, seconds: float, threads: int) -> Request:
        """Return the request for a shard's next slice, on a worker that has `threads` to use.

        If the shard needs its initial state, the session must have no unsaved changes.
        """
        usage = self._engine.usage()
        left = (
            shard.max_samples - shard.counters.samples.sum(),
            shard.max_queries - shard.counters.queries,
            self._engine.limits.left("time", usage),
        )
        request = Request(
            shard_id=shard.id,
            number=shard.slices,
            seconds=seconds,
            limits=Limits(*(None if math.isinf(amount) else float(amount) for amount in left)),
            seed_flags=self._engine.seed_flags,
            # An initial state holds all findings.
            findings=[] if shard.needs_initial_state else shard.unsent_findings,
            coverage={key: state_of(tracker) for key, tracker in self._shared_trackers.items()},
            class_names=self._session.class_names,
            initial=self._initial_state(shard, threads) if shard.needs_initial_state else None,
        )
        shard.unsent_findings, shard.queries_at_request = [], usage.queries
        return request

    def apply_result(self, shard: Shard, result: SliceResult) -> bool:
        """Add a slice's result to the session, and return whether it could be kept.

        A black box may answer with a new class name. If two shards have given the same number to
        different names, the later result is dropped.
        """
        session, engine, names = self._session, self._engine, self._session.class_names
        if names is not None and result.class_names:
            if names[: len(result.class_names)] != result.class_names[: len(names)]:
                return False
            names += result.class_names[len(names) :]
        progress_before = engine.progress_key()
        self._apply_states(shard, result.states)
        shard.counters += result.counters
        engine.earlier += result.counters
        # A seed's first break is recorded as a count of the whole campaign's queries. Assume that
        # each active shard has made as many queries as this one since the request.
        active = [each for each in self._shards if not each.is_finished]
        start, queries = shard.queries_at_request, result.counters.queries
        flags = result.seed_flags.rescaled(
            int(result.seed_flags.start[0]) + queries, start, start + queries * len(active)
        )
        engine.seed_flags.add(replace(flags, start=engine.seed_flags.start))
        engine.findings.keep(result.findings, engine.usage())
        for other in active:
            if other is not shard:
                other.unsent_findings += (
                    record for record, _ in result.findings if other.seeds[record.seed]
                )
        if engine.progress_key() != progress_before:
            engine.last_progress = engine.usage().time
        assert session.queue_sizes is not None
        session.queue_sizes[shard.id] = result.queue_size
        session.other_streams.add(shard.id)
        session.pending |= result.queue_records
        session.pending[COUNTERS + shard.id] = shard.counters.record(session.header.model_id)
        shard.is_finished = result.is_finished
        return True

    def _split_seeds(self, count: int) -> list[NDArray[np.bool_]]:
        """Return a `[seeds]` mask for each shard. As a rule, no two shards get the same seed.

        Shards share seeds if there are more shards than seeds. All shards get all seeds if a
        failure rate is estimated, since workers of unequal speed would otherwise skew the rate.
        """
        engine, usable = self._engine, self._session.table.usable
        estimates_rate = engine.scheduler.component.unguided and any(
            mutator.component.unguided for mutator in engine.mutators
        )
        # The seeds are shuffled, since taking every n-th seed might give a shard only one class.
        ids = np.random.default_rng(0).permutation(np.flatnonzero(usable))
        # Each shard needs a seed that some mutator can search, so those are dealt out first.
        mutators = self._session.header.components.mutators.values()
        is_idle = np.all([np.isin(ids, m.excluded) for m in mutators if m.searches], 0)
        ids = ids[is_idle.argsort(kind="stable")]
        groups = 1 if estimates_rate else min(count, int((~is_idle).sum()))
        return [np.isin(np.arange(len(usable)), ids[n % groups :: groups]) for n in range(count)]

    def _share_of_limit(self, name: str, number: int, count: int) -> float:
        """Return shard `number`'s part of what is left of the limit `name`, among `count` shards.

        If the amount does not divide evenly, the first shards get one more.
        """
        left = self._engine.limits.left(name, self._engine.usage())
        return left if math.isinf(left) else math.ceil((left - number) / count)

    def _apply_states(self, shard: Shard, states: dict[str, ComponentState]) -> None:
        """Load a shard's component states into the session's components, which the corpus stores.

        Components merge if they can. Otherwise a tracker keeps the state that covers most, and a
        mutator or an oracle the first shard's. No scheduler is kept, as each knows only its shard.
        """
        for key, state in states.items():
            if key not in self._shared_trackers:
                shard.states[key] = state
            component = self._components[key]
            if isinstance(component, GuardedTracker):
                is_kept = state.covered > (component.coverage()["covered"] or 0)
            else:
                is_kept = shard is self._shards[0] and key != SCHEDULER
            if is_kept or component.merges:
                load_state(component, state, merging=component.merges)

    def _initial_state(self, shard: Shard, threads: int) -> InitialState:
        """Return the state from which a worker builds a shard's engine.

        It is the campaign with only the shard's seeds usable, and with its part of the queue, of
        --queue-size and of --rate.
        """
        session, engine, settings = self._session, self._engine, self._settings
        layer_map = engine.target.layer_map.to_json() if session.header.layer_map else None
        header = replace(session.header, layer_map=layer_map)
        with snapshot(self._corpus) as records:
            queue = StoredQueue.read(records, shard.id, header, self._seeds)
        contents = CorpusState(
            header=header,
            table=replace(session.table, usable=shard.seeds),
            seeds=self._seeds,
            class_names=session.class_names,
            resume_state=session.resume_state(),
            stopped=None,
            history=History(),
            counters_by_stream={shard.id: engine.earlier + engine.counters},
            seed_flags=engine.seed_flags,
            findings=[record for record in engine.findings.records() if shard.seeds[record.seed]],
            retired=[],
            dismissals=session.dismissals,
            proofs=StoredProofs(),
            states=states_of(engine) | {SCHEDULER: ComponentState(None, {})} | shard.states,
            queue=replace(queue, is_saved=True),
        )
        overrides = {
            "threads": settings.threads or threads,
            "rate": settings.rate / len(self._shards) if settings.rate else None,
            "queue_size": math.ceil(engine.queue.size / len(self._shards)),
        }
        return InitialState(self._pickled_settings, overrides, contents)
