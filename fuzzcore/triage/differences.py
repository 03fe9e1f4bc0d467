"""Whether two campaigns searched for the same thing, so that `compare` is fair."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fuzzcore.corpus.schema.header import (
    Declaration,
    Header,
    MutatorInfo,
    claim_changes,
    generator_changes,
)
from fuzzcore.errors import InputError
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import option_values, parse_spec
from fuzzcore.settings.declarations import Trait, flag_name, settings_with
from fuzzcore.util.paths import portable_spec, shown_spec

_BUILT_IN = f"{PROJECT}/"


def short_spec(spec: str) -> str:
    """Return a stored spec as a user would type it. A built-in plugin needs no package name."""
    return shown_spec(spec).removeprefix(_BUILT_IN)


@dataclass(frozen=True)
class _Component:
    """A mutator or an oracle of one campaign, as its header describes it."""

    kind: str
    name: str
    spec: str
    #: None in a corpus of format 1.
    declaration: Declaration | None
    #: None for an oracle.
    info: MutatorInfo | None

    @property
    def plugin(self) -> str:
        """The spec without its options, such as "fuzzcore/rotate", or a plugin's "shift"."""
        return portable_spec(self.spec).partition(":")[0]

    @property
    def explicit_options(self) -> dict[str, str]:
        """The options that the spec sets, as text. `as=` only renames, and is left out."""
        items = (item.partition("=") for item in self.spec.partition(":")[2].split(","))
        texts = {key.strip().replace("-", "_"): text.strip() for key, _, text in items}
        return {key: text for key, text in texts.items() if key not in ("", "as")}

    def options(self) -> dict[str, Any] | None:
        """Return every option's value, including defaults, or None if the values are unknown.

        A corpus of format 1 does not store the defaults, so they come from the installed plugin.
        """
        if self.declaration:
            return self.declaration.options
        with suppress(InputError):
            return option_values(parse_spec(Registry(), self.kind, self.spec))
        return None

    def __str__(self) -> str:
        claim = self.declaration.claim if self.declaration else None
        description = self.info.limits if self.info else claim
        return short_spec(self.spec) + (f" ({description})" if description else "")


def differences(one: Header, other: Header, with_findings: Collection[str]) -> Iterator[str]:
    """Yield each difference that makes a comparison unfair, as the end of "they differ in ...".

    `with_findings` names the mutators that have findings in either campaign.
    """
    # A task's options change what counts as a failure, so its whole spec must agree.
    ours: dict[str, Any] = one.settings | {"task": portable_spec(one.task.spec)}
    theirs: dict[str, Any] = other.settings | {"task": portable_spec(other.task.spec)}
    for key in settings_with(Trait.SAME_IN_COMPARISON):
        if ours.get(key) != theirs.get(key):
            values = (short_spec(str(side.get(key))) for side in (ours, theirs))
            yield f"{flag_name(key)}: {' against '.join(values)}"
    if ours["task"] == theirs["task"] and one.task.code != other.task.code:
        yield f"the code of the task '{one.task.name}'"
    # The radius matters only to a mutator that stays in the ball.
    mutators = (*one.components.mutators.values(), *other.components.mutators.values())
    has_ball = any(mutator.region == "ball" for mutator in mutators)
    if has_ball and not math.isclose(ours["radius"], theirs["radius"], rel_tol=1e-6):
        yield f"--radius: {ours['radius']:.7g} against {theirs['radius']:.7g}"
    for kind in ("oracle", "mutator"):
        only_ours, only_theirs = (
            [component for component in components if _affects_results(component, with_findings)]
            for components in _unmatched(_components(one, kind), _components(other, kind))
        )
        if only_ours or only_theirs:
            yield f"--{kind}: {_contrast(only_ours, only_theirs)}"
    # A corpus of format 1 has no declarations, so its oracles' claims were not compared above.
    if not (one.components.declared and other.components.declared):
        yield from (f"{what}: {old} against {new}" for what, old, new in claim_changes(one, other))
    yield from (f"{what}: {old} against {new}" for what, old, new in generator_changes(one, other))
    if difference := _space_difference(one.space, other.space):
        yield difference


