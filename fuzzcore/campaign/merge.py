"""`fuzzcore merge`: uniting corpora and packs.

`corpus/merge.py` unites the records. This module adds what needs plugins or the model: the
trackers' states, and the test that a black box is the same in all campaigns.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.component_state import load_state, state_of
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_target
from fuzzcore.campaign.model_change import ChangedModel, require_same_model
from fuzzcore.campaign.model_paths import inherit_paths, load_for_judging, settings_for
from fuzzcore.campaign.seeds import stored_seeds
from fuzzcore.campaign.stored_plugins import stored_registry
from fuzzcore.campaign.tasks import stored_task
from fuzzcore.contracts.setup import Peers, Setup
from fuzzcore.corpus.changes.saving import examples_of
from fuzzcore.corpus.changes.seeds import ids_by_input
from fuzzcore.corpus.merge import union
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.header import Header
from fuzzcore.corpus.state import ComponentState, CorpusState, require_undamaged
from fuzzcore.corpus.storage.access import create, has_corpus, require_empty, snapshot, writing
from fuzzcore.corpus.storage.records import Changes, Record, Snapshot, encoded
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.registry.discovery import MissingObject, Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.settings.declarations import KINDS, Settings
from fuzzcore.target.layer_discovery import ModelInfo
from fuzzcore.target.layers import Layer, LayerMap

_CPU = torch.device("cpu")
_NO_WEIGHTS = hashlib.sha256().hexdigest()


def merge_corpora(sources: Sequence[Path], corpus: Path, given: Mapping[str, Any]) -> Summary:
    """Merge `sources` into `corpus`, which is new or one of them, and return its totals.

    The settings in `given` may name plugins and the model, and may set a gate.
    """
    paths = {source.resolve(): source for source in sources}
    if not paths:
        raise InputError("there is nothing to merge.", "Name the corpora or packs.")
    is_in_place = corpus.resolve() in paths and has_corpus(corpus)
    if has_corpus(corpus) and not is_in_place:
        raise InputError(
            f"there is already a corpus at {corpus}, and it is not among those to merge.",
            "To add to it, name it as one of them. Otherwise pass another -o.",
        )
    if not is_in_place:
        require_empty(corpus)
    with ExitStack() as outer:
        store = outer.enter_context(writing(corpus)) if is_in_place else None
        with ExitStack() as reading:
            opened = {str(path): reading.enter_context(snapshot(path)) for path in paths.values()}
            parts = {name: require_undamaged(records) for name, records in opened.items()}
            headers = [contents.header for contents in parts.values()]
            examples = {name: examples_of(parts[name], opened[name]) for name in parts}
            merge_tracker = partial(_merge_tracker, given, headers, [*paths.values()])
            into = str(paths[corpus.resolve()]) if is_in_place else None
            united, example_of = union(parts, examples, merge_tracker, into)
            _require_one_black_box(parts, given, corpus)
            if into:
                _require_same_ids(corpus, parts[into], united)
            if store:
                changes = _changes(opened[str(paths[corpus.resolve()])], united.records(example_of))
            else:
                create(corpus, united.records(example_of))
        if store:  # The snapshot of this corpus must be closed before it is written to.
            store.commit(changes)
    inherit_paths(united.header, headers)
    for name in united.header.components.trackers:
        if united.states[f"tracker/{name}"].values is None:
            log.info(
                f"'{name}' does not merge. Its figure is the best of the sources', "
                "until the next resume rebuilds it by replay."
            )
    if waiting := len(united.waiting_findings):
        log.info(f"{waiting:,} findings do not count until the next resume has judged them again.")
    return Corpus(corpus).summary().gated(given.get("fail_above"))


def _require_one_black_box(
    parts: Mapping[str, CorpusState], given: Mapping[str, Any], corpus: Path
) -> None:
    """Run the model on each campaign's seeds, if neither digests nor shared seeds identify it."""
    first_name, first = next(iter(parts.items()))
    if first.header.weights_digest != _NO_WEIGHTS or first.header.fingerprint:
        return
    inputs = [ids_by_input(part.table, part.seeds).keys() for part in parts.values()]
    if not any(ours.isdisjoint(theirs) for ours, theirs in combinations(inputs, 2)):
        return
    log.info("the campaigns share no seed, so the model is run to show that they have the same.")
    command = "merge", *parts, "-o", corpus
    settings, models = load_for_judging(first.header, given, command, Path(first_name))
    for name, part in parts.items():
        try:
            with open_harness(settings, models, part) as harness:
                require_same_model(harness, part)
        except ChangedModel as error:
            raise InputError(
                f"{name} cannot be merged: {error.cause}",
                "Merge campaigns on one model. `resume --new-model` moves a campaign to another.",
            ) from error


