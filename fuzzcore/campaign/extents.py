"""Filling in the extents that format 1 did not store. Only a loaded mutator can tell them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch

from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.schema.dismissals import Dismissals, mutator_of
from fuzzcore.corpus.schema.header import DISMISSALS
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.records import Record
from fuzzcore.engine.mutator_guard import GuardedMutator

#: Extents by the mutator's name and its notes.
_Extents = dict[tuple[str, tuple[float, ...]], float]


def fill_in_extents(state: CorpusState, mutators: Iterable[GuardedMutator]) -> dict[str, Record]:
    """Give these mutators' findings and dismissals their missing extents, in place.

    Returns:
        The records that must be written for the corpus to have the extents too.
    """
    extents = _missing_extents(state, mutators)
    if not extents:
        return {}
    records: dict[str, Record] = {}
    for findings in (state.findings, state.retired, state.uncounted):
        for place, finding in enumerate(findings):
            extent = extents.get((finding.mutator, tuple(finding.notes)))
            if finding.extent is None and extent is not None and finding.region != "ball":
                findings[place] = replace(finding, extent=extent)
                records |= findings[place].records(None)
    judged = {key: dict(kinds) for key, kinds in state.dismissals.judged.items()}
    for kinds in judged.values():
        for kind, old in kinds.items():
            if old.extent is None:
                kinds[kind] = old._replace(extent=extents.get((mutator_of(kind), old.notes)))
    state.dismissals = Dismissals(judged)
    return records | {DISMISSALS: state.dismissals.record()}


def _missing_extents(state: CorpusState, mutators: Iterable[GuardedMutator]) -> _Extents:
    """Ask each mutator for the extents of all its notes that are stored without one."""
    missing = defaultdict(list)
    for finding in state.every_finding:
        if finding.extent is None and finding.region != "ball":
            missing[finding.mutator].append(tuple(finding.notes))
    for kinds in state.dismissals.judged.values():
        for kind, judgement in kinds.items():
            if judgement.extent is None:
                missing[mutator_of(kind)].append(judgement.notes)
    extents: _Extents = {}
    for mutator in mutators:
        rows = [notes for notes in missing[mutator.name] if len(notes) == Transformation.note_size]
        if rows and mutator.has_amount:
            parameters = torch.tensor(rows, dtype=torch.float32, device=mutator.setup.device)
            keys = [(mutator.name, notes) for notes in rows]
            extents.update(zip(keys, mutator.extents(parameters).tolist(), strict=True))
    return extents
