"""The mutator `concolic`, which runs the planned attempts within a turn's queries."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.concolic import linear_program, planning
from fuzzcore_plugins.mutators.concolic.attempts import Attempts
from fuzzcore_plugins.mutators.concolic.descent import descend
from fuzzcore_plugins.mutators.concolic.failure_goals import FailureGoals
from fuzzcore_plugins.mutators.concolic.goal_table import GoalTable
from fuzzcore_plugins.mutators.concolic.planning import Start

#: The patience grows by its first amount each time that the campaign's samples double beyond this.
_SAMPLES_BEFORE_GROWTH = 20_000
#: A turn builds on what the one before has reached, so turns for hidden faults are small. They have
#: this many attempts or, in a long campaign, one for so many of its samples.
_FIRST_ATTEMPTS, _SAMPLES_PER_ATTEMPT = 16, 2000
#: A seed without a finding is this many times as likely to be a random start.
_UNBROKEN_WEIGHT = 10
#: A goal that has shown a fault is given this many attempts for each seed without a finding.
_ATTEMPTS_PER_UNBROKEN = 2
#: An attempt at a goal that may hide a fault has this many times the steps, to open its path too.
_PATH_FACTOR = 2
#: Each linear program that reaches its goal allows this many more in the next turn.
_PROGRAMS_PER_SUCCESS = 3


class Concolic(fuzzcore.Mutator):
    """Solve for an input that reaches an uncovered goal, from the known input nearest to it.

    The goals are the neurons that no seed switches on, and then those of --coverage.

    steps: the most gradient steps for one attempt, or twice that for a neuron that no seed
      switches on. Each step is a query.
    patience: the attempts without progress after which a goal is given up for now.
    """

    any_task = chooses_distance = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        steps: Annotated[int, Field(ge=2)] = 8,
        patience: Annotated[int, Field(ge=1)] = 10,
    ) -> None:
        setup.require_gradients()
        self._setup, self._steps, self._first_patience = setup, steps, patience
        self.queries = steps + 1
        self._tables: list[GoalTable] = []
        self._samples = self._unbroken = 0
        #: `[seeds]`: how often a known fault was tried on each. Others are then preferred.
        self._visits = torch.zeros(len(setup.seeds), device=setup.device)
        #: The most linear programs in the next turn.
        self._programs = int(linear_program.is_small_relu_network(setup))
        #: What `pick_parents` has planned, and which of those parents have no finding.
        self._plans: list[planning.Plan] = []
        self._is_unbroken = torch.empty(0)

    def take_coverage_goals(self, goals: Sequence[fuzzcore.CoverageGoals]) -> None:
        self._tables = [GoalTable(self._setup, each) for each in goals]
        self._visits.zero_()
        self._update_status()

    def observe_trial(self, trial: fuzzcore.Trial) -> None:
        for table in self._tables:
            table.observe(trial)
        self._samples += len(trial)
        self._update_status()

    def pick_parents(
        self, queue: fuzzcore.Queue, count: int, rng: torch.Generator
    ) -> Tensor | None:
        self._plans, entries = self._best_plans(count, rng), []
        # Each seed's place in the queue. Another worker's seed has -1, as does the unknown seed -1.
        places = torch.full((len(self._setup.seeds) + 1,), -1, device=rng.device)
        places[queue.seed_ids[: queue.seeds]] = torch.arange(queue.seeds, device=rng.device)
        weights = torch.where(queue.broken, 1.0, _UNBROKEN_WEIGHT)
        visits = self._visits[queue.seed_ids[: queue.seeds]]
        of_seeds = weights[: queue.seeds] / (1 + visits - visits.min()) ** 2
        for plan in self._plans:
            # Other entries have used up their radius, but a pair gains from varied parents.
            chances = weights if plan.table.goals.pairwise else of_seeds
            random = torch.multinomial(chances, len(plan), replacement=True, generator=rng)
            nearest = places[plan.table.seed_ids[plan.sources]]
            entries.append(nearest.where((plan.starts == Start.SOURCE) & (nearest >= 0), random))
        if not entries:
            return None
        self._is_unbroken = ~queue.broken[torch.cat(entries)]
        self._unbroken = int((~queue.broken[: queue.seeds]).sum())
        return torch.cat(entries)

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor | fuzzcore.Mutants:
        plans, self._plans = self._plans, []
        if not plans:  # All is covered, and the campaign has no other mutator.
            return self._setup.mutator("sphere").mutate(parents, step)
        all_rows = torch.arange(len(parents), device=step.rng.device).split(list(map(len, plans)))
        #: Each batch of attempts, with its rows among the parents.
        done: list[tuple[Attempts, Tensor]] = []
        for plan, rows in zip(plans, all_rows, strict=True):
            steps = self._steps * (_PATH_FACTOR if plan.table.goals.hides_faults else 1)
            done.append((self._attempts(plan, parents, rows, step), rows))
            is_first = (plan.sources == plan.goals) & (plan.starts == Start.SOURCE)
            is_first &= plan.table.goals.hides_faults
            descend(done[-1][0], int(min(steps, step.queries_left / len(parents) - 1)), is_first)
        planned = [attempts for attempts, _ in done]
        done += self._seek_failures(done, step)
        self._programs = self._solve_programs(planned, _spare(step, done), step.rng)
        gain = sum(plan.record(attempts) for plan, attempts in zip(plans, planned, strict=True))
        for plan, rows in zip(plans, all_rows, strict=True):
            is_counted = plan.table.has_fault[plan.goals]
            self._visits.index_add_(0, parents.seed_ids[rows], is_counted.float())
        self._update_status()
        rows = torch.cat([rows for _, rows in done])
        inputs, has_goal, is_hopeless, queries = (
            torch.cat([getattr(attempts, name) for attempts, _ in done])
            for name in ("inputs", "has_goal", "is_hopeless", "queries")
        )
        queries = queries.new_zeros(len(parents)).index_add_(0, rows, queries)
        is_kept = has_goal & ~is_hopeless
        return fuzzcore.Mutants(inputs[is_kept], rows[is_kept], queries=queries, gain=gain)

    def state_dict(self) -> dict[str, Any]:
        state = {"sizes": self._sizes(), "samples": self._samples, "programs": self._programs}
        state |= {"unbroken": self._unbroken, "visits": self._visits}
        for number, table in enumerate(self._tables):
            state |= {f"{number}/{name}": value for name, value in table.state_dict().items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["sizes"] != self._sizes():  # The state is that of an earlier model.
            return
        self._samples, self._programs = state["samples"], state["programs"]
        self._unbroken, self._visits = state["unbroken"], state["visits"]
        for number, table in enumerate(self._tables):
            table.load_state_dict({name: state[f"{number}/{name}"] for name in table.state_dict()})
        self._update_status()

    @property
    def _patience(self) -> planning.Patience:
        doublings = math.log2(max(1, self._samples / _SAMPLES_BEFORE_GROWTH))
        usual = self._first_patience * (1 + int(doublings))
        return planning.Patience(usual, _ATTEMPTS_PER_UNBROKEN * self._unbroken)

    def _sizes(self) -> list[int]:
        return [len(table.remaining) for table in self._tables]

    def _update_status(self) -> None:
        tables, patience = self._tables, self._patience
        self.is_idle = not any(planning.live_goals(table, patience).any() for table in tables)
        self.delays_gate = any(planning.delays_gate(table, patience) for table in tables)

    def _best_plans(self, count: int, rng: torch.Generator) -> list[planning.Plan]:
        """Return up to `count` attempts: those of least rank, and first those for hidden faults."""
        # A campaign that has nothing else to do goes back to the goals that were given up.
        patience = planning.Patience(math.inf, 0) if self.is_idle else self._patience
        criteria = [table for table in self._tables if not table.goals.hides_faults]
        # While a criterion has goals, hidden faults get only the attempts that a gate needs.
        is_busy = any(planning.live_goals(table, self._patience).any() for table in criteria)
        plans = []
        for table in self._tables:
            own = patience.for_gate() if is_busy and table.goals.hides_faults else patience
            plans += planning.plan_turn(table, own, rng)
        if not plans:
            return []
        if not criteria:
            count = min(count, max(_FIRST_ATTEMPTS, self._samples // _SAMPLES_PER_ATTEMPT))
        ranks = torch.cat([plan.ranks - 0.5 * plan.table.goals.hides_faults for plan in plans])
        ranks += 0.5 * torch.rand(len(ranks), generator=rng, device=rng.device)
        is_chosen = (ranks.argsort().argsort() < count).split(list(map(len, plans)))
        return [plan.take(rows) for plan, rows in zip(plans, is_chosen, strict=True) if rows.any()]

    def _attempts(
        self, plan: planning.Plan, parents: fuzzcore.Parents, rows: Tensor, step: fuzzcore.Step
    ) -> Attempts:
        table, inputs, seed_ids = plan.table, parents.inputs[rows], parents.seed_ids[rows]
        has_source = plan.sources >= 0
        known = inputs.index_put((has_source,), table.nearest(plan.sources[has_source]))
        # On the source's own seed, moving its change gives the source.
        is_moved = plan.starts != Start.PARENT
        change = known - self._setup.seeds.inputs(table.seed_ids[plan.sources].clamp(min=0))
        moved, _ = self._setup.ball.confine(inputs + change, parents.seeds[rows])
        starts, known = (each.index_put((is_moved,), moved[is_moved]) for each in (inputs, known))
        goals = plan.goals if plan.choices is None else plan.choices
        misses = None if plan.choices is None else table.misses[goals]
        return Attempts(self._setup, step, table.goals, goals, seed_ids, starts, known, misses)

    def _seek_failures(
        self, done: Sequence[tuple[Attempts, Tensor]], step: fuzzcore.Step
    ) -> list[tuple[Attempts, Tensor]]:
        """Go on to a failure, where a goal that may hide a fault is reached on an unbroken seed."""
        more: list[tuple[Attempts, Tensor]] = []
        for attempts, rows in done:
            if attempts.goal_set.hides_faults and self._setup.task_plugin.goal_count:
                # Each mutant also needs a query as a sample, and may need two more.
                most = min(len(rows), _spare(step, [*done, *more]) / (self._steps + 3))
                places = ((attempts.best < 0) & self._is_unbroken[rows]).nonzero()[: int(most), 0]
                if len(places) and not attempts.has_raised:
                    goals = FailureGoals(self._setup, attempts.goal_set)
                    more.append((attempts.continued(places, goals), rows[places]))
                    descend(more[-1][0], self._steps, may_skip=True)
        return more

    def _solve_programs(
        self, batches: Sequence[Attempts], spare: float, rng: torch.Generator
    ) -> int:
        """Try a linear program on some attempts that fell short. Return the number for next time.

        A program is slow, so that number follows how many of them reach their goals.
        """
        missed = [
            (attempts, row)
            for attempts in batches
            if self._programs and not attempts.has_raised
            for row in (attempts.has_goal & (attempts.best == 0)).nonzero()
            if not (attempts.is_flat[row] or attempts.is_hopeless[row])
        ]
        order, reached = torch.randperm(len(missed), generator=rng, device=rng.device), 0
        for place in order[: int(min(self._programs, spare / linear_program.QUERIES))].tolist():
            attempts, row = missed[place]
            if not linear_program.solve(self._setup, attempts, row):
                return 0
            reached += int(attempts.best[row] < 0)
        return 1 + _PROGRAMS_PER_SUCCESS * reached if missed else self._programs


def _spare(step: fuzzcore.Step, done: Sequence[tuple[Attempts, Tensor]]) -> float:
    """Return the queries that a turn may still make, allowing for its mutants."""
    spent = sum(int(attempts.queries.sum()) + 3 * len(rows) for attempts, rows in done)
    return max(0, step.queries_left - spent)
