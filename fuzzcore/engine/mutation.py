"""The engine's side of a mutator's call: its access to the model, and making its mutants valid."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples, make_trial, seed_samples
from fuzzcore.contracts.mutation import Parents, Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.counters import SeedFlags, add_to
from fuzzcore.corpus.schema.header import Region
from fuzzcore.target.executor import Executor, JointObjective, Objective
from fuzzcore.target.layers import Reading
from fuzzcore.target.outputs import Answer

#: A temporary tensor with this many values stays in a CPU's cache.
_CACHED_VALUES = 2**19


def constrain(
    setup: Setup, parents: Parents, mutants: Tensor, notes: Tensor, region: Region
) -> Samples:
    """Make the mutants valid, and return them as samples. `parents` has a row for each mutant.

    They are brought in bounds, onto the grid and, if `region` is "ball", into the ball. Mutants
    that then equal their seeds are dropped.
    """
    space = setup.space
    if region == "ball":
        inputs, distances = setup.ball.confine(mutants, parents.seeds, parents.radii)
    else:
        # Inputs on a grid are images, which have no frozen values.
        inputs = space.snap(mutants if space.levels else space.hold(mutants, parents.seeds))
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

    def __init__(self, setup: Setup, target: Executor) -> None:
        self._setup, self._target = setup, target
        #: For each call: `[rows]` bool, whether the row's gradient is not zero.
        self._calls: list[Tensor] = []

    def make_step(self, rng: torch.Generator, tick: Callable[[], None]) -> Step:
        return Step(
            rng=rng,
            gradient=self._gradient,
            joint_gradient=self._joint_gradient,
            model=self._logits,
            surrogates=[surrogate.logits for surrogate in self._target.surrogates],
            tick=tick,
            margin_gradient=self._margin_gradient,
        )

    def count_gradient_steps(
        self, flags: SeedFlags, mutator: int, picked: NDArray[np.int64], mutated: NDArray[np.int64]
    ) -> None:
        """Record in `flags` how many steps along a gradient each seed had in this turn.

        Args:
            flags: Where the steps, and the seeds with a zero gradient, are recorded.
            mutator: The mutator's number.
            picked: The seed of each parent.
            mutated: The seed of each mutant that was returned.
        """
        if not self._calls:
            return
        calls = [call.cpu().numpy() for call in self._calls]
        steps = sum(int(call.sum()) for call in calls)
        # Only a call for all parents tells which of them have a gradient. Others may be for fewer.
        full_calls = [call for call in calls if len(call) == len(picked)]
        has_gradient = np.any(full_calls, 0) if full_calls else np.full(len(picked), steps > 0)
        flags.zero_gradient[mutator, picked[~has_gradient]] = True
        seeds = picked[has_gradient & np.isin(picked, mutated)]
        if len(seeds):
            steps_each = min(len(calls), round(steps / has_gradient.sum()))
            add_to(flags.steps[mutator], seeds.repeat(steps_each))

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
        margins = inputs.new_empty(len(inputs))

        def objective(answers: Sequence[Answer], rows: slice) -> Tensor:
            samples = seed_samples(self._setup.seeds, seed_ids[rows], inputs[rows])
            trial = make_trial(samples, answers[0])
            values = self._setup.task_plugin.margins(trial, goals[rows, None])[:, 0]
            margins[rows] = values.detach()
            return values

        return margins, self._joint_gradient(inputs, objective, with_against=False)[1]

    def _logits(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad and torch.is_grad_enabled():
            inputs = inputs.view_as(inputs)  # The caller's own tensor must not collect hooks.
            inputs.register_hook(self._note)
        return self._target.logits(inputs)

    def _note(self, gradient: Tensor) -> None:
        values = gradient.detach().flatten(1)
        self._calls.append((values.amax(1) > 0) | (values.amin(1) < 0))
