"""The mutator `concolic`, which decides the goals to attempt and the inputs to start from."""

import math
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.concolic.descent import Attempts, descend
from fuzzcore_plugins.mutators.concolic.goal_table import GoalTable

#: A gate waits until each goal that may hide a fault has had this many attempts without progress.
_ATTEMPTS_FOR_GATE = 3
#: The patience grows by its first amount each time that the campaign's samples double beyond this.
_SAMPLES_BEFORE_GROWTH = 20_000
#: The attempts in one turn for a goal that has just gained something and has more to gain.
_COPIES = 4
#: A seed without a finding is this many times as likely to be a random start.
_UNBROKEN_WEIGHT = 10
#: The chance that an attempt builds on what reached another goal, since a fault may need both.
_COMBINING_CHANCE = 0.5
#: The yield of first reaching a goal that may hide a fault. A new finding yields 1.
_REACHED_GAIN = 0.25


class _Plan(NamedTuple):
    """One turn's attempts for the goals of one table. Each tensor has a row for each attempt."""

    table: GoalTable
    goals: Tensor
    #: The goal whose nearest input the attempt builds on, or -1 if it builds on its parent.
    sources: Tensor
    #: Whether it also starts from that input. Otherwise it starts from its parent.
    starts_there: Tensor


class Concolic(fuzzcore.Mutator):
    """Solve for an input that reaches an uncovered goal, from the known input nearest to it.

    The goals are the neurons that no seed switches on, and then those of --coverage.

    steps: the most gradient steps for one attempt. Each step is a query.
    patience: the attempts without progress after which a goal is given up for now.
    """

    any_task = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        steps: Annotated[int, Field(ge=1)] = 12,
        patience: Annotated[int, Field(ge=1)] = 10,
    ) -> None:
        setup.require_gradients()
        _ = setup.layers  # This raises if there are none.
        self._setup, self._steps, self._patience = setup, steps, patience
        self.queries = steps + 1
        self._tables: list[GoalTable] = []
        self._plans: list[_Plan] = []
        self._samples = 0

    def take_coverage_goals(self, goals: Sequence[fuzzcore.CoverageGoals]) -> None:
        self._tables = [GoalTable(self._setup, each) for each in goals]
        self._update_status()

    def observe_trial(self, trial: fuzzcore.Trial) -> None:
        for table in self._tables:
            table.observe(trial)
        self._samples += len(trial)
        self._update_status()

    def pick_parents(
        self, queue: fuzzcore.Queue, count: int, rng: torch.Generator
    ) -> Tensor | None:
        #: Each seed's place in the queue. A skipped seed has -1, and so has the last, unknown one.
        places = torch.full((len(self._setup.seeds) + 1,), -1, device=rng.device)
        places[queue.seed_ids[: queue.seeds]] = torch.arange(queue.seeds, device=rng.device)
        self._plans, entries = [], []
        for table, goals in self._choose_goals(count, rng):
            sources, starts_there = _choose_sources(table, goals, rng)
            nearest = places[table.seed_ids[sources]]
            starts_there &= nearest >= 0
            weights = torch.where(queue.broken, 1.0, _UNBROKEN_WEIGHT)
            # Other entries have used up their radius, but a pair gains from varied parents.
            weights = weights if table.goals.pairwise else weights[: queue.seeds]
            random = torch.multinomial(weights, len(goals), replacement=True, generator=rng)
            entries.append(nearest.where(starts_there, random))
            self._plans.append(_Plan(table, goals, sources, starts_there))
        return torch.cat(entries) if entries else None

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor | fuzzcore.Mutants:
        plans, self._plans = self._plans, []
        if not plans:  # All is covered, and the campaign has no other mutator.
            return self._setup.mutator("sphere").mutate(parents, step)
        sizes, results, gain = [len(plan.goals) for plan in plans], [], 0.0
        parts = zip(plans, parents.inputs.split(sizes), parents.seed_ids.split(sizes), strict=True)
        for (table, goals, sources, starts_there), inputs, seed_ids in parts:
            known = inputs.index_put((sources >= 0,), table.nearest(sources[sources >= 0]))
            starts = inputs.index_put((starts_there,), known[starts_there])
            attempts = Attempts(table.goals, goals, seed_ids, starts, known)
            results.append(descend(self._setup, attempts, step, self._steps))
            is_first = results[-1].is_reached & (table.distances[goals] >= 0)
            gain += _REACHED_GAIN * table.goals.hides_faults * len(goals[is_first].unique())
        for table, goals, sources, starts_there in plans:
            table.misses.index_add_(0, goals, torch.ones_like(goals))
            table.is_fresh[goals[starts_there & (sources == goals)]] = False
        self._update_status()
        inputs, queries = (
            torch.cat([getattr(r, n) for r in results]) for n in ("inputs", "queries")
        )
        return fuzzcore.Mutants(inputs, queries=queries, gain=gain)

    def state_dict(self) -> dict[str, Any]:
        state = {"model": self._model_digest(), "samples": self._samples}
        for number, table in enumerate(self._tables):
            state |= {f"{number}/{name}": value for name, value in table.state_dict().items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (
            state["model"] == self._model_digest()
        ):  # What is known of one model misleads on another.
            self._samples = state["samples"]
            for number, table in enumerate(self._tables):
                table.load_state_dict(
                    {name: state[f"{number}/{name}"] for name in table.state_dict()}
                )
            self._update_status()

    def _model_digest(self) -> list[int]:
        scores = self._setup.seeds.scores.cpu().numpy()
        return [zlib.crc32(scores.tobytes()), *(len(table.remaining) for table in self._tables)]

    def _is_live(self, table: GoalTable) -> Tensor:
        """Return `[goals]` bool: those that are neither covered nor given up."""
        growth = math.log2(max(1, self._samples / _SAMPLES_BEFORE_GROWTH))
        return (table.remaining > 0) & (table.misses < self._patience * (1 + int(growth)))

    def _update_status(self) -> None:
        self.is_idle = not any(self._is_live(table).any() for table in self._tables)
        self.delays_gate = any(
            (self._is_live(table) & (table.misses < _ATTEMPTS_FOR_GATE)).any()
            for table in self._tables
            if table.goals.hides_faults
        )

    def _choose_goals(self, count: int, rng: torch.Generator) -> list[tuple[GoalTable, Tensor]]:
        """Return up to `count` goals with the fewest misses, by their tables. Some may repeat."""
        pools, ranks = [], []
        for number, table in enumerate(self._tables):
            # A campaign that has nothing else to do goes back to the goals that were given up.
            is_open = table.remaining > 0 if self.is_idle else self._is_live(table)
            is_paying = (table.misses == 0) & ~table.is_fresh
            goals = torch.repeat_interleave(
                is_open * (table.remaining.clamp(max=_COPIES) ** is_paying)
            )
            copies = torch.arange(len(goals), device=goals.device) - torch.searchsorted(
                goals, goals
            )
            pools.append(torch.stack([torch.full_like(goals, number), goals], 1))
            ranks.append(table.misses[goals] + copies - 0.5 * table.goals.hides_faults)
        if not pools:
            return []
        jitter = torch.rand(sum(map(len, pools)), generator=rng, device=rng.device)
        chosen = torch.cat(pools)[(torch.cat(ranks) + jitter / 2).argsort()[:count]]
        by_table = ((table, chosen[chosen[:, 0] == n, 1]) for n, table in enumerate(self._tables))
        return [(table, goals) for table, goals in by_table if len(goals)]


def _choose_sources(table: GoalTable, goals: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `_Plan.sources` and `_Plan.starts_there` for these goals."""
    starts_there = table.is_fresh[goals]
    if not table.goals.hides_faults:
        return goals.where(starts_there, -1), starts_there
    # The nearest input shows what else must be on, so an attempt on another seed builds on it too.
    sources = goals.where(table.seed_ids[goals] >= 0, -1)
    (reached,) = ((table.distances < 0) & (table.slots >= 0)).nonzero(as_tuple=True)
    if len(reached):
        others = reached[torch.randint(len(reached), goals.shape, generator=rng, device=rng.device)]
        draws = torch.rand(goals.shape, generator=rng, device=rng.device)
        combines = ~starts_there & (others != goals) & (draws < _COMBINING_CHANCE)
        sources, starts_there = others.where(combines, sources), starts_there | combines
    return sources, starts_there
