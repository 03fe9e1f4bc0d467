"""The writer's side of a stretch: what a lane is told, and how its delta joins the campaign."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from fuzzcore.campaign.code import stored_settings
from fuzzcore.campaign.progress import components_of, load_state, state_of, states_of
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import Resumption, Settings
from fuzzcore.campaign.workers.lanes import Lane
from fuzzcore.campaign.workers.stretch import Brief, Delta, Order, code_of
from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.claims import Claims
from fuzzcore.corpus.contents import SCHEDULER, Contents, State
from fuzzcore.corpus.history import History
from fuzzcore.corpus.queue import StoredQueue, part_names
from fuzzcore.corpus.schema import ORIGIN, QUEUE
from fuzzcore.engine.guards import GuardedTracker


class Exchange:
    def __init__(self, session: Session, corpus: Path, settings: Settings) -> None:
        self._session, self._engine = session, session.engine
        # The start has filled in defaults, and dropped the preset's components that do not fit.
        settled = stored_settings(session.header).items()
        settings = settings.model_copy(
            update={key: value for key, value in settled if key not in Resumption.model_fields}
        )
        self._corpus, self._settings, self._code = corpus, settings, code_of(settings)
        self._seeds = self._engine.setup.seeds.compact.cpu().numpy()
        self._parts = components_of(self._engine)
        trackers = {k: t for k, t in self._parts.items() if isinstance(t, GuardedTracker)}
        self._shared = {k: t for k, t in trackers.items() if t.merges and not t.component.per_seed}
        self.lanes: Sequence[Lane] = ()
        #: By lane: the campaign's queries when it got its last order.
        self._began: dict[str, int] = {}

    def divide(self, lanes: Sequence[Lane]) -> None:
        """Give each its part of the queue. The session must have nothing unsaved."""
        session, self.lanes = self._session, lanes
        with snapshot(self._corpus) as records:
            parts = [
                StoredQueue.read(records, name, session.header, self._seeds)
                for name in part_names(records)
            ]
            session.pending |= dict.fromkeys(records.keys(QUEUE))
        queue, session.queues, session.workers = StoredQueue.union(parts), {}, len(lanes)
        for lane in lanes:
            own = queue.of_seeds(lane.seeds)
            session.pending.update(own.records(lane.id))
            session.queues[lane.id] = len(own)

    def order(self, lane: Lane, seconds: float) -> Order:
        """With a brief, the session must have nothing unsaved."""
        engine, brief = self._engine, self._brief(lane) if lane.needs_brief else None
        news, lane.news = [] if brief else lane.news, []
        self._began[lane.id] = engine.spent().queries
        return Order(
            lane=lane.id,
            number=lane.stretches,
            seconds=seconds,
            limits=lane.limits(engine.limits.left("time", engine.spent())),
            marks=engine.marks,
            news=news,
            coverage={key: state_of(tracker) for key, tracker in self._shared.items()},
            class_names=self._session.class_names,
            brief=brief,
        )

    def absorb(self, lane: Lane, delta: Delta) -> bool:
        """False, and nothing is kept, if it gave a new class the number that another lane has."""
        session, engine, names = self._session, self._engine, self._session.class_names
        if names is not None and delta.class_names:
            if names[: len(delta.class_names)] != delta.class_names[: len(names)]:
                return False
            names += delta.class_names[len(names) :]
        achieved = engine.achieved()
        self._take_states(lane, delta.states)
        lane.tally += delta.tally
        engine.past += delta.tally
        # The other lanes have made about as many queries meanwhile.
        began, made = self._began[lane.id], delta.tally.queries
        end = began + made * sum(not each.is_spent for each in self.lanes)
        marks = delta.marks.stretched(int(delta.marks.start[0]) + made, began, end)
        engine.marks.add(replace(marks, start=engine.marks.start))
        engine.findings.keep(delta.evidence, engine.spent())
        for other in self.lanes:
            if other is not lane and not other.is_spent:
                other.news += (entry for entry, _ in delta.evidence if other.seeds[entry.seed])
        if engine.achieved() != achieved:
            engine.last_news = engine.spent().time
        assert session.queues is not None
        session.queues[lane.id] = delta.entries
        session.origins.add(lane.id)
        session.pending |= delta.queue
        session.pending[ORIGIN + lane.id] = lane.tally.record(session.header.model_id)
        return True

    def _take_states(self, lane: Lane, states: dict[str, State]) -> None:
        """Of what does not merge, the corpus keeps the best coverage, and else the first lane's."""
        lane.states |= {key: state for key, state in states.items() if key not in self._shared}
        for key, state in states.items():
            part = self._parts[key]
            if not isinstance(part, GuardedTracker):
                # A lane's scheduler knows only the lane's seeds.
                if lane is self.lanes[0] and key != SCHEDULER:
                    load_state(part, state)
            elif part.merges:
                load_state(part, state, merging=True)
            elif state.covered > (part.coverage()["covered"] or 0):
                load_state(part, state)

    def _brief(self, lane: Lane) -> Brief:
        session, engine, settings = self._session, self._engine, self._settings
        target, count = engine.examiner.target, len(self.lanes)
        header = replace(session.header, anatomy=session.header.anatomy and target.anatomy.facts())
        with snapshot(self._corpus) as records:
            queue = StoredQueue.read(records, lane.id, header, self._seeds)
        contents = Contents(
            header=header,
            table=replace(session.table, usable=lane.seeds),
            seeds=self._seeds,
            class_names=session.class_names,
            progress=session.progress(),
            stopped=None,
            history=History(),
            origins={lane.id: engine.past + engine.tally},
            marks=engine.marks,
            entries=[entry for entry in engine.findings.entries() if lane.seeds[entry.seed]],
            retired=[],
            dismissals=session.dismissals,
            claims=Claims(),
            states=states_of(engine) | {SCHEDULER: State(None, {})} | lane.states,
            queue=replace(queue, is_saved=True),
        )
        own = {
            "threads": settings.threads or lane.worker.threads,
            "rate": settings.rate and settings.rate / count,
            "queue_size": math.ceil(engine.pool.size / count),
        }
        return Brief(version("fuzzcore"), list(sys.path), self._code, own, contents)
