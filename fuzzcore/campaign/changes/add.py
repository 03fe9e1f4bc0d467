"""`fuzzcore add`: more seeds for a campaign, which may be running.

The cost does not grow with the findings. In a large corpus they are neither read nor written,
unless the task has a gallery.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fuzzcore.campaign.changes.new_seeds import read_new_seeds, without_known
from fuzzcore.campaign.changes.recheck import rechecked, with_current_claims
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.header import with_declarations
from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.model_change import require_same_model, require_same_weights
from fuzzcore.campaign.model_paths import load_for_judging
from fuzzcore.campaign.preflight.model import choose_usable_seeds, run_seeds, without_failing_seeds
from fuzzcore.campaign.seeds import LoadedSeeds, stored_seeds
from fuzzcore.corpus.changes.geometry import united_space
from fuzzcore.corpus.changes.saving import (
    changes_between,
    examples_of,
    summary_after_adding,
    tell_of_findings,
    totals_of,
    with_edit,
    with_queries,
)
from fuzzcore.corpus.changes.seeds import (
    excused_by,
    joined,
    with_seeds,
    with_space,
    with_unconfirmed,
)
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.findings import list_findings
from fuzzcore.corpus.schema.header import HEADER, SUMMARY, UNCOUNTED, Header, claim_changes
from fuzzcore.corpus.schema.seeds import SeedTable, StoredSeeds
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import editing, require_folder, snapshot
from fuzzcore.corpus.storage.records import Changes, Snapshot
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.engine.label_motion import references_of
from fuzzcore.engine.task_scores import clean_scores
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.features import join_first
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.settings.declarations import Settings

#: Up to this many findings, the oracles judge those near a new seed at once. In a larger corpus
#: that is left to the search, and only those that a new seed excuses stop counting.
_MOST_FINDINGS_TO_READ = 2000
#: Fewer new seeds than this are checked together with old ones, since alone they say too little.
_FEWEST_TO_CHECK_ALONE = 30
_NAMES_SHOWN = 8


def add_seeds(corpus: Path, given: Mapping[str, Any]) -> Summary:
    """Add the seeds that `given` names, and return the campaign's totals."""
    require_folder(corpus)
    source = Corpus(corpus)
    header = source.header
    given = {"max_seeds": None, "force": "force" in header.seed_arguments, **given}
    settings, models = load_for_judging(header, given, ("add", corpus, "SEEDS"), corpus)
    require_same_weights(header, models)
    # Reading may take long, so a search that is running pauses only afterwards.
    loaded = read_new_seeds(header, source.class_names(), _group_names(corpus), settings, models)
    with editing(corpus, checks_all=False) as store:
        with snapshot(corpus) as records:
            old = CorpusState.read(records, whole=False)
            same = "model_id", "task", "settings"
            if any(getattr(old.header, name) != getattr(header, name) for name in same):
                raise InputError(f"{corpus} was changed while the seeds were read.", "Try again.")
            new_seeds = without_known(loaded, old)
            changes = _adding(records, old, new_seeds, settings, models) if new_seeds else {}
        store.commit(changes)
    return source.summary()


def _group_names(corpus: Path) -> list[str]:
    """Return the columns by which a campaign groups its seeds."""
    with snapshot(corpus) as records:
        return list(
            StoredSeeds.read(records, records.read(HEADER, Header.from_record)).table.groups
        )


def _adding(
    records: Snapshot,
    old: CorpusState,
    loaded: LoadedSeeds,
    settings: Settings,
    models: LoadedModels,
) -> Changes:
    """Run and check the new seeds, and return the commit that adds them."""
    stored, inputs = records.read(SUMMARY, Summary.from_record), loaded.inputs.compact
    space = united_space(old.header.space, loaded.inputs.space.to_json())
    assert space is not None  # `read_new_seeds` has made sure.
    is_wider = space != old.header.space
    with open_harness(settings, models, old) as harness:
        require_same_model(harness, old)
        table = _table_of(harness, loaded)
        oracles, table = _judged(
            harness, replace(old, header=replace(old.header, space=dict(space))), table, inputs
        )
        declared = with_declarations(old.header, models.specs, [], oracles)
        has_new_claim = next(claim_changes(old.header, declared), None) is not None
        is_small = stored.findings + stored.uncounted <= _MOST_FINDINGS_TO_READ
        is_judged = is_small or has_new_claim or is_wider or old.header.task.has_gallery
        excused = set() if is_judged else _excused(records, old, table, inputs)
        if is_whole := is_judged or bool(excused) or stored._least is None:
            old = CorpusState.read(records)
        example_of = examples_of(old, records)
        new = with_space(old, space, example_of) if is_wider else old
        new = with_seeds(new, table, inputs)
        if is_whole:
            new = with_current_claims(new, old.header, models.specs, oracles)
        if excused:
            new = with_unconfirmed(new, excused)
        if is_judged:
            evaluator = Evaluator(oracles[0].setup, harness.target, oracles)
            new = rechecked(new, evaluator, [], example_of)
        new = with_queries(new, harness.target.budget.collect())
    first, last = new.table.rows[len(old.table)], new.table.rows[-1]
    text = f"added {len(table):,} seeds, as rows {first} to {last}"
    new = with_edit(new, text if len(table) > 1 else f"added 1 seed, as row {first}")
    _tell(old, new, table)
    summary = totals_of(new, records) if is_whole else summary_after_adding(stored, old, new)
    return changes_between(records, old, new, summary)


