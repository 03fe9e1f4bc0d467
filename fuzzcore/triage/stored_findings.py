"""Opening a corpus's model to judge its findings again, for replay, minimize and harden."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.header import require_unchanged_plugins
from fuzzcore.campaign.model_paths import load_stored_models, settings_for
from fuzzcore.contracts.batches import Samples
from fuzzcore.corpus.identity import Identity, identify
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.guards import GuardedMutator
from fuzzcore.engine.rebuild import stored_samples
from fuzzcore.errors import InputError, Unavailable


@dataclass(frozen=True)
class Replayer:
    """A model with a campaign's oracles. Nothing that it runs is counted in the corpus."""

    harness: Harness
    evaluator: Evaluator
    #: Only those that the command has asked for, by name.
    mutators: Mapping[str, GuardedMutator]
    #: Whether the model is the one that the corpus tests.
    is_same: bool

    def has_gradients(self) -> bool:
        """Return whether gradients can be taken through the target and every model of --against."""
        if self.harness.target.traits.black_box:
            return False
        try:
            for model in (self.harness.model_info, *self.harness.setup.against):
                model.require_gradients()
        except Unavailable:
            return False
        return True

    def samples(
        self, records: Sequence[FindingRecord], examples: Sequence[NDArray[Any]]
    ) -> Samples:
        """Return findings as samples. If their mutator is here, they must all be that one's."""
        mutator = self.mutators.get(records[0].mutator)
        return stored_samples(self.harness.current, records, examples, mutator)


@contextmanager
def open_replayer(
    contents: CorpusState,
    given: Mapping[str, Any],
    command: tuple[str, Path],
    records: Sequence[FindingRecord],
    mutators: Collection[str],
) -> Iterator[Replayer]:
    """Load what it takes to judge findings, and so no trackers and no surrogates.

    Args:
        contents: The corpus.
        given: The user's settings, which may name another model.
        command: Its name and the corpus's path, for messages.
        records: The findings whose seeds are run, to compare the model with the corpus's.
        mutators: The names of the mutators that are needed. The others' plugins may be missing.
    """
    header = contents.header
    specs = dict(zip(header.components.mutators, header.settings["mutator"], strict=True))
    search = {
        "mutator": [specs[name] for name in mutators] or None,
        "coverage": [],
        "scheduler": None,
    }
    lean = replace(
        header, settings=header.settings | search, others=header.others | {"surrogate": []}
    )
    settings = settings_for(lean, {**given, "surrogate": []}, [command[1]])
    models = load_stored_models(lean, settings, command=command)
    with open_harness(settings, models, contents, _seeds_to_run(contents, records)) as harness:
        setup = harness.setup
        setup._peers.regions = frozenset(m.region for m in header.components.mutators.values())
        made = models.specs.make_mutators(setup) if mutators else []
        oracles = models.specs.make_oracles(setup)
        require_unchanged_plugins(header, models.specs, made, oracles)
        scores = harness.current.scores.cpu().numpy(), contents.table.scores
        is_same = identify(header, models.digests, scores=scores) is Identity.SAME
        by_name = {mutator.name: mutator for mutator in made}
        yield Replayer(harness, Evaluator(setup, harness.target, oracles), by_name, is_same)


def another_model(header: Header) -> InputError:
    """Return the error for a command that works only on the corpus's own model."""
    return InputError(
        f"the model is not the one that this corpus tests ({header.model}).",
        "Name that with --model, or first move on with `fuzzcore resume --new-model`.",
    )


def _seeds_to_run(contents: CorpusState, records: Sequence[FindingRecord]) -> NDArray[np.int64]:
    """Return the findings' seeds and, if all have one label, more with two different labels.

    A model that gives every input the same answer is then noticed.
    """
    table, ids = contents.table, np.unique([record.seed for record in records]).astype(np.int64)
    if len(np.unique(table.labels[ids], axis=0)) > 1:
        return ids
    usable = np.flatnonzero(table.usable)
    firsts = np.unique(table.labels[usable], axis=0, return_index=True)[1]
    return np.union1d(ids, usable[firsts[:2]])
