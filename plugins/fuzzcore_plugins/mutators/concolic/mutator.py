"""The mutator `concolic`, which decides the goals to attempt and the inputs to start from."""

import math
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.concolic import linear_program
from fuzzcore_plugins.mutators.concolic.attempts import Attempts
from fuzzcore_plugins.mutators.concolic.descent import descend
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
#: Attempts with random parents choose among up to this many goals.
_CHOICES = 256
#: A turn has fewer such parents than goals, so that it can leave the least promising goals aside.
_CHOICES_PER_PARENT, _FEWEST_PARENTS = 6, 16
#: Each linear program that reaches its goal allows this many more in the next turn.
_PROGRAMS_PER_SUCCESS = 3


class _Plan(NamedTuple):
    """Some attempts of one turn, for goals of one table."""

    table: GoalTable
    #: A goal for each attempt or, if `is_matched`, the goals that the attempts choose from.
    goals: Tensor
    #: `[attempts]`: the goal whose nearest input each builds on, or -1 to build on its parent.
    sources: Tensor
    #: `[attempts]` bool: whether it also starts from that input, and not from its parent.
    starts_there: Tensor
    is_matched: bool = False


class Concolic(fuzzcore.Mutator):
    """Solve for an input that reaches an uncovered goal, from the known input nearest to it.

    The goals are the neurons that no seed switches on, and then those of --coverage.

    steps: the most gradient steps for one attempt. Each step is a query.
    patience: the attempts without progress after which a goal is given up for now.
    """

    any_task = chooses_distance = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        steps: Annotated[int, Field(ge=1)] = 8,
        patience: Annotated[int, Field(ge=1)] = 10,
    ) -> None:
        setup.require_gradients()
        self._setup, self._steps, self._patience = setup, steps, patience
        self.queries = steps + 1
        self._tables: list[GoalTable] = []
        self._plans: list[_Plan] = []
        self._samples = 0
        #: The most linear programs in the next turn.
        self._programs = int(linear_program.is_small_relu_network(setup))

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
        weights = torch.where(queue.broken, 1.0, _UNBROKEN_WEIGHT)
        for table, goals in self._choose_goals(count, rng):
            for plan in self._plan(table, goals, rng):
                nearest = places[table.seed_ids[plan.sources]]
                plan.starts_there.logical_and_(nearest >= 0)
                # Other entries have used up their radius, but a pair gains from varied parents.
                chances = weights if table.goals.pairwise else weights[: queue.seeds]
                random = torch.multinomial(chances, len(nearest), replacement=True, generator=rng)
                entries.append(nearest.where(plan.starts_there, random))
                self._plans.append(plan)
        return torch.cat(entries) if entries else None

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor | fuzzcore.Mutants:
        plans, self._plans = self._plans, []
        if not plans:  # All is covered, and the campaign has no other mutator.
            return self._setup.mutator("sphere").mutate(parents, step)
        sizes, batches = [len(plan.sources) for plan in plans], []
        parts = zip(plans, parents.inputs.split(sizes), parents.seed_ids.split(sizes), strict=True)
        for (table, goals, sources, starts_there, is_matched), inputs, seed_ids in parts:
            known = inputs.index_put((sources >= 0,), table.nearest(sources[sources >= 0]))
            starts = inputs.index_put((starts_there,), known[starts_there])
            misses = table.misses[goals] if is_matched else None
            batches.append(
                Attempts(self._setup, step, table.goals, goals, seed_ids, starts, known, misses)
            )
            descend(batches[-1], self._steps)
        self._programs = self._solve_programs(batches, step)
        gain = sum(map(_record, plans, batches))
        self._update_status()
        inputs, has_goal, queries = (
            torch.cat([getattr(attempts, name) for attempts in batches])
            for name in ("inputs", "has_goal", "queries")
        )
        return fuzzcore.Mutants(inputs[has_goal], has_goal.nonzero()[:, 0], None, queries, gain)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "model": self._model_digest(),
            "samples": self._samples,
            "programs": self._programs,
        }
        for number, table in enumerate(self._tables):
            state |= {f"{number}/{name}": value for name, value in table.state_dict().items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (
            state["model"] == self._model_digest()
        ):  # What is known of one model misleads on another.
            self._samples, self._programs = state["samples"], state["programs"]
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

    def _solve_programs(self, batches: Sequence[Attempts], step: fuzzcore.Step) -> int:
        """Try a linear program on some attempts that fell short. Return the number for next time.

        A program is slow, so that number follows how many of them reach their goals.
        """
        missed = [
            (attempts, row)
            for attempts in batches
            if not attempts.has_raised
            for row in (attempts.has_goal & (attempts.best == 0)).nonzero()
        ]
        if not (self._programs and missed):
            return self._programs
        spare = step.queries_left - sum(int(attempts.queries.sum()) for attempts in batches)
        order = torch.randperm(len(missed), generator=step.rng, device=step.rng.device)
        reached = 0
        for place in order[: int(min(self._programs, spare / linear_program.QUERIES))].tolist():
            attempts, row = missed[place]
            if not linear_program.solve(self._setup, attempts, row):
                return 0
            reached += int(attempts.best[row] < 0)
        return 1 + _PROGRAMS_PER_SUCCESS * reached

    def _open_goals(self, table: GoalTable) -> Tensor:
        """Return a mask of the live goals or, with nothing else to do, also of those given up."""
        return table.remaining > 0 if self.is_idle else self._is_live(table)

    def _plan(self, table: GoalTable, goals: Tensor, rng: torch.Generator) -> list[_Plan]:
        """Decide where the attempts for these goals start. The first is from the nearest input."""
        is_fresh = table.is_fresh[goals]
        if table.goals.hides_faults:
            return [_plan_with_paths(table, goals, rng)]
        # Any other attempt has a random parent, and takes whichever goal that parent is near to.
        (choices,) = self._open_goals(table).nonzero(as_tuple=True)
        order = torch.randperm(len(choices), generator=rng, device=rng.device)
        fresh, others = goals[is_fresh], torch.full_like(goals[~is_fresh], -1)
        choices = choices[order[:_CHOICES]]
        others = others[: max(_FEWEST_PARENTS, len(choices) // _CHOICES_PER_PARENT)]
        choices = choices.repeat(math.ceil(len(others) / len(choices)))
        plans = (
            _Plan(table, fresh, fresh, fresh >= 0),
            _Plan(table, choices, others, others >= 0, True),
        )
        return [plan for plan in plans if len(plan.sources)]

    def _choose_goals(self, count: int, rng: torch.Generator) -> list[tuple[GoalTable, Tensor]]:
        """Return up to `count` goals with the fewest misses, by their tables. Some may repeat."""
        pools, ranks = [], []
        for number, table in enumerate(self._tables):
            is_open = self._open_goals(table)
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


def _plan_with_paths(table: GoalTable, goals: Tensor, rng: torch.Generator) -> _Plan:
    """Plan attempts for goals that may hide a fault.

    A goal's nearest input shows what else must be on, so an attempt on another seed builds on it.
    """
    sources, starts_there = goals.where(table.seed_ids[goals] >= 0, -1), table.is_fresh[goals]
    (reached,) = ((table.distances < 0) & (table.slots >= 0)).nonzero(as_tuple=True)
    if len(reached):
        others = reached[torch.randint(len(reached), goals.shape, generator=rng, device=rng.device)]
        draws = torch.rand(goals.shape, generator=rng, device=rng.device)
        combines = ~starts_there & (others != goals) & (draws < _COMBINING_CHANCE)
        sources, starts_there = others.where(combines, sources), starts_there | combines
    return _Plan(table, goals, sources, starts_there)


def _record(plan: _Plan, attempts: Attempts) -> float:
    """Count finished attempts as misses, until the table sees progress. Return their own gain."""
    table, goals = plan.table, attempts.goals[: len(plan.sources)]
    table.misses.index_add_(0, goals, attempts.has_goal.long())
    table.is_fresh[goals[plan.starts_there & (plan.sources == goals)]] = False
    is_first = (attempts.best < 0) & (table.distances[goals] >= 0)
    return _REACHED_GAIN * table.goals.hides_faults * len(goals[is_first].unique())
