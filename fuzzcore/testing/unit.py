"""What a plugin's own unit tests need to make a component, and to call it outside a campaign."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from fuzzcore.campaign.build import ComponentSpecs, generator
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_models
from fuzzcore.contracts import batches
from fuzzcore.contracts.batches import Samples, Trial
from fuzzcore.contracts.components import Mutator
from fuzzcore.contracts.mutation import Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.engine.queue import seed_parents
from fuzzcore.errors import InputError, Unavailable
from fuzzcore.inputs.scores import are_probabilities
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.objects import with_specs
from fuzzcore.settings.declarations import KINDS, Settings
from fuzzcore.settings.parsing import parse_settings
from fuzzcore.target.outputs import Answer, Decoded
from fuzzcore.util.parsing import shape_text
from fuzzcore_corpora import DIGITS

_DEMO_SEEDS = 20


@torch.inference_mode(False)
def make_setup(model: object = None, seeds: object = None, **settings: Any) -> Setup:
    """Return the `Setup` that a campaign would give its components. Nothing is written.

    Args:
        model: The model, as for `fuzzcore.run`. By default, the demo's digit classifier.
        seeds: The seeds, as for `fuzzcore.run`. By default, 20 of the demo's digits.
        **settings: Settings of `fuzzcore.run`, such as `radius=`, `norm=` and `task=`. `mutator=`
            decides `setup.regions`.

    Raises:
        InputError: The model, the seeds or a setting cannot be used.

    Example:
        setup = make_setup(radius=2)
        mutants = make_mutants(setup, MyMutator(setup))
    """
    if seeds is None:
        seeds, settings = str(DIGITS / "seeds.npz"), {"max_seeds": _DEMO_SEEDS, **settings}
    model = str(DIGITS / "lenet.onnx") if model is None else model
    given = parse_settings(with_specs({"model": model, "seeds": seeds, **settings}))
    parsed = Settings(**given)
    registry = Registry(parsed.plugin)
    specs = ComponentSpecs.of(registry, parsed, dict.fromkeys(KINDS.keys() - given, PROJECT))
    with open_harness(parsed, load_models(registry, parsed, specs), only_measures=True) as harness:
        setup = harness.setup
        setup._peers.regions = frozenset(m.component.region for m in specs.make_mutators(setup))
        # These are found on first use, which must come while the models are still in eval mode.
        for info in (harness.model_info, *setup.against, *setup.surrogates):
            with suppress(Unavailable):
                _ = info.score_unit, info.layers
    return setup


def make_mutants(setup: Setup, mutator: Mutator, rng: int = 0) -> Tensor:
    """Call a mutator once, with all seeds as its parents. It cannot query the model.

    Args:
        setup: The result of `make_setup`.
        mutator: The mutator, made with that setup.
        rng: The random seed.

    Returns:
        `[mutants, *shape]`, as the mutator made them. A campaign would go on to bring them within
        the bounds, onto the grid and into the ball, and to ask `admits`.

    Raises:
        RunError: The mutator raised, or its result would end a campaign.
    """
    if not isinstance(mutator, Mutator):
        raise InputError("make_mutants takes a mutator that is made already.", "Pass Class(setup).")
    guarded = GuardedMutator(type(mutator).__name__, "a test", mutator, setup)
    guarded.check_declarations()
    ids = torch.arange(len(setup.seeds), device=setup.device)
    random = generator(setup.device, rng)
    step = Step(random, _refuse, _refuse, _refuse, (), lambda: None, _refuse, _refuse)
    step = replace(step, trial=_refuse, judge=_refuse)
    return guarded.mutate(seed_parents(setup, ids, mutator.note_size), step).inputs


def make_trial(setup: Setup, scores: Tensor | None = None, inputs: Tensor | None = None) -> Trial:
    """Return a `Trial` with a row for each seed, for an oracle, a tracker or a task.

    The model is not run, so the trial has no details, and no readings of layers.

    Args:
        setup: The result of `make_setup`.
        scores: `[seeds, outputs]`: what the model is supposed to have answered. By default, its
            real scores for the seeds.
        inputs: `[seeds, *shape]`: the mutants. By default, the seeds themselves.

    Raises:
        InputError: `scores` or `inputs` has another shape.
    """
    ids = torch.arange(len(setup.seeds), device=setup.device)
    seeds = setup.seeds.inputs(ids)
    scores, inputs = _like(setup.seeds.scores, scores, "scores"), _like(seeds, inputs, "inputs")
    task = setup.task_plugin
    has_probabilities = task.has_classes and are_probabilities(setup.seeds.scores)
    logits = scores.clamp(min=torch.finfo().tiny).log() if has_probabilities else scores.clone()
    answer = Answer(scores, logits, {}, predicted=task.predict(Decoded(scores)))
    samples = Samples(inputs, ids, setup.ball.distances(inputs, seeds), setup.seeds)
    none = torch.zeros_like(ids, dtype=torch.bool)
    trial = batches.make_trial(samples, answer)
    return replace(trial, failed=none, abstained=none.clone(), goals=torch.full_like(ids, -1))


def _like(default: Tensor, given: Tensor | None, name: str) -> Tensor:
    """Return a copy of `given` with the shape and the type of `default`, or else of `default`."""
    tensor = torch.as_tensor(default if given is None else given).to(default)
    if tensor.shape != default.shape:
        raise InputError(
            f"{name} has the shape {shape_text(tuple(tensor.shape))}.",
            f"Give one row for each seed: {shape_text(tuple(default.shape))}.",
        )
    return tensor.clone()


def _refuse(*_: object, **__: object) -> NoReturn:
    raise InputError("make_mutants runs no model.", "Test this mutator with check_mutator.")
