"""The base classes of mutators, oracles, trackers and schedulers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuzzcore.contracts.batches import Cells, Samples, Trial, Verdict
from fuzzcore.contracts.coverage_goals import CoverageGoals, LayerBounds
from fuzzcore.contracts.mutation import Mutants, Parents, Queue, Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.header import Region
from fuzzcore.errors import InputError
from fuzzcore.target.layers import Reading


class Component:
    """A part of a campaign. Its factory, usually the class, is called as `(setup, **options)`."""

    #: Whether the component may read labels and scores under every task. If False, reading them
    #: raises an error, except in classification and regression.
    any_task = False
    #: Whether it has anything to offer this model. If not, a preset leaves it out.
    is_worthwhile = True

    def __init__(self, setup: Setup | None = None) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """Return what must survive a resume.

        That may be tensors, NumPy arrays, numbers, text and None, nested in lists, tuples and
        dicts. Tensors come back on the campaign's device.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""


class Mutator(Component, ABC):
    """Makes new inputs from those in the queue."""

    #: Whether every mutant is a fresh draw from one fixed distribution around its seed.
    #: Only such samples estimate a failure rate.
    unguided = False
    #: The most queries that the mutator itself makes for one mutant, unless it checks
    #: `Step.queries_left` for more.
    queries = 0
    #: Whether it chooses each mutant's distance itself. Its mutants are then held only to the
    #: campaign's radius, and not to `Parents.radii`.
    chooses_distance = False
    #: Whether it visits every seed once before any seed twice, whatever the scheduler would pick.
    in_rounds = False
    #: The smallest batch that this mutator needs, even if it is expensive. The end of a budget may
    #: still give it fewer parents.
    least_rows = 1
    #: Whether it calls `Step.surrogates`.
    uses_surrogates = False
    #: Whether it needs `setup.generator` to make mutants. It must be possible to make it without
    #: one, since commands that only judge stored findings load none.
    uses_generator = False
    #: Whether a mutant's right answer may differ from its seed's in a way that `expect` cannot
    #: tell. The claim then says that a person should check the labels of its findings.
    needs_review = False
    #: The number of notes that it returns for each mutant, in `Mutants.notes`.
    note_size = 0
    #: In the `transform` region: what it may do, in words for the claim, as in "rotate -5° to 5°".
    limits = ""
    #: Whether it has nothing to do for now. It then gets a turn only if no other mutator can.
    is_idle = False
    #: Whether a gate must wait for it, because it has not yet tried all that may hide a fault. It
    #: then gets a larger share of the work, whatever it yields.
    delays_gate = False

    @property
    def region(self) -> Region:
        """Where its mutants lie: in the "ball" or, if it implements `admits`, in "transform"."""
        return "ball" if type(self).admits is Mutator.admits else "transform"

    @property
    def additive(self) -> bool:
        """Whether its changes are noise, which `harden` can teach a denoiser to remove.

        Noise stays within the mutator's limits when it is clipped to the bounds, or left out of a
        frozen feature. So the engine does not reject such mutants.
        """
        return self.region == "ball"

    @property
    def from_seeds(self) -> bool:
        """Whether its parents are always seeds, and never other entries of the queue.

        Outside the ball, only `admits` can keep a mutant of a mutant within `limits`.
        """
        is_unchecked = self.region != "ball" and type(self).admits is Mutator.admits
        return self.unguided or self.in_rounds or is_unchecked

    @property
    def cost(self) -> float:
        """The work for one sample, in queries. An expensive mutator gets small batches."""
        return 1 + self.queries

    @abstractmethod
    def mutate(self, parents: Parents, step: Step) -> Tensor | Mutants:
        """Make mutants. The engine then brings them in bounds, onto the grid and into the ball.

        Args:
            parents: The queue entries to start from.
            step: The random generator, and access to the model.

        Returns:
            `[rows, *shape]`, one mutant for each parent; or `Mutants`, to add notes or to return
            more or fewer mutants.
        """

    def prepare(self, seed_ids: Tensor, step: Step) -> Tensor | None:
        """Study the seeds when a campaign starts, and again for a new model or other seeds.

        An ordinary resume does not call this, so keep the result in `state_dict`.

        Args:
            seed_ids: `[rows]` int64: the seeds in use.
            step: Access to the model, and a random generator that does not depend on --rng.

        Returns:
            `[rows]` bool: the seeds that it can search, or None for all. It must make no mutants of
            the others. The claim says how many those are, and a gate counts them as unresolved.

        Raises:
            InputError: It can search none of them.
        """
        return None

    def pick_parents(self, queue: Queue, count: int, rng: torch.Generator) -> Tensor | None:
        """Pick this mutator's parents, if it knows more about them than the scheduler does.

        Args:
            queue: The entries that it may start from.
            count: The most to pick.
            rng: The source of all randomness.

        Returns:
            From 1 to `count` int64 positions in the queue, or None to leave it to the scheduler.
        """
        return None

    def take_coverage_goals(self, goals: Sequence[CoverageGoals]) -> None:
        """Receive the campaign's coverage goals, before any state is loaded, and start afresh.

        It is called again for a new model, and if the model's code has changed.

        Args:
            goals: Those about neurons that no seed switches on, and then each tracker's.
        """

    def observe_trial(self, trial: Trial) -> None:
        """Take note of known inputs: the seeds, and every mutator's samples in the ball.

        Args:
            trial: A batch that the trackers have seen, with the readings of all coverage goals.
        """

    def merge_state(self, state: dict[str, Any]) -> None:
        """Add what another worker's copy has learnt, given its `state_dict`.

        Without this method, the corpus keeps only the first worker's state.
        """

    def admits(self, samples: Samples) -> Tensor | None:
        """Say which mutants are within the mutator's own limits. The engine drops the others.

        By default, a mutator with this method is in the `transform` region, which has no radius.

        Args:
            samples: Its mutants, after they were brought in bounds and onto the grid.

        Returns:
            `[rows]` bool: those that keep the limits. None means all.
        """
        return None

    def expect(self, answers: Tensor, notes: Tensor) -> Tensor:
        """Return the right answers for mutants. By default they are those of the seeds.

        Args:
            answers: `[rows, ...]`: the right answers for the seeds.
            notes: `[rows, note_size]`: the mutants' notes.

        Returns:
            A tensor like `answers`.
        """
        return answers

    def matrices(self, notes: Tensor) -> Tensor | None:
        """Say how the mutator moves the picture, so that a task can move labels such as boxes.

        Args:
            notes: `[rows, note_size]`: the mutants' notes.

        Returns:
            `[rows, 2, 3]` affine matrices, which take a point (x, y, 1) of the seed to its place in
            the mutant. The image spans 0 to its width and 0 to its height. None if nothing moves.
            A mutator that moves the picture several times returns `[rows, steps, 2, 3]`.
        """
        return None

    def displacement(self, notes: Tensor) -> Tensor | None:
        """Say how far a distortion moves the picture, beyond what `matrices` says.

        Args:
            notes: `[rows, note_size]`: the mutants' notes.

        Returns:
            `[rows]`: the most pixels that a point moves along each axis, or None if it moves none.
        """
        return None

    def covers(self, notes: Tensor) -> Tensor | None:
        """Say which parts of the picture the mutator hides, so that a task can excuse them.

        Args:
            notes: `[rows, note_size]`: the mutants' notes.

        Returns:
            `[rows, count, 5]`: x1, y1, x2, y2 in the mutant, and the class of the object that is
            now there, or -1. A box without area is padding. None if nothing is hidden.
        """
        return None

    def aims(self, notes: Tensor) -> Tensor | None:
        """Say which class each mutant is meant to get, so that a targeted attack is scored.

        Args:
            notes: `[rows, note_size]`: the mutants' notes.

        Returns:
            `[rows]` int64, or None if the mutator has no target.
        """
        return None

    def describe(self, notes: Sequence[float]) -> str:
        """Return a description of one mutant, from the notes that `mutate` returned for it.

        The default is "", for which the mutator's name is shown. This is called only for the few
        mutants that are stored or shown, so it may be slow.
        """
        return ""

    def simplify(self, seeds: Tensor, notes: Tensor) -> Mutants | None:
        """Offer `minimize` milder variants of some mutants in the `transform` region.

        Args:
            seeds: `[rows, *shape]`: the mutants' seeds.
            notes: `[rows, note_size]`: the mutants' notes.

        Returns:
            A few variants of each, within the mutator's limits; or None if it has none.
        """
        return None

    def learn(self, gains: Tensor) -> None:
        """Adapt to the coverage that the mutants of the last `mutate` have gained.

        Args:
            gains: `[mutants]`: what the trackers gained from each mutant that it returned.
        """


