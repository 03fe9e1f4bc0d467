"""What a tracker has not covered yet, in a form that can be solved for, or ruled out."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from fuzzcore.contracts.batches import Trial
from fuzzcore.target.layers import Reading


class CoverageGoals(ABC):
    """The goals of a coverage criterion, numbered from 0. `Tracker.coverage_goals` returns them.

    One goal may stand for several things to cover, such as all sections of one neuron's range.
    """

    #: The values that it needs from the model's layers, as names of attributes of `Trial`.
    reads: tuple[Reading, ...] = ()
    #: Whether a goal is reached by a mutant together with its parent.
    pairwise = False
    #: Whether a fault may hide behind a goal. Such goals come first, and a gate waits for them.
    hides_faults = False

    @abstractmethod
    def remaining(self) -> Tensor:
        """Return `[goals]` int64: how many things each goal still has to cover, or 0 if none."""

    @abstractmethod
    def distances(self, trial: Trial, goals: Tensor) -> Tensor:
        """Measure how far inputs are from goals, by differentiable functions of the readings.

        Args:
            trial: The inputs. During a search, `trial.parent` has the known input that each search
                builds on. Otherwise it is None, and the inputs are rated as starting points.
            goals: `[rows, count]` int64: the goals for each row.

        Returns:
            `[rows, count]`, in any unit. A distance is below 0 just where the goal is reached, and
            lower is better on both sides of 0.
        """

    def conditions(self, trial: Trial, goals: Tensor) -> Tensor:
        """Say what the next step of a search should achieve. By default, that is the distance.

        A goal with several requirements lists them here, so that a solver can meet them together.
        The search ends when none is above 0, so they may ask for more than the goal needs.

        Args:
            trial: The inputs that the search has reached, with `trial.parent`.
            goals: `[rows]` int64: each row's goal.

        Returns:
            `[rows, conditions]`: differentiable values that should all fall below 0. Minus
            infinity stands for one that does not apply to the row.
        """
        return self.distances(trial, goals[:, None])


class LayerBounds(NamedTuple):
    """What one layer's neurons can be in each of some balls. NaN means that nothing is known."""

    #: `[balls, neurons]`: a lower bound on each neuron's value, which is its mean over positions.
    lower: Tensor
    #: `[balls, neurons]`: an upper bound on that value.
    upper: Tensor
    #: `[balls, 1]`: a lower bound on the least number in the whole layer.
    least: Tensor
    #: `[balls, 1]`: a lower bound on the greatest number in the whole layer.
    greatest: Tensor
