"""What a campaign's mutators and oracles declare, and the check that it has not changed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.corpus.schema.header import Change, Declaration, Header, MutatorInfo, changes
from fuzzcore.engine.guards import GuardedMutator, GuardedOracle
from fuzzcore.errors import InputError
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import option_values
from fuzzcore.util.paths import without_folders

#: What a header has for the mutator of a sweep or a verification that is only now being added.
_NOT_YET_STATED = MutatorInfo("transform", "", idle=True)


def claim_of(oracle: GuardedOracle) -> str:
    return without_folders(str(oracle.component.claim or f"passes the oracle '{oracle.name}'"))


def with_declarations(
    header: Header,
    choices: ComponentSpecs,
    mutators: Sequence[GuardedMutator],
    oracles: Sequence[GuardedOracle],
) -> Header:
    """`header` with what these components declare now, in place of what it has stored."""
    chosen = {f"{kind}/{c.name}": c for kind, own in choices.by_kind.items() for c in own}
    scopes, declared = dict(header.components.mutators), {}
    for mutator in mutators:
        key, stored = f"mutator/{mutator.name}", scopes[mutator.name]
        declared[key] = Declaration(option_values(chosen[key]), admits=mutator.has_admits)
        if stored != _NOT_YET_STATED:
            scopes[mutator.name] = mutator.scope(stored.idle)
    for oracle in oracles:
        choice = chosen[key := f"oracle/{oracle.name}"]
        claim = None if choice.offer.package == PROJECT else claim_of(oracle)
        context = [*sorted(oracle.setup.regions), *(model.name for model in oracle.setup.against)]
        declared[key] = Declaration(option_values(choice), claim, context)
    return replace(
        header, components=replace(header.components, mutators=scopes, declared=declared)
    )


def require_unchanged(
    header: Header,
    choices: ComponentSpecs,
    mutators: Sequence[GuardedMutator],
    oracles: Sequence[GuardedOracle],
) -> None:
    """Otherwise its findings and its claim would no longer belong together."""
    refuse_any(changes(header, with_declarations(header, choices, mutators, oracles)))


def refuse_any(found: Iterable[Change]) -> None:
    for what, old, new in found:
        raise InputError(
            f"a plugin has changed {what} since the campaign began, from {old} to {new}.",
            "Restore the plugin as it was then, or start a new campaign with `run`.",
        )
