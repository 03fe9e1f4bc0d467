"""Whether two campaigns searched for the same thing, so that their results can be compared."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fuzzcore.corpus.schema.header import Declaration, Header, MutatorInfo, claim_changes
from fuzzcore.errors import InputError
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import choose, option_values
from fuzzcore.util.paths import shown_spec


@dataclass(frozen=True)
class _Part:
    """A mutator or an oracle of one campaign."""

    kind: str
    name: str
    spec: str
    declared: Declaration | None
    scope: MutatorInfo | None

    @property
    def offer(self) -> str:
        return self.spec.partition(":")[0]

    @property
    def typed(self) -> dict[str, str]:
        """The options in its spec, as text."""
        items = (item.partition("=") for item in self.spec.partition(":")[2].split(","))
        texts = {key.strip().replace("-", "_"): text.strip() for key, _, text in items}
        return {key: text for key, text in texts.items() if key not in ("", "as")}

    def options(self) -> dict[str, Any] | None:
        """With their defaults. An old corpus lacks those, so an installed plugin is asked."""
        if self.declared:
            return self.declared.options
        with suppress(InputError):
            return option_values(choose(Registry(), self.kind, self.spec))
        return None

    def __str__(self) -> str:
        words = self.scope.limits if self.scope else self.declared and self.declared.claim
        return shown_spec(self.spec).removeprefix(f"{PROJECT}/") + (f" ({words})" if words else "")


def differences(one: Header, other: Header, finders: Collection[str]) -> Iterator[str]:
    """Each completes "they differ in". `finders` are the mutators that have findings in either."""
    ours, theirs = one.settings, other.settings
    for key in ("task", "norm"):
        if ours[key] != theirs[key]:
            yield f"--{key}: {ours[key]} against {theirs[key]}"
    has_ball = any(s.region == "ball" for h in (one, other) for s in h.components.mutators.values())
    if has_ball and not math.isclose(ours["radius"], theirs["radius"], rel_tol=1e-6):
        yield f"--radius: {ours['radius']:.7g} against {theirs['radius']:.7g}"
    for kind in ("oracle", "mutator"):
        # The mutator of a sweep or a verification only matters if it found something.
        left = [
            [p for p in parts if not (p.scope and p.scope.idle) or p.name in finders]
            for parts in _unmatched(_parts(one, kind), _parts(other, kind))
        ]
        if any(left):
            yield f"--{kind}: " + " against ".join(_listed(parts, *left) for parts in left)
    if not (one.components.declared and other.components.declared):
        yield from (f"{what}: {old} against {new}" for what, old, new in claim_changes(one, other))
    yield from _space_differences(one.space, other.space)


def _parts(header: Header, kind: str) -> list[_Part]:
    stored = header.components
    names = stored.mutators if kind == "mutator" else stored.oracles
    scopes = stored.mutators if kind == "mutator" else {}
    return [
        _Part(kind, name, spec, stored.declared.get(f"{kind}/{name}"), scopes.get(name))
        for name, spec in zip(names, header.settings[kind], strict=True)
    ]


def _unmatched(ours: list[_Part], theirs: list[_Part]) -> tuple[list[_Part], list[_Part]]:
    """Order and names do not count."""
    left, rest = [], list(theirs)
    for part in ours:
        if twin := next((each for each in rest if _are_alike(part, each)), None):
            rest.remove(twin)
        else:
            left.append(part)
    return left, rest


def _are_alike(one: _Part, other: _Part) -> bool:
    if one.offer != other.offer or one.scope != other.scope:
        return False
    if one.declared and other.declared:
        if one.declared.claim != other.declared.claim:
            return False
    elif one.typed == other.typed:
        return True
    ours, theirs = one.options(), other.options()
    if ours is None or theirs is None:
        return False
    # An option that only one release has does not count, unless it was set.
    keys = (ours.keys() & theirs.keys()) | one.typed.keys() | other.typed.keys()
    return all(_mean_the_same(ours.get(key), theirs.get(key), one) for key in keys)


def _mean_the_same(ours: object, theirs: object, part: _Part) -> bool:
    """A built-in mutator works out a range that is left open, and states it in its limits."""
    if ours == theirs:
        return True
    is_stated = part.offer.startswith(f"{PROJECT}/") and part.scope and part.scope.limits
    given = theirs if ours is None else ours if theirs is None else None
    numbers = given if isinstance(given, list) else [given]
    return bool(is_stated) and all(type(number) in (int, float) for number in numbers)


def _listed(parts: list[_Part], ours: list[_Part], theirs: list[_Part]) -> str:
    """Where both sides would read alike, a default has changed, so the options are shown too."""
    is_ambiguous = list(map(str, ours)) == list(map(str, theirs))
    texts = (f"{part} with {part.options()}" if is_ambiguous else str(part) for part in parts)
    return ", ".join(texts) or "nothing"


def _space_differences(one: dict[str, Any], other: dict[str, Any]) -> Iterator[str]:
    if one["shape"] != other["shape"]:  # then they share no seed, which is said elsewhere
        return
    if (one["kind"], one.get("levels")) != (other["kind"], other.get("levels")):
        yield "the bounds or the grid of their inputs"
        return
    for ours, theirs in zip(one.get("features", ()), other.get("features", ()), strict=True):
        if _reach(ours) != _reach(theirs):
            yield f"the feature '{ours['name']}': {_reach(ours)} against {_reach(theirs)}"
            return


def _reach(feature: dict[str, Any]) -> str:
    if feature["frozen"] or feature["low"] == feature["high"]:
        return "frozen"
    return f"{feature['kind']} from {feature['low']:.9g} to {feature['high']:.9g}"
