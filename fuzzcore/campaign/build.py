"""From the names in the settings to components that the engine can call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from fuzzcore.campaign.settings import KINDS, RunOptions, Settings
from fuzzcore.contracts.components import Mutator, Oracle, Tracker
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.counters import Counters, RngStream
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.coverage import CoverageFeedback
from fuzzcore.engine.crashes import CrashIsolator
from fuzzcore.engine.evaluator import Confirmer, Evaluator
from fuzzcore.engine.finding_index import FindingIndex
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import (
    Guarded,
    GuardedMutator,
    GuardedOracle,
    GuardedScheduler,
    GuardedTracker,
)
from fuzzcore.engine.mutator_schedule import MutatorSchedule, RoundRobin
from fuzzcore.engine.queue import InputQueue, default_size
from fuzzcore.errors import (
    PLUGIN_ERRORS,
    InputError,
    NotApplicable,
    RunError,
    Unavailable,
    describe,
    log,
)
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import ComponentSpec, choose
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.executor import Executor

G = TypeVar("G", bound=Guarded[Any])

_USUAL_ORACLES = {"classification": "label", "regression": "metamorphic"}


@dataclass(frozen=True)
class ComponentSpecs:
    """The components that a campaign names, by kind, with their options checked."""

    registry: Registry
    by_kind: dict[str, list[ComponentSpec]]
    #: The kinds that the user left to a preset, which goes on without what cannot work.
    optional: frozenset[str]
    #: With --black-box that is as the user asked, and needs no warning.
    quiet: bool

    @classmethod
    def of(
        cls, registry: Registry, settings: Settings, preset_defaults: dict[str, str]
    ) -> "ComponentSpecs":
        """`preset_defaults` maps each setting that a preset chose to the package that wins ties."""
        chosen = {
            kind: [
                choose(registry, kind, spec, preset_defaults.get(key))
                for spec in getattr(settings, key)
            ]
            for key, kind in KINDS.items()
        }
        for kind, choices in chosen.items():
            names = [choice.name for choice in choices]
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise InputError(
                    f"two {kind}s are called '{twice}'.",
                    f"Give one a name of its own, as in {twice}:as=second.",
                )
        optional = frozenset(KINDS[key] for key in preset_defaults) & {
            "mutator",
            "oracle",
            "tracker",
        }
        return cls(registry, chosen, optional, quiet=settings.black_box)

    def specs(self) -> dict[str, list[str]]:
        return {key: [choice.spec for choice in self.by_kind[kind]] for key, kind in KINDS.items()}

    def make(self, guard: type[G], setup: Setup) -> list[G]:
        """All of one kind. Those that are left out are no longer among the choices."""
        choices, made, reasons = self.by_kind[guard.kind], [], []
        for choice in list(choices):
            try:
                made.append(_make(guard, choice, setup))
            except Unavailable as error:
                is_last_mutator = guard.kind == "mutator" and len(choices) == 1
                if guard.kind not in self.optional or is_last_mutator:
                    raise
                choices.remove(choice)
                if not (self.quiet or isinstance(error, NotApplicable)):
                    reasons.append(error.cause)
        for reason in reasons:
            log.warning(f"{reason}\nThe campaign goes on without it.")
        return made

    def make_oracles(self, setup: Setup) -> list[GuardedOracle]:
        """Where a preset's own do not fit the task or --against, the usual one stands in."""
        oracles = self.make(GuardedOracle, setup)
        ignores_rivals = setup.against and not any(oracle.component.compares for oracle in oracles)
        if ignores_rivals and "oracle" not in self.optional:
            raise InputError(
                "--against would have no effect: no oracle here compares models.",
                "Leave it out, or add --oracle differential.",
            )
        if oracles and not ignores_rivals:
            return oracles
        usual = "differential" if setup.against else _USUAL_ORACLES[setup.task]
        self.by_kind["oracle"] = [choose(self.registry, "oracle", usual, PROJECT)]
        return [_make(GuardedOracle, self.by_kind["oracle"][0], setup)]

    def make_part(self, setup: Setup, spec: str) -> Mutator:
        """A mutator that another one asks for."""
        choice = choose(self.registry, "mutator", spec, PROJECT)
        return _make(GuardedMutator, choice, setup).component


