"""What a component must do beyond what the engine checks at every call.

Each check takes a SPEC, and any settings of `fuzzcore.run`, such as `plugin=`. By default it runs
200 samples at a time on the demo's model and digits. Others of its kind run beside it.
"""

import copy
import hashlib
import random
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuzzcore.campaign.build import ComponentSpecs, generator
from fuzzcore.campaign.harness import opening
from fuzzcore.campaign.model_paths import load_code, stored_settings
from fuzzcore.campaign.resume import resumed
from fuzzcore.campaign.run import first_records, new_session, with_preset
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import KINDS, RunOptions, Settings, checked
from fuzzcore.campaign.state import load_state, state_of
from fuzzcore.contracts.batches import Samples
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.storage.lock import create, writing
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.coverage import readings_for, show_profile
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import GuardedMutator, GuardedTracker
from fuzzcore.errors import InputError, RunError
from fuzzcore.registry.discovery import Registry
from fuzzcore_corpora import DIGITS

_ROWS, _DRAWS = 64, 500


@contextmanager
def _trying(key: str, spec: str, settings: Mapping[str, Any]) -> Iterator[Session]:
    beside = checked(Settings, settings).get(key, [])
    try:
        with checked_campaign({**settings, key: [spec, *beside]}) as session:
            offer = session.registry.find(KINDS[key], spec.partition(":")[0])
            require(offer.value.__doc__, "it has no docstring, which `fuzzcore plugins` shows.")
            yield session
    except (AssertionError, RunError) as error:
        raise AssertionError(f"{spec} does not conform: {error}") from error


def check_mutator(spec: str, **settings: Any) -> None:
    """It repeats and resumes, and has `admits` if it needs that.

    A transformation keeps to its range, its rows are independent, and its list is complete.
    """
    with _trying("mutator", spec, settings) as session:
        mutator = session.engine.mutators[0]
        require(
            not mutator.lacks_admits,
            "it reads its parents' notes, but without `admits` its parents are always seeds. "
            "Give it an `admits` that says which mutants keep its limits.",
        )
        if isinstance(mutator.component, Transformation):
            _check_transformation(mutator, mutator.component)


def check_oracle(spec: str, **settings: Any) -> None:
    """It repeats and resumes, judges each row by itself, and keeps to its `conditions`."""
    with _trying("oracle", spec, {"mutator": "sphere", **settings}) as session:
        evaluator, samples = session.engine.evaluator, _mutants(session.engine)
        oracle, rows = evaluator.oracles[0], torch.arange(len(samples)).flip(0)[::2]
        trial = evaluator.examine(samples)[0]
        whole, part = oracle.judge(trial), oracle.judge(trial.take(rows.to(trial.seed_ids.device)))
        for name in ("failed", "abstained"):
            require(
                np.array_equal(getattr(whole, name)[rows], getattr(part, name)),
                "its verdict on a row depends on the other rows, so findings would not replay.",
            )
        if (conditions := oracle.conditions(samples)) is not None:
            sums = (conditions[:, :, :-1] @ trial.scores.double()[:, :, None])[:, :, 0]
            holds = (sums + conditions[:, :, -1] > 1e-4).all(1).cpu().numpy()
            require(
                not (holds & whole.failed).any(),
                "it fails a row that meets its `conditions`, so `verify` would prove a falsehood.",
            )


def check_tracker(spec: str, **settings: Any) -> None:
    """It repeats and resumes, its coverage only grows, and a merge loses and doubles nothing."""
    with _trying("coverage", spec, settings) as session:
        engine = session.engine
        tracker, target = engine.feedback.trackers[0], engine.evaluator.target
        before = tracker.coverage()
        trial = engine.evaluator.examine(_mutants(engine), readings_for([tracker]))[0]
        trial = replace(trial, goals=torch.full_like(trial.seed_ids, -1))
        rows = torch.arange(len(trial), device=engine.setup.device)
        tracker.update(replace(trial, parent=trial.take(rows.roll(1))))
        covered, total = (after := tracker.coverage()).values()
        require((covered or 0) >= (before["covered"] or 0), "its coverage fell.")
        require(total is None or (covered or 0) <= total, "it covers more than its total.")
        if tracker.merges:
            choices = ComponentSpecs.of(session.registry, Settings(coverage=[spec]), {})
            (other,), state = choices.make(GuardedTracker, engine.setup), state_of(tracker)
            show_profile(target, [other], engine.setup.seeds)
            for _ in range(2):
                load_state(other, copy.deepcopy(state), merging=True)
                require(other.coverage() == after, "merging its state gives other coverage.")


