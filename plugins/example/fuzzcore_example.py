"""A mutator, an oracle, a tracker and a task. They use nothing but fuzzcore's public names."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore


class Scanlines(fuzzcore.Mutator):
    """Brighten or darken whole lines of the image, as a faulty sensor does, within the ball.

    share: the share of the lines that are changed.
    """

    def __init__(self, setup: fuzzcore.Setup, *, share: float = 0.1) -> None:
        setup.require_images()
        self._share, self._ball = share, setup.ball

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor:
        images = parents.inputs
        size = (2, len(images), 1, images.shape[2], 1)
        draws, amounts = torch.rand(size, generator=step.rng, device=images.device)
        images.add_((draws < self._share) * (2 * amounts - 1))
        # This mutator names no region, so it is in the ball. That suits it, because a line that is
        # made fainter to fit the radius is still a line.
        return self._ball.confine(images, parents.seeds, parents.radii)[0]


class Confident(fuzzcore.Oracle):
    """Fail a sample that gets a wrong class with a high probability.

    above: the probability that the wrong class must exceed.
    """

    def __init__(self, setup: fuzzcore.Setup, *, above: float = 0.9) -> None:
        setup.require_classes()
        if not 0 < above < 1:
            raise ValueError("above= is a probability, between 0 and 1.")
        self._above, self._class_name = above, setup.class_name
        self.claim = f"gets no wrong class with a probability above {above:g}"

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        excess = trial.logits.softmax(1).amax(1) - self._above
        return fuzzcore.Verdict((trial.predicted != trial.labels) & (excess > 0), severity=excess)

    def describe(self, outcome: int) -> str:
        return f"is surely {self._class_name(outcome)}"


class Podium(fuzzcore.Tracker):
    """Count the pairs of a best and a second-best class that the model has given."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self._classes = setup.classes
        self._seen = torch.zeros(self._classes**2, dtype=torch.bool, device=setup.device)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        first, second = trial.scores.topk(2).indices.T
        pairs = first * self._classes + second
        is_repeat = (pairs[:, None] == pairs).tril(-1).any(1)
        is_new: Tensor = ~self._seen[pairs] & ~is_repeat
        self._seen[pairs] = True
        return is_new

    def coverage(self) -> fuzzcore.Coverage:
        return fuzzcore.Coverage(int(self._seen.sum()), self._classes * (self._classes - 1))

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self._seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = state["seen"]

    def merge(self, state: dict[str, Any]) -> None:
        self._seen |= state["seen"]


class Shortlist(fuzzcore.Task):
    """The model suggests its best few classes, and the right one must be among them.

    length: how many classes the model suggests.
    """

    def __init__(self, options: fuzzcore.TaskOptions, *, length: int = 2) -> None:
        super().__init__(options)
        self._length = length
        self.claim = f"keeps its class among the best {length}"

    def read_labels(self, labels: NDArray[Any]) -> NDArray[Any]:
        numbers = super().read_labels(self.options.classes.numbers(labels))
        if numbers.size != len(numbers) or (numbers < 0).any() or (numbers % 1).any():
            raise fuzzcore.InputError("the labels are not classes.", "Give each seed one class.")
        return numbers.astype(int).ravel()

    def predict(self, decoded: fuzzcore.Decoded) -> Tensor:
        return decoded.scores.topk(self._length).indices

    def reference(self, answer: fuzzcore.Answer, labels: Tensor | None) -> Tensor:
        """Without labels, the class that the model puts first must stay on the list."""
        return answer.predicted[:, 0] if labels is None else labels

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        severity = self._shortfall(trial) / self.setup.seeds.score_unit
        return fuzzcore.Verdict(failed=severity > 0, severity=severity)

    def describe(self, outcome: int) -> str:
        return f"its class drops out of the best {self._length}"

    @property
    def goal_count(self) -> int:
        return 1

    def margins(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        return self._shortfall(trial)[:, None].expand_as(goals)

    def _shortfall(self, trial: fuzzcore.Trial) -> Tensor:
        """Return `[rows]`: how far the right class is behind the last place on the list."""
        labels = trial.labels[:, None]
        others = trial.scores.scatter(1, labels, -torch.inf)
        return others.topk(self._length).values[:, -1] - trial.scores.gather(1, labels)[:, 0]


@fuzzcore.hookimpl
def fuzzcore_tasks() -> dict[str, Callable[..., fuzzcore.Task]]:
    return {"shortlist": Shortlist}


@fuzzcore.hookimpl
def fuzzcore_mutators() -> dict[str, Callable[..., fuzzcore.Mutator]]:
    return {"scanlines": Scanlines}


@fuzzcore.hookimpl
def fuzzcore_oracles() -> dict[str, Callable[..., fuzzcore.Oracle]]:
    return {"confident": Confident}


@fuzzcore.hookimpl
def fuzzcore_trackers() -> dict[str, Callable[..., fuzzcore.Tracker]]:
    return {"podium": Podium}
