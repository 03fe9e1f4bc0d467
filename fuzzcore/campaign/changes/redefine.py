"""Changing a campaign's radius and components at the start of `resume`, in one commit."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fuzzcore.campaign.build import Components
from fuzzcore.campaign.changes.recheck import passing_seeds, rechecked, with_current_claims
from fuzzcore.campaign.changes.request import ChangeRequest
from fuzzcore.campaign.component_state import state_of
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.header import (
    claim_of_all,
    extra_models_of,
    plugin_names,
    refuse_changes,
    with_declarations,
)
from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.model_change import require_same_model
from fuzzcore.campaign.preflight.mutators import prepare_mutators, require_generator
from fuzzcore.corpus.changes.definition import redefined
from fuzzcore.corpus.changes.saving import (
    changes_between,
    examples_of,
    tell_of_findings,
    totals_of,
    with_edit,
    with_queries,
)
from fuzzcore.corpus.schema.header import Change, Header, MutatorInfo, claim_changes, limit_changes
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.features import warn_of_fixed_features
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.queries import OutOfQueries

#: Judging a finding again takes up to five queries, and should leave half for the search.
_QUERIES_PER_RECHECK = 10


def change_campaign(
    store: Store, request: ChangeRequest, settings: Settings, models: LoadedModels
) -> int:
    """Make the change, and judge again the findings that any change has put in doubt.

    `settings` and `models` are those of the changed campaign. Return the queries that were made,
    which are at most `settings.queries`.
    """
    with snapshot(store.path) as records:
        light = CorpusState.read(records, whole=False)
        outdated = light.resume_state.outdated
        header, phrases = light.header, list[str]()
        if request:
            header, phrases = request.plan(header, models.registry)
        if not (phrases or (outdated and outdated.verdicts)):
            return 0
        old = CorpusState.read(records)
        staged = replace(old, header=header)
        # The user has accepted these seeds already, however many the model gets wrong.
        opening = open_harness(replace(settings, force=True), models, staged)
        with _within(settings.queries), opening as harness:
            target = harness.target
            target.budget.left = (settings.queries or math.inf) - 1
            require_same_model(harness, old)
            components = models.specs.make_all(harness.setup, header.components.mutators)
            new = _changed(old, header, harness, components) if phrases else old
            may_differ = bool(outdated and outdated.seeds) or header.settings != old.header.settings
            if not may_differ:
                refuse_changes(claim_changes(old.header, new.header))
            new = with_current_claims(new, old.header, models.specs, components.oracles)
            evaluator = Evaluator(harness.setup, target, components.oracles)
            # A change that is asked for now is made whole or not at all.
            most = math.inf if phrases else target.budget.left / _QUERIES_PER_RECHECK
            new = rechecked(new, evaluator, components.mutators, examples_of(old, records), most)
            queries = target.budget.collect()
        new = with_queries(with_edit(new, ", ".join(phrases)) if phrases else new, queries)
        summary = totals_of(new, records)
        changes = changes_between(records, old, new, summary)
    store.commit(changes)
    _tell(phrases, old, new)
    return queries


@contextmanager
def _within(queries: int | None) -> Iterator[None]:
    try:
        yield
    except OutOfQueries:
        raise InputError(
            f"{queries:,} queries are too few for the change, so nothing was changed.",
            "It runs the seeds and the findings again. Raise --queries.",
        ) from None


def _changed(
    old: CorpusState, planned: Header, harness: Harness, components: Components
) -> CorpusState:
    """Return the campaign with the planned header, filled in with what its components declare."""
    setup, before = harness.setup, old.header
    searching = components.mutators[: components.searching]
    specs, old_specs = planned.specs_by_name("mutator"), before.specs_by_name("mutator")
    added = [
        each
        for each in searching
        if old_specs.get(each.name) != specs[each.name]
        or before.components.mutators[each.name].is_removed
    ]
    require_generator(harness, searching, must_be_used=not before.extra_models["generator"])
    if setup.surrogates and not before.extra_models["surrogate"]:
        components.require_use_of_surrogates()
    header = with_declarations(planned, harness.models.specs, components.mutators, [])
    layer_map = harness.model_info._layer_map
    header = replace(
        header,
        components=replace(
            header.components, ball=str(setup.ball), claim=claim_of_all(components.oracles)
        ),
        plugins=sorted({*before.plugins, *plugin_names(harness.settings)}),
        extra_models=extra_models_of(harness) | {k: v for k, v in before.extra_models.items() if v},
        layer_map=layer_map.to_json() if layer_map else before.layer_map,
    )
    header = with_declarations(header, harness.models.specs, [], components.oracles)
    _require_same_limits(old, header, [each.name for each in added])
    passing = old.table.passing
    if before.specs_by_name("oracle") != header.specs_by_name("oracle"):
        passing = passing_seeds(old.table, setup, harness.target, components.oracles)
    if before.settings["radius"] != setup.radius:
        _warn_of_radius(header)
    usable = passing & ~old.table.dropped
    excluded = prepare_mutators(setup, harness.target, added, components.oracles, usable)
    new = redefined(old, header.with_excluded(excluded), passing)
    prepared = {f"mutator/{each.name}": state_of(each) for each in added if each.name in excluded}
    return replace(new, states=new.states | prepared)


def _require_same_limits(old: CorpusState, new: Header, added: Sequence[str]) -> None:
    """Refuse a change after which a finding's mutator or oracle would mean something else.

    A mutator in the ball may change freely, since the ball is what is claimed.
    """
    before, with_findings = old.header, {finding.mutator for finding in old.every_finding}
    has_new_radius = before.settings["radius"] != new.settings["radius"]

    def changes_in(mutators: dict[str, MutatorInfo], oracles: list[str]) -> Iterator[Change]:
        components = replace(before.components, mutators=mutators, oracles=oracles)
        return limit_changes(replace(before, components=components), new)

    for name, was in before.components.mutators.items():
        now = new.components.mutators[name]
        is_in_ball = was.region == now.region == "ball"
        if name not in added:
            # A new radius may hold the mutator's own limits, where the old one did not.
            if not (has_new_radius and (is_in_ball or was.limits == now.limits)):
                refuse_changes(changes_in({name: was}, []))
        elif name in with_findings and not is_in_ball:
            for what, earlier, later in changes_in({name: was}, []):
                raise InputError(
                    f"{what} cannot change from {earlier} to {later}, since it has findings.",
                    f"Add it under a name of its own, with the option as={name}2. "
                    f"--mutator=-{name} stops the old one.",
                )
    kept = before.specs_by_name("oracle").items() & new.specs_by_name("oracle").items()
    refuse_changes(changes_in({}, [name for name, _ in kept]))


def _warn_of_radius(header: Header) -> None:
    if any(each.region == "ball" and each.searches for each in header.components.mutators.values()):
        warn_of_fixed_features(header.space, header.settings["norm"], header.settings["radius"])
    else:
        log.warning(
            "--radius does not limit this search: every mutator here is a transformation.\n"
            "Those keep to their own limits, such as rotate:low=-5,high=5."
        )


def _tell(phrases: Sequence[str], old: CorpusState, new: CorpusState) -> None:
    """Log what has changed, and what that did to the findings, the proofs and the coverage."""
    if phrases:
        log.info(f"{', '.join(phrases)}.")
    tell_of_findings(old, new)
    if any(each.has_work for each in old.proofs.all.values()) and not any(
        each.has_work for each in new.proofs.all.values()
    ):
        log.info(f"these claims are open again: {', '.join(new.proofs.all)}.")
    is_reset = any(
        state.values is None for key, state in new.states.items() if key.startswith("tracker/")
    )
    if old.header.profiled and is_reset:
        log.warning("--profile is not stored, so rebuilt coverage takes its ranges from the seeds.")
