"""From the names in the settings to components that the engine can call."""

from dataclasses import dataclass
from typing import Any, TypeVar

from fuzzcore.campaign.settings import KINDS, Settings
from fuzzcore.engine.contracts import Setup, Tracker
from fuzzcore.engine.guards import Guarded
from fuzzcore.errors import FOREIGN_FAULTS, InputError, RunError, Unavailable, describe, log
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.options import Choice, choose

G = TypeVar("G", bound=Guarded[Any])


@dataclass(frozen=True)
class Choices:
    """The components that a campaign names, by kind, with their options checked."""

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
        optional = frozenset(KINDS[key] for key in left_to) & {"mutator", "tracker"}
        return cls(chosen, optional, quiet=settings.black_box)

    def specs(self) -> dict[str, list[str]]:
        return {key: [choice.spec for choice in self.by_kind[kind]] for key, kind in KINDS.items()}

    def make(self, guard: type[G], setup: Setup) -> list[G]:
        """All of one kind. Those that are left out are no longer among the choices."""
        choices, made = self.by_kind[guard.kind], []
        for choice in list(choices):
            try:
                made.append(_make(guard, choice, setup))
            except Unavailable as error:
                is_last_mutator = guard.kind == "mutator" and len(choices) == 1
                if guard.kind not in self.optional or is_last_mutator:
                    raise
                choices.remove(choice)
                if not self.quiet:
                    log.warning(f"{error.cause}\nThe campaign goes on without it.")
        return made


def _make(guard: type[G], choice: Choice, setup: Setup) -> G:
    who = f"the {guard.kind} '{choice.name}' (from {choice.offer.origin})"
    try:
        component = choice.offer.value(setup, **choice.options)
        if isinstance(component, Tracker) and component.reads:
            _ = setup.layers  # raises where there are none to read
    except (ValueError, InputError) as error:
        raise (Unavailable if isinstance(error, Unavailable) else InputError)(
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
    guarded = guard(choice.name, choice.offer.origin, component, setup)
    guarded.check_declarations()
    return guarded
