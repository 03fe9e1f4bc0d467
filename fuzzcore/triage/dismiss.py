"""Marking findings as no real bugs, and taking that back."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fuzzcore.corpus.schema.header import DISMISSALS, SUMMARY
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lock import writing
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError


def dismiss(
    corpus: str | os.PathLike[str], findings: str | Iterable[str], undo: bool = False
) -> Summary:
    """`findings` are ids. They stay in the corpus, and fail no gate. Returns the totals."""
    path = Path(corpus).expanduser()
    ids = {each.strip().lower() for each in ([findings] if isinstance(findings, str) else findings)}
    with writing(path) as store:
        with snapshot(path) as records:
            contents, summary = (
                CorpusState.read(records),
                records.read(SUMMARY, Summary.from_record),
            )
        named = [entry for entry in (*contents.entries, *contents.retired) if entry.id in ids]
        if unknown := sorted(ids - {entry.id for entry in named}):
            raise InputError(
                f"{path} has no finding {', '.join(unknown[:5])}, so nothing was changed.",
                "The report, `export` and `replay` show the ids, such as f0123456789ab.",
            )
        before = contents.dismissals
        contents.dismissals = before.without(named) if undo else before.adding(named)
        changed = ("dismissed", "seeds_dismissed", "doubts")
        totals = contents.summary().as_dict()
        summary = replace(summary, **{key: totals[key] for key in changed})
        store.commit({DISMISSALS: contents.dismissals.record(), SUMMARY: summary.record()})
    return replace(summary, stopped=summary.stopped or "error")
