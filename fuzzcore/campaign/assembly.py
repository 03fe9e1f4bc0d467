"""From settings and seeds to an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from fuzzcore.campaign.settings import Resumption, Settings
from fuzzcore.corpus.schema import SeedTable
from fuzzcore.engine.confirm import Confirmer
from fuzzcore.engine.contracts import Setup
from fuzzcore.engine.examiner import Examiner
from fuzzcore.engine.findings import Findings
from fuzzcore.engine.guards import Guarded, GuardedMutator, GuardedOracle, GuardedScheduler
from fuzzcore.engine.limits import Limits
from fuzzcore.engine.loop import Engine
from fuzzcore.engine.queue import Queue
from fuzzcore.engine.tally import Tally
from fuzzcore.errors import FOREIGN_FAULTS, InputError, RunError, describe
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.options import Choice, choose
from fuzzcore.target.target import Target

G = TypeVar("G", bound=Guarded[Any])

KINDS = ("mutator", "oracle", "scheduler")


@dataclass(frozen=True)
class Choices:
    """The components that a campaign names, with their options checked."""

    mutator: list[Choice]
    oracle: list[Choice]
    scheduler: list[Choice]

    @classmethod
    def of(cls, registry: Registry, settings: Settings, prefer: dict[str, str]) -> "Choices":
        """`prefer` has, by kind, the package that wins a clash of names."""
        chosen = {
            kind: [
                choose(registry, kind, spec, prefer.get(kind)) for spec in getattr(settings, kind)
            ]
            for kind in KINDS
        }
        for kind, choices in chosen.items():
            names = [choice.name for choice in choices]
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise InputError(
                    f"two {kind}s are called '{twice}'.",
                    f"Give one a name of its own, as in {twice}:as=second.",
                )
        return cls(**chosen)

    def specs(self) -> dict[str, list[str]]:
        return {kind: [choice.spec for choice in getattr(self, kind)] for kind in KINDS}


def limits_of(settings: Resumption) -> Limits:
    return Limits(settings.samples, settings.queries, settings.time)


def assemble(
    settings: Settings, choices: Choices, setup: Setup, table: SeedTable, target: Target
) -> Engine:
    """An engine at the start of a campaign."""
    mutators = [_make(GuardedMutator, choice, setup) for choice in choices.mutator]
    oracles = [_make(GuardedOracle, choice, setup) for choice in choices.oracle]
    _refuse_overlap(oracles, choices.oracle)
    examiner = Examiner(target, oracles, setup.classes)
    names = ([part.name for part in parts] for parts in (oracles, mutators))
    return Engine(
        setup=setup,
        queue=Queue(torch.from_numpy(np.flatnonzero(table.usable)).to(setup.device)),
        scheduler=_make(GuardedScheduler, choices.scheduler[0], setup),
        mutators=mutators,
        examiner=examiner,
        confirmer=Confirmer(examiner),
        findings=Findings(setup, next(names), next(names), settings.findings_per_seed),
        step_rows=target.step_rows,
        rng=generator(setup.device, settings.rng),
        tally=Tally.empty(len(mutators), len(setup.seeds)),
        past=Tally.empty(len(mutators), len(setup.seeds)),
        limits=limits_of(settings),
    )


def generator(device: torch.device, rng: int | None) -> torch.Generator:
    """Seeded from `rng`, or by the system. Hashed, as torch reads only a seed's low 32 bits."""
    return torch.Generator(device).manual_seed(
        int(np.random.SeedSequence(rng).generate_state(1)[0])
    )


def _make(guard: type[G], choice: Choice, setup: Setup) -> G:
    who = f"the {guard.kind} '{choice.name}' (from {choice.offer.origin})"
    try:
        component = choice.offer.value(setup, **choice.options)
    except (ValueError, InputError) as error:
        raise InputError(
            f"{who} refuses this campaign: {error}", f"See `fuzzcore plugins {choice.offer.name}`."
        ) from error
    except FOREIGN_FAULTS as error:
        raise RunError(
            f"{who} could not be made. {describe(error)}",
            "Fix it, or run without it. Its factory is called as (setup, **options).",
        ) from error
    if not isinstance(component, guard.contract):
        raise InputError(
            f"{who} is a {type(component).__name__}.",
            f"Make it a subclass of fuzzcore.{guard.contract.__name__}.",
        )
    return guard(choice.name, choice.offer.origin, component, setup)


def _refuse_overlap(oracles: Sequence[GuardedOracle], choices: Sequence[Choice]) -> None:
    named = {choice.offer.name for choice in choices}
    for oracle in oracles:
        for other in named.intersection(oracle.component.replaces):
            raise InputError(
                f"the oracle '{oracle.name}' takes the place of '{other}'.",
                "Name only one of them.",
            )