def _make(guard: type[G], choice: ComponentSpec, setup: Setup) -> G:
    who = f"the {guard.kind} '{choice.name}' (from {choice.offer.origin})"
    with WatchedCall(who, is_loading=True):
        try:
            component = choice.offer.value(setup, **choice.options)
            if isinstance(component, Tracker | Oracle) and component.reads:
                _ = setup.layers  # raises where there are none to read
        except (ValueError, InputError) as error:
            kind = next(
                (k for k in (NotApplicable, Unavailable) if isinstance(error, k)), InputError
            )
            raise kind(
                f"{who} refuses this campaign: {error}",
                f"See `fuzzcore plugins {choice.offer.name}`.",
            ) from error
        except PLUGIN_ERRORS as error:
            raise RunError(
                f"{who} could not be made. {describe(error)}",
                "Fix it, or run without it. Its factory is called as (setup, **options).",
            ) from error
    if not isinstance(component, guard.contract):
        raise InputError(
            f"{who} is a {type(component).__name__}.",
            f"Make it a subclass of fuzzcore.{guard.contract.__name__}.",
        )
    guarded = guard(choice.name, choice.offer.origin, component, setup)
    guarded.check_declarations()
    return guarded


def limits_of(settings: RunOptions) -> Limits:
    return Limits(settings.samples, settings.queries, settings.time, settings.plateau)


class Parts(NamedTuple):
    mutators: list[GuardedMutator]
    oracles: list[GuardedOracle]
    trackers: list[GuardedTracker]
    scheduler: GuardedScheduler
    #: How many of the mutators, from the first, have turns.
    searching: int


def make_parts(choices: ComponentSpecs, setup: Setup, searching: int | None = None) -> Parts:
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
    target: Executor,
    model_id: str,
    origin: RngStream,
) -> Engine:
    """An engine at the start of a campaign, whose trackers have seen nothing yet."""
    mutators, oracles, trackers, scheduler, searching = parts
    evaluator = Evaluator(target, oracles, setup.outputs)
    regions = {mutator.name: mutator.component.region for mutator in mutators}
    findings = FindingIndex(
        len(setup.seeds), [o.name for o in oracles], regions, settings.findings_per_seed
    )
    usable = torch.from_numpy(np.flatnonzero(table.usable)).to(setup.device)
    size = default_size(setup.seeds) if settings.queue_size is None else settings.queue_size
    queued = [mutator.component for mutator in mutators if not mutator.component.from_seeds]
    pool = InputQueue(setup, usable, findings, size, max((m.note_size for m in queued), default=0))
    feedback = CoverageFeedback(target, trackers, scheduler, pool)
    setup.peers.uncovered = feedback.uncovered
    return Engine(
        setup=setup,
        pool=pool,
        scheduler=scheduler,
        mutators=mutators,
        pacing=MutatorSchedule(
            [m.component for m in mutators[:searching]], target.step_rows, len(usable)
        ),
        rounds=RoundRobin(usable, generator(torch.device("cpu"), origin.shuffle)),
        evaluator=evaluator,
        isolator=CrashIsolator(evaluator),
        confirmer=Confirmer(evaluator),
        feedback=feedback,
        findings=findings,
        rng=generator(setup.device, settings.rng),
        tally=Counters.empty(len(mutators)),
        past=Counters.empty(len(mutators)),
        limits=limits_of(settings),
        model_id=model_id,
    )


def generator(device: torch.device, rng: int | None) -> torch.Generator:
    """Seeded from `rng`, or by the system. Hashed, as torch reads only a seed's low 32 bits."""
    return torch.Generator(device).manual_seed(
        int(np.random.SeedSequence(rng).generate_state(1)[0])
    )


def _refuse_overlap(oracles: Sequence[GuardedOracle], choices: Sequence[ComponentSpec]) -> None:
    named = {choice.offer.name for choice in choices}
    for oracle in oracles:
        for other in named.intersection(oracle.component.replaces):
            raise InputError(
                f"the oracle '{oracle.name}' takes the place of '{other}'.",
                "Name only one of them.",
            )
