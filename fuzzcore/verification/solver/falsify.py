"""Searches for a counterexample: an input at which the property fails.

The search ranks points on the traced network, and improves the best by projected gradient descent
on the real model (PGD, Madry et al. 2018). The points are random samples, or the candidates that
branch and bound finds where its bounds are lowest. `solver` searches before it branches, and again
between rounds. A counterexample counts only if it fails both on the real model and in float64.

A margin here is that of `Property.clause_values`: lower is nearer to a failure,
and at most 0 fails.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fuzzcore.target.executor import Executor
from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.network.tracing import as_model_inputs
from fuzzcore.verification.solver.problem import Property

#: The steps of one descent, and the first and last step sizes as shares of the box's width.
_STEPS, _FIRST_STEP, _LAST_STEP = 25, 0.25, 0.004
#: One draw of samples may cost this many multiplications, which limits the number of samples.
_WORK_PER_DRAW, _MAX_SAMPLES = 2**26, 4096
#: Samples are run in batches of this size, so that all layers' values stay in the cache.
_SAMPLES_AT_ONCE = 512


class Falsifier:
    """The search for one property's counterexample. Points are `[count, inputs]`, in float64."""

    def __init__(
        self,
        target: Executor,
        shape: tuple[int, ...],
        network: Network,
        prop: Property,
        tick: Callable[[], None],
    ) -> None:
        """`shape` is that of one input of the model. `tick` is called at each step."""
        self._target, self._shape, self._network = target, shape, network
        self._property, self._tick = prop, tick
        self._rng = torch.Generator().manual_seed(0)
        affordable = _WORK_PER_DRAW // max(1, network.weight_count)
        self._sample_count = max(16, min(_MAX_SAMPLES, affordable))
        self._start_count = max(len(prop.clauses), self._sample_count // 32)
        # The search stays on the float32 values in the box. An input whose range holds no such
        # value is fixed at the range's lower end.
        lower = _round_to_float32(prop.lower, towards=torch.inf)
        upper = _round_to_float32(prop.upper, towards=-torch.inf)
        self._lower = lower.where(lower <= upper, prop.lower)
        self._upper = upper.where(lower <= upper, prop.lower)
        #: The candidates that came closest to failing without doing so. The next `explore` starts
        #: from them.
        self._near_misses = prop.lower.new_empty((0, len(prop.lower)))

    def try_candidates(self, candidates: Tensor, undecided: int) -> Tensor | None:
        """Return an `[inputs]` counterexample near one of the candidates, or None.

        The descent starts only from candidates that fail on the traced network, and from the first
        `undecided` ones, which come from regions that could be neither split nor ruled out. The
        best of the other candidates are kept for the next `explore`.
        """
        candidates = torch.cat([candidates, self._near_misses])
        clause_values = self._clause_values(candidates).amin(1)
        clause_values[:undecided] = -torch.inf
        clause_values, order = clause_values.sort()
        best = candidates[order[: self._start_count]]
        failing = int((clause_values[: self._start_count] <= 0).sum())
        starts, self._near_misses = best[:failing], best[failing:]
        if not failing:
            return None
        return self._search_from(starts, self._clause_values(starts).argmin(1), step_scale=0.1)

    def explore(self) -> Tensor | None:
        """Search from new random points, and return an `[inputs]` counterexample, or None.

        The descent starts from each clause's best samples, and from the candidates that
        `try_candidates` has kept.
        """
        shares = torch.rand((self._sample_count, len(self._lower)), generator=self._rng).double()
        shares[::2] = (3 * shares[::2] - 1).clamp(0, 1)  # Extremes often lie on a face of the box.
        samples = self._lower.lerp(self._upper, shares)
        outputs = torch.cat([self._network(part) for part in samples.split(_SAMPLES_AT_ONCE)])
        ranking = self._property.clause_values(outputs).argsort(0)
        # The clauses take turns: each gets its best sample, then each its second best, and so on.
        turns, clause_count = torch.arange(self._start_count), ranking.shape[1]
        clauses, ranks = turns % clause_count, turns // clause_count % len(samples)
        near_misses, self._near_misses = self._near_misses, self._near_misses[:0]
        starts = torch.cat([samples[ranking[ranks, clauses]], near_misses])
        clauses = torch.cat([clauses, self._clause_values(near_misses).argmin(1)])
        return self._search_from(starts, clauses, step_scale=1)

    def descend(self, points: Tensor, clauses: Tensor, step_scale: float) -> tuple[Tensor, Tensor]:
        """Move each point towards meeting its own clause, by gradient steps on the real model.

        `clauses` is `[count]`, and `step_scale` multiplies the step sizes. Return the best point of
        each descent, and its margin, which is at most 0 if the model fails there.
        """
        widths = self._upper - self._lower
        points = best = self._project(points)
        lowest, momentum = torch.full((len(points),), torch.inf).double(), torch.zeros_like(points)

        def margins_of(logits: Tensor, rows: slice = slice(None)) -> Tensor:
            return self._property.clause_values(logits).gather(1, clauses[rows, None]).squeeze(1)

        for step in range(_STEPS):
            self._tick()
            inputs = as_model_inputs(self._target, self._shape, points)
            logits, gradient = self._target.gradient(inputs, margins_of)
            clause_values = margins_of(logits)
            best, lowest = (
                points.where((clause_values < lowest)[:, None], best),
                lowest.fmin(clause_values),
            )
            gradient = gradient.flatten(1).cpu() * widths
            norms = gradient.abs().sum(1, keepdim=True).clamp(min=1e-300)
            momentum = momentum / 2 + gradient / norms
            size = step_scale * _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** ((step / _STEPS) ** 2)
            points = self._project(points - size * widths * momentum.sign())
        return best, lowest

    def _search_from(self, starts: Tensor, clauses: Tensor, step_scale: float) -> Tensor | None:
        """Descend from each start, and return the best confirmed counterexample, or None."""
        points, clause_values = self.descend(starts, clauses, step_scale)
        if not clause_values.min() <= 0:
            return None
        # Descend further, so that the counterexample fails on other hardware too.
        best = clause_values.argsort()[:4]
        points, clause_values = self.descend(points[best], clauses[best], 0.2)
        return next(filter(self._is_counterexample, points[clause_values.argsort()]), None)

    def _is_counterexample(self, point: Tensor) -> bool:
        """Return whether a point fails on the real model, in a batch of one, and in float64 too.

        The second test shows that the failure is no accident of rounding.
        """
        inputs = as_model_inputs(self._target, self._shape, point[None])
        with self._target.on_reference():
            logits = self._target.run(inputs).logits
        clause_values = (
            self._property.clause_values(logits).min(),
            self._clause_values(point[None]).min(),
        )
        margin = torch.maximum(*clause_values)
        return bool(margin < 0 if self._property.strict else margin <= 0)

    def _clause_values(self, points: Tensor) -> Tensor:
        """Return `[count, clauses]` margins on the traced network. At most 0 means a failure."""
        return self._property.clause_values(self._network(points))

    def _project(self, points: Tensor) -> Tensor:
        """Return the nearest float32 points in the box."""
        return points.float().double().clamp(self._lower, self._upper)


def _round_to_float32(values: Tensor, towards: float) -> Tensor:
    """Round to float32 values, towards plus or minus infinity. The result is still float64."""
    rounded = values.float()
    is_wrong_way = rounded < values if towards > 0 else rounded > values
    return rounded.nextafter(torch.tensor(towards)).where(is_wrong_way, rounded).double()