def _require_same_ids(corpus: Path, old: CorpusState, united: CorpusState) -> None:
    """Refuse to merge into a corpus whose seeds would get other rows, and its findings new ids."""
    kept = np.flatnonzero(old.table.has_input)
    if not np.array_equal(old.seeds[kept], united.seeds[kept]):
        raise InputError(
            f"the findings of {corpus} would get other ids, since it is not the first source.",
            "Name it first, or pass a new folder as -o.",
        )


def _changes(old: Snapshot, records: Iterable[tuple[str, Record]]) -> Changes:
    """Return what must be written and deleted so that the old corpus has exactly these records."""
    changes: dict[str, bytes | None] = dict.fromkeys(old.keys())
    for key, record in records:
        data = encoded(key, record)
        if key in changes and old.raw(key) == data:
            del changes[key]
        else:
            changes[key] = data
    return changes


class _StoredModelInfo(ModelInfo):
    """What a corpus says of its model. The model is loaded only if a tracker asks for weights."""

    def __init__(self, header: Header, registry: Registry, settings: Settings) -> None:
        self._layers = LayerMap.from_json(header.layer_map).layers if header.layer_map else ()
        self._registry, self._settings = registry, settings

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @cached_property
    def _module(self) -> nn.Module:
        if self._settings.model is None:
            raise InputError("it needs the model's weights. Name the model with --model.")
        return load_target(self._registry, self._settings).module


def _merge_tracker(
    given: Mapping[str, Any],
    headers: Sequence[Header],
    places: Sequence[Path],
    united: CorpusState,
    name: str,
    states: Sequence[ComponentState],
    have_same_seeds: bool,
) -> ComponentState | None:
    """Return the union of the `states` of the tracker `name`, or None if it cannot merge.

    This loads the tracker's plugin, and saves the sources' paths for the merged campaign.
    """
    header = united.header
    inherit_paths(header, headers)
    settings = settings_for(header, given, places)
    registry = stored_registry(header, settings.plugin)
    only_this = Settings(coverage=[settings.coverage[header.components.trackers.index(name)]])
    try:
        specs = ComponentSpecs.of(
            registry, only_this, dict.fromkeys(KINDS.keys() - {"coverage"}, PROJECT)
        )
        task = stored_task(registry, united, settings)
    except MissingObject:
        raise
    except InputError as error:
        raise InputError(error.cause, "Name the plugin that offers it with --plugin.") from error
    ball, seeds = stored_seeds(united, _CPU)
    model = _StoredModelInfo(header, registry, settings)
    peers = Peers(regions=frozenset(each.region for each in header.components.mutators.values()))
    # The header does not say which of these build on their mutants. The others have no cells.
    peers.owners = tuple(n for n, m in header.components.mutators.items() if m.region != "ball")
    against = (model,) * len(header.extra_models["against"])
    task.load_state_dict(header.task.state)
    task.setup = Setup(ball, seeds, header.outputs, _CPU, task, model, against, _peers=peers)
    (tracker,) = specs.make(GuardedTracker, task.setup)
    if not tracker.merges or (tracker.component.per_seed and not have_same_seeds):
        return None
    try:
        for number, state in enumerate(states):
            load_state(tracker, state, merging=number > 0)
    except RunError as error:
        if not have_same_seeds:  # It may have taken its ranges from the seeds.
            return None
        if isinstance(refusal := error.__cause__, InputError):
            raise InputError(f"'{name}' cannot be merged: {refusal.cause}", refusal.hint) from error
        raise
    return state_of(tracker)
