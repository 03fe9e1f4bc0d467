"""A model made ready to run, for as long as a campaign needs it."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuzzcore.campaign.first_run import first_run
from fuzzcore.campaign.loading import (
    ExtraModels,
    SeedLoader,
    fingerprint_of,
    load_extra_models,
    load_model,
)
from fuzzcore.campaign.preflight.extra_models import check_normalisation, meet
from fuzzcore.campaign.preflight.labels import check_answers
from fuzzcore.campaign.preflight.model import check_determinism
from fuzzcore.campaign.settings import Settings
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.header import Fingerprint
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.engine.coverage import show_profile
from fuzzcore.engine.guards import GuardedOracle, GuardedTracker
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.ball import Ball, default_radius
from fuzzcore.inputs.prepare import PreparedSeeds
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import space_from_json
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.calls import aborts_as_errors
from fuzzcore.target.executor import Executor
from fuzzcore.target.layer_discovery import ModelInfo
from fuzzcore.target.model import Estimator, Model, definition_digest, weights_digest
from fuzzcore.target.torch_state import choose_device, eval_mode, exact_arithmetic, using_threads
from fuzzcore.util.progress import Progress, no_progress


@contextmanager
def running(
    model: Model,
    shape: tuple[int, ...],
    device: torch.device,
    settings: Settings,
    others: ExtraModels,
) -> Iterator[Executor]:
    with (
        aborts_as_errors(),
        using_threads(settings.threads),
        exact_arithmetic(device),
        ExitStack() as loans,
    ):
        if "torch._dynamo" in sys.modules:  # a compiled part would compile anew for each batch size
            loans.enter_context(torch.compiler.set_stance("force_eager"))

        def ready(model: Model, **options: Any) -> Executor:
            loans.enter_context(eval_mode(model.module, device))
            if isinstance(estimator := getattr(model.module, "function", None), Estimator):
                estimator.class_is_judged, estimator.scores_are_judged = _judged(settings.oracle)
            return Executor(model, shape, device, batch_size=settings.batch_size, **options)

        def all_of(flag: str, **shared: Any) -> list[Executor]:
            return [
                ready(other.model, role=f"--{flag} {other.name}", **other.facts.options, **shared)
                for other in others[flag]
            ]

        own = ("mean", "std", "black_box", "output", "threshold", "rate")
        target = ready(model, **{name: getattr(settings, name) for name in own})
        if settings.bfloat16 and (target.opaque or others["against"]):
            raise InputError(
                "--bfloat16 is for a torch or ONNX model that is not compared with another.",
                "Leave it out.",
            )
        target.bfloat16 = settings.bfloat16
        target.against_models = all_of("against", black_box=settings.black_box)
        target.surrogates = all_of("surrogate", for_gradients=True)
        target.step_rows = min(each.step_rows for each in (target, *target.against_models))
        yield target


def _judged(oracles: Sequence[str]) -> tuple[bool, bool]:
    """Whether any oracle judges the class, and whether any holds the scores to a tolerance."""
    judging = [spec for spec in oracles if "nonfinite" not in spec]
    by_tolerance = [bool(re.search(r"tolerance\s*=\s*[\d.]", spec)) for spec in judging]
    return not (by_tolerance and all(by_tolerance)), any(by_tolerance)


_SATURATED = 0.9


@dataclass(frozen=True)
class Opening:
    settings: Settings
    target: Executor
    insight: ModelInfo
    setup: Setup
    table: SeedTable
    #: The data that sets each neuron's usual range.
    profile: Seeds
    #: Of the model's weights, and of its definition.
    digests: tuple[str, str]
    fingerprint: Fingerprint | None
    others: ExtraModels

    def prepare_trackers(
        self, trackers: Sequence[GuardedTracker], oracles: Sequence[GuardedOracle] = ()
    ) -> None:
        readers: list[GuardedTracker | GuardedOracle] = [*trackers, *oracles]
        unused = {
            "layers": not any(reader.component.reads for reader in readers),
            "profile": not any(tracker.needs_profile for tracker in trackers),
        }
        for name in unused:
            if unused[name] and getattr(self.settings, name) is not None:
                raise InputError(
                    f"--{name} would have no effect: no coverage criterion here uses it.",
                    "Leave it out, or name one that does, such as --coverage kmnc.",
                )
        is_covered = any(tracker.component.reads for tracker in trackers)
        if is_covered and not self.settings.layers and len(self.setup.layers) == 1:
            log.warning(
                "no activation function was seen in the model, so only its outputs count for "
                "coverage.\nName other layers with --layers. TorchScript hides them all."
            )
        show_profile(self.target, trackers, self.profile)


@contextmanager
def opening(registry: Registry, settings: Settings) -> Iterator[Opening]:
    choose_device(settings.device)
    model = load_model(registry, settings.model, settings.weights)
    others = load_extra_models(registry, settings, model)
    intake = SeedLoader(registry, settings, model)
    prepared = intake.seeds()
    profile = None if settings.profile is None else intake.profile(prepared)
    with opening_on(prepared, model, others, settings, profile, intake.progress) as opened:
        check_normalisation(opened.target, others, opened.setup.seeds)
        yield opened


@contextmanager
def opening_on(
    prepared: PreparedSeeds,
    model: Model,
    others: ExtraModels,
    settings: Settings,
    profile: PreparedSeeds | None = None,
    progress: Progress = no_progress,
) -> Iterator[Opening]:
    device = choose_device(settings.device)
    space = space_from_json(prepared.space.facts(), device)
    ball = Ball(space, settings.norm, settings.radius or default_radius(space, settings.norm))
    digests = weights_digest(model), definition_digest(model)
    fingerprint = fingerprint_of(model, settings.weights)
    with running(model, space.shape, device, settings, others) as target:
        seeds = first_run(target, prepared, space, settings, device, progress)
        usable = check_answers(target, seeds, space, settings)
        check_determinism(target, seeds)
        insight = ModelInfo(target, seeds, settings.layers)
        if settings.coverage:
            insight.anatomy()
        models = meet(target, others, seeds, space)
        setup = Setup(ball, seeds, seeds.scores.shape[1], device, insight, *models)
        answers = seeds.labels.cpu().numpy(), seeds.scores.cpu().numpy()
        table = SeedTable(prepared.rows, *answers, usable, prepared.names, prepared.targets)
        usual = seeds if profile is None else _as_seeds(profile, seeds.labels)
        yield Opening(settings, target, insight, setup, table, usual, digests, fingerprint, others)


def _as_seeds(profile: PreparedSeeds, like: Tensor) -> Seeds:
    labels = like.new_zeros((len(profile.compact), *like.shape[1:]))
    if profile.labels is not None and profile.labels.shape == labels.shape:
        labels.copy_(torch.from_numpy(profile.labels))
    return Seeds(torch.from_numpy(profile.compact).to(like.device), labels)


def warn_of_saturation(trackers: Sequence[GuardedTracker]) -> None:
    """Call it when the trackers have seen the seeds and nothing else."""
    for tracker in trackers:
        covered, total = tracker.coverage().values()
        if covered and total and covered >= _SATURATED * total:
            log.warning(
                f"the seeds alone saturate '{tracker.name}': they cover {covered:,} of {total:,}.\n"
                "It can neither guide a search nor tell test sets apart. Make it stricter "
                f"(see `fuzzcore plugins`), or use a finer criterion, such as kmnc with a large k."
            )
