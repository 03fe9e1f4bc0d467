"""Opening a corpus or a pack for reading. Damage becomes an error for the user here."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fuzzcore.corpus.schema.migrations import migrated
from fuzzcore.corpus.storage.lmdb import DATA_FILE, last_commit
from fuzzcore.corpus.storage.pack import MAGIC, Pack
from fuzzcore.corpus.storage.records import CorruptRecord, Snapshot
from fuzzcore.errors import InputError

_NAME_A_CORPUS = (
    "Name the folder that `fuzzcore run` got as -o, or a file that `fuzzcore pack` wrote."
)


class DamagedCorpus(InputError):
    """A corpus or a pack is damaged. `damage` says how, without the path and the hint."""

    def __init__(self, path: Path, damage: str) -> None:
        super().__init__(
            f"the {'pack' if path.is_file() else 'corpus'} {path} is damaged: {damage}.",
            "Copy it again from where it came, or save what is whole: "
            f"fuzzcore check {shlex.quote(str(path))} --salvage NEW",
        )
        self.damage = damage


def require_corpus(path: Path) -> None:
    """Raise InputError unless `path` is a file or a folder that has a corpus's data file."""
    with _reporting_read_errors(path):
        if not path.exists():
            raise InputError(f"the corpus {path} does not exist.", _NAME_A_CORPUS)
        if not (path.is_file() or (path / DATA_FILE).is_file()):
            raise InputError(f"{path} is not a corpus: it has no {DATA_FILE}.", _NAME_A_CORPUS)


@contextmanager
def _reporting_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}.", "Check its permissions."
        ) from error


def open_data_file(path: Path) -> BinaryIO:
    """Open a pack, or the data file of a corpus, for reading."""
    require_corpus(path)
    with _reporting_read_errors(path):
        if path.is_file():
            return path.open("rb")
        # A buffer would keep pages that the writer has since replaced.
        return (path / DATA_FILE).open("rb", buffering=0)


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn a CorruptRecord into an error that names `path` and tells the user what to do."""
    try:
        yield
    except CorruptRecord as error:
        raise DamagedCorpus(path, str(error)) from error


@contextmanager
def snapshot(path: Path) -> Iterator[Snapshot]:
    """Open the last commit of a corpus or a pack, migrated in memory to the current format.

    Keep the block short. A running campaign cannot reuse pages meanwhile, so its file grows.
    """
    with open_data_file(path) as file, reporting_damage(path):
        if path.is_file():
            yield migrated(Snapshot(path, _read_pack(path, file), {}))
        else:
            with last_commit(path, file) as tree:
                yield migrated(Snapshot(path, tree, {}))


def _read_pack(path: Path, file: BinaryIO) -> Pack:
    """Index a pack. A file counts as a pack, if a damaged one, when half of its signature fits."""
    start = file.read(len(MAGIC))
    matches = sum(expected == found for expected, found in zip(MAGIC, start, strict=False))
    if matches < len(start) / 2:
        raise InputError(f"{path} is not a corpus: it is a file, and no pack.", _NAME_A_CORPUS)
    pack = Pack(file)
    pack.read_index()
    return pack
