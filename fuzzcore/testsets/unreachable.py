"""Proving that no input in any ball can cover a neuron, with a fixed amount of work.

A *goal* is an uncovered neuron under one criterion. A goal is unreachable once its tracker rules it
out in every ball. Three kinds of bounds are tried, from the cheapest to the tightest: intervals
in one box around all balls, intervals in each ball, and back-substitution in each ball that is
still open. The work is estimated and not timed, so that results repeat.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fuzzcore.campaign.harness import Harness
from fuzzcore.contracts.coverage_goals import LayerBounds
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.errors import InputError, ModelError
from fuzzcore.target.layers import Layer
from fuzzcore.verification.neuron_bounds import NeuronBounds

#: The multiplications that intervals may take, and as many again for back-substitution. Each is a
#: few seconds on one core.
_MOST_WORK = 2**34


def find_unreachable(
    harness: Harness, trackers: Sequence[GuardedTracker], uncovered: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], str]:
    """Return which of the `uncovered` neurons are unreachable, and a note on what was left out.

    The masks are `[neurons]` bool, by criterion.
    """
    unreachable = {name: torch.zeros_like(mask) for name, mask in uncovered.items()}
    wanted = [each for each in trackers if each.name in uncovered and uncovered[each.name].any()]
    provers = {tracker.name: tracker for tracker in wanted if tracker.can_rule_out}
    notes = [f"Bounds say nothing about '{t.name}'." for t in wanted if t.name not in provers]
    if provers:
        try:
            bounds = NeuronBounds(harness.target, harness.setup)
            goals = torch.stack([uncovered[name] for name in provers])
            search = _Search(bounds, harness.setup.layers, [*provers.values()], goals)
            search.run(len(harness.setup.seeds))
            if search.proved.any():
                bounds.check()
        except (InputError, ModelError) as error:
            return unreachable, f"No neuron was checked for being unreachable: {error.cause}"
        unreachable |= dict(zip(provers, search.proved, strict=True))
        notes += search.notes()
    return unreachable, " ".join(notes)


class _Search:
    """Decides the goals. Each mask over goals is `[criteria, neurons]`."""

    def __init__(
        self,
        bounds: NeuronBounds,
        layers: Sequence[Layer],
        trackers: Sequence[GuardedTracker],
        goals: Tensor,
    ) -> None:
        self._bounds, self._trackers = bounds, trackers
        sizes = torch.tensor([layer.neurons for layer in layers])
        ends = sizes.cumsum(0).tolist()
        self._spans = {n: slice(end - n.neurons, end) for n, end in zip(layers, ends, strict=True)}
        # `[neurons]`: the work for one ball. It is infinite for a layer that cannot be bounded.
        self._interval_work, self._tight_work = (
            torch.tensor(
                [bounds.work(n, is_tight) if n in bounds.layers else torch.inf for n in layers]
            ).repeat_interleave(sizes)
            for is_tight in (False, True)
        )
        self._unbounded = goals & self._interval_work.isinf()
        #: The goals that may yet be proved, those that are, and those given up as too much work.
        self._live = goals & ~self._unbounded
        self.proved, self._given_up = torch.zeros_like(goals), torch.zeros_like(goals)

    def run(self, balls: int) -> None:
        """Try to prove every goal in all of the balls."""
        if layers := self._layers_of(self._live):
            self.proved = self._live & self._holds(layers, self._bounds.in_all_balls(layers))[0]
            self._live &= ~self.proved
        self._give_up(balls * self._interval_work > _MOST_WORK)
        open_balls = self._try_intervals(balls)
        self._try_substitution(open_balls)
        self.proved |= self._live

    def notes(self) -> list[str]:
        """Return a sentence for each reason why goals were left undecided."""
        notes = []
        if layers := self._layers_of(self._unbounded):
            notes.append(f"{', '.join(layer.name for layer in layers)} cannot be bounded.")
        if count := int(self._given_up.any(0).sum()):
            notes.append(
                f"Tighter bounds on {count:,} of the neurons would take long. "
                "Fewer inputs (--max-seeds) or a smaller --radius may prove more."
            )
        return notes

    def _try_intervals(self, balls: int) -> dict[int, Tensor]:
        """Return, for each ball in which intervals leave a live goal open, a mask of such goals.

        A goal is given up as soon as it is open in more balls than substitution could try. For
        most goals that is soon, and then the later layers or balls need no bounds at all.
        """
        open_balls: dict[int, Tensor] = {}
        counts = torch.zeros_like(self._live, dtype=torch.int64)
        for ids in torch.arange(balls).split(self._bounds.batch_size):
            if not (layers := self._layers_of(self._live)):
                break
            is_open = ~self._holds(layers, self._bounds.in_balls(ids, layers, is_tight=False))
            counts += is_open.sum(0)
            self._give_up(counts * self._tight_work > _MOST_WORK)
            masks = zip(ids.tolist(), is_open & self._live, strict=True)
            open_balls |= {ball: mask for ball, mask in masks if mask.any()}
        return open_balls

    def _try_substitution(self, open_balls: dict[int, Tensor]) -> None:
        """Bound the open balls tightly, so that only the goals that hold in all of them stay live.

        The first batches are small, because most goals fail in the first few balls.
        """
        waiting, batch_size, work_left = list(open_balls), 1, float(_MOST_WORK)
        counts = sum(open_balls.values(), torch.zeros_like(self._live, dtype=torch.int64))
        while waiting:
            ids, waiting = waiting[:batch_size], waiting[batch_size:]
            self._give_up(counts * self._tight_work > max(0, work_left))
            is_open = torch.stack([open_balls[ball] for ball in ids]) & self._live
            counts -= is_open.sum(0)
            is_needed = is_open.flatten(1).any(1)
            if layers := self._layers_of(is_open.any(0)):
                needed = torch.tensor(ids)[is_needed]
                holds = self._holds(layers, self._bounds.in_balls(needed, layers, is_tight=True))
                self._live &= (holds | ~is_open[is_needed]).all(0)
                work_left -= len(needed) * max(self._bounds.work(n, True) for n in layers)
            batch_size = min(2 * batch_size, self._bounds.batch_size)

    def _give_up(self, goals: Tensor) -> None:
        self._given_up |= self._live & goals
        self._live &= ~goals

    def _layers_of(self, goals: Tensor) -> list[Layer]:
        return [layer for layer, span in self._spans.items() if goals[:, span].any()]

    def _holds(self, layers: Sequence[Layer], bounds: Sequence[LayerBounds]) -> Tensor:
        """Return `[balls, criteria, neurons]`: what is ruled out. Other layers get False."""
        holds = self._live.new_zeros((len(bounds[0].lower), *self._live.shape))
        for layer, layer_bounds in zip(layers, bounds, strict=True):
            span = self._spans[layer]
            for number, tracker in enumerate(self._trackers):
                holds[:, number, span] = tracker.rules_out(layer_bounds, span)
        return holds
