"""Opening a model to judge a corpus's findings again, for `replay`, `minimize` and `harden`.

These commands do not search. So they load the corpus's oracles, but no trackers, surrogates or
generator, and only the mutators that they ask for. The plugins of the other components may be
missing.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.header import require_unchanged_plugins
from fuzzcore.campaign.model_paths import load_for_judging
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.identity import Identity, identify
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.errors import InputError, Unavailable
from fuzzcore.registry.options import parse_spec
from fuzzcore.util.paths import missing_files, restore_spec


@dataclass(frozen=True)
class Replayer:
    """A model with a campaign's oracles. Nothing that it runs is counted in the corpus."""

    harness: Harness
    evaluator: Evaluator
    #: The mutators that the command has asked for, by name.
    mutators: Mapping[str, GuardedMutator]
    #: Whether the model is the one that the corpus tests.
    is_same_model: bool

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


@contextmanager
def open_replayer(
    contents: CorpusState,
    overrides: Mapping[str, Any],
    command: tuple[str, Path],
    findings: Sequence[FindingRecord],
    mutator_names: Collection[str],
    optional_names: Collection[str] = (),
) -> Iterator[Replayer]:
    """Load a corpus's model, or the model that the user names, with the corpus's oracles.

    A model other than the corpus's is refused, unless `overrides` sets `new_model`.

    Args:
        contents: The corpus.
        overrides: The settings that the user has given.
        command: The command's name and the corpus's path, for messages.
        findings: The findings to be judged. Their seeds are run, to tell whether the model is the
            one that the corpus tests.
        mutator_names: The mutators to load.
        optional_names: More mutators to load, if their plugins are there.
    """
    header = contents.header
    settings, models = load_for_judging(header, overrides, command, command[1], mutator_names)
    with open_harness(settings, models, contents, _seeds_to_run(contents, findings)) as harness:
        setup = harness.setup
        mutators = models.specs.make_mutators(setup)
        for name in sorted(optional_names):
            with suppress(InputError):
                mutators.append(_add_mutator(models.specs, header, name, setup))
        # The oracles must see the campaign's regions, although not all of its mutators are here.
        regions = frozenset(mutator.region for mutator in header.components.mutators.values())
        oracles = models.specs.make_oracles(setup, regions)
        require_unchanged_plugins(header, models.specs, mutators, oracles)
        scores = harness.current.scores.cpu().numpy(), contents.table.scores
        is_same_model = identify(header, models.digests, scores=scores) is Identity.SAME
        if not (is_same_model or settings.new_model):
            raise another_model(header)
        yield Replayer(
            harness,
            Evaluator(setup, harness.target, oracles),
            mutators={mutator.name: mutator for mutator in mutators},
            is_same_model=is_same_model,
        )


def _add_mutator(specs: ComponentSpecs, header: Header, name: str, setup: Setup) -> GuardedMutator:
    """Make a stored mutator, and add it to `specs`. Raise `InputError` if that is not possible."""
    text = restore_spec(header.specs_by_name("mutator")[name])
    if missing_files(text):
        raise InputError(f"an option of the mutator '{name}' names a file that is gone.")
    specs.registry.allow_move("mutator", text.partition(":")[0], header.plugins)
    spec = parse_spec(specs.registry, "mutator", text)
    (mutator,) = replace(specs, by_kind={"mutator": [spec]}).make_mutators(setup)
    specs.by_kind["mutator"].append(spec)
    return mutator


def another_model(header: Header) -> InputError:
    """Return the error for a command that works only on the corpus's own model."""
    return InputError(
        f"the model is not the one that this corpus tests ({header.model}).",
        "Name that with --model, or first move on with `fuzzcore resume --new-model`.",
    )


def _seeds_to_run(contents: CorpusState, findings: Sequence[FindingRecord]) -> NDArray[np.int64]:
    """Return the ids of the findings' seeds, and of up to two more if those all have one label.

    With seeds of two labels, a model that gives every input the same answer is noticed.
    """
    table, ids = contents.table, np.unique([each.seed for each in findings]).astype(np.int64)
    if len(np.unique(table.labels[ids], axis=0)) > 1:
        return ids
    usable = np.flatnonzero(table.usable)
    firsts = np.unique(table.labels[usable], axis=0, return_index=True)[1]
    return np.union1d(ids, usable[firsts[:2]])
