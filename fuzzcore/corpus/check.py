"""The check of a corpus or a pack, as users ask for it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuzzcore.corpus.integrity import flaws_in, sensible
from fuzzcore.corpus.salvage import salvage as salvage_into
from fuzzcore.corpus.storage.access import Damaged, snapshot
from fuzzcore.corpus.storage.lock import unwritten
from fuzzcore.corpus.storage.records import CorruptRecord
from fuzzcore.util.result import Result


@dataclass(frozen=True)
class Check(Result):
    whole: bool
    #: Those that could be listed.
    records: int
    damage: list[str]
    #: What a salvage kept and lost.
    salvaged: dict[str, Any] | None = None


def check(corpus: str | os.PathLike[str], salvage: str | os.PathLike[str] | None = None) -> Check:
    """Verify every record. With `salvage`, copy those that are whole into that new corpus."""
    path, count, damage = Path(corpus).expanduser(), 0, list[str]()
    try:
        with snapshot(path) as records:
            count, flaws = len(records.keys()), flaws_in(records)
            if damage := list(map(str, flaws)):
                raise flaws[0]  # the snapshot knows whether a writer may have caused it
            sensible(records)
    except Damaged as error:
        damage = damage or [error.what]
    salvaged = None
    if salvage is not None:
        try:
            with unwritten(path):
                salvaged = salvage_into(path, Path(salvage).expanduser())
        except CorruptRecord as flaw:
            damage.append(f"nothing can be salvaged: {flaw}")
    return Check(not damage, count, damage, salvaged)
