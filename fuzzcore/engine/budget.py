"""What a campaign has spent, when it ends, and when it saves."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fuzzcore.corpus.schema.counters import LIMITS, Counters
from fuzzcore.corpus.summary import Stopped

_COMMIT_SECONDS = 1.0
#: The search runs at least this many times as long as a commit takes. Where the state is large or
#: the disk is slow, commits thus become rarer than one a second.
_WORK_PER_COMMIT = 5


class Usage(NamedTuple):
    """What a campaign has spent over its whole life."""

    samples: int = 0
    queries: int = 0
    time: float = 0.0
    #: The seconds since the last new finding or coverage.
    plateau: float = 0.0

    def since(self, earlier: "Usage") -> "Usage":
        return Usage._make(now - then for now, then in zip(self, earlier, strict=True))


@dataclass(frozen=True)
class Limits:
    """The most of each kind of `Usage`. None is no limit."""

    samples: float | None = None
    queries: float | None = None
    time: float | None = None
    plateau: float | None = None

    def after(self, usage: Usage) -> "Limits":
        """Return these limits with `usage` added to each, so that they count from that point."""
        pairs = zip(vars(self).values(), usage, strict=True)
        return Limits(*(None if limit is None else limit + used for limit, used in pairs))

    def left(self, name: str, usage: Usage) -> float:
        """Return what is left under the limit of this name."""
        limit = getattr(self, name)
        return math.inf if limit is None else float(limit - getattr(usage, name))

    def reached(self, usage: Usage) -> Stopped | None:
        """Return the name of a limit that is reached, if there is one."""
        return next((name for name in LIMITS if self.left(name, usage) <= 0), None)

    def max_samples(self, usage: Usage, required: int, optional: int) -> float:
        """Return the most samples that the next step can afford.

        Each sample takes `required` queries, and may take `optional` more, such as a confirmation.
        The last sample of a budget may run without the optional ones.
        """
        affordable = self.left("queries", usage)
        if math.isfinite(affordable):
            affordable = (affordable + optional) // (required + optional)
        return min(self.left("samples", usage), affordable)


class StopStep(BaseException):
    """Ends a step early. It is not an `Exception`, so that plugins' handlers let it pass."""

    def __init__(self, stopped: Stopped) -> None:
        self.stopped = stopped


@dataclass
class CommitTimer:
    """Adds elapsed time to the counters, and saves the corpus when that is due."""

    counters: Counters
    #: Returns whether a signal has asked the campaign to stop.
    interrupted: Callable[[], bool]
    #: Saves, and returns the seconds that this took.
    commit: Callable[[], float]
    _counted_until: float = field(default_factory=time.monotonic)
    _due_at: float = field(default_factory=lambda: time.monotonic() + _COMMIT_SECONDS)
    _allowed_at: float = 0.0

    def add_elapsed(self, mutator: int | None = None) -> None:
        """Add the time since the last count to the campaign's seconds, and to this mutator's."""
        now = time.monotonic()
        elapsed, self._counted_until = now - self._counted_until, now
        self.counters.seconds += elapsed
        if mutator is not None:
            self.counters.mutator_seconds[mutator] += elapsed

    def skip_elapsed(self) -> None:
        """Leave the time since the last count out of the campaign's time."""
        self._counted_until = time.monotonic()

    @property
    def may_save_early(self) -> bool:
        """Whether enough time has passed since the last commit for one that is not yet due."""
        return self._counted_until >= self._allowed_at

    @property
    def is_due(self) -> bool:
        return self._counted_until >= self._due_at

    def save(self) -> None:
        pause = _WORK_PER_COMMIT * self.commit()
        self.add_elapsed()
        self._due_at = self._counted_until + max(_COMMIT_SECONDS, pause)
        self._allowed_at = self._counted_until + max(_COMMIT_SECONDS / 4, pause)
