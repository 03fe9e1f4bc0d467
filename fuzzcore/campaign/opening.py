"""A model's first meeting with its seeds, for a new campaign or for measuring a test set."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fuzzcore.campaign import health
from fuzzcore.campaign.meeting import meet, outputs_of
from fuzzcore.campaign.others import Others, load_others
from fuzzcore.campaign.running import running
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.sources import load_model, read_seeds
from fuzzcore.corpus.schema import SeedTable
from fuzzcore.engine.feedback import show_profile
from fuzzcore.engine.guards import GuardedOracle, GuardedTracker
from fuzzcore.engine.setup import Setup
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.arrays import prepare
from fuzzcore.inputs.ball import Ball, default_radius
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import space_from_facts
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.insight import Insight
from fuzzcore.target.machine import choose_device
from fuzzcore.target.model import definition_digest, weights_digest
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
    device = choose_device(settings.device)
    model = load_model(registry, settings.model, settings.weights)
    others = load_others(registry, settings, model)
    prepared = prepare(read_seeds(registry, settings.seeds), settings.max_seeds, settings.task)
    space = space_from_facts(prepared.space.facts(), device)
    ball = Ball(space, settings.norm, settings.radius or default_radius(space, settings.norm))
    digests = weights_digest(model), definition_digest(model)
    compact = torch.from_numpy(prepared.compact).to(device)
    profile = None if settings.profile is None else _profile(registry, settings, ball, device)
    with running(model, space.shape, device, settings, others) as target:
        health.reserve_queries(target, settings.queries, len(compact))
        health.choose_layout(target, compact)
        # A model that returns bare labels does not say how many classes it has.
        helpers = (*target.surrogates, *target.rivals)
        target.classes = max(
            [2, prepared.classes, *(outputs_of(m, compact, space) for m in helpers)]
        )
        scores = health.score_seeds(target, compact, space)
        if target.gives_labels and prepared.task == "regression":
            raise InputError(
                "the model returns whole numbers, which are taken for classes, in a regression.",
                "Make it return floating-point values.",
            )
        labels = health.own_labels(scores, prepared.task)
        if prepared.labels is not None:
            labels = torch.from_numpy(prepared.labels).to(device)
        targets = (
            None if prepared.targets is None else torch.tensor(prepared.targets, device=device)
        )
        seeds = Seeds(compact, labels, scores, prepared.labels is not None, targets)
        usable = health.check_answers(seeds, space)
        insight = Insight(target, seeds, settings.layers)
        if settings.coverage:
            insight.anatomy()
        setup = Setup(
            ball, seeds, scores.shape[1], device, insight, *meet(target, others, seeds, space)
        )
        answers = labels.cpu().numpy(), scores.cpu().numpy()
        table = SeedTable(prepared.rows, *answers, usable, prepared.names, prepared.targets)
        if profile is not None and profile.task != seeds.task:  # as when it has no labels
            profile = Seeds(profile.compact, labels.new_zeros((len(profile), *labels.shape[1:])))
        yield Opening(settings, target, insight, setup, table, profile or seeds, digests, others)


def _profile(registry: Registry, settings: Settings, ball: Ball, device: torch.device) -> Seeds:
    prepared = prepare(read_seeds(registry, settings.profile), None, settings.task)
    if (type(prepared.space), prepared.space.shape) != (type(ball.space), ball.space.shape):
        raise InputError(
            f"each input of --profile is {prepared.space}, but each seed is {ball.space}.",
            "Save the profile data in the same form as the seeds.",
        )
    compact = torch.from_numpy(prepared.compact).to(device)
    labels = [0] * len(compact) if prepared.labels is None else prepared.labels
    return Seeds(compact, torch.as_tensor(labels, device=device))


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
