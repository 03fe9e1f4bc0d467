"""The `drop` command: taking seeds out of a campaign, and back in."""

import os
from collections import defaultdict
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.changes.saving import (
    changes_between,
    examples_of,
    tell_of_findings,
    totals_of,
    with_edit,
)
from fuzzcore.corpus.changes.seeds import with_drops
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import editing, snapshot
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, log, suggest
from fuzzcore.inputs.features import join_first

_NAMES_SHOWN = 8


def drop(
    corpus: str | os.PathLike[str], seeds: int | str | Iterable[int | str], undo: bool = False
) -> Summary:
    """Take seeds out of a campaign. They are not searched, and count in no total and no gate.

    The seeds and their findings stay in the corpus, so `undo` brings both back.

    Args:
        corpus: The campaign's folder. A campaign that is running pauses for a moment.
        seeds: One seed or several, each by its row (`Finding.seed_index`) or by its name. Where a
            text could be either, write "row=7" or "name=7".
        undo: Whether to take the seeds back.

    Returns:
        The campaign's totals after the change.

    Raises:
        InputError: The corpus cannot be opened for writing, a seed is unknown, or no seed would be
            left. Nothing is changed then.
    """
    path = Path(corpus).expanduser()
    named = list(seeds) if isinstance(seeds, Iterable) and not isinstance(seeds, str) else [seeds]
    with editing(path) as store:
        with snapshot(path) as records:
            old = CorpusState.read(records)
            changes, table = {}, old.table
            ids = _ids_of(named, table)
            if unchanged := int((table.dropped[ids] != undo).sum()):
                log.info(
                    f"{unchanged:,} of these seeds are {'not' if undo else 'already'} dropped."
                )
            if len(ids := ids[table.dropped[ids] == undo]):
                if not undo and table.usable.sum() == table.usable[ids].sum():
                    raise InputError(
                        "the campaign would have no seed left to search.",
                        "Add others first, with `fuzzcore add`.",
                    )
                rows = join_first(list(map(str, table.rows[ids])), _NAMES_SHOWN)
                what = "the seed in row" if len(ids) == 1 else "the seeds in rows"
                text = f"{'took back' if undo else 'dropped'} {what} {rows}"
                new = with_edit(with_drops(old, ids, examples_of(old, records)), text)
                changes = dict(changes_between(records, old, new, totals_of(new, records)))
                log.info(f"{text}.")
                tell_of_findings(old, new)
        store.commit(changes)
    return Corpus(path).summary()


def _ids_of(named: Iterable[object], table: SeedTable) -> NDArray[np.int64]:
    """Return the distinct ids of the seeds that the user has named, or raise `InputError`."""
    by_row, by_name = {str(row): seed for seed, row in enumerate(table.rows)}, defaultdict(set)
    for seed, name in enumerate(table.names or ()):
        by_name[name].add(seed)
    ids = set[int]()
    for each in named:
        text = f"row={each}" if isinstance(each, Integral) else str(each)
        row = text.strip().removeprefix("row=")
        matches = {by_row[row]} if row in by_row else set()
        matches |= by_name.get(text) or by_name.get(
            text.removeprefix("name=").replace("\\", "/"), set()
        )
        if not matches:
            names = f" {suggest(text, by_name)}" if by_name and not row.isdigit() else ""
            raise InputError(
                f"the campaign has no seed '{each}', so nothing was changed.",
                f"Give a row, from {table.rows.min()} to {table.rows.max()}, or a name, as "
                f"`fuzzcore findings` shows them.{names}",
            )
        if len(matches) > 1:
            rows = " or ".join(f"row={table.rows[seed]}" for seed in sorted(matches))
            raise InputError(f"'{each}' could be any of {len(matches)} seeds.", f"Write {rows}.")
        ids |= matches
    return np.array(sorted(ids), np.int64)
