"""Finding the *trigger* of a failure: an inactive neuron that the failure depends on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.engine.evaluator import Evaluated, Evaluator
from fuzzcore.engine.inactive_neurons import InactiveNeurons
from fuzzcore.errors import ModelRaised
from fuzzcore.target.queries import OutOfQueries

#: A trigger must account for this share of the change in the scores. A failure on the very edge of
#: a class depends on every neuron, and would otherwise be blamed on any of them.
_LEAST_EFFECT = 0.25
#: A failure that depends on more neurons than this together is an ordinary one.
_MOST_TOGETHER = 32


@dataclass(frozen=True)
class DependenceTest:
    """Tests whether failures depend on some neurons, by holding those at their usual values.

    A neuron's usual value is 0 in a ReLU, and otherwise its mean for the failure's own seed.
    """

    evaluator: Evaluator
    #: Failing samples, each with its `[rows]` oracle and outcome, and its `[rows, outputs]` scores.
    samples: Samples
    oracles: NDArray[np.intp]
    outcomes: NDArray[np.int64]
    scores: NDArray[np.float32]

    def __call__(self, rows: Tensor, neurons: Tensor) -> Tensor:
        """Return whether the failure of each of `rows` depends on its row of a neuron mask."""
        is_gone, effects = self.hold(rows, neurons)
        return is_gone & (effects >= _LEAST_EFFECT)

    def hold(self, rows: Tensor, neurons: Tensor) -> tuple[Tensor, Tensor]:
        """Return whether each failure is gone, and the share of the scores' change that is."""
        samples, places = self.samples.take(rows), rows.cpu().numpy()
        held = self._usual_values(samples, neurons).masked_fill_(~neurons, torch.nan)
        try:
            results = self.evaluator.judge(samples, held=held).results
        except ModelRaised:
            if len(rows) == 1:
                return rows < 0, held.new_zeros(1)
            is_gone, effects = zip(*map(self.hold, rows.split(1), neurons.split(1)), strict=True)
            return torch.cat(is_gone), torch.cat(effects)
        is_same = np.zeros(len(rows), np.bool_)
        # The last oracle stands for a model that raises, which it now has not.
        (judged,) = (self.oracles[places] < len(results.failed)).nonzero()
        at, outcomes = (self.oracles[places[judged]], judged), self.outcomes[places[judged]]
        is_same[judged] = results.failed[at] & (results.outcome[at] == outcomes)
        gone = torch.from_numpy(~is_same).to(rows.device)
        failing = held.new_tensor(self.scores[places])
        effect, change = (
            (failing - others).abs().amax(1)
            for others in (held.new_tensor(results.scores), samples.seed_scores)
        )
        shares = effect / change  # Where the scores are not finite, it is all or nothing.
        return gone, shares.where(~shares.isnan(), gone)

    def _usual_values(self, samples: Samples, neurons: Tensor) -> Tensor:
        layers = self.evaluator.setup.layers
        by_layer = neurons.any(0).split([layer.neurons for layer in layers])
        if all(
            layer.rectified or not held.any() for layer, held in zip(layers, by_layer, strict=True)
        ):
            return torch.zeros_like(neurons, dtype=torch.float32)
        return self.evaluator.target.run(samples.seeds, ["values"]).readings["values"]


def with_triggers(
    part: Evaluated,
    evaluator: Evaluator,
    inactive: InactiveNeurons,
    read_seeds: Callable[[int], None],
) -> Evaluated:
    """Return a judged batch with the `Results.triggers` of its failures.

    `read_seeds(count)` has `inactive` read the first `count` seeds, or raises `OutOfQueries`. So
    all seeds are read only once a failure seems to have a trigger.
    """
    results, seeds = part.results, len(evaluator.setup.seeds)
    oracles, rows = results.significant.nonzero()
    # If answers do not repeat, a failure may vanish for any reason.
    if not (len(rows) and inactive.mask.any()) or evaluator.target.traits.nondeterministic:
        return part
    failing = torch.from_numpy(rows).to(evaluator.setup.device)
    outcomes, scores = results.outcome[oracles, rows], results.scores[rows]
    test = DependenceTest(evaluator, part.samples.take(failing), oracles, outcomes, scores)
    triggers, severity = results.triggers.copy(), results.severity.copy()
    places, names = failing[:0], list(inactive.names)
    try:
        for count in sorted({min(seeds, evaluator.target.step_rows // 4 or 1), seeds}):
            read_seeds(count)
            suspects = inactive.suspects(part)[failing]
            places = suspects.any(1).nonzero()[:, 0]
            places = _where(test, places, suspects)
            if not len(places) or inactive.seeds_read == seeds:
                break
        for place, neuron in _bisect(test, places, suspects):
            triggers[oracles[place], rows[place]] = names[neuron]
    except OutOfQueries:
        if (
            inactive.seeds_read == seeds
        ):  # Like any failure that is not confirmed, it is not stored.
            severity[:, rows[places.cpu().numpy()]] = 0
    return part._replace(results=replace(results, triggers=triggers, severity=severity))


def _where(test: DependenceTest, places: Tensor, neurons: Tensor) -> Tensor:
    """Return the `places` whose failure depends on their rows of the mask `neurons`."""
    return places[test(places, neurons[places])] if len(places) else places


def _bisect(test: DependenceTest, places: Tensor, suspects: Tensor) -> list[tuple[int, int]]:
    """Narrow the suspects of each failure down to one. Return pairs of a place and a neuron.

    Later neurons are tried first, so a chain of triggers is named by the one nearest to the fault.
    """
    found: list[tuple[int, int]] = []
    while len(places):
        is_single = suspects[places].sum(1) == 1
        neurons = suspects[places[is_single]].byte().argmax(1)
        found += zip(places[is_single].tolist(), neurons.tolist(), strict=True)
        places = places[~is_single]
        earlier = suspects & (2 * suspects.cumsum(1) <= suspects.sum(1, keepdim=True))
        in_later = _where(test, places, suspects & ~earlier)
        in_earlier = _where(test, places[~torch.isin(places, in_later)], earlier)
        narrowed = torch.cat([in_later, in_earlier])
        for place in places[~torch.isin(places, narrowed), None]:
            found += _one_of_several(test, place, suspects[place][0])
        suspects, places = (
            earlier.index_copy(0, in_later, (suspects & ~earlier)[in_later]),
            narrowed,
        )
    return found


def _one_of_several(test: DependenceTest, place: Tensor, suspects: Tensor) -> list[tuple[int, int]]:
    """Name a failure that needs several suspects to be held, after the last with a large effect."""
    if suspects.sum() > _MOST_TOGETHER:
        return []
    columns = torch.arange(len(suspects), device=place.device)
    neurons = columns[suspects]
    _, effects = test.hold(place.expand(len(neurons)), neurons[:, None] == columns)
    return [(int(place), int(neurons[effects >= effects.max() / 2][-1]))]
