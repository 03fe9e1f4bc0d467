"""From an engine's changing state to what a corpus keeps of it, and back."""

import json
import platform
import secrets
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuzzcore.corpus.schema.counters import RngStream
from fuzzcore.corpus.schema.header import PROGRESS, digest
from fuzzcore.corpus.state import SCHEDULER, CorpusState, State
from fuzzcore.corpus.storage.records import expect, parsing
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import Guarded, GuardedTracker
from fuzzcore.util.paths import usable_json


def place_of(corpus: Path, device: torch.device) -> str:
    return digest(platform.node(), str(corpus.resolve()), device.type)


def new_origin(place: str = "") -> RngStream:
    return RngStream(uuid.uuid4().hex, place, secrets.randbits(32))


def components_of(engine: Engine) -> dict[str, Guarded[Any]]:
    """By `component_keys`."""
    parts: list[Guarded[Any]] = [*engine.mutators, *engine.evaluator.oracles]
    parts += engine.feedback.trackers
    return {SCHEDULER: engine.scheduler} | {f"{part.kind}/{part.name}": part for part in parts}


def state_of(part: Guarded[Any]) -> State:
    with part.attribute_errors():
        state = dict(part.component.state_dict())
        tensors = [name for name, value in state.items() if isinstance(value, torch.Tensor)]
        arrays = {name: state.pop(name).detach().cpu().numpy() for name in tensors}
        values = json.dumps(state)
    if isinstance(part, GuardedTracker):
        return State(values, arrays, part.coverage(), part.by_layer())
    return State(values, arrays)


def states_of(engine: Engine) -> dict[str, State]:
    """A component that has faulted is left out, and so keeps the state of the last commit."""
    parts = components_of(engine)
    return {key: state_of(part) for key, part in parts.items() if not part.has_faulted}


def load_state(part: Guarded[Any], state: State, merging: bool = False) -> None:
    if state.values is not None:
        tensors = {n: torch.tensor(v, device=part.setup.device) for n, v in state.arrays.items()}
        with part.attribute_errors():
            load = part.component.merge if merging else part.component.load_state_dict
            load(json.loads(usable_json(state.values)) | tensors)


def restore(engine: Engine, contents: CorpusState, origin: RngStream) -> list[GuardedTracker]:
    """Bring a new engine to the state of the last commit. Returns the trackers that have none."""
    progress = contents.progress
    engine.limits, engine.last_news = Limits(**progress.limits), progress.last_news
    with parsing(PROGRESS):
        engine.pacing.state[:] = progress.arrays.get("pacing", 0)
        if origin == progress.origin:
            expect(len(state := progress.arrays["rng"]) == len(engine.rng.get_state()))
            engine.rng.set_state(torch.from_numpy(state.copy()))
            engine.tally += contents.origins[origin.id]
    for name, tally in contents.origins.items():
        if name != origin.id:
            engine.past += tally
    engine.marks.unite(contents.marks)
    engine.findings.dismissals = contents.dismissals
    engine.findings.learn(contents.entries)
    engine.findings.last_new_seconds = progress.last_finding
    engine.pool.tried |= torch.from_numpy(np.any(engine.marks.tried, 0)).to(engine.setup.device)
    if contents.queue is not None:
        engine.pool.restore(contents.queue.of_seeds(contents.table.usable))
    states = _usable_states(engine, contents)
    for key, part in components_of(engine).items():
        load_state(part, states[key])
    return [t for t in engine.feedback.trackers if states[f"tracker/{t.name}"].values is None]


def _usable_states(engine: Engine, contents: CorpusState) -> Mapping[str, State]:
    """A tracker that keeps in step with the queue is lost with it."""
    lost = [t for t in engine.feedback.trackers if t.component.per_seed and contents.queue is None]
    return contents.states | {f"tracker/{tracker.name}": State(None, {}) for tracker in lost}
