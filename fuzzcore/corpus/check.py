"""The `check` command, which looks for damage in a corpus or a pack."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuzzcore.corpus.integrity import checksum_errors, validate
from fuzzcore.corpus.salvage import salvage_into
from fuzzcore.corpus.storage.access import DamagedCorpus, snapshot
from fuzzcore.corpus.storage.lock import keeping_idle
from fuzzcore.corpus.storage.records import CorruptRecord
from fuzzcore.util.result import Result


@dataclass(frozen=True)
class Check(Result):
    """The result of `check`. Each attribute is a key of the JSON output.

    Attributes:
        whole: Whether nothing is damaged.
        records: The number of records that could be listed.
        damage: A description of each piece of damage.
        salvaged: None if no new corpus was made. Otherwise its `path` and `findings`, and what was
            lost: `findings_lost`, `seeds_lost`, `queue_lost` and `coverage_lost`.
    """

    whole: bool
    records: int
    damage: list[str]
    salvaged: dict[str, Any] | None = None


def check(corpus: str | os.PathLike[str], salvage: str | os.PathLike[str] | None = None) -> Check:
    """Check every record of a corpus or a pack for damage. Nothing in it is changed.

    Args:
        corpus: The folder of a corpus, or the file of a pack.
        salvage: A new or empty folder. All that is undamaged is copied there, as a corpus that
            can be resumed.

    Returns:
        A result with `whole`, which is true if nothing is damaged, the number of `records`, a list
        that describes the `damage`, and what was `salvaged`. Damage raises no error.

    Raises:
        InputError: The path is no corpus or pack, or its format is too new. With `salvage`, also
            if that folder is not empty or the campaign is running.
        RunError: The new corpus cannot be written.
    """
    path, count, damage = Path(corpus).expanduser(), 0, list[str]()
    try:
        with snapshot(path) as records:
            count, errors = len(records.keys()), checksum_errors(records)
            damage = [str(error) for error in errors]
            if errors:
                # Raised through the snapshot, which knows whether a writer may have caused it.
                raise errors[0]
            validate(records)
    except DamagedCorpus as error:
        damage = damage or [error.damage]
    salvaged = None
    if salvage is not None:
        try:
            with keeping_idle(path):
                salvaged = salvage_into(path, Path(salvage).expanduser())
        except CorruptRecord as error:
            damage.append(f"nothing can be salvaged: {error}")
    return Check(not damage, count, damage, salvaged)
