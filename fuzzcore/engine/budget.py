"""When a campaign ends."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fuzzcore.corpus.schema.counters import Counters
from fuzzcore.corpus.summary import Stopped


class Usage(NamedTuple):
    samples: int = 0
    queries: int = 0
    time: float = 0.0
    #: The time since the last new finding or coverage.
    plateau: float = 0.0

    def since(self, earlier: "Usage") -> "Usage":
        return Usage._make(now - then for now, then in zip(self, earlier, strict=True))


@dataclass(frozen=True)
class Limits:
    """Totals over the campaign's whole life. None is no limit."""

    samples: float | None = None
    queries: float | None = None
    time: float | None = None
    plateau: float | None = None

    def after(self, spent: Usage) -> "Limits":
        """These limits, counted from `spent`."""
        pairs = zip(vars(self).values(), spent, strict=True)
        return Limits(*(None if limit is None else limit + used for limit, used in pairs))

    def left(self, name: str, spent: Usage) -> float:
        limit = getattr(self, name)
        return math.inf if limit is None else float(limit - getattr(spent, name))

    def reached(self, spent: Usage) -> Stopped | None:
        names: tuple[Stopped, ...] = ("samples", "queries", "time", "plateau")
        return next((name for name in names if self.left(name, spent) <= 0), None)

    def room(self, spent: Usage, certain: int, possible: int) -> float:
        """The most samples that one step may run, given the queries that each of them takes.

        The last sample of a budget may run without the `possible` ones.
        """
        queries = self.left("queries", spent)
        affordable = (
            queries if math.isinf(queries) else (queries + possible) // (certain + possible)
        )
        return min(self.left("samples", spent), affordable)


_COMMIT_SECONDS = 1.0
# Where state is large or the disk is slow, commits become rarer than one a second.
_WORK_PER_COMMIT = 5
_PATIENCE_SECONDS = 3.0


class StopStep(BaseException):
    """Ends a step in its middle. It is no fault, so it passes what catches a plugin's."""

    def __init__(self, stopped: Stopped) -> None:
        self.stopped = stopped


@dataclass
class CommitTimer:
    tally: Counters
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
