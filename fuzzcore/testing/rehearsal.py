"""Short campaigns that show whether a component repeats, and survives a resume."""

import hashlib
import random
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuzzcore.campaign.code import load_code, stored_settings
from fuzzcore.campaign.opening import opening
from fuzzcore.campaign.resume import resumed
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import Resumption, Settings, checked
from fuzzcore.campaign.start import first_records, first_session, with_preset
from fuzzcore.corpus import folder
from fuzzcore.engine.limits import Limits
from fuzzcore.registry.discovery import Registry
from fuzzcore_corpora import DIGITS

_DEFAULTS = {
    **{"model": str(DIGITS / "lenet.onnx"), "seeds": str(DIGITS / "seeds.npz"), "max_seeds": 20},
    **{"radius": 6, "rng": 1, "samples": 200},
}
_STEP_ROWS = 50


def require(condition: object, fault: str) -> None:
    __tracebackhide__ = True  # for pytest
    if not condition:
        raise AssertionError(fault)


@contextmanager
def rehearsed(settings: Mapping[str, Any]) -> Iterator[Session]:
    """A campaign that has passed what every component must, and is still open."""
    given = checked(Settings, _DEFAULTS | dict(settings))
    samples = given.pop("samples")
    with tempfile.TemporaryDirectory() as scratch, _own_chance():
        corpus = Path(scratch, "corpus")
        with _started(given, corpus) as session:
            first = _advance(session, samples)
        with _started(given, corpus) as session:
            require(
                _advance(session, samples) == first,
                "two runs with one --rng differ. Take all randomness from the generator that you "
                "are given, and keep no state outside the instance.",
            )
            folder.create(corpus, first_records(session))
            second = _advance(session, samples)
            with _resumed(session, given, corpus) as again:
                require(
                    _advance(again, samples) == second,
                    "a resumed run differs from one that was not stopped. Return all that changes "
                    "from `state_dict`, and take it back in `load_state_dict`.",
                )
            yield session


@contextmanager
def _own_chance() -> Iterator[None]:
    """A component that draws from a global generator must not change the caller's."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _started(given: Mapping[str, Any], corpus: Path) -> Iterator[Session]:
    registry = Registry(given.get("plugin", ()))
    settings, choices = with_preset(registry, given)
    with opening(registry, settings) as opened:
        yield first_session(opened, choices, {}, corpus)


@contextmanager
def _resumed(session: Session, given: Mapping[str, Any], corpus: Path) -> Iterator[Session]:
    again = {key: given[key] for key in given.keys() & Resumption.model_fields.keys()}
    settings = Settings(**stored_settings(session.header) | again)
    code = load_code(session.header, settings, ())
    with folder.writing(corpus) as store, resumed(store, settings, code, True) as revived:
        yield revived


def _advance(session: Session, samples: int) -> object:
    """In several steps. Returns all that may tell two runs apart."""
    engine, seen = session.engine, hashlib.sha256()

    def note(_: object, inputs: tuple[torch.Tensor]) -> None:
        seen.update(inputs[0].detach().cpu().float().contiguous().numpy().tobytes())

    with engine.examiner.target.module.register_forward_pre_hook(note):
        for start in range(0, samples, _STEP_ROWS):
            engine.limits = Limits(min(_STEP_ROWS, samples - start)).after(engine.spent())
            session.fuzz(lambda: False, lambda: 0.0)
    found = sorted((entry.key, entry.checksum) for entry in engine.findings.entries())
    tally = engine.past + engine.tally
    verdicts = tally.failures.tolist(), tally.abstained.tolist()
    return seen.digest(), found, verdicts, engine.feedback.coverage(), len(engine.pool)