class Oracle(Component, ABC):
    """Decides which answers of the model are failures."""

    #: What holds for a sample that passes, as the end of "every input near a seed ...".
    claim = ""
    #: The oracles whose work this one includes. A campaign that names both is refused.
    replaces: tuple[str, ...] = ()
    #: The values that it needs from the model's layers, as names of attributes of `Trial`.
    reads: tuple[Reading, ...] = ()
    #: Whether it judges by `Trial.against`.
    compares = False
    #: Whether it first judges the seeds, at one query each. The seeds that it fails are skipped.
    checks_seeds = False
    #: Whether its verdict in the ball depends on the other seeds that lie within the radius of a
    #: sample. Findings near a seed that is added or dropped are then judged again.
    compares_seeds = False
    #: Whether its outcomes are those of the task's `judge`, so that the task can explain them.
    has_task_outcomes = False

    def screen(self, samples: Samples) -> Tensor | None:
        """Choose the samples that are worth running. The others are dropped, for every oracle.

        Returns:
            `[rows]` bool. None means all.
        """
        return None

    @abstractmethod
    def judge(self, trial: Trial) -> Verdict:
        """Say which rows fail. A row that is about to be stored may be judged a second time."""

    def conditions(self, samples: Samples) -> Tensor | None:
        """State the oracle as linear conditions on the scores, so that `verify` can prove it.

        Args:
            samples: The seeds whose balls are to be verified.

        Returns:
            `[rows, conditions, outputs + 1]`: weights on the scores, and then a constant. An input
            near the seed must pass if all of its weighted sums are above 0. None if the oracle is
            not linear.
        """
        return None

    def describe(self, outcome: int) -> str:
        """Say in words what is wrong with a sample that has this outcome."""
        return ""


