"""Keeping a campaign's corpus within the reach of a caller in Python, even a temporary one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.summary import Summary, with_corpus
from fuzzcore.corpus.temporary import temporary_at
from fuzzcore.errors import InputError, log
from fuzzcore.util.files import state_in_memory


@contextmanager
def working_in(corpus: str | os.PathLike[str] | None) -> Iterator[None]:
    """Surround a call that adds to a corpus. The `summary` of an error then leads to the corpus.

    A temporary corpus leaves nothing in the user's state folder. It is kept for good if the call is
    interrupted or fails after some work, because the caller then gets no result.
    """
    temporary = temporary_at(corpus)
    samples_before = _samples_in(temporary.path) if temporary else 0
    try:
        with state_in_memory() if temporary else nullcontext():
            yield
    except BaseException as error:
        if corpus and isinstance(summary := getattr(error, "summary", None), Summary):
            with_corpus(summary, Path(corpus).expanduser())
        if temporary and _samples_in(temporary.path) > samples_before:
            temporary.keep()
            note = f"The campaign is kept in {temporary.path}. Delete it when you are done with it."
            log.warning(note)
            error.add_note(note)
        raise


def _samples_in(corpus: Path) -> int:
    try:
        return Corpus(corpus).summary().samples
    except InputError:  # The corpus has not been made.
        return 0
