"""The loop's clock: time is booked, and the corpus saved, between steps and within a long one."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fuzzcore.corpus.summary import Stopped
from fuzzcore.corpus.tally import Tally

_COMMIT_SECONDS = 1.0
# Where state is large or the disk is slow, commits become rarer than one a second.
_WORK_PER_COMMIT = 5
_PATIENCE_SECONDS = 3.0


class Halt(BaseException):
    """Ends a step in its middle. It is no fault, so it passes what catches a plugin's."""

    def __init__(self, stopped: Stopped) -> None:
        self.stopped = stopped


@dataclass
class Pulse:
    tally: Tally
    interrupted: Callable[[], bool]
    #: Returns the seconds that saving took.
    commit: Callable[[], float]
    _booked: float = field(default_factory=time.monotonic)
    _commit_at: float = field(default_factory=lambda: time.monotonic() + _COMMIT_SECONDS)
    _rested_at: float = 0.0

    def book(self, mutator: int | None = None) -> None:
        """Count the time since the last booking, also for this mutator."""
        self._booked, before = time.monotonic(), self._booked
        self.tally.seconds += self._booked - before
        if mutator is not None:
            self.tally.mutator_seconds[mutator] += self._booked - before

    def skip(self) -> None:
        """The time since the last booking is not the campaign's."""
        self._booked = time.monotonic()

    @property
    def has_rested(self) -> bool:
        """Whether a commit may come before it is due."""
        return self._booked >= self._rested_at

    @property
    def is_due(self) -> bool:
        return self._booked >= self._commit_at

    @staticmethod
    def when_late(tick: Callable[[], None], started: float) -> None:
        """A step that is nearly done is worth waiting for: its queries are paid."""
        if time.monotonic() - started > _PATIENCE_SECONDS:
            tick()

    def save(self) -> None:
        pause = _WORK_PER_COMMIT * self.commit()
        self.book()
        self._commit_at = self._booked + max(_COMMIT_SECONDS, pause)
        self._rested_at = self._booked + max(_COMMIT_SECONDS / 4, pause)
