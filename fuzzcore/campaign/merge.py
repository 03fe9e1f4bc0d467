"""Merging corpora and packs. The model is never run."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.loading import load_model
from fuzzcore.campaign.model_paths import inherit, settings_for
from fuzzcore.campaign.revival import ball_and_seeds
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.state import load_state, state_of
from fuzzcore.contracts.setup import Peers, Setup
from fuzzcore.corpus.integrity import require_whole
from fuzzcore.corpus.merge import union
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header
from fuzzcore.corpus.state import CorpusState, State
from fuzzcore.corpus.storage import lock as folder
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.records import Record
from fuzzcore.corpus.storage.snapshot import Changes, Snapshot, encoded
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.target.executor import Executor
from fuzzcore.target.layer_discovery import ModelInfo
from fuzzcore.target.layers import Layer, LayerMap, strengths
from fuzzcore.target.model import Model

_CPU = torch.device("cpu")
_UNUSED = ("mutator", "oracle", "scheduler")


def merge(sources: Sequence[Path], corpus: Path, given: Mapping[str, Any]) -> Summary:
    """Into a new corpus, or into one of the sources. `given` may name plugins and the model."""
    paths = {source.resolve(): source for source in sources}
    if not paths:
        raise InputError("there is nothing to merge.", "Name the corpora or packs.")
    is_in_place = corpus.resolve() in paths and folder.has_corpus(corpus)
    if folder.has_corpus(corpus) and not is_in_place:
        raise InputError(
            f"there is already a corpus at {corpus}, and it is not among those to merge.",
            "To add to it, name it as one of them. Otherwise pass another -o.",
        )
    if not is_in_place:
        folder.require_empty(corpus)
    with ExitStack() as writing:
        store = writing.enter_context(folder.writing(corpus)) if is_in_place else None
        with ExitStack() as reading:
            opened = {path: _read(reading, path) for path in paths.values()}
            parts = {str(path): contents for path, (_, contents) in opened.items()}
            headers = [contents.header for contents in parts.values()]
            united = union(parts, partial(_joined, given, headers, list(opened)))
            holders = {
                (entry.keys, entry.checksum): records
                for records, contents in opened.values()
                for entry in (*contents.entries, *contents.retired)
            }

            def example_of(entry: FindingRecord) -> NDArray[Any]:
                return entry.example(holders[entry.keys, entry.checksum], united.header)

            if store:
                changes = _changes(opened[paths[corpus.resolve()]][0], united.records(example_of))
            else:
                folder.create(corpus, united.records(example_of))
        if store:
            store.commit(changes)
    inherit(united.header, headers)
    for name in united.header.components.trackers:
        if united.states[f"tracker/{name}"].values is None:
            log.info(
                f"'{name}' does not merge. Its figure is the best of the sources', "
                "until the next resume rebuilds it by replay."
            )
    return Corpus(corpus).summary()


def _read(stack: ExitStack, path: Path) -> tuple[Snapshot, CorpusState]:
    records = stack.enter_context(snapshot(path))
    return records, require_whole(records)


def _changes(old: Snapshot, records: Iterable[tuple[str, Record]]) -> Changes:
    changes: dict[str, bytes | None] = dict.fromkeys(old.keys())
    for key, record in records:
        data = encoded(key, record)
        if key in changes and old.raw(key) == data:
            del changes[key]
        else:
            changes[key] = data
    return changes


class _Stored(ModelInfo):
    """What the corpus says of the model. That is loaded only if a tracker asks for its weights."""

    def __init__(self, setup: Setup, anatomy: Any, registry: Registry, settings: Settings) -> None:
        stand_in = Executor(Model(nn.Identity()), setup.shape, _CPU)
        super().__init__(
            stand_in, setup.seeds, known=LayerMap.from_facts(anatomy) if anatomy else LayerMap()
        )
        self._registry, self._settings = registry, settings
        self._module: nn.Module | None = None

    def strengths(self, before: Layer, after: Layer) -> Tensor | None:
        if self._settings.model is None:
            raise InputError("it needs the model's weights. Name the model with --model.")
        if self._module is None:
            model = load_model(self._registry, self._settings.model, self._settings.weights)
            self._module = model.module
        return strengths(self._module, before, after)


def _joined(
    given: Mapping[str, Any],
    headers: Sequence[Header],
    places: Sequence[Path],
    united: CorpusState,
    name: str,
    states: Sequence[State],
) -> State | None:
    header = united.header
    inherit(header, headers)
    settings = settings_for(header, given, places)
    spec = settings.coverage[header.components.trackers.index(name)]
    registry = Registry(settings.plugin)
    try:
        choices = ComponentSpecs.of(
            registry, Settings(coverage=[spec]), dict.fromkeys(_UNUSED, PROJECT)
        )
    except InputError as error:
        raise InputError(error.cause, "Name the plugin that offers it with --plugin.") from error
    regions = frozenset(scope.region for scope in header.components.mutators.values())
    setup = Setup(*ball_and_seeds(united, _CPU), header.outputs, _CPU, peers=Peers(regions=regions))
    insight = _Stored(setup, header.anatomy, registry, settings)
    setup = replace(setup, _insight=insight, against=(insight,) * len(header.others["against"]))
    (tracker,) = choices.make(GuardedTracker, setup)
    if not tracker.merges:
        return None
    try:
        for number, state in enumerate(states):
            load_state(tracker, state, merging=number > 0)
    except RunError as error:
        if isinstance(refusal := error.__cause__, InputError):
            raise InputError(f"'{name}' cannot be merged: {refusal.cause}", refusal.hint) from error
        raise
    return state_of(tracker)
