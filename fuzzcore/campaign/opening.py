"""A model's first meeting with its seeds, for a new campaign or for measuring a test set."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fuzzcore.campaign import health, wiring
from fuzzcore.campaign.first_run import first_run
from fuzzcore.campaign.intake import Intake
from fuzzcore.campaign.meeting import meet
from fuzzcore.campaign.normalisation import check_normalisation
from fuzzcore.campaign.others import Others, load_others
from fuzzcore.campaign.running import running
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.sources import fingerprint_of, load_model
from fuzzcore.corpus.schema import Fingerprint
from fuzzcore.corpus.seeds import SeedTable
from fuzzcore.engine.feedback import show_profile
from fuzzcore.engine.guards import GuardedOracle, GuardedTracker
from fuzzcore.engine.setup import Setup
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.ball import Ball, default_radius
from fuzzcore.inputs.gather import Progress, silently
from fuzzcore.inputs.prepare import PreparedSeeds
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import space_from_facts
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.insight import Insight
from fuzzcore.target.machine import choose_device
from fuzzcore.target.model import Model, definition_digest, weights_digest
from fuzzcore.target.target import Target

_SATURATED = 0.9


@dataclass(frozen=True)
class Opening:
    settings: Settings
    target: Target
    insight: Insight
    setup: Setup
    table: SeedTable
    #: The data that sets each neuron's usual range.
    profile: Seeds
    #: Of the model's weights, and of its definition.
    digests: tuple[str, str]
    fingerprint: Fingerprint | None
    others: Others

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
    others = load_others(registry, settings, model)
    intake = Intake(registry, settings, model)
    prepared = intake.seeds()
    profile = None if settings.profile is None else intake.profile(prepared)
    with opening_on(prepared, model, others, settings, profile, intake.progress) as opened:
        check_normalisation(opened.target, others, opened.setup.seeds)
        yield opened


@contextmanager
def opening_on(
    prepared: PreparedSeeds,
    model: Model,
    others: Others,
    settings: Settings,
    profile: PreparedSeeds | None = None,
    progress: Progress = silently,
) -> Iterator[Opening]:
    device = choose_device(settings.device)
    space = space_from_facts(prepared.space.facts(), device)
    ball = Ball(space, settings.norm, settings.radius or default_radius(space, settings.norm))
    digests = weights_digest(model), definition_digest(model)
    fingerprint = fingerprint_of(model, settings.weights)
    with running(model, space.shape, device, settings, others) as target:
        seeds = first_run(target, prepared, space, settings, device, progress)
        usable = wiring.check_answers(target, seeds, space, settings)
        health.check_steadiness(target, seeds)
        insight = Insight(target, seeds, settings.layers)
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