def _components(header: Header, kind: str) -> list[_Component]:
    """Return a campaign's mutators, or its oracles."""
    stored = header.components
    infos = stored.mutators if kind == "mutator" else dict.fromkeys(stored.oracles)
    return [
        _Component(kind, name, spec, stored.declared.get(f"{kind}/{name}"), infos[name])
        for name, spec in header.specs_by_name(kind).items()
    ]


def _affects_results(component: _Component, with_findings: Collection[str]) -> bool:
    """Return False for a mutator that found nothing, and is removed or belongs to a proof."""
    is_idle = component.info is not None and not component.info.searches
    return not is_idle or component.name in with_findings


def _unmatched(
    ours: list[_Component], theirs: list[_Component]
) -> tuple[list[_Component], list[_Component]]:
    """Return the components of each side that have no equivalent on the other side.

    The order of the components, and the names that `as=` gives them, do not matter.
    """
    only_ours, only_theirs = [], list(theirs)
    for component in ours:
        if match := next((each for each in only_theirs if _are_equivalent(component, each)), None):
            only_theirs.remove(match)
        else:
            only_ours.append(component)
    return only_ours, only_theirs


def _are_equivalent(one: _Component, other: _Component) -> bool:
    """Return whether two components are the same plugin, with the same limits and options."""
    if one.plugin != other.plugin or one.info != other.info:
        return False
    if one.declaration and other.declaration:
        if one.declaration.claim != other.declaration.claim:
            return False
    elif one.explicit_options == other.explicit_options:
        return True
    ours, theirs = one.options(), other.options()
    if ours is None or theirs is None:
        return False
    # An option that exists in only one release is ignored, unless the user set it.
    keys = {*(ours.keys() & theirs.keys()), *one.explicit_options, *other.explicit_options}
    return all(_options_agree(ours.get(key), theirs.get(key), one) for key in keys)


def _options_agree(ours: object, theirs: object, component: _Component) -> bool:
    """Return whether two values of one option mean the same.

    A built-in mutator fills in a range that is left as None, and states the result in its limits.
    The limits are already known to be equal, so None agrees with any numbers there.
    """
    if ours is not None and theirs is not None:
        return ours == theirs
    value = theirs if ours is None else ours
    values = value if isinstance(value, list) else [value]
    are_numbers = all(type(each) in (int, float) for each in values)
    has_limits = component.info is not None and bool(component.info.limits)
    return value is None or (are_numbers and has_limits and component.plugin.startswith(_BUILT_IN))


def _contrast(ours: list[_Component], theirs: list[_Component]) -> str:
    """Describe two lists of components as "A, B against C"."""
    # If both lists read the same, a default has changed, and only the options show how.
    needs_options = list(map(str, ours)) == list(map(str, theirs))

    def text(component: _Component) -> str:
        return f"{component} with {component.options()}" if needs_options else str(component)

    return " against ".join(", ".join(map(text, side)) or "nothing" for side in (ours, theirs))


def _space_difference(one: dict[str, Any], other: dict[str, Any]) -> str | None:
    """Describe the first difference in valid inputs between two input spaces, or return None."""
    if one["shape"] != other["shape"]:  # They share no seed, and the caller reports that.
        return None
    if (one["kind"], one.get("levels")) != (other["kind"], other.get("levels")):
        return "the bounds or the grid of their inputs"
    for ours, theirs in zip(one.get("features", ()), other.get("features", ()), strict=True):
        if _range_text(ours) != _range_text(theirs):
            name = ours["name"]
            return f"the feature '{name}': {_range_text(ours)} against {_range_text(theirs)}"
    return None


def _range_text(feature: dict[str, Any]) -> str:
    if feature["frozen"] or feature["low"] == feature["high"]:
        return "frozen"
    return f"{feature['kind']} from {feature['low']:.9g} to {feature['high']:.9g}"
