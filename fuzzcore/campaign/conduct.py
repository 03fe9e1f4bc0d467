"""What surrounds every run, new or resumed: workers, the checkpoint, the log and the gate."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fuzzcore.campaign.event_log import LogFile
from fuzzcore.campaign.session import Driver, Session
from fuzzcore.campaign.settings import Settings
from fuzzcore.corpus.packing import write
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.target import calls
from fuzzcore.workers.coordinator import Coordinator, seconds_left
from fuzzcore.workers.pool import WorkerPool, open_pool

_CHECKPOINT_SECONDS = 10
#: Where a pack takes long to write, they become rarer.
_WORK_PER_CHECKPOINT = 50


@dataclass
class _Checkpoints:
    corpus: Path
    file: Path | None
    _due: float = 0.0
    #: The stamp of the pack that was last written.
    _written: object = None

    def __call__(self, is_last: bool) -> None:
        if self.file and (is_last or time.monotonic() >= self._due):
            started = time.monotonic()
            try:
                with snapshot(self.corpus) as records:
                    self._written = write(records, self.file, self._written)
            except RunError as error:
                if is_last:
                    raise
                log.warning(f"{error.cause}\nThe campaign goes on, and will try again.")
            pause = _WORK_PER_CHECKPOINT * (time.monotonic() - started)
            self._due = time.monotonic() + max(_CHECKPOINT_SECONDS, pause)


@dataclass(frozen=True)
class Conductor:
    #: Plugins that only listen. They are neither remembered nor sent to workers.
    listeners: Sequence[object]
    staff: WorkerPool | None

    def run(
        self, session: Session, store: Store, settings: Settings, search: Driver | None = None
    ) -> Summary:
        engine, checkpoints = session.engine, _Checkpoints(store.path, settings.checkpoint)
        # A proof runs in the place of the search, and the campaign's limits are not its own.
        is_proof, search = search is not None, search or session.fuzz
        if self.staff:
            search = Coordinator(session, store.path, self.staff, settings).fuzz

        def after_commit(is_last: bool) -> None:
            if not is_proof:
                calls.set_deadline(seconds_left(engine))
            checkpoints(is_last)

        calls.emergency_saves.append(save := partial(checkpoints, True))
        try:
            summary = session.run(store, search, after_commit)
        finally:
            calls.emergency_saves.remove(save)
        return summary.gated(settings.fail_above)


@contextmanager
def conducting(
    settings: Settings, corpus: Path, listeners: Sequence[object]
) -> Iterator[Conductor]:
    """Enter it before anything is written. Workers start meanwhile."""
    for flag in ("checkpoint", "log"):
        if file := getattr(settings, flag):
            _require_writable(flag, file, corpus)
    with ExitStack() as stack:
        logs = [stack.enter_context(closing(LogFile(settings.log)))] if settings.log else []
        yield Conductor([*listeners, *logs], stack.enter_context(open_pool(settings)))


def _require_writable(flag: str, file: Path, corpus: Path) -> None:
    folder = next(parent for parent in file.resolve().parents if parent.exists())
    if file.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"--{flag} {file} cannot be written.", "Name a file that you can write.")
    if file.resolve().parent == corpus.resolve() and file.suffix in (".mdb", ".lock", ".pid"):
        raise InputError(f"--{flag} {file} has the name of a corpus's own file.", "Name another.")