class Coverage(NamedTuple):
    """How much a tracker has covered."""

    #: The number of things that are covered, or the size of a measure that grows.
    covered: float
    #: The most that could be covered, or None for a criterion without an end.
    total: int | None


class Tracker(Component, ABC):
    """Measures coverage, and so decides which samples are worth mutating further."""

    #: The values that it needs from the model's layers, as names of attributes of `Trial`.
    reads: tuple[Reading, ...] = ()
    #: Whether it needs `Trial.parent`, which costs up to one more query for each sample.
    pairwise = False
    #: Whether it keeps a separate state for each seed, which matches that seed's cells in the
    #: queue. Workers then do not share their states.
    per_seed = False
    #: Whether it can take the seeds after some samples, if it `reads` layers. That saves running
    #: them again at the start, while a `per_seed` tracker guides the search. Beside such a tracker
    #: and other mutators, its `coverage_goals` are not solved for.
    can_wait = False

    def profile(self, trial: Trial) -> None:
        """Learn the usual values of the model from one batch of --profile, or else of the seeds.

        A tracker that implements this gets every batch of that data before its first `update`.
        """

    @abstractmethod
    def update(self, trial: Trial) -> Tensor | Cells:
        """Add a batch to the coverage.

        Returns:
            `[rows]`: each row's gain over all earlier rows. Rows with a gain are queued.
            Or `Cells`, to choose the rows that are queued and the entries that they replace.
        """

    @abstractmethod
    def coverage(self) -> Coverage:
        """Return the coverage so far. It is called after every batch."""

    def by_layer(self) -> dict[str, Coverage]:
        """Return each layer's coverage by its name, or {} if coverage is not measured by layer."""
        return {}

    def uncovered(self) -> Tensor | None:
        """Name the neurons that a higher value would help to cover.

        Returns:
            `[neurons]` bool over `setup.layers`, or None.
        """
        return None

    def uncovered_neurons(self) -> Tensor | None:
        """Name the neurons that `fuzzcore coverage` lists. By default, those of `uncovered`.

        Returns:
            `[neurons]` bool over `setup.layers`: those with anything left to cover. Or None.
        """
        return self.uncovered()

    def rules_out(self, bounds: LayerBounds, neurons: slice) -> Tensor | None:
        """Say where bounds on a layer prove that nothing more of a neuron can be covered.

        This must follow `update` exactly, since a mistake is a false proof. Let each result come
        from a comparison that is false for NaN.

        Args:
            bounds: What the layer can be in each of some balls, as float64 on the CPU.
            neurons: The layer's columns in a reading.

        Returns:
            `[balls, neurons]` bool, or None if bounds say nothing.
        """
        return None

    def coverage_goals(self) -> CoverageGoals | None:
        """Return what is left to cover, for the mutator `concolic` to solve for, or None.

        The result is kept, so it must follow the tracker's state from then on.
        """
        return None

    def evicted(self, cells: Tensor) -> None:
        """Take note that the full queue has dropped the entries of these `[count]` int64 cells."""

    def merge(self, state: dict[str, Any]) -> None:
        """Add what another tracker with the same settings has covered, given its `state_dict`.

        Without this method, workers do not share the coverage, and after `fuzzcore merge` it is
        rebuilt by running the queue again.
        """
        raise InputError(
            f"the state of {type(self).__name__} cannot be merged.",
            "Rebuild it by showing one tracker all of the inputs.",
        )


class Scheduler(Component, ABC):
    """Picks the queue entries that are mutated next."""

    #: Whether all seeds are picked equally often, whatever was found.
    unguided = False
    #: Whether the engine may bypass the scheduler in some turns, to mutate the seeds that a gate
    #: would not yet count as tested.
    completes_attempts = False

    @abstractmethod
    def select(self, queue: Queue, count: int, rng: torch.Generator) -> Tensor:
        """Pick the parents for one batch.

        Args:
            queue: The entries that the next mutator may start from.
            count: The size of a full batch.
            rng: The source of all randomness.

        Returns:
            `[count]` int64 positions in the queue, which may repeat. Fewer, but at least one, give
            a smaller batch.
        """

    def worth(self, queue: Queue) -> Tensor:
        """Rate the entries, so that a full queue can drop the lowest.

        Returns:
            `[entries]`. By default, an entry is worth less the more `misses` it has.
        """
        return -queue.misses
