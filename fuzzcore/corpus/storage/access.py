"""Opening a corpus or a pack for reading. Damage becomes an error for the user here."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from fuzzcore.corpus.schema.migrations import current
from fuzzcore.corpus.storage.lmdb import DATA_FILE, last_commit
from fuzzcore.corpus.storage.pack import MAGIC, Pack
from fuzzcore.corpus.storage.records import CorruptRecord
from fuzzcore.corpus.storage.snapshot import Snapshot, Source
from fuzzcore.errors import InputError

_NAME_ONE = "Name the folder that `fuzzcore run` got as -o, or a file that `fuzzcore pack` wrote."


class Damaged(InputError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(
            f"the {'pack' if path.is_file() else 'corpus'} {path} is damaged: {what}.",
            "Copy it again from where it came, or save what is whole: "
            f"fuzzcore check {shlex.quote(str(path))} --salvage NEW",
        )
        self.what = what


def require_corpus(path: Path) -> None:
    """A pack will do."""
    with _readable(path):
        if not path.exists():
            raise InputError(f"the corpus {path} does not exist.", _NAME_ONE)
        if not (path.is_file() or (path / DATA_FILE).is_file()):
            raise InputError(f"{path} is not a corpus: it has no {DATA_FILE}.", _NAME_ONE)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}.", "Check its permissions."
        ) from error


@contextmanager
def data_of(path: Path) -> Iterator[BinaryIO]:
    require_corpus(path)
    with ExitStack() as stack:
        with _readable(path):
            # A buffer would keep pages that the writer has since replaced.
            file: BinaryIO = path.open("rb") if path.is_file() else (path / DATA_FILE).open("rb", 0)
        yield stack.enter_context(file)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except CorruptRecord as flaw:
        raise Damaged(path, str(flaw)) from flaw


@contextmanager
def snapshot(path: Path) -> Iterator[Snapshot]:
    """In today's format. Keep it short: a running campaign's file grows while it lasts."""
    with data_of(path) as file, blaming(path), ExitStack() as stack:
        source: Source
        if path.is_file():
            _require_pack(path, file)
            source = pack = Pack(file)
            pack.read_index()
        else:
            source = stack.enter_context(last_commit(path, file))
        yield current(Snapshot(path, source, {}))


def _require_pack(path: Path, file: BinaryIO) -> None:
    start = file.read(len(MAGIC))
    if sum(ours == theirs for ours, theirs in zip(MAGIC, start, strict=False)) < len(start) / 2:
        raise InputError(f"{path} is not a corpus: it is a file, and no pack.", _NAME_ONE)
