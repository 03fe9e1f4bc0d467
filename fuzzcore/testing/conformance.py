"""What a component must do beyond what the engine checks at every call.

Each check takes a SPEC, and any settings of `fuzzcore.run`, such as `plugin=`. By default it runs
200 samples at a time on the demo's model and digits. Others of its kind run beside it.

Old findings as a regression test.
"""

import copy
import hashlib
import os
import random
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fuzzcore
from fuzzcore.campaign.build import ComponentSpecs, generator
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_models
from fuzzcore.campaign.model_paths import load_stored_models, stored_settings
from fuzzcore.campaign.resume import resumed_session
from fuzzcore.campaign.run import first_records, new_session, with_preset
from fuzzcore.campaign.session import Session, load_state, state_of
from fuzzcore.campaign.settings import KINDS, RunOptions, Settings, parse_settings
from fuzzcore.contracts.batches import Samples, Trial, seed_samples
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.storage.lock import create, writing
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.coverage import readings_for, show_profile
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import GuardedMutator, GuardedTracker
from fuzzcore.engine.mutation import ModelAccess, constrain
from fuzzcore.errors import InputError, RunError, Unavailable
from fuzzcore.registry.discovery import Registry
from fuzzcore.report.results import replay_lines
from fuzzcore_corpora import DIGITS

_ROWS, _DRAWS = 64, 500
#: A margin nearer to 0 may disagree with a verdict by rounding.
_CLEAR_MARGIN = 1e-3


@contextmanager
def _trying(key: str, spec: str, settings: Mapping[str, Any]) -> Iterator[Session]:
    specs = spec if key == "task" else [spec, *parse_settings(Settings, settings).get(key, [])]
    try:
        with checked_campaign({**settings, key: specs}) as session:
            offer = session.registry.find(KINDS.get(key, key), spec.partition(":")[0])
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
        trial = evaluator.judge(samples).trial
        assert trial is not None
        whole, part = oracle.judge(trial), oracle.judge(trial.take(rows.to(trial.seed_ids.device)))
        for of_all, of_some in zip(whole[:2], part[:2], strict=True):
            require(
                np.array_equal(of_all[rows], of_some),
                "its verdict on a row depends on the other rows, so findings would not replay.",
            )
        if (conditions := oracle.conditions(samples)) is not None:
            sums = (conditions[:, :, :-1] @ trial.scores.double()[:, :, None])[:, :, 0]
            holds = (sums + conditions[:, :, -1] > 1e-4).all(1).cpu().numpy()
            require(
                not (holds & whole[0]).any(),
                "it fails a row that meets its `conditions`, so `verify` would prove a falsehood.",
            )


def check_tracker(spec: str, **settings: Any) -> None:
    """It repeats and resumes, its coverage only grows, and a merge loses and doubles nothing."""
    with _trying("coverage", spec, settings) as session:
        engine = session.engine
        tracker, target = engine.coverage.trackers[0], engine.target
        before = tracker.coverage()
        trial = engine.evaluator.judge(_mutants(engine), readings_for([tracker])).trial
        assert trial is not None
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


def check_task(spec: str, **settings: Any) -> None:
    """Check a task against its contract, in short campaigns.

    Beyond what every component must do, it must judge each row by itself, keep the promise of its
    `answer_kind`, give JSON, and have margins that agree with its verdicts and have gradients.

    Args:
        spec: The task, as --task takes it.
        **settings: Any settings of `fuzzcore.run`, such as `plugin=`, `model=` and `seeds=`.

    Raises:
        AssertionError: It breaks the contract. The message says how.
    """
    with _trying("task", spec, settings) as session:
        engine, task = session.engine, session.engine.setup.task_plugin
        trial = engine.evaluator.judge(_blends(engine)).trial
        assert trial is not None
        unmoved = torch.eye(2, 3, device=engine.setup.device).expand(len(trial), -1, -1)
        require(
            task.move(trial.labels, unmoved).allclose(trial.labels),
            "`move` changes labels under a transformation that moves nothing.",
        )
        rows = torch.arange(len(trial), device=engine.setup.device).flip(0)[::2]
        verdict = task.judge(trial)
        require(
            task.judge(trial.take(rows)).failed.equal(verdict.failed[rows]),
            "its verdict on a row depends on the other rows, so findings would not replay.",
        )
        outcomes = task.outcomes(trial) if verdict.outcome is None else verdict.outcome
        require(
            all(task.describe(outcome) for outcome in outcomes[verdict.failed].tolist()),
            "`describe` has no words for one of its outcomes.",
        )
        if task.goal_count:
            _check_margins(engine, trial, verdict.failed, outcomes)


