"""What a plugin implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fuzzcore.contracts.batches import Cells, Samples, Trial, Verdict
from fuzzcore.contracts.mutation import Mutants, Parents, Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.header import Region
from fuzzcore.errors import InputError
from fuzzcore.target.layers import Reading

if TYPE_CHECKING:
    from fuzzcore.contracts.mutation import Queue


class Component:
    """Made by a factory `(setup, **options)`, which is usually the class itself."""

    def __init__(self, setup: Setup | None = None) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """What must survive a resume: tensors, and values that JSON can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""


class Mutator(Component, ABC):
    """Makes new inputs from those in the queue."""

    #: Whether every mutant is a fresh draw from one fixed distribution around its seed.
    #: Only such samples estimate a failure rate.
    unguided = False
    #: The most queries that it makes itself for one mutant.
    queries = 0
    #: Whether it goes through the seeds in rounds, whatever the scheduler would pick.
    in_rounds = False
    #: How many parents it wants at once, however dear it is. A limit may still give it fewer.
    least_rows = 1
    #: Whether it calls `Step.surrogates`.
    uses_surrogates = False
    #: How many numbers it notes for each mutant.
    note_size = 0
    #: In the `transform` region, what it may do, for the claim: "rotate -5° to 5°".
    limits = ""

    @property
    def region(self) -> Region:
        """A mutator with its own `admits` answers to that, and not to the ball."""
        return "ball" if type(self).admits is Mutator.admits else "transform"

    @property
    def additive(self) -> bool:
        """Whether its changes are noise, which `harden` can teach a denoiser to remove.

        Noise keeps its limits when it is clipped to the bounds, or left out of a frozen feature.
        """
        return self.region == "ball"

    @property
    def from_seeds(self) -> bool:
        """Whether its parents are always seeds, and never other entries of the queue.

        Outside the ball only `admits` can keep a mutant of a mutant within `limits`.
        """
        is_unchecked = self.region != "ball" and type(self).admits is Mutator.admits
        return self.unguided or self.in_rounds or is_unchecked

    @property
    def cost(self) -> float:
        """The work for one sample, in queries. A dear mutator gets small batches."""
        return 1 + self.queries

    @abstractmethod
    def mutate(self, parents: Parents, step: Step) -> Tensor | Mutants:
        """One mutant per parent. The engine brings them in bounds, on the grid and in the ball."""

    def admits(self, samples: Samples) -> Tensor | None:
        """`[rows]` bool: which of its mutants, now on the grid, keep its limits. None means all."""
        return None

    def expect(self, answers: Tensor, notes: Tensor) -> Tensor:
        """The right answers for mutants with these notes, given those for their seeds."""
        return answers

    def aims(self, notes: Tensor) -> Tensor | None:
        """`[rows]`: the class that each mutant with these notes is meant to get, if it has one."""
        return None

    def describe(self, notes: Sequence[float]) -> str:
        """What was done to a seed, in words. It is asked only for what is stored."""
        return ""

    def simplify(self, seeds: Tensor, notes: Tensor) -> Mutants | None:
        """For `minimize`, in the `transform` region: milder variants of the mutants that have
        these seeds and notes, a few for each, within its limits.
        """
        return None

    def learn(self, gains: Tensor) -> None:
        """`[mutants]`: what the trackers made of those that `mutate` has just returned."""


class Oracle(Component, ABC):
    """Decides which answers of the model are failures."""

    #: What holds for a sample that passes, as the end of "every input near a seed ...".
    claim = ""
    #: Oracles whose work this one includes. Naming both is refused.
    replaces: tuple[str, ...] = ()
    #: The attributes of `Trial` with the layers' readings that it needs.
    reads: tuple[Reading, ...] = ()
    #: Whether it judges by `Trial.against`.
    compares = False
    #: Whether it first judges the seeds, at one query each. Those that it fails are skipped.
    checks_seeds = False

    def screen(self, samples: Samples) -> Tensor | None:
        """`[rows]` bool: which samples are worth running. None means all."""
        return None

    @abstractmethod
    def judge(self, trial: Trial) -> Verdict:
        """Which rows fail. Rows that are about to be stored may be judged a second time."""

    def conditions(self, samples: Samples) -> Tensor | None:
        """For `verify`: `[rows, conditions, outputs + 1]` weights on the scores, and a constant.

        An input near each of these seeds must pass if all of its weighted sums are above 0.
        """
        return None

    def describe(self, outcome: int) -> str:
        """What is wrong with a sample that has this outcome, in words."""
        return ""


class Coverage(NamedTuple):
    """How much is covered, and of how much. A criterion without an end has no total."""

    covered: float
    total: int | None


class Tracker(Component, ABC):
    """Measures coverage, and so decides which samples are worth mutating further."""

    #: The attributes of `Trial` with the layers' readings that it needs.
    reads: tuple[Reading, ...] = ()
    #: Whether it needs `Trial.parent`, which costs up to one more query for each sample.
    pairwise = False
    #: Whether it keeps each seed's state apart, in step with that seed's cells in the queue.
    #: Workers then do not hear of each other's.
    per_seed = False

    def profile(self, trial: Trial) -> None:
        """If implemented, it is shown all of the profile data before the first `update`."""

    @abstractmethod
    def update(self, trial: Trial) -> Tensor | Cells:
        """`[rows]`: what each adds to the rows before it. Those that add anything are queued."""

    @abstractmethod
    def coverage(self) -> Coverage:
        """So far. It is asked after every batch."""

    def by_layer(self) -> dict[str, Coverage]:
        """The same for each layer, if that has a meaning."""
        return {}

    def uncovered(self) -> Tensor | None:
        """`[neurons]` bool over `setup.layers`: those that a higher value would help to cover."""
        return None

    def evicted(self, cells: Tensor) -> None:
        """The queue has dropped the entries of these cells."""

    def merge(self, state: dict[str, Any]) -> None:
        """Add what another tracker of the same settings covered, given its `state_dict`.

        Without it, workers do not share this coverage, and after a merge it is rebuilt by replay.
        """
        raise InputError(
            f"the state of {type(self).__name__} cannot be merged.",
            "Rebuild it by showing one tracker all of the inputs.",
        )


class Scheduler(Component, ABC):
    """Picks the queue entries that are mutated next."""

    #: Whether all seeds are picked equally often, whatever was found.
    unguided = False
    #: Whether the engine may take some turns for seeds that have had no real attempt yet.
    completes_attempts = False

    @abstractmethod
    def select(self, queue: "Queue", count: int, rng: torch.Generator) -> Tensor:
        """`[count]` int64 positions in the queue. They may repeat."""

    def worth(self, queue: "Queue") -> Tensor:
        """`[entries]`. A full queue drops the least: by default, those that have long missed."""
        return -queue.misses