def _excused(
    records: Snapshot, old: CorpusState, table: SeedTable, inputs: NDArray[Any]
) -> set[str]:
    """Return the keys of the findings that new seeds excuse. `old` needs no findings."""
    if not old.header.components.compares_seeds:
        return set()
    both = replace(old, table=joined(old.table, table), seeds=np.concatenate([old.seeds, inputs]))
    findings = list_findings(records, old.header, old.table, None)
    findings += list_findings(records, old.header, old.table, None, UNCOUNTED)
    ids = np.arange(len(old.table), len(both.table))
    return set(excused_by(both, ids, findings, lambda each: each.example(records, old.header)))


def _table_of(harness: Harness, loaded: LoadedSeeds) -> SeedTable:
    """Run the new seeds, and return their table. `usable` is what the task says."""
    setup, inputs = harness.setup, loaded.inputs
    task, compact = setup.task_plugin, torch.from_numpy(inputs.compact).to(setup.device)
    answer = run_seeds(harness.target, compact, setup.space, loaded.progress)
    given = None if loaded.labels is None else torch.tensor(loaded.labels, device=setup.device)
    old, labels = setup.seeds, references_of(task, answer, given, compact, setup.space)
    if labels.shape[1:] != old.labels.shape[1:]:
        raise InputError(
            f"each new label has the shape {tuple(labels.shape[1:])}, and each of the campaign's "
            f"{tuple(old.labels.shape[1:])}.",
            "Label the new seeds as the first ones were.",
        )
    labels = labels.to(old.labels.dtype)
    if task.has_gallery:
        ids = np.flatnonzero(harness.table.has_input & ~harness.table.dropped)
    else:
        ids = np.flatnonzero(harness.table.usable)
        ids = ids[: _FEWEST_TO_CHECK_ALONE * (len(compact) < _FEWEST_TO_CHECK_ALONE)]
    pairs = (compact, old.compact), (labels, old.labels), (answer.scores, old.scores)
    with_old, all_labels, scores = (torch.cat([new, known[ids]]) for new, known in pairs)
    checked = Seeds(with_old, all_labels, scores, old.labelled)
    usable = choose_usable_seeds(harness.target, task, checked, setup.space)[: len(compact)]
    own = labels.cpu().numpy()
    is_whole = loaded.labels is None or np.array_equal(loaded.labels, own)
    return SeedTable(
        inputs.rows,
        own,
        answer.scores.cpu().numpy(),
        usable,
        inputs.names,
        loaded.targets,
        full_labels=None if is_whole else loaded.labels,
        groups=loaded.groups,
        clean_scores=clean_scores(task, answer, loaded.labels),
    )


def _judged(
    harness: Harness, old: CorpusState, table: SeedTable, inputs: NDArray[Any]
) -> tuple[Sequence[GuardedOracle], SeedTable]:
    """Return the oracles for all seeds, and the new table with the seeds that they fail skipped."""
    header, known = old.header, len(old.table)
    both = replace(
        old,
        header=replace(header, first_seeds=header.first_seeds or known),
        table=joined(old.table, table),
        seeds=np.concatenate([old.seeds, inputs]),
    )
    ball, seeds = stored_seeds(both, harness.setup.device)
    setup = harness.setup.task_plugin.setup = replace(harness.setup, ball=ball, seeds=seeds)
    regions = frozenset(each.region for each in header.components.mutators.values())
    oracles = harness.models.specs.make_oracles(setup, regions)
    usable = without_failing_seeds(both.table.usable, setup, harness.target, oracles, known)
    return oracles, replace(table, usable=usable[known:])


def _tell(old: CorpusState, new: CorpusState, added: SeedTable) -> None:
    log.info(f"{new.header.edits[-1].text}.")
    if skipped := int((~added.usable).sum()):
        log.info(f"{skipped:,} of the new seeds are skipped, as they already fail.")
    features = zip(*(each.header.space.get("features", ()) for each in (old, new)), strict=True)
    if wider := [f"{b['name']} {b['low']:g} to {b['high']:g}" for a, b in features if a != b]:
        log.warning(
            f"the new seeds widen these features: {join_first(wider, _NAMES_SHOWN)}.\n"
            "The radius is a share of the bounds, so each ball has grown. The findings are kept, "
            "but a gate needs new attempts, and proofs are open again."
        )
    tell_of_findings(old, new)