def check_scheduler(spec: str, **settings: Any) -> None:
    """It repeats and resumes."""
    with _trying("scheduler", spec, settings):
        pass


def _mutants(engine: Engine) -> Samples:
    """Noise of every strength within the ball."""
    setup, rng = engine.setup, generator(engine.setup.device, 0)
    parents = engine.pool.parents(torch.arange(_ROWS, device=setup.device) % engine.pool.seeds)
    noise = torch.randn(parents.seeds.shape, generator=rng, device=setup.device)
    strengths = torch.linspace(0.01, 1, _ROWS, device=setup.device).view(
        -1, *[1] * len(setup.shape)
    )
    mutants = parents.seeds + setup.space.unscale(noise * strengths)
    return parents.bear(mutants, mutants.new_zeros((_ROWS, 0)), "ball", setup.ball)


def _check_transformation(mutator: GuardedMutator, transformation: Transformation) -> None:
    setup = mutator.setup
    parameters = transformation.draw(_DRAWS, generator(setup.device, 0))
    images = setup.seeds.inputs(slice(1)).repeat(_DRAWS, 1, 1, 1)
    arguments = images.clone(), parameters.clone()
    results = transformation.apply(*arguments)
    require(
        arguments[0].equal(images) and arguments[1].equal(parameters),
        "`apply` changes its arguments.",
    )
    require(
        transformation.apply(images[:3], parameters[-3:]).allclose(results[-3:], atol=1e-4),
        "`apply` depends on more than a row's own image and parameters.",
    )
    _check_range(transformation, parameters)
    try:
        cases = mutator.critical(images[0])
    except InputError:  # it cannot be swept
        return

    def distinct(batch: torch.Tensor) -> set[bytes]:
        return {x.tobytes() for x in setup.space.compact(setup.space.snap(batch)).cpu().numpy()}

    parts = (mutator.apply(images[: len(part)].clone(), part) for part in cases.split(_DRAWS))
    require(
        distinct(results) <= set().union(*map(distinct, parts)),
        "it draws an image that `critical` does not give, so a sweep would prove a falsehood.",
    )


def _check_range(transformation: Transformation, parameters: torch.Tensor) -> None:
    low, high = transformation.low, transformation.high
    slack = 1e-5 * max(abs(low), abs(high))
    made = {"draw": parameters, "milder": transformation.milder(parameters.clone())}
    for method, own in made.items():
        require(
            ((own[..., 0] >= low - slack) & (own[..., 0] <= high + slack)).all(),
            f"`{method}` gives an amount outside {low:g} to {high:g}, so findings would lie "
            "outside the claim.",
        )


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
def checked_campaign(settings: Mapping[str, Any]) -> Iterator[Session]:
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
            create(corpus, first_records(session))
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
        yield new_session(opened, choices, {}, corpus)


@contextmanager
def _resumed(session: Session, given: Mapping[str, Any], corpus: Path) -> Iterator[Session]:
    again = {key: given[key] for key in given.keys() & RunOptions.model_fields.keys()}
    settings = Settings(**stored_settings(session.header) | again)
    code = load_code(session.header, settings, ())
    with writing(corpus) as store, resumed(store, settings, code, True) as revived:
        yield revived


def _advance(session: Session, samples: int) -> object:
    """In several steps. Returns all that may tell two runs apart."""
    engine, seen = session.engine, hashlib.sha256()

    def note(_: object, inputs: tuple[torch.Tensor]) -> None:
        seen.update(inputs[0].detach().cpu().float().contiguous().numpy().tobytes())

    with engine.evaluator.target.module.register_forward_pre_hook(note):
        for start in range(0, samples, _STEP_ROWS):
            engine.limits = Limits(min(_STEP_ROWS, samples - start)).after(engine.spent())
            session.fuzz(lambda: False, lambda: 0.0)
    found = sorted((entry.key, entry.checksum) for entry in engine.findings.entries())
    tally = engine.past + engine.tally
    verdicts = tally.failures.tolist(), tally.abstained.tolist()
    return seen.digest(), found, verdicts, engine.feedback.coverage(), len(engine.pool)
