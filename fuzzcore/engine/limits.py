"""When a campaign ends."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fuzzcore.corpus.summary import Stopped


class Spent(NamedTuple):
    samples: int = 0
    queries: int = 0
    time: float = 0.0
    #: The time since the last new finding or coverage.
    plateau: float = 0.0

    def since(self, earlier: "Spent") -> "Spent":
        return Spent._make(now - then for now, then in zip(self, earlier, strict=True))


@dataclass(frozen=True)
class Limits:
    """Totals over the campaign's whole life. None is no limit."""

    samples: float | None = None
    queries: float | None = None
    time: float | None = None
    plateau: float | None = None

    def after(self, spent: Spent) -> "Limits":
        """These limits, counted from `spent`."""
        pairs = zip(vars(self).values(), spent, strict=True)
        return Limits(*(None if limit is None else limit + used for limit, used in pairs))

    def left(self, name: str, spent: Spent) -> float:
        limit = getattr(self, name)
        return math.inf if limit is None else float(limit - getattr(spent, name))

    def reached(self, spent: Spent) -> Stopped | None:
        names: tuple[Stopped, ...] = ("samples", "queries", "time", "plateau")
        return next((name for name in names if self.left(name, spent) <= 0), None)

    def room(self, spent: Spent, certain: int, possible: int) -> float:
        """The most samples that one step may run, given the queries that each of them takes.

        The last sample of a budget may run without the `possible` ones.
        """
        queries = self.left("queries", spent)
        affordable = (
            queries if math.isinf(queries) else (queries + possible) // (certain + possible)
        )
        return min(self.left("samples", spent), affordable)
