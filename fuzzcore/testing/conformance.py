"""What a component must do beyond what the engine checks at every call.

Each check takes a SPEC, and any settings of `fuzzcore.run`, such as `plugin=`. By default it runs
200 samples at a time on the demo's model and digits. Others of its kind run beside it.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fuzzcore.campaign.assembly import generator
from fuzzcore.campaign.components import Choices
from fuzzcore.campaign.progress import load_state, state_of
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import KINDS, Settings, checked
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.engine import Engine
from fuzzcore.engine.feedback import readings_for, show_profile
from fuzzcore.engine.guards import GuardedMutator, GuardedTracker
from fuzzcore.engine.transformation import Transformation
from fuzzcore.errors import InputError, RunError
from fuzzcore.testing.rehearsal import rehearsed, require

_ROWS, _DRAWS = 64, 500


@contextmanager
def _trying(key: str, spec: str, settings: Mapping[str, Any]) -> Iterator[Session]:
    beside = checked(Settings, settings).get(key, [])
    try:
        with rehearsed({**settings, key: [spec, *beside]}) as session:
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
        examiner, samples = session.engine.examiner, _mutants(session.engine)
        oracle, rows = examiner.oracles[0], torch.arange(len(samples)).flip(0)[::2]
        trial = examiner.examine(samples)[0]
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
        tracker, target = engine.feedback.trackers[0], engine.examiner.target
        before = tracker.coverage()
        trial = engine.examiner.examine(_mutants(engine), readings_for([tracker]))[0]
        trial = replace(trial, goals=torch.full_like(trial.seed_ids, -1))
        rows = torch.arange(len(trial), device=engine.setup.device)
        tracker.update(replace(trial, parent=trial.take(rows.roll(1))))
        covered, total = (after := tracker.coverage()).values()
        require((covered or 0) >= (before["covered"] or 0), "its coverage fell.")
        require(total is None or (covered or 0) <= total, "it covers more than its total.")
        if tracker.merges:
            choices = Choices.of(session.registry, Settings(coverage=[spec]), {})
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