def _check_margins(
    engine: Engine, trial: Trial, failed: torch.Tensor, outcomes: torch.Tensor
) -> None:
    """Check that margins are above 0 just where a row fails, and that they have gradients."""
    setup, task = engine.setup, engine.setup.task_plugin
    seeds = engine.evaluator.judge(seed_samples(setup.seeds, trial.seed_ids)).trial
    assert seeds is not None
    goals = task.nearest_goals(seeds, task.goals_per_seed)
    require((goals >= 0).any(), "no seed has a goal. A seed's margins must be at most 0.")
    is_reached = (task.margins(trial, goals.clamp(min=0)) > _CLEAR_MARGIN) & (goals >= 0)
    require(
        not (is_reached.any(1) & ~failed).any(),
        "a row passes although its margin for a goal is above 0, so the search would stop short.",
    )
    if task.reached_goals(trial) is None and failed.any():
        require(outcomes[failed].max() < task.goal_count, "an outcome is the number of no goal.")
        require(
            (task.margins(trial.take(failed), outcomes[failed, None]) > -_CLEAR_MARGIN).all(),
            "a row fails although its margin for that outcome is below 0, so `minimize` would be "
            "misled.",
        )
    try:
        setup.require_gradients()
    except Unavailable:
        return
    step = ModelAccess(setup, engine.target).make_step(engine.rng, lambda: None)
    _, gradient = step.margin_gradient(seeds.inputs, seeds.seed_ids, goals[:, 0].clamp(min=0))
    require(gradient.any(), "its margins have no gradient, so they cannot guide a search.")


def _blends(engine: Engine) -> Samples:
    """Return inputs on the way from each seed to another seed or to noise, so that many fail."""
    setup, seeds = engine.setup, engine.setup.seeds
    ids = engine.queue.columns["seed_ids"][torch.arange(_ROWS) % engine.queue.seeds]
    shares = torch.linspace(0, 1, _ROWS, device=setup.device).view(-1, *[1] * len(setup.shape))
    others = seeds.inputs(
        torch.randint(len(seeds), ids.shape, generator=engine.rng, device=ids.device)
    )
    noise = torch.randn(others.shape, generator=engine.rng, device=setup.device)
    others[::2] = setup.space.snap(others + setup.space.unscale(noise))[::2]
    return seed_samples(seeds, ids, setup.space.snap(seeds.inputs(ids).lerp(others, shares)))


def _mutants(engine: Engine) -> Samples:
    """Noise of every strength within the ball."""
    setup, rng = engine.setup, generator(engine.setup.device, 0)
    parents = engine.queue.parents(torch.arange(_ROWS, device=setup.device) % engine.queue.seeds)
    noise = torch.randn(parents.seeds.shape, generator=rng, device=setup.device)
    strengths = torch.linspace(0.01, 1, _ROWS, device=setup.device).view(
        -1, *[1] * len(setup.shape)
    )
    mutants = parents.seeds + setup.space.unscale(noise * strengths)
    return constrain(setup, parents, mutants, mutants.new_zeros((_ROWS, 0)), "ball")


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
    given = parse_settings(Settings, _DEFAULTS | dict(settings))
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
    with open_harness(settings, load_models(registry, settings, choices)) as harness:
        yield new_session(harness, corpus)


@contextmanager
def _resumed(session: Session, given: Mapping[str, Any], corpus: Path) -> Iterator[Session]:
    again = {key: given[key] for key in given.keys() & RunOptions.model_fields.keys()}
    settings = Settings(**stored_settings(session.header) | again)
    code = load_stored_models(session.header, settings)
    with writing(corpus) as store, resumed_session(store, settings, code, True) as revived:
        yield revived


def _advance(session: Session, samples: int) -> object:
    """In several steps. Returns all that may tell two runs apart."""
    engine, seen = session.engine, hashlib.sha256()

    def note(_: object, inputs: tuple[torch.Tensor]) -> None:
        seen.update(inputs[0].detach().cpu().float().contiguous().numpy().tobytes())

    with engine.target.module.register_forward_pre_hook(note):
        for start in range(0, samples, _STEP_ROWS):
            engine.limits = Limits(min(_STEP_ROWS, samples - start)).after(engine.usage())
            engine.fuzz(lambda: False, lambda: 0.0)
    found = sorted((entry.key, entry.checksum) for entry in engine.findings.entries())
    tally = engine.earlier + engine.counters
    verdicts = tally.failures.tolist(), tally.abstained.tolist()
    return seen.digest(), found, verdicts, engine.coverage.totals(), len(engine.queue)


def assert_fixed(corpus: str | os.PathLike[str], model: object = None, **settings: Any) -> None:
    """Raise AssertionError if `model` fails on any finding that is not dismissed."""
    __tracebackhide__ = True  # for pytest
    result = fuzzcore.replay(corpus, model=model, **settings)
    if result.still_failing:
        raise AssertionError("\n".join(replay_lines(result)))
