"""Marking findings as no real bugs, and taking that back."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fuzzcore.corpus import folder
from fuzzcore.corpus.listing import listing
from fuzzcore.corpus.schema import DISMISSALS, SUMMARY
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError


def dismiss(
    corpus: str | os.PathLike[str], findings: str | Iterable[str], undo: bool = False
) -> Summary:
    """`findings` are ids. They stay in the corpus, and fail no gate. Returns the totals."""
    path = Path(corpus).expanduser()
    ids = {each.strip().lower() for each in ([findings] if isinstance(findings, str) else findings)}
    with folder.writing(path) as store:
        with listing(path) as listed:
            named = [entry for entry in (*listed.entries, *listed.fixed) if entry.id in ids]
            summary = listed.records.read(SUMMARY, Summary.from_record)
        if unknown := sorted(ids - {entry.id for entry in named}):
            raise InputError(
                f"{path} has no finding {', '.join(unknown[:5])}, so nothing was changed.",
                "The report, `export` and `replay` show the ids, such as f0123456789ab.",
            )
        before = listed.dismissals
        after = before.turned(entry for entry in named if (entry in before) == undo)
        count, seeds = after.count(listed.entries)
        summary = replace(summary, dismissed=count, seeds_dismissed=seeds)
        store.commit({DISMISSALS: after.record(), SUMMARY: summary.record()})
    return replace(summary, stopped=summary.stopped or "error")
