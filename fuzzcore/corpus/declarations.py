"""Whether a mutator or an oracle still means what it did when a header was written.

A spec holds only the options that the user typed, so equal specs do not show that.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fuzzcore.corpus.schema import Header, Scope


class Change(NamedTuple):
    #: Such as "the limits of the mutator 'lift'".
    what: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"they differ in {self.what}: {self.old} against {self.new}"


def changes(old: Header, new: Header) -> Iterator[Change]:
    """Of the mutators and the oracles that both headers name."""
    yield from limit_changes(old, new)
    yield from claim_changes(old, new)


def limit_changes(old: Header, new: Header) -> Iterator[Change]:
    """All changes but those of the oracles' words."""
    for name, before in old.components.mutators.items():
        after = new.components.mutators.get(name, before)
        if (before.region, before.limits) != (after.region, after.limits):
            yield Change(f"the limits of the mutator '{name}'", _reach(before), _reach(after))
        elif before.region != "ball":  # in the ball, no option changes what is claimed
            yield from _option_changes(old, new, "mutator", name)
    for name in old.components.oracles:
        yield from _option_changes(old, new, "oracle", name)


def claim_changes(old: Header, new: Header) -> Iterator[Change]:
    for name in (name for name in old.components.oracles if name in new.components.oracles):
        if not (_says_the_same(old, new, name) and _says_the_same(new, old, name)):
            claims = (f'"{_claim_of(h, name) or h.components.claim}"' for h in (old, new))
            yield Change(f"the claim of the oracle '{name}'", *claims)


def _context_of(header: Header) -> list[str]:
    """What an oracle's words may depend on, although the oracle has not changed."""
    regions: list[str] = sorted({scope.region for scope in header.components.mutators.values()})
    return regions + [model.name for model in header.others["against"]]


def _says_the_same(one: Header, other: Header, oracle: str) -> bool:
    ours, theirs = (header.components.declared.get(f"oracle/{oracle}") for header in (one, other))
    if ours is None and theirs is None:
        return _have_the_same_words(one, other, oracle)
    if ours is None or ours.claim is None:
        return True
    if theirs is not None:
        return ours.context != theirs.context or ours.claim == theirs.claim
    # A header from before declarations were stored has only all the claims in one text.
    is_among = f", and {ours.claim}, and " in f", and {other.components.claim}, and "
    return is_among or ours.context != _context_of(other)


def _have_the_same_words(one: Header, other: Header, oracle: str) -> bool:
    """For two headers of format 1, whose built-in oracles word their claims alike."""
    spec = one.settings["oracle"][one.components.oracles.index(oracle)]
    ours, theirs = (sorted(header.components.claim.split(", and ")) for header in (one, other))
    return ours == theirs or spec.startswith("fuzzcore/") or _context_of(one) != _context_of(other)


def _claim_of(header: Header, oracle: str) -> str | None:
    declared = header.components.declared.get(f"oracle/{oracle}")
    return declared.claim if declared else None


def _option_changes(old: Header, new: Header, kind: str, name: str) -> Iterator[Change]:
    before, after = (header.components.declared.get(f"{kind}/{name}") for header in (old, new))
    if before is None or after is None:
        return
    for key in sorted(before.options.keys() & after.options.keys()):
        if before.options[key] != after.options[key]:
            values = str(before.options[key]), str(after.options[key])
            yield Change(f"the option '{key}' of the {kind} '{name}'", *values)


def _reach(scope: Scope) -> str:
    limits = f'"{scope.limits}"' if scope.limits else "no stated limits"
    return f"{limits} {'in' if scope.region == 'ball' else 'outside'} the ball"
