"""Checks that a component keeps its contract, and that a model has fixed its old findings.

The engine checks what it can at every call, such as shapes and NaN. The checks here cover what only
shows over several calls or runs. Each runs a few short campaigns in a temporary folder.
"""

import hashlib
import os
import random
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fuzzcore
from fuzzcore.campaign.build import ComponentSpecs, generator
from fuzzcore.campaign.component_state import load_state, state_of
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_models
from fuzzcore.campaign.model_paths import load_stored_models, stored_settings
from fuzzcore.campaign.restore import resumed_session
from fuzzcore.campaign.run import first_records, new_session, with_preset
from fuzzcore.campaign.session import Session
from fuzzcore.contracts.batches import Samples, Trial, seed_samples
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.storage.access import create, writing
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.coverage import readings_for, show_profile
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.engine.mutation import ModelAccess, constrain
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.errors import InputError, RunError, Unavailable
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PYTHON
from fuzzcore.registry.objects import with_specs
from fuzzcore.report.results import replay_lines
from fuzzcore.settings.declarations import KINDS, Settings, Trait, settings_with
from fuzzcore.settings.parsing import parse_settings
from fuzzcore.util.parsing import as_list
from fuzzcore_corpora import DIGITS

#: The campaign that a check runs, unless its caller gives other settings.
_DEFAULT_SETTINGS = {
    "model": str(DIGITS / "lenet.onnx"),
    "seeds": str(DIGITS / "seeds.npz"),
    "max_seeds": 20,
    "radius": 6,
    "rng": 1,
    "samples": 200,
}
#: A run is cut into steps of this many samples, so that components are called several times.
_STEP_SAMPLES = 50
#: The number of rows in a batch to judge, and of parameters to draw for a transformation.
_ROWS, _DRAWS = 64, 500
#: A margin that is nearer to 0 than this may disagree with a verdict by rounding.
_CLEAR_MARGIN = 1e-3


