"""What surrounds every run, new or resumed: workers, the checkpoint, the log and the gate."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from fuzzcore.campaign.session import Driver, Session
from fuzzcore.corpus.packing import write
from fuzzcore.corpus.schema.findings import Finding
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.locks import Editors
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.registry.hooks import hookimpl
from fuzzcore.settings.declarations import Settings
from fuzzcore.target import calls
from fuzzcore.util.files import describe_os_error

_CHECKPOINT_SECONDS = 10
#: The search runs at least this many times as long as writing a checkpoint takes.
_WORK_PER_CHECKPOINT = 50
#: How each line of a log begins.
_LINE_START = b'{"event":'
#: The keys of the log's "progress" events, and of its "finding" events.
_PROGRESS_KEYS = (
    *("seconds", "samples", "queries", "failures", "findings", "seeds_broken", "class_pairs"),
    *("median_least_distance", "coverage", "queue", "workers", "stopped"),
)
_FINDING_KEYS = (
    *("seed_index", "seed_name", "oracle", "region", "outcome", "symptom", "distance"),
    *("mutator", "steps", "trigger"),
)

#: Makes the driver that runs a session on workers, given its corpus and its settings.
WorkerDriver = Callable[[Session, Path, Settings], Driver]


class Extensions(NamedTuple):
    """What a run needs from the packages above this one. `fuzzcore/api.py` supplies it."""

    #: Reopens a session's proofs if a sweep or a verification shows that a model has changed.
    check_proofs: Callable[[Session], None]
    #: Starts the workers that the settings ask for. It yields None if they ask for none.
    start_workers: Callable[[Settings], AbstractContextManager[WorkerDriver | None]] = (
        lambda settings: nullcontext()
    )


@dataclass
class _Checkpoints:
    """Writes the pack of --checkpoint after a commit, if one is due."""

    corpus: Path
    file: Path | None
    _due_at: float = 0.0
    #: The stamp of the last pack written. While the file matches it, the file need not be checked.
    _written: object = None

    def __call__(self, is_last: bool) -> None:
        if self.file and (is_last or time.monotonic() >= self._due_at):
            started = time.monotonic()
            try:
                with snapshot(self.corpus) as records:
                    self._written = write(records, self.file, self._written)
            except RunError as error:
                if is_last:
                    raise
                log.warning(f"{error.cause}\nThe campaign goes on, and will try again.")
            pause = _WORK_PER_CHECKPOINT * (time.monotonic() - started)
            self._due_at = time.monotonic() + max(_CHECKPOINT_SECONDS, pause)


@dataclass(frozen=True)
class Runner:
    """Runs a session to its end."""

    #: Plugins that only listen. They are neither remembered nor sent to workers.
    listeners: Sequence[object]
    _workers: WorkerDriver | None

    def run(
        self, session: Session, store: Store, settings: Settings, prover: Driver | None = None
    ) -> Summary:
        """Search, or run `prover` instead, with checkpoints. Return the totals, with the gate.

        A search raises `Paused` if another command waits to change the corpus.
        """
        checkpoints = _Checkpoints(store.path, settings.checkpoint)

        def after_commit(is_last: bool) -> None:
            if not prover:  # The campaign's limits do not apply to a proof.
                calls.set_deadline(session.engine.seconds_left())
            checkpoints(is_last)

        in_workers = self._workers(session, store.path, settings) if self._workers else None
        save = partial(checkpoints, is_last=True)
        calls.emergency_saves.append(save)
        try:
            driver = prover or in_workers or session.engine.fuzz
            must_pause = (lambda: False) if prover else Editors(store.path).are_waiting
            summary = session.run(store, driver, after_commit, must_pause)
        finally:
            calls.emergency_saves.remove(save)
        return summary.gated(settings.fail_above)


@contextmanager
def open_runner(
    settings: Settings, corpus: Path, listeners: Sequence[object], extensions: Extensions
) -> Iterator[Runner]:
    """Check the files of --checkpoint and --log, start any workers, and yield a runner.

    Enter this before anything is written, so that workers start while the model is being loaded.
    """
    for flag in ("checkpoint", "log"):
        if file := getattr(settings, flag):
            _require_writable(flag, file, corpus)
    with ExitStack() as stack:
        logs = [stack.enter_context(closing(LogFile(settings.log)))] if settings.log else []
        yield Runner([*listeners, *logs], stack.enter_context(extensions.start_workers(settings)))


def _require_writable(flag: str, file: Path, corpus: Path) -> None:
    folder = next(parent for parent in file.resolve().parents if parent.exists())
    if file.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"--{flag} {file} cannot be written.", "Name a file that you can write.")
    if file.resolve().parent == corpus.resolve() and file.suffix in (".mdb", ".lock", ".pid"):
        raise InputError(f"--{flag} {file} has the name of a corpus's own file.", "Name another.")


class LogFile:
    """The listener that writes --log, with a JSON object on each line.

    It appends, so that a resumed campaign has one log.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._unwritten, self._is_failing = path, bytearray(), False
        self._file: BinaryIO | None = None
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if not _LINE_START.startswith(file.read(len(_LINE_START))):
                    raise InputError(
                        f"--log {path} exists, and is no log of fuzzcore's.", "Name another file."
                    )
                file.seek(-1, os.SEEK_END)
                if file.read() != b"\n":  # A kill may have cut the last line short.
                    self._unwritten += b"\n"

    @hookimpl
    def fuzzcore_progress(self, summary: Summary) -> None:
        self._write("progress", [{name: getattr(summary, name) for name in _PROGRESS_KEYS}])

    @hookimpl
    def fuzzcore_findings(self, findings: Sequence[Finding]) -> None:
        self._write(
            "finding", ({name: getattr(f, name) for name in _FINDING_KEYS} for f in findings)
        )

    def _write(self, event: str, facts: Iterable[dict[str, Any]]) -> None:
        lines = (json.dumps({"event": event, "time": time.time()} | each) + "\n" for each in facts)
        self._unwritten += "".join(lines).encode()
        try:
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("ab", buffering=0)
            while self._unwritten:  # A disk that fills up takes only a part.
                del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            if not self._is_failing:
                log.warning(
                    f"cannot write the log {self._path}: {describe_os_error(error)}.\n"
                    "The campaign goes on, and will write the missing lines if it can."
                )
        self._is_failing = bool(self._unwritten)

    def close(self) -> None:
        if self._file:
            self._file.close()
