"""Saving an engine's changing state in a corpus's form, and restoring an engine from that."""

import json
import platform
import secrets
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fuzzcore.campaign.build import build_engine, generator
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.header import require_unchanged_plugins
from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.settings import Settings
from fuzzcore.corpus.schema.counters import RngStream
from fuzzcore.corpus.schema.header import RESUME_STATE, digest
from fuzzcore.corpus.state import SCHEDULER, ComponentState, CorpusState
from fuzzcore.corpus.storage.records import expect, parsing
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import Guarded, GuardedTracker
from fuzzcore.util.paths import restore_json


def location_of(corpus: Path, device: torch.device) -> str:
    """Return a digest of where a campaign runs, by which a copy of its corpus is recognised."""
    return digest(platform.node(), str(corpus.resolve()), device.type)


def new_stream(location: str = "") -> RngStream:
    return RngStream(uuid.uuid4().hex, location, secrets.randbits(32))


def components_of(engine: Engine) -> dict[str, Guarded[Any]]:
    """Return all components by the keys under which their states are stored."""
    named: list[Guarded[Any]] = [*engine.mutators, *engine.evaluator.oracles]
    named += engine.coverage.trackers
    return {SCHEDULER: engine.scheduler} | {f"{each.kind}/{each.name}": each for each in named}


def state_of(guarded: Guarded[Any]) -> ComponentState:
    """Return a component's `state_dict` in its stored form. A tracker's coverage goes with it."""
    with guarded.attribute_errors():
        state = dict(guarded.component.state_dict())
        tensors = [name for name, value in state.items() if isinstance(value, torch.Tensor)]
        arrays = {name: state.pop(name).detach().cpu().numpy() for name in tensors}
        values = json.dumps(state)
    if isinstance(guarded, GuardedTracker):
        return ComponentState(values, arrays, guarded.coverage(), guarded.by_layer())
    return ComponentState(values, arrays)


def states_of(engine: Engine) -> dict[str, ComponentState]:
    """Return all states. A component that has faulted is left out, and keeps its last stored one."""
    components = components_of(engine).items()
    return {key: state_of(guarded) for key, guarded in components if not guarded.has_faulted}


def load_state(guarded: Guarded[Any], state: ComponentState, merging: bool = False) -> None:
    """Give a component a stored state: in place of its own or, for a tracker, added to it."""
    if state.values is not None:
        tensors = {n: torch.tensor(v, device=guarded.setup.device) for n, v in state.arrays.items()}
        with guarded.attribute_errors():
            load = guarded.component.merge if merging else guarded.component.load_state_dict
            load(json.loads(restore_json(state.values)) | tensors)


@contextmanager
def restore_engine(
    contents: CorpusState, settings: Settings, models: LoadedModels, stream: RngStream
) -> Iterator[tuple[Engine, list[GuardedTracker]]]:
    """Yield the engine as of a corpus's last commit, and the trackers that must be rebuilt.

    The model has not been run, so the caller must still check that it is the same.
    """
    header = contents.header
    with open_harness(settings, models, contents) as harness:
        setup, usable = harness.setup, contents.table.usable
        components = models.specs.make_all(setup, header.components.searching)
        require_unchanged_plugins(header, models.specs, components.mutators, components.oracles)
        engine = build_engine(
            settings, components, setup, harness.target, usable, header.model_id, stream
        )
        engine.rng = generator(setup.device, None)
        yield engine, load_into(engine, contents, stream)


def load_into(engine: Engine, contents: CorpusState, stream: RngStream) -> list[GuardedTracker]:
    """Bring a new engine to the stored state, and return the trackers that have none.

    If `stream` is the stored one, the engine goes on with the same random numbers.
    """
    progress = contents.progress
    engine.limits, engine.last_progress = Limits(**progress.limits), progress.last_progress
    with parsing(RESUME_STATE):
        engine.schedule.state[:] = progress.arrays.get("pacing", 0)
        if stream == progress.origin:
            expect(len(progress.arrays["rng"]) == len(engine.rng.get_state()))
            engine.rng.set_state(torch.from_numpy(progress.arrays["rng"].copy()))
            engine.counters += contents.origins[stream.id]
    for name, counters in contents.origins.items():
        if name != stream.id:
            engine.earlier += counters
    engine.seed_flags.unite(contents.marks)
    engine.findings.dismissals = contents.dismissals
    engine.findings.load(contents.entries)
    engine.findings.last_new_seconds = progress.last_finding
    engine.queue.tried |= torch.from_numpy(engine.seed_flags.tried.any(0)).to(engine.setup.device)
    states, trackers = dict(contents.states), engine.coverage.trackers
    if contents.queue is not None:
        engine.queue.restore(contents.queue.of_seeds(contents.table.usable))
    else:  # A tracker whose state matches the queue's cells is lost with the queue.
        states |= {
            f"tracker/{t.name}": ComponentState(None, {}) for t in trackers if t.component.per_seed
        }
    for key, guarded in components_of(engine).items():
        load_state(guarded, states[key])
    return [tracker for tracker in trackers if states[f"tracker/{tracker.name}"].values is None]