def assert_fixed(corpus: str | os.PathLike[str], model: object = None, **settings: Any) -> None:
    """Check that a model gets all of a corpus's findings right. Use it as a regression test.

    Dismissed findings do not count. The corpus is not changed.

    Args:
        corpus: The folder of a corpus, or a pack.
        model: The model to test, in any form that `fuzzcore.run` takes. By default it is loaded
            from where the campaign's model was.
        **settings: Any other settings of `fuzzcore.replay`.

    Raises:
        AssertionError: The model still fails on a finding. The message is the replay's report.
        InputError: The corpus, the model or a setting cannot be used.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    result = fuzzcore.replay(corpus, model=model, **settings)
    if result.still_failing:
        raise AssertionError("\n".join(replay_lines(result)))


def check_mutator(spec: object, **settings: Any) -> None:
    """Check a mutator against its contract, in short campaigns.

    It must have a docstring. Two runs with one `rng` must agree, and a resumed run must agree with
    one that was not stopped. A mutator that reads its parents' notes must have `admits`.

    A `Transformation` must also keep to its range, and leave its arguments unchanged. It must treat
    each row by itself, and `critical` must give every image that it can draw.

    Args:
        spec: The mutator, as a spec, a class or an object. Those of `mutator=` run beside it.
        **settings: Any settings of `fuzzcore.run`, such as `plugin=`, `model=` and `seeds=`. By
            default each run makes 200 samples with the demo's model and digits.

    Raises:
        AssertionError: The component breaks its contract. The message says how.
        InputError: The spec or a setting cannot be used.
    """
    with _checked_campaign("mutator", spec, settings) as session:
        mutator = session.engine.mutators[0]
        _require(
            not mutator.lacks_admits,
            "it reads its parents' notes, but without `admits` its parents are always seeds. "
            "Give it an `admits` that says which mutants keep its limits.",
        )
        if isinstance(mutator.component, Transformation):
            _check_transformation(mutator, mutator.component)


def check_oracle(spec: object, **settings: Any) -> None:
    """Check an oracle against its contract, in short campaigns.

    It must have a docstring. Two runs with one `rng` must agree, and a resumed run must agree with
    one that was not stopped. The oracle must judge each row by itself, and must pass every row that
    meets its `conditions`.

    Args:
        spec: The oracle, as a spec, a class or an object. Those of `oracle=` run beside it.
        **settings: Any settings of `fuzzcore.run`, such as `plugin=`, `model=` and `seeds=`. By
            default each run makes 200 samples with the demo's model and digits.

    Raises:
        AssertionError: The component breaks its contract. The message says how.
        InputError: The spec or a setting cannot be used.
    """
    with _checked_campaign("oracle", spec, {"mutator": "sphere", **settings}) as session:
        oracle, samples = session.engine.evaluator.oracles[0], _noisy_samples(session.engine)
        trial = _evaluate(session.engine, samples)
        rows = torch.arange(len(samples)).flip(0)[::2]
        failed, abstained, *_ = oracle.judge(trial)
        some_failed, some_abstained, *_ = oracle.judge(trial.take(rows.to(trial.seed_ids.device)))
        _require(
            np.array_equal(failed[rows], some_failed)
            and np.array_equal(abstained[rows], some_abstained),
            "its verdict on a row depends on the other rows, so findings would not replay.",
        )
        if (conditions := oracle.conditions(samples)) is not None:
            # A condition is a weight for each score, and then a constant. Its sum must be above 0.
            sums = (conditions[:, :, :-1] @ trial.scores.double()[:, :, None])[:, :, 0]
            meets_all = (sums + conditions[:, :, -1] > 1e-4).all(1).cpu().numpy()
            _require(
                not (meets_all & failed).any(),
                "it fails a row that meets its `conditions`, so `verify` would prove a falsehood.",
            )


def check_tracker(spec: object, **settings: Any) -> None:
    """Check a coverage tracker against its contract, in short campaigns.

    It must have a docstring. Two runs with one `rng` must agree, and a resumed run must agree with
    one that was not stopped. Its coverage must never fall or exceed its total. If it has `merge`,
    merging a state once or twice must give just that state's coverage.

    Args:
        spec: The tracker, as a spec, a class or an object. Those of `coverage=` run beside it.
        **settings: Any settings of `fuzzcore.run`, such as `plugin=`, `model=` and `seeds=`. By
            default each run makes 200 samples with the demo's model and digits.

    Raises:
        AssertionError: The component breaks its contract. The message says how.
        InputError: The spec or a setting cannot be used.
    """
    with _checked_campaign("coverage", spec, settings) as session:
        engine, tracker = session.engine, session.engine.coverage.trackers[0]
        covered_before = tracker.coverage()["covered"] or 0
        trial = _evaluate(engine, _noisy_samples(engine), tracker)
        trial = replace(trial, goals=torch.full_like(trial.seed_ids, -1))
        parents = trial.take(torch.arange(len(trial), device=engine.setup.device).roll(1))
        tracker.update(replace(trial, parent=parents))
        after = tracker.coverage()
        covered, total = after["covered"] or 0, after["total"]
        _require(covered >= covered_before, "its coverage fell.")
        _require(total is None or covered <= total, "it covers more than its total.")
        if tracker.merges:
            only_this = Settings(coverage=session.header.settings["coverage"][:1])
            specs = ComponentSpecs.of(session.registry, only_this, {})
            (fresh,) = specs.make(GuardedTracker, engine.setup)
            show_profile(engine.target, [fresh], engine.setup.seeds)
            for _ in range(2):
                load_state(fresh, state_of(tracker), merging=True)
                _require(fresh.coverage() == after, "merging its state gives other coverage.")


def check_scheduler(spec: object, **settings: Any) -> None:
    """Check a scheduler against its contract, in short campaigns.

    It must have a docstring. Two runs with one `rng` must agree, and a resumed run must agree with
    one that was not stopped.

    Args:
        spec: The scheduler, as a spec, a class or an object.
        **settings: Any settings of `fuzzcore.run`, such as `plugin=`, `model=` and `seeds=`. By
            default each run makes 200 samples with the demo's model and digits.

    Raises:
        AssertionError: The component breaks its contract. The message says how.
        InputError: The spec or a setting cannot be used.
    """
    with _checked_campaign("scheduler", spec, settings):
        pass


def check_task(spec: object, **settings: Any) -> None:
    """Check a task against its contract, in short campaigns.

    It must have a docstring. Two runs with one `rng` must agree, and a resumed run must agree with
    one that was not stopped. The task must judge each row by itself, keep the promise of its
    `answer_kind`, and give JSON. Its margins must agree with its verdicts, and have gradients.

    Args:
        spec: The task, as a spec, a class or an object.
        **settings: Any settings of `fuzzcore.run`, such as `plugin=`, `model=` and `seeds=`. By
            default each run makes 200 samples with the demo's model and digits.

    Raises:
        AssertionError: The component breaks its contract. The message says how.
        InputError: The spec or a setting cannot be used.
    """
    with _checked_campaign("task", spec, settings) as session:
        engine, task = session.engine, session.engine.setup.task_plugin
        trial = _evaluate(engine, _blended_samples(engine))
        identity = torch.eye(2, 3, device=engine.setup.device).expand(len(trial), -1, -1)
        _require(
            task.move(trial.labels, identity).allclose(trial.labels),
            "`move` changes labels under a transformation that moves nothing.",
        )
        _require(
            task.loosen(trial.labels, identity[:, 0, 1]).allclose(trial.labels),
            "`loosen` changes labels under a displacement of 0.",
        )
        _require(
            task.cover(trial.labels, identity.new_zeros((len(trial), 1, 5))).allclose(trial.labels),
            "`cover` changes labels under a cover without area, which is only padding.",
        )
        if (objects := task.objects(trial.labels)) is not None:
            _require(
                objects.ndim == 3 and objects.shape[::2] == (len(trial), 5),
                "`objects` must return [rows, count, 5] corners and classes, or None.",
            )
        rows = torch.arange(len(trial), device=engine.setup.device).flip(0)[::2]
        verdict = task.judge(trial)
        _require(
            task.judge(trial.take(rows)).failed.equal(verdict.failed[rows]),
            "its verdict on a row depends on the other rows, so findings would not replay.",
        )
        outcomes = task.outcomes(trial) if verdict.outcome is None else verdict.outcome
        _require(
            all(task.describe(outcome) for outcome in outcomes[verdict.failed].tolist()),
            "`describe` has no words for one of its outcomes.",
        )
        _require(
            verdict.severity is None or (verdict.severity[verdict.failed] >= 0).all(),
            "a row fails with a severity below 0, so it would never be stored.",
        )
        _require(
            task.goal_count or type(task).margins is fuzzcore.Task.margins,
            "it has `margins`, but its `goal_count` is 0, so they would never guide the search.",
        )
        if task.goal_count:
            # A row that fails with the severity 0 is not stored, and need not reach a goal.
            is_clear = verdict.failed & (verdict.severity is None or verdict.severity > 0)
            _check_margins(engine, trial, is_clear, outcomes)


def _require(condition: object, message: str) -> None:
    """Raise `AssertionError` unless the condition holds. Unlike `assert`, `python -O` keeps it."""
    __tracebackhide__ = True  # pytest then shows the caller's line.
    if not condition:
        raise AssertionError(message)


@contextmanager
def _checked_campaign(
    key: str, component: object, settings: Mapping[str, Any]
) -> Iterator[Session]:
    """Run the checks that apply to every kind of component, and yield the campaign's session.

    `component` is put first in the setting `key`. A failed check or a `RunError`, also within the
    block, raises an `AssertionError` that names it.
    """
    others = [each for each in as_list(settings.get(key)) if each not in (None, "none")]
    named = component if key == "task" else [component, *others]
    given = parse_settings(with_specs({**_DEFAULT_SETTINGS, **settings, key: named}))
    spec = given[key] if key == "task" else given[key][0]
    samples = given.pop("samples")
    try:
        with ExitStack() as stack:
            # A component that draws from a global generator must not change the caller's state.
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            corpus = Path(stack.enter_context(tempfile.TemporaryDirectory()), "corpus")
            with _start(given, corpus) as session:
                first_run = _run(session, samples)
            session = stack.enter_context(_start(given, corpus))
            _require(
                _run(session, samples) == first_run,
                "two runs with one --rng differ. Take all randomness from the generator that you "
                "are given, and keep no state outside the instance.",
            )
            _check_resume(session, given, corpus, samples)
            entry = session.registry.find(KINDS.get(key, key), spec.partition(":")[0])
            _require(entry.value.__doc__, "it has no docstring, which `fuzzcore plugins` shows.")
            yield session
    except (AssertionError, RunError) as error:
        shown = spec.removeprefix(f"{PYTHON}/")
        raise AssertionError(f"{shown} does not conform: {error}") from error


@contextmanager
def _start(given: Mapping[str, Any], corpus: Path) -> Iterator[Session]:
    """Yield a new campaign with freshly loaded plugins. Nothing is written."""
    registry = Registry(given.get("plugin", ()))
    settings, specs = with_preset(registry, given)
    with open_harness(settings, load_models(registry, settings, specs)) as harness:
        yield new_session(harness, corpus)


def _check_resume(session: Session, given: Mapping[str, Any], corpus: Path, samples: int) -> None:
    """Save the session, and check that a resumed copy goes on exactly as the session does."""
    create(corpus, first_records(session))
    uninterrupted = _run(session, samples)
    run_options = {key: given[key] for key in given.keys() & settings_with(Trait.RESUMABLE)}
    settings = Settings(**stored_settings(session.header) | run_options)
    models = load_stored_models(session.header, settings)
    with writing(corpus) as store, resumed_session(store, settings, models, True) as resumed:
        _require(
            _run(resumed, samples) == uninterrupted,
            "a resumed run differs from one that was not stopped. Return all that changes "
            "from `state_dict`, and take it back in `load_state_dict`.",
        )


def _run(session: Session, samples: int) -> object:
    """Run this many more samples, and return a fingerprint by which two runs are compared."""
    engine, inputs_digest = session.engine, hashlib.sha256()
    # Checks of a conversion call the model too, and a resume would shift them.
    engine.evaluator.batches = 0

    def hash_inputs(_: object, inputs: tuple[torch.Tensor]) -> None:
        inputs_digest.update(inputs[0].detach().cpu().float().contiguous().numpy().tobytes())

    with engine.target.module.register_forward_pre_hook(hash_inputs):
        for start in range(0, samples, _STEP_SAMPLES):
            engine.limits = Limits(min(_STEP_SAMPLES, samples - start)).after(engine.usage())
            engine.fuzz(lambda: False, lambda: 0.0)
    engine.limits = Limits()  # A spent limit would stop a slow model in the checks that follow.
    counters = engine.earlier + engine.counters
    return (
        inputs_digest.digest(),
        sorted((record.key, record.checksum) for record in engine.findings.records()),
        counters.failures.tolist(),
        counters.abstained.tolist(),
        engine.coverage.totals(),
        len(engine.queue),
    )


def _evaluate(engine: Engine, samples: Samples, *trackers: GuardedTracker) -> Trial:
    """Run the samples, and return their trial with the readings that the trackers need."""
    trial = engine.evaluator.judge(samples, readings_for(trackers)).trial
    assert trial is not None
    return trial


def _check_margins(
    engine: Engine, trial: Trial, failed: torch.Tensor, outcomes: torch.Tensor
) -> None:
    """Check that margins are above 0 just where a row fails, and that they have gradients."""
    setup, task = engine.setup, engine.setup.task_plugin
    seeds = _evaluate(engine, seed_samples(setup.seeds, trial.seed_ids))
    goals = task.nearest_goals(seeds, task.goals_per_seed)
    _require((goals >= 0).any(), "no seed has a goal. A seed's margins must be at most 0.")
    is_reached = (task.margins(trial, goals.clamp(min=0)) > _CLEAR_MARGIN) & (goals >= 0)
    _require(
        not (is_reached.any(1) & ~failed).any(),
        "a row passes although its margin for a goal is above 0, so the search would stop short.",
    )
    if task.reached_goals(trial) is None and failed.any():
        examples = trial.take(failed)
        margin = task.finding_margin(examples, outcomes[failed])
        _require(margin is not None, "an outcome is the number of no goal.")
        assert margin is not None
        findings = torch.arange(len(examples), device=setup.device)
        _require(
            (margin.measure(examples, findings) > -_CLEAR_MARGIN).all(),
            "a row fails although its margin for that outcome is below 0, so `minimize` would be "
            "misled.",
        )
    try:
        setup.require_gradients()
    except Unavailable:
        return
    step = ModelAccess(engine.evaluator).make_step(engine.rng, lambda: None)
    _, gradient = step.margin_gradient(seeds.inputs, seeds.seed_ids, goals[:, 0].clamp(min=0))
    _require(gradient.any(), "its margins have no gradient, so they cannot guide a search.")


def _check_transformation(mutator: GuardedMutator, transformation: Transformation) -> None:
    """Check a transformation on many drawn parameters, all applied to the first seed."""
    setup = mutator.setup
    parameters = transformation.draw(_DRAWS, generator(setup.device, 0))
    images = setup.seeds.inputs(slice(1)).repeat(_DRAWS, 1, 1, 1)
    arguments = images.clone(), parameters.clone()
    results = transformation.apply(*arguments)
    _require(
        arguments[0].equal(images) and arguments[1].equal(parameters),
        "`apply` changes its arguments.",
    )
    _require(
        transformation.apply(images[:3], parameters[-3:]).allclose(results[-3:], atol=1e-4),
        "`apply` depends on more than a row's own image and parameters.",
    )
    low, high = transformation.low, transformation.high
    slack = 1e-5 * max(abs(low), abs(high))
    milder = transformation.milder(parameters.clone())
    for method, amounts in (("draw", parameters[..., 0]), ("milder", milder[..., 0])):
        _require(
            ((amounts >= low - slack) & (amounts <= high + slack)).all(),
            f"`{method}` gives an amount outside {low:g} to {high:g}, so findings would lie "
            "outside the claim.",
        )
    try:
        cases = mutator.critical(images[0])
    except InputError:  # The transformation cannot be swept.
        return

    def distinct(batch: torch.Tensor) -> set[bytes]:
        return {x.tobytes() for x in setup.space.compact(setup.space.snap(batch)).cpu().numpy()}

    swept = (mutator.apply(images[: len(part)].clone(), part) for part in cases.split(_DRAWS))
    _require(
        distinct(results) <= set().union(*map(distinct, swept)),
        "it draws an image that `critical` does not give, so a sweep would prove a falsehood.",
    )


def _blended_samples(engine: Engine) -> Samples:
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


def _noisy_samples(engine: Engine) -> Samples:
    """Return seeds with noise of every strength, brought within the ball."""
    setup, rng = engine.setup, generator(engine.setup.device, 0)
    parents = engine.queue.parents(torch.arange(_ROWS, device=setup.device) % engine.queue.seeds)
    noise = torch.randn(parents.seeds.shape, generator=rng, device=setup.device)
    strengths = torch.linspace(0.01, 1, _ROWS, device=setup.device).view(
        -1, *[1] * len(setup.shape)
    )
    mutants = parents.seeds + setup.space.unscale(noise * strengths)
    return constrain(setup, parents, mutants, mutants.new_zeros((_ROWS, 0)), "ball")
