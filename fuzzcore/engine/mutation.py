"""The engine's side of a mutator's call: its access to the model, and making its mutants valid."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples, Trial, join_trials, make_trial, seed_samples
from fuzzcore.contracts.mutation import Parents, Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.counters import SeedFlags, add_to
from fuzzcore.corpus.schema.header import Region
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.mutator_guard import CheckedMutants
from fuzzcore.errors import ModelRaised, OutOfMemory
from fuzzcore.target.executor import JointObjective, Objective
from fuzzcore.target.layers import Reading
from fuzzcore.target.outputs import Answer

#: A temporary tensor with this many values stays in a CPU's cache.
_CACHED_VALUES = 2**19


def constrain(
    setup: Setup,
    parents: Parents,
    mutants: Tensor,
    notes: Tensor,
    region: Region,
    keeps_radii: bool = True,
) -> Samples:
    """Make the mutants valid, and return them as samples. `parents` has a row for each mutant.

    They are brought in bounds, onto the grid and, if `region` is "ball", into the ball. Mutants
    that then equal their seeds are dropped. With `keeps_radii`, each has its parent's radius.
    """
    space = setup.space
    if region == "ball":
        radii = parents.radii if keeps_radii else None
        inputs, distances = setup.ball.confine(mutants, parents.seeds, radii)
    else:
        is_all_free = space.levels and not space.is_padded  # Then the seeds need not be fetched.
        inputs = space.snap(mutants if is_all_free else space.hold(mutants, parents.seeds))
        distances = _distances(setup, inputs, parents.seed_ids)
    rows = torch.arange(len(parents), device=inputs.device)
    samples = Samples(
        inputs,
        parents.seed_ids,
        distances,
        setup.seeds,
        region=region,
        mutant_rows=rows,
        notes=notes,
    )
    return samples if distances.all() else samples.take(distances > 0)


def parent_samples(setup: Setup, parents: Parents) -> Samples:
    """Return queue entries as samples, so that they can be run again."""
    distances = _distances(setup, parents.inputs, parents.seed_ids)
    return Samples(parents.inputs, parents.seed_ids, distances, setup.seeds)


def _distances(setup: Setup, inputs: Tensor, seed_ids: Tensor) -> Tensor:
    rows = max(1, _CACHED_VALUES // setup.space.size)
    blocks = zip(inputs.split(rows), seed_ids.split(rows), strict=True)
    return torch.cat([setup.ball.distances(x, setup.seeds.inputs(ids)) for x, ids in blocks])


class ModelAccess:
    """A mutator's calls of the model in one step.

    It notes which gradients are not zero, since only those count towards a gate's attempts.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._setup, self._target = evaluator, evaluator.setup, evaluator.target
        #: For each call: `[rows]` bool, whether the row's gradient is not zero.
        self._calls: list[Tensor] = []

    @property
    def took_gradients(self) -> bool:
        return bool(self._calls)

    def make_step(
        self, rng: torch.Generator, tick: Callable[[], None], queries_left: float = math.inf
    ) -> Step:
        return Step(
            rng=rng,
            gradient=self._gradient,
            joint_gradient=self._joint_gradient,
            model=self._logits,
            surrogates=[surrogate.logits for surrogate in self._target.surrogates],
            tick=tick,
            margin_gradient=self._margin_gradient,
            judged_gradient=self._judged_gradient,
            queries_left=queries_left,
            trial=self._trial,
            judge=self._judge,
        )

    def count_gradient_steps(
        self, flags: SeedFlags, mutator: int, picked: NDArray[np.int64], mutants: CheckedMutants
    ) -> None:
        """Record in `flags` how many steps along a gradient each seed had in this turn.

        Args:
            flags: Where the steps, and the seeds with a zero gradient, are recorded.
            mutator: The mutator's number.
            picked: The seed of each parent.
            mutants: What the mutator returned. A parent without a mutant got nothing from its
                gradient, so its steps do not count.
        """
        if not self._calls:
            return
        calls = [call.cpu().numpy() for call in self._calls]
        steps = sum(int(call.sum()) for call in calls)
        # Only a call for all parents tells which of them have a gradient. Others may be for fewer.
        full_calls = [call for call in calls if len(call) == len(picked)]
        has_gradient = np.any(full_calls, 0) if full_calls else np.full(len(picked), steps > 0)
        steps_each = np.full(len(picked), round(steps / max(1, has_gradient.sum())))
        if mutants.costs is not None:
            steps_each = (mutants.costs - 1).long().cpu().numpy()
        counts = has_gradient & np.isin(np.arange(len(picked)), mutants.parents.cpu().numpy())
        flags.zero_gradient[mutator, picked[~counts]] = True
        add_to(flags.steps[mutator], picked.repeat(steps_each.clip(max=len(calls)) * counts))

    def _gradient(self, inputs: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        logits, gradient = self._target.gradient(inputs, objective)
        self._note(gradient)
        return logits, gradient

    def _joint_gradient(
        self,
        inputs: Tensor,
        objective: JointObjective,
        readings: Collection[Reading] = (),
        with_against: bool = True,
    ) -> tuple[list[Answer], Tensor]:
        answers, gradient = self._target.joint_gradient(inputs, objective, readings, with_against)
        self._note(gradient)
        return answers, gradient

    def _margin_gradient(
        self, inputs: Tensor, seed_ids: Tensor, goals: Tensor
    ) -> tuple[Tensor, Tensor]:
        samples = seed_samples(self._setup.seeds, seed_ids, inputs)
        return self._follow_margins(samples, goals, is_judged=False)[1:]

    def _judged_gradient(
        self, inputs: Tensor, seed_ids: Tensor, goals: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        setup = self._setup
        self._target.budget.on_wait()  # A search for the least distance may take a minute.
        samples = Samples(inputs, seed_ids, _distances(setup, inputs, seed_ids), setup.seeds)
        answers, margins, gradients = self._follow_margins(samples, goals, is_judged=True)
        trial = self._evaluator.judge_answers(samples, answers[0], answers[1:]).trial
        assert trial is not None
        reached = setup.task_plugin.reached_goals(trial)
        is_reached = margins > 0 if reached is None else reached == goals
        return trial.failed & is_reached, margins, gradients

    def _judge(self, inputs: Tensor, seed_ids: Tensor, region: Region) -> Trial:
        distances = _distances(self._setup, inputs, seed_ids)
        samples = Samples(inputs, seed_ids, distances, self._setup.seeds, region=region)
        trial = self._evaluator.judge(samples).trial
        assert trial is not None
        return trial

    def _follow_margins(
        self, samples: Samples, goals: Tensor, is_judged: bool
    ) -> tuple[list[Answer], Tensor, Tensor]:
        """Return the models' answers, the margins for these goals, and their gradients.

        If the samples are to be judged, the answers have all that the oracles need.
        """
        margins = samples.distances.clone()

        def objective(answers: Sequence[Answer], rows: slice) -> Tensor:
            trial = make_trial(samples.take(rows), answers[0], answers[1:])
            values = self._setup.task_plugin.margins(trial, goals[rows, None])[:, 0]
            margins[rows] = values.detach()
            return values

        readings = self._evaluator.readings if is_judged else ()
        answers, gradients = self._joint_gradient(samples.inputs, objective, readings, is_judged)
        return answers, margins, gradients

    def _trial(
        self, inputs: Tensor, seed_ids: Tensor, readings: Collection[Reading]
    ) -> Trial | None:
        """Gradients through this do not count for a gate, since they need not lead to a failure."""
        self._target.budget.on_wait()
        try:
            answers = self._target.run_with_graph(inputs, readings)
        except OutOfMemory:
            raise
        except ModelRaised:
            return None
        sizes = [len(answer.scores) for answer in answers]
        parts = zip(seed_ids.split(sizes), inputs.split(sizes), answers, strict=True)
        seeds = self._setup.seeds
        return join_trials(
            [make_trial(seed_samples(seeds, ids, x), each) for ids, x, each in parts]
        )

    def _logits(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad and torch.is_grad_enabled():
            inputs = inputs.view_as(inputs)  # The caller's own tensor must not collect hooks.
            inputs.register_hook(self._note)
        return self._target.logits(inputs)

    def _note(self, gradient: Tensor) -> None:
        values = gradient.detach().flatten(1)
        self._calls.append((values.amax(1) > 0) | (values.amin(1) < 0))
