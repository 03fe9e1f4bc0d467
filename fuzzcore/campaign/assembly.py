"""From settings and seeds to an engine."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from fuzzcore.campaign.components import Choices
from fuzzcore.campaign.settings import Resumption, Settings
from fuzzcore.corpus.progress import Origin
from fuzzcore.corpus.seeds import SeedTable
from fuzzcore.corpus.tally import Tally
from fuzzcore.engine.confirm import Confirmer
from fuzzcore.engine.engine import Engine
from fuzzcore.engine.examiner import Examiner
from fuzzcore.engine.feedback import Feedback
from fuzzcore.engine.findings import Findings
from fuzzcore.engine.guards import GuardedMutator, GuardedOracle, GuardedScheduler, GuardedTracker
from fuzzcore.engine.isolation import Isolator
from fuzzcore.engine.limits import Limits
from fuzzcore.engine.pacing import Pacing
from fuzzcore.engine.pool import Pool, default_size
from fuzzcore.engine.rounds import Rounds
from fuzzcore.engine.setup import Setup
from fuzzcore.errors import InputError
from fuzzcore.registry.options import Choice
from fuzzcore.target.target import Target


def limits_of(settings: Resumption) -> Limits:
    return Limits(settings.samples, settings.queries, settings.time, settings.plateau)


class Parts(NamedTuple):
    mutators: list[GuardedMutator]
    oracles: list[GuardedOracle]
    trackers: list[GuardedTracker]
    scheduler: GuardedScheduler
    #: How many of the mutators, from the first, have turns.
    searching: int


def make_parts(choices: Choices, setup: Setup, searching: int | None = None) -> Parts:
    setup.peers.make_mutator = partial(choices.make_part, setup)
    mutators = choices.make(GuardedMutator, setup)
    if setup.surrogates and not any(mutator.component.uses_surrogates for mutator in mutators):
        raise InputError(
            "--surrogate would have no effect: no mutator here takes gradients from it.",
            "Leave it out, or add --mutator rmi or --preset taefuzz.",
        )
    setup.peers.regions = frozenset(mutator.component.region for mutator in mutators)
    oracles = choices.make_oracles(setup)
    _refuse_overlap(oracles, choices.by_kind["oracle"])
    (scheduler,) = choices.make(GuardedScheduler, setup)
    trackers = choices.make(GuardedTracker, setup)
    return Parts(mutators, oracles, trackers, scheduler, len(mutators[:searching]))


def assemble(
    settings: Settings,
    parts: Parts,
    setup: Setup,
    table: SeedTable,
    target: Target,
    model_id: str,
    origin: Origin,
) -> Engine:
    """An engine at the start of a campaign, whose trackers have seen nothing yet."""
    mutators, oracles, trackers, scheduler, searching = parts
    examiner = Examiner(target, oracles, setup.outputs)
    regions = {mutator.name: mutator.component.region for mutator in mutators}
    findings = Findings(
        len(setup.seeds), [o.name for o in oracles], regions, settings.findings_per_seed
    )
    usable = torch.from_numpy(np.flatnonzero(table.usable)).to(setup.device)
    size = default_size(setup.seeds) if settings.queue_size is None else settings.queue_size
    queued = [mutator.component for mutator in mutators if not mutator.component.from_seeds]
    pool = Pool(setup, usable, findings, size, max((m.note_size for m in queued), default=0))
    feedback = Feedback(target, trackers, scheduler, pool)
    setup.peers.uncovered = feedback.uncovered
    return Engine(
        setup=setup,
        pool=pool,
        scheduler=scheduler,
        mutators=mutators,
        pacing=Pacing([m.component for m in mutators[:searching]], target.step_rows, len(usable)),
        rounds=Rounds(usable, generator(torch.device("cpu"), origin.shuffle)),
        examiner=examiner,
        isolator=Isolator(examiner),
        confirmer=Confirmer(examiner),
        feedback=feedback,
        findings=findings,
        rng=generator(setup.device, settings.rng),
        tally=Tally.empty(len(mutators)),
        past=Tally.empty(len(mutators)),
        limits=limits_of(settings),
        model_id=model_id,
    )


def generator(device: torch.device, rng: int | None) -> torch.Generator:
    """Seeded from `rng`, or by the system. Hashed, as torch reads only a seed's low 32 bits."""
    return torch.Generator(device).manual_seed(
        int(np.random.SeedSequence(rng).generate_state(1)[0])
    )


def _refuse_overlap(oracles: Sequence[GuardedOracle], choices: Sequence[Choice]) -> None:
    named = {choice.offer.name for choice in choices}
    for oracle in oracles:
        for other in named.intersection(oracle.component.replaces):
            raise InputError(
                f"the oracle '{oracle.name}' takes the place of '{other}'.",
                "Name only one of them.",
            )
