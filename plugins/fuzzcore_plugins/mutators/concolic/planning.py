"""Choosing the goals of one turn, and the inputs that their attempts start from."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore_plugins.mutators.concolic.attempts import Attempts
from fuzzcore_plugins.mutators.concolic.goal_table import GoalTable

#: A gate waits until each goal that may hide a fault has had this many attempts without progress.
_ATTEMPTS_FOR_GATE = 3
#: The most attempts in one turn for a goal that has just gained something and has more to gain.
#: So many of them rank alike.
_COPIES, _COPIES_PER_RANK = 12, 4
#: The most inputs of other goals from which one goal is attempted in a turn.
_MOST_SOURCES = 8
#: Attempts with random parents choose among up to this many goals.
_CHOICES = 256
#: A turn has fewer such parents than goals, so that it can leave the least promising goals aside.
_CHOICES_PER_PARENT, _FEWEST_PARENTS = 4, 16
#: The yield of first reaching a goal that may hide a fault. A new finding yields 1.
_REACHED_GAIN = 0.25


class Start(IntEnum):
    """Where an attempt starts."""

    #: At a random parent.
    PARENT = 0
    #: At the nearest input of the attempt's source.
    SOURCE = 1
    #: At a random seed, changed as that input changes its own seed.
    MOVED = 2


@dataclass(frozen=True)
class Plan:
    """Some attempts for goals of one table. Each tensor has a value for each attempt."""

    table: GoalTable
    goals: Tensor
    #: The goal whose nearest input the attempt builds on, or -1 if it builds on a random parent.
    sources: Tensor
    #: A `Start`.
    starts: Tensor
    #: Attempts of lower rank go first.
    ranks: Tensor
    #: If the attempts take whichever goals their parents are near to: those that they choose from.
    choices: Tensor | None = None

    def __len__(self) -> int:
        return len(self.goals)

    def take(self, rows: Tensor) -> "Plan":
        names = "goals", "sources", "starts", "ranks"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def record(self, attempts: Attempts) -> float:
        """Count finished attempts as misses, until the table sees progress. Return their yield."""
        table, goals, sources = self.table, attempts.goals, self.sources
        table.misses.index_add_(0, goals, attempts.has_goal.long())
        table.misses[goals[attempts.is_hopeless]] += _ATTEMPTS_FOR_GATE - 1
        table.is_fresh[goals[(self.starts == Start.SOURCE) & (sources == goals)]] = False
        table.is_paying[goals[attempts.has_goal]] = False
        table.is_blocked[goals[attempts.is_flat & (attempts.best == 0)]] = True
        numbers = table.reached_at[sources] * ((sources >= 0) & (sources != goals))
        table.tried_until.scatter_reduce_(0, goals, numbers, "amax")
        is_first = (attempts.best < 0) & (table.distances[goals] >= 0)
        return _REACHED_GAIN * table.goals.hides_faults * len(goals[is_first].unique())


class Patience(NamedTuple):
    """The attempts without progress after which a goal is given up."""

    usual: float
    #: For a goal that has shown a fault, which may break any seed that has no finding yet.
    with_fault: float

    def for_gate(self) -> "Patience":
        return self._replace(usual=min(self.usual, _ATTEMPTS_FOR_GATE))


def live_goals(table: GoalTable, patience: Patience) -> Tensor:
    """Return a mask of the goals that are neither covered nor given up."""
    is_due = (table.misses < patience.usual) | table.has_fault & (
        table.misses < patience.with_fault
    )
    return (table.remaining > 0) & is_due | _waits_for_path(table)


def delays_gate(table: GoalTable, patience: Patience) -> bool:
    """Return whether a goal that may hide a fault has not had a real attempt yet."""
    is_owed = live_goals(table, patience.for_gate())
    return table.goals.hides_faults and bool(is_owed.any())


def plan_turn(table: GoalTable, patience: Patience, rng: torch.Generator) -> list[Plan]:
    """Return all attempts that are worth making now. A goal's first is from its nearest input."""
    (live,) = live_goals(table, patience).nonzero(as_tuple=True)
    # An attempt says less about a goal that is reached already, and has shown no fault.
    ranks = table.misses * torch.where(table.distances < 0, 2, 1)
    ranks = ranks.where(~table.has_fault, ranks.clamp(max=1))
    ranks -= _COPIES // _COPIES_PER_RANK * (table.is_paying & table.goals.hides_faults)
    fresh = live[table.is_fresh[live]]
    nearest = Plan(table, fresh, fresh, torch.full_like(fresh, Start.SOURCE), ranks[fresh])
    counts = table.remaining.clamp(max=_COPIES).where(
        table.is_paying | table.has_fault, ~table.is_fresh
    )
    goals = live.repeat_interleave(counts[live])
    copies = torch.arange(len(goals), device=rng.device) - torch.searchsorted(goals, goals)
    starts = torch.full_like(goals, Start.PARENT)
    random = Plan(table, goals, goals * 0 - 1, starts, ranks[goals] + copies // _COPIES_PER_RANK)
    if table.goals.hides_faults:
        # A trigger's change may work on another seed as it is. If not, its input shows the path.
        is_moved = (table.distances[goals] < 0) & ((copies + table.misses[goals]) % 2 == 0)
        sources = goals.where(table.seed_ids[goals] >= 0, -1)
        random = replace(random, sources=sources, starts=starts.masked_fill(is_moved, Start.MOVED))
        return [nearest, random, _from_other_goals(table, live, ranks)]
    choices = live[torch.randperm(len(live), generator=rng, device=rng.device)[:_CHOICES]]
    count = max(_FEWEST_PARENTS, len(choices) // _CHOICES_PER_PARENT)
    choices = choices.repeat(math.ceil(count / max(1, len(choices))))
    return [
        nearest,
        replace(random.take(random.ranks.argsort(stable=True)[:count]), choices=choices),
    ]


def _sources(table: GoalTable) -> Tensor:
    """Return the goals that have an input which reaches them, in the order of reaching."""
    has_input = (table.distances < 0) & (table.slots >= 0) & (table.remaining > 0)
    (goals,) = has_input.nonzero(as_tuple=True)
    return goals[table.reached_at[goals].argsort()]


def _waits_for_path(table: GoalTable) -> Tensor:
    """Return a mask of the goals that had no gradient, and may have one at a newly reached goal."""
    waits = table.is_blocked & (table.remaining > 0) & (table.distances >= 0)
    if not (table.goals.hides_faults and waits.any() and len(sources := _sources(table))):
        return torch.zeros_like(waits)
    return waits & (table.tried_until < table.reached_at[sources[-1]])


def _from_other_goals(table: GoalTable, goals: Tensor, ranks: Tensor) -> Plan:
    """Plan to start from each input that has reached another goal, as a fault may need both."""
    sources = _sources(table)
    is_new = table.reached_at[sources] > table.tried_until[goals, None]
    is_new &= sources != goals[:, None]
    places = is_new.cumsum(1)
    rows, columns = (is_new & (places <= _MOST_SOURCES)).nonzero(as_tuple=True)
    ranks = (ranks[goals, None] + places).where(
        ~_waits_for_path(table)[goals, None], places - _MOST_SOURCES
    )
    return Plan(
        table,
        goals[rows],
        sources[columns],
        torch.full_like(rows, Start.SOURCE),
        ranks[rows, columns],
    )
