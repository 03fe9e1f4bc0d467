"""The `dismiss` command: marking findings as not real bugs, and undoing that."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.header import DISMISSALS, RESUME_STATE, SUMMARY
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import editing, snapshot
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError


def dismiss(
    corpus: str | os.PathLike[str], findings: str | Iterable[str], undo: bool = False
) -> Summary:
    """Mark findings as not real bugs. They stay in the corpus, but fail no gate.

    A finding counts again if its example is later replaced by one at less than half the distance
    or half the amount, or by another kind of change. Other mutators' findings are not affected.

    Args:
        corpus: The campaign's folder. A campaign that is running pauses for a moment.
        findings: One id or several, as `Finding.id`, the report and `export` give them.
        undo: Whether to remove the mark, so that the findings count again.

    Returns:
        The campaign's totals after the change.

    Raises:
        InputError: If the corpus cannot be opened for writing, or if an id is unknown. Nothing is
            changed then.
    """
    path = Path(corpus).expanduser()
    ids = {each.strip().lower() for each in ([findings] if isinstance(findings, str) else findings)}
    with editing(path) as store:
        with snapshot(path) as records:
            state = CorpusState.read(records)
            summary = records.read(SUMMARY, Summary.from_record)
        named = [record for record in state.every_finding if record.id in ids]
        if unknown := sorted(ids - {record.id for record in named}):
            raise InputError(
                f"{path} has no finding {', '.join(unknown[:5])}, so nothing was changed.",
                "`fuzzcore findings` shows the ids, such as f0123456789ab.",
            )
        before = state.dismissals
        state.dismissals = before.without(named) if undo else before.adding(named)
        # Only these totals depend on dismissals. The others stay as the campaign stored them.
        recounted = state.summary()
        summary = replace(
            summary,
            dismissed=recounted.dismissed,
            seeds_dismissed=recounted.seeds_dismissed,
            median_least_distance=recounted.median_least_distance,
            doubts=recounted.doubts,
            triggers=recounted.triggers,
            _least=recounted._least,
        )
        # Failures that had no room can now be stored, so the mutators' recent yields are outdated.
        if (yields := state.resume_state.arrays.get("pacing")) is not None:
            state.resume_state.arrays["pacing"] = 0 * yields
        store.commit(
            {
                DISMISSALS: state.dismissals.record(),
                SUMMARY: summary.record(),
                RESUME_STATE: state.resume_state.record(),
            }
        )
    return Corpus(path).summary()
