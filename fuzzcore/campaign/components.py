"""From the names in the settings to components that the engine can call."""

from dataclasses import dataclass
from typing import Any, TypeVar

from fuzzcore.campaign.settings import KINDS, Settings
from fuzzcore.engine.contracts import Mutator, Oracle, Tracker
from fuzzcore.engine.guards import Guarded, GuardedMutator, GuardedOracle
from fuzzcore.engine.setup import Setup
from fuzzcore.errors import FOREIGN_FAULTS, InputError, RunError, Unavailable, Unfit, describe, log
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import Choice, choose
from fuzzcore.target.calls import WatchedCall

G = TypeVar("G", bound=Guarded[Any])

_USUAL_ORACLES = {"classification": "label", "regression": "metamorphic"}


@dataclass(frozen=True)
class Choices:
    """The components that a campaign names, by kind, with their options checked."""

    registry: Registry
    by_kind: dict[str, list[Choice]]
    #: The kinds that the user left to a preset, which goes on without what cannot work.
    optional: frozenset[str]
    #: With --black-box that is as the user asked, and needs no warning.
    quiet: bool

    @classmethod
    def of(cls, registry: Registry, settings: Settings, left_to: dict[str, str]) -> "Choices":
        """`left_to` has the settings that a preset chose, each with the package that wins ties."""
        chosen = {
            kind: [
                choose(registry, kind, spec, left_to.get(key)) for spec in getattr(settings, key)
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
        optional = frozenset(KINDS[key] for key in left_to) & {"mutator", "oracle", "tracker"}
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
                if not (self.quiet or isinstance(error, Unfit)):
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


def _make(guard: type[G], choice: Choice, setup: Setup) -> G:
    who = f"the {guard.kind} '{choice.name}' (from {choice.offer.origin})"
    with WatchedCall(who, is_loading=True):
        try:
            component = choice.offer.value(setup, **choice.options)
            if isinstance(component, Tracker | Oracle) and component.reads:
                _ = setup.layers  # raises where there are none to read
        except (ValueError, InputError) as error:
            kind = next((k for k in (Unfit, Unavailable) if isinstance(error, k)), InputError)
            raise kind(
                f"{who} refuses this campaign: {error}",
                f"See `fuzzcore plugins {choice.offer.name}`.",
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
    guarded = guard(choice.name, choice.offer.origin, component, setup)
    guarded.check_declarations()
    return guarded
