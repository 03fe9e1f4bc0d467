"""The engine's changing state as records, and back."""

import dataclasses
import hashlib
import json
import platform
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fuzzcore.campaign.assembly import generator
from fuzzcore.corpus.findings import read_entries
from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import COMPONENT, FINDING_TOTALS, ORIGIN, PROGRESS
from fuzzcore.corpus.store import Snapshot
from fuzzcore.engine.guards import Guarded
from fuzzcore.engine.limits import Limits
from fuzzcore.engine.loop import Engine
from fuzzcore.engine.tally import Tally


@dataclass(frozen=True)
class Origin:
    """One stream of random numbers. It goes on only in its place, so copies never repeat it."""

    id: str
    place: str

    @classmethod
    def new(cls, corpus: Path, device: torch.device) -> "Origin":
        place = json.dumps([platform.node(), str(corpus.resolve()), device.type])
        return cls(uuid.uuid4().hex, hashlib.sha256(place.encode()).hexdigest())


def engine_records(engine: Engine, origin: Origin) -> dict[str, Record | None]:
    """Everything but the components' state; of the findings, those that are not yet saved."""
    limits = dataclasses.asdict(engine.limits)
    facts = {"origin": vars(origin), "limits": limits, "last_news": engine.last_news}
    arrays = {"rng": engine.rng.get_state().numpy(), "pacing": engine.pacing.state}
    records: dict[str, Record | None] = {
        PROGRESS: Record(facts, arrays),
        ORIGIN + origin.id: engine.tally.record(),
        FINDING_TOTALS: engine.findings.record(),
        **engine.pool.records(),
    }
    for entry, example in engine.findings.unsaved.values():
        records |= entry.records(example)
    return records


def component_records(engine: Engine) -> dict[str, Record]:
    """A component that has faulted is left out, and so keeps the state of the last commit."""
    records = {}
    for key, part in _components(engine).items():
        if not part.has_faulted:
            with part.blamed():
                state = dict(part.component.state_dict())
                tensors = [name for name, value in state.items() if isinstance(value, torch.Tensor)]
                arrays = {name: state.pop(name).detach().cpu().numpy() for name in tensors}
                # Non-finite floats are not JSON, yet a best-so-far often starts at infinity.
                records[key] = Record({"state": json.dumps(state)}, arrays)
    return records


def restore(engine: Engine, records: Snapshot, corpus: Path) -> Origin:
    """Bring a new engine to the state of the last commit."""
    progress = records.get(PROGRESS)
    engine.limits = Limits(**progress.facts["limits"])
    engine.last_news = progress.facts["last_news"]
    engine.pacing.state = progress.arrays["pacing"].copy()
    engine.pool.restore(records)
    origin, here = Origin(**progress.facts["origin"]), Origin.new(corpus, engine.setup.device)
    if origin.place == here.place:
        engine.rng.set_state(torch.from_numpy(progress.arrays["rng"].copy()))
        engine.tally = Tally.from_record(records.get(ORIGIN + origin.id))
    else:
        origin, engine.rng = here, generator(engine.setup.device, None)
    for origin_id, record in records.under(ORIGIN):
        if origin_id != origin.id:
            engine.past += Tally.from_record(record)
    engine.findings.restore(records.get(FINDING_TOTALS), read_entries(records))
    for key, part in _components(engine).items():
        record = records.get(key)
        tensors = {
            name: torch.from_numpy(array.copy()).to(engine.setup.device)
            for name, array in record.arrays.items()
        }
        with part.blamed():
            part.component.load_state_dict(json.loads(record.facts["state"]) | tensors)
    return origin


def _components(engine: Engine) -> dict[str, Guarded[Any]]:
    parts: list[Guarded[Any]] = [engine.scheduler, *engine.mutators, *engine.examiner.oracles]
    parts += engine.feedback.trackers
    return {f"{COMPONENT}{part.kind}/{part.name}": part for part in parts}
