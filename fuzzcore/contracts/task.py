"""The contract of a task, which says what a model's output means."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Trial, Verdict
from fuzzcore.contracts.model_probe import ModelProbe
from fuzzcore.corpus.schema.explanations import Explanation
from fuzzcore.corpus.schema.findings import answer_to_json
from fuzzcore.corpus.schema.header import AnswerKind
from fuzzcore.errors import InputError
from fuzzcore.inputs.classes import ClassNames
from fuzzcore.inputs.placement import Placement
from fuzzcore.inputs.scores import class_probabilities
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.outputs import Answer, Decoded, Output, Threshold

if TYPE_CHECKING:
    from fuzzcore.contracts.setup import Setup


@dataclass(frozen=True)
class TaskOptions:
    """What the user and the model's file say about the model's output. A task's factory gets it."""

    #: The names from --classes, or else the model's own.
    classes: ClassNames = field(default_factory=ClassNames)
    #: --threshold. It is refused unless the task sets `takes_threshold`.
    threshold: float | None = None
    #: Whether --task, the model or a corpus names the task. Otherwise the labels have shown it.
    is_named: bool = False
    #: --force: the user wants to fuzz the model even if it looks wrongly set up.
    force: bool = False
    #: How the labels were saved, from `SeedData.label_form`.
    label_form: Mapping[str, Any] = field(default_factory=dict)
    #: --ignore. It is refused unless the task sets `takes_ignore`.
    ignore: int | None = None
    #: For `add`: the campaign's stored `label_form`, so that new labels are read as its own were.
    earlier_form: Mapping[str, Any] = field(default_factory=dict)
    #: --threshold, if it has several values. `threshold` is then None. They are refused unless the
    #: task sets `takes_thresholds`.
    thresholds: tuple[float, ...] = ()


class FindingMargin(NamedTuple):
    """Measures how clearly inputs fail as some findings do. `minimize` follows its gradient."""

    #: `measure(trial, findings)` returns `[rows]`, where `findings` is `[rows]` int64 and says
    #: which finding each row belongs to. A higher value means a clearer failure.
    measure: Callable[[Trial, Tensor], Tensor]
    #: Whether a row has its finding's outcome if and only if the measure is above 0. If False, the
    #: measure only shows the direction in which to search.
    is_exact: bool = False


class Task(ABC):
    """What a model's output means, and when it is wrong.

    A subclass must implement `predict`, `judge` and `describe`. With `goal_count` and `margins`
    it also gets guided search. Its factory is called as `(options, **keywords)`, once for each
    model of a campaign, with the keywords of `--task NAME:key=value`.

    Labels and predictions are dense tensors with one row for each input. They may have any fixed
    shape, so pad what varies in number, such as boxes.
    """

    #: The form of its labels and predictions. "class" promises one class number, where the
    #: prediction is the class with the highest score. "values" promises `[rows, outputs]` floats,
    #: where the prediction is the scores. Reports and gates can then show more.
    answer_kind: AnswerKind = "other"
    #: The oracle that judges unless the user names another. `task` calls `judge`.
    oracle = "task"
    #: What holds for a sample that `judge` passes, as the end of "every input near a seed ...".
    claim = "gets the right answer"
    #: The name of what `score` returns, such as "accuracy".
    score_name = ""
    #: Whether a lower score is better, as for a mean squared error.
    score_is_error = False
    #: Whether a seed's goals are failures of different things, such as its objects. The search then
    #: tries them all before it brings any finding closer.
    has_separate_goals = False
    #: Whether an answer lists things that a model may miss, such as objects. Without labels, a
    #: replay then takes no finding for fixed because the model now misses it on the seed too.
    lists_things = False
    #: Whether it reads `options.threshold`.
    takes_threshold = False
    #: Whether it reads `options.thresholds`.
    takes_thresholds = False
    #: Whether `read_labels` wants a table's single column of labels as text, with any empty cells.
    takes_text = False
    #: Whether it reads `options.ignore`.
    takes_ignore = False
    #: Whether `move` excuses all that comes into view, so that a mirror image may fill the border.
    excuses_borders = False
    #: Whether components that do not set `any_task` may read this task's labels and scores. Such
    #: components were written for classes and values, so leave this False.
    suits_every_component = False
    #: Whether it compares an answer with those for all seeds, its *gallery*. `setup.seeds.scores`
    #: are then always of the model at hand, in any width, and findings are judged again when the
    #: seeds change. `labels_to_json` must give each row a name, a whole number or None.
    has_gallery = False
    #: Set it if `decode` turns a single output into two scores, so that `verify` can do the same.
    threshold: Threshold | None = None

    #: Its name in the campaign.
    name: str
    #: Its package, its name and its options, as --task would take them.
    spec: str
    #: What its factory was given.
    options: TaskOptions
    #: The names of the classes, if any are known. The corpus stores them.
    class_names: list[str] | None
    #: The campaign. It is set after the seeds are read, so only `judge` and the methods below
    #: `judge` may use it.
    setup: "Setup"

    def __init__(self, options: TaskOptions) -> None:
        self.options = options

    @property
    def has_classes(self) -> bool:
        """Whether each label and each prediction is one class number."""
        return self.answer_kind == "class"

    # Reading the seeds and the model.

    @classmethod
    def recognises(cls, labels: NDArray[Any] | None, options: TaskOptions) -> bool:
        """Return whether these labels and options call for this task, if --task is not given.

        The last registered task that returns True is chosen. The default is False, so that the user
        must name the task.

        Args:
            labels: `[seeds, ...]` as the user saved them, or None.
            options: The options that the task's factory would get.
        """
        return False

    def read_labels(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Check the user's labels, and bring them into the task's own form.

        Args:
            labels: `[seeds, ...]` as the user saved them: numbers, text or objects.

        Returns:
            `[seeds, ...]` numbers. By default, finite numbers are returned as they are.

        Raises:
            InputError: They are not labels of this task.
        """
        if labels.dtype.kind not in "buif":
            raise InputError(
                f"the labels are {labels.dtype} values, such as '{labels.flat[0]}'.",
                "Save y as one class number or name for each seed or, for other tasks, as numbers.",
            )
        rows, largest = labels.reshape(len(labels), -1), np.finfo(np.float32).max
        is_finite = (rows.min(1, initial=0) >= -largest) & (rows.max(1, initial=0) <= largest)
        if not is_finite.all():
            raise InputError(
                f"the label of row {is_finite.argmin()} is NaN or infinite.",
                "Remove such rows, or leave y out to take the model's own answers as labels.",
            )
        return labels

    def place_labels(self, labels: NDArray[Any], placements: Sequence[Placement]) -> NDArray[Any]:
        """Read labels that have a place in the image, and resize them as their images were.

        If a task implements this, it is called in place of `read_labels`. Images are then
        letterboxed, unless the user or the model says how to size them.

        Args:
            labels: `[seeds, ...]` as the user saved them, for the chosen seeds only.
            placements: Where each seed's image lies in the model's input.

        Returns:
            `[seeds, ...]` numbers, in the pixels of the model's input.

        Raises:
            InputError: They are not labels of this task, or do not fit their images.
        """
        return self.read_labels(labels)

    def read_targets(self, targets: NDArray[Any], seeds: int) -> NDArray[np.int64] | None:
        """Read each seed's target class, from the column `target` of SEEDS. The default ignores it.

        Args:
            targets: The column, as the user saved it.
            seeds: The number of rows that there must be.

        Returns:
            `[seeds]`, for `setup.seeds.targets`, or None.
        """
        return None

    def decode(self, output: Output) -> Decoded:
        """Decode the model's output for a batch. By default it must be a row of scores per input.

        Use torch operations, so that gradients pass through. Raise `output.error(...)` if the
        output has the wrong form.
        """
        return Decoded(output.scores())

    @abstractmethod
    def predict(self, decoded: Decoded) -> Tensor:
        """Return `[rows, ...]`: the model's answers, which become `Trial.predicted`."""

    def calibrate(self, model: ModelProbe, seeds: Seeds, answer: Answer) -> Decoded | None:
        """Learn from the model's answers for the seeds how to decode its output.

        `state_dict` must return what was learnt, so that a resumed campaign has it too.

        Args:
            model: The model, for further queries.
            seeds: The seeds, without scores. Their labels are empty unless `seeds.labelled`.
            answer: The model's answers for all seeds, without `details`.

        Returns:
            The seeds' output decoded anew, if `decode` would now read it differently.
        """
        return None

    def renumber(self, labels: Tensor) -> Tensor:
        """Return `[seeds, ...]` labels with the model's class numbers, which `calibrate` has found.

        By default they stay as they are.
        """
        return labels

    def align(self, model: ModelProbe, target: "Task", seeds: Seeds) -> int:
        """Prepare to read a model of --against or --surrogate as the target is read.

        It is called in place of `calibrate`. By default it takes the target's `state_dict`.

        Args:
            model: The other model.
            target: The task of the model under test.
            seeds: The seeds, with the target's scores.

        Returns:
            The number of scores that the other model gives.
        """
        self.load_state_dict(target.state_dict())
        return model.run(seeds.inputs(slice(2))).scores.shape[1]

    def reference(self, answer: Answer, labels: Tensor | None) -> Tensor:
        """Return the answer that each seed's mutants must keep. It becomes the seed's label.

        A task whose models make some error on nearly every seed should keep only what the model
        gets right. Return `labels` in their shape, and change them only where the model is wrong.
        A seed whose label is changed counts against a gate.

        Args:
            answer: The model's answers for all seeds, without `details`.
            labels: From `read_labels`, or None if the user gave none.

        Returns:
            `[seeds, ...]`. By default the labels or, without any, the model's predictions.
        """
        return answer.predicted if labels is None else labels

    def check_seeds(self, model: ModelProbe, seeds: Seeds) -> Tensor:
        """Choose the seeds that are worth fuzzing, and refuse a model that is wrongly set up.

        The oracle `task` also skips the seeds that `judge` fails.

        Returns:
            `[seeds]` bool. By default, those with finite scores.

        Raises:
            InputError: Findings on this model would mean nothing.
        """
        return self.is_finite(seeds.scores)

    def check_answers(self, scores: Tensor, references: Tensor, labels: Tensor) -> None:
        """Refuse a campaign's new model if no input could break it, as with a constant output.

        Args:
            scores: `[rows, outputs]`: the new model's scores for some of the seeds.
            references: `[rows, ...]`: what `reference` returns for those seeds on the new model.
            labels: `[seeds, ...]`: the campaign's stored labels.

        Raises:
            InputError: The model would pass only because it tells nothing apart. By default, that
                is if it gives one answer to all, although the labels differ.
        """
        answers = references if self.answer_kind == "other" else scores
        is_constant = (answers == answers[0]).all() and (labels != labels[0]).any()
        if is_constant or (self.tests_enough(labels) and not self.tests_enough(references)):
            raise InputError(
                f"the model gives all {len(scores):,} seeds the same answer"
                + ("." if is_constant else ", or is sure of too little."),
                "Check that its weights are loaded, and its --mean and --std.",
            )

    def tests_enough(self, references: Tensor) -> bool:
        """Return whether `[seeds, ...]` references ask more than a dead model could give.

        If not, no gate passes. By default it is True, and only references that are all equal hold a
        gate back. Implement it if padding or untested parts can make such references differ.
        """
        return True

    def is_finite(self, scores: Tensor) -> Tensor:
        """Return `[rows]` bool: which rows of `[rows, outputs]` scores are valid. The rest fail."""
        return scores.isfinite().all(-1)

    def state_dict(self) -> dict[str, Any]:
        """Return what `calibrate` has learnt, as JSON. It is stored once, at the start."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027 (it is optional)
        """Restore the state that `state_dict` returned."""

    # Judging.

    @abstractmethod
    def judge(self, trial: Trial) -> Verdict:
        """Say which rows fail, with which outcome, and by how much.

        An outcome is a whole number that tells one seed's findings apart. If the task has goals,
        it is the number of the goal that the row has reached, or of the worst of several.
        """

    def outcomes(self, trial: Trial) -> Tensor:
        """Return `[rows]` int64: the outcomes for a verdict that has none. By default 0."""
        return torch.zeros_like(trial.seed_ids)

    @abstractmethod
    def describe(self, outcome: int) -> str:
        """Say in words what is wrong with a sample to which `judge` gave this outcome."""

    def symptom(self, outcome: int, predicted: Tensor) -> str:
        """Describe one failure, if its answer says more than its outcome. By default, `describe`.

        Args:
            outcome: What `judge` gave the sample.
            predicted: The model's answer for the sample.
        """
        return self.describe(outcome)

    def explain(
        self, outcome: int | None, seed_label: Tensor, label: Tensor, predicted: Tensor | None
    ) -> Explanation | None:
        """Give a finding's kind, and the boxes or masks for its report. By default, nothing.

        Args:
            outcome: What `judge` gave the example, or None if it has failed for another reason.
            seed_label: One row of labels: the seed's.
            label: The same for the example.
            predicted: The model's answer for the example, or None if it gave no valid one.
        """
        return None

    def labels_to_json(self, labels: NDArray[Any]) -> Sequence[Any]:
        """Return a short JSON value for each row of labels, to be stored as `Finding.label`."""
        return list(answer_to_json(labels))

    def predictions_to_json(self, predicted: NDArray[Any]) -> Sequence[Any]:
        """Return a short JSON value for each prediction, to be stored as `Finding.predicted`."""
        return list(answer_to_json(predicted))

    def probabilities(self, scores: NDArray[np.float32]) -> NDArray[np.float64] | None:
        """Turn `[rows, outputs]` scores into probabilities, or return None if the task has none.

        Each row adds up to 1. Its highest value is a finding's confidence, and `rank` needs the
        whole row. By default, only a task with classes has probabilities.
        """
        return class_probabilities(scores, self.setup.seeds.scores) if self.has_classes else None

    def score(self, answer: Answer, labels: Tensor) -> float | None:
        """Return the task's usual score for a set of inputs, or None if it cannot be given.

        By default it is `score_of` the `row_statistics` if the task has those, and otherwise the
        mean of `row_scores`. Implement it for a score that is neither.

        Args:
            answer: The model's answers, without `readings`.
            labels: `[rows, ...]`: the user's labels or, without any, those of `reference`.
        """
        if (statistics := self.row_statistics(answer, labels)) is not None:
            return self.score_of(statistics)
        scores = self.row_scores(answer, labels)
        mean = None if scores is None else scores.double().mean()
        return float(mean) if mean is not None and mean.isfinite() else None

    def row_scores(self, answer: Answer, labels: Tensor) -> Tensor | None:
        """Return `[rows]` scores whose mean is the task's usual score, such as 1 for a right class.

        The arguments are those of `score`. By default it is None, for a task without such scores.
        """
        return None

    def row_statistics(self, answer: Answer, labels: Tensor) -> Tensor | None:
        """Summarise each row for a score that is no mean, such as by its hits and misses.

        `conditions` then keeps only these summaries, and not the answers. The arguments are those
        of `score`. Implement `score_of` too. For `compare`, a campaign also scores its unchanged
        seeds with this method or with `row_scores`, and their answers have no `details`.

        Returns:
            `[rows, ...]`, small, and with the same further sizes for every batch. By default None.
        """
        return None

    def score_of(self, statistics: Tensor) -> float | None:
        """Return the task's usual score for some rows, or None if it cannot be given.

        `conditions` calls it about once for each seed and level, so it should be quick.

        Args:
            statistics: `[rows, ...]`: any selection of the rows that `row_statistics` returned.
        """
        raise NotImplementedError("a task with `row_statistics` must implement `score_of`")

    def move(self, labels: Tensor, matrices: Tensor) -> Tensor:
        """Move labels that have a place in the image, such as boxes, with a transformation.

        If a task implements this, transformations that do not report how they move the image are
        refused.

        Args:
            labels: `[rows, ...]`.
            matrices: `[rows, 2, 3]`, as `Mutator.matrices` gives them.

        Returns:
            The labels of the transformed images, in the same shape. Turn a label that has left the
            frame into padding, or the model is blamed for missing it.
        """
        return labels

    def loosen(self, labels: Tensor, pixels: Tensor) -> Tensor:
        """Allow for a distortion that no matrix describes. It is called after `move`.

        A task that implements `move` but not this method cannot use such transformations.

        Args:
            labels: `[rows, ...]`.
            pixels: `[rows]`: the furthest that any point may have moved, along each axis.
        """
        return labels

    def cover(self, labels: Tensor, covers: Tensor) -> Tensor:
        """Excuse what lies under an occluder, a pasted object or padding. It is called last.

        It also takes padding out of the `reference` of unlabelled seeds, before `setup` is set.

        Args:
            labels: `[rows, ...]`.
            covers: `[rows, count, 5]`, as `Mutator.covers` gives them.
        """
        return labels

    def objects(self, labels: Tensor) -> Tensor | None:
        """List the objects in some images, for `paste`. By default None: the task knows of none.

        Args:
            labels: `[rows, ...]`.

        Returns:
            `[rows, count, 5]`: x1, y1, x2, y2 and the class. The class is -1 for a place that is
            taken, but holds nothing to copy. A box without area is padding.
        """
        return None

    # Guiding the search. A goal is a way to fail that a seed does not have yet.

    @property
    def goal_count(self) -> int:
        """The number of goals, which are numbered from 0. With none, only coverage guides."""
        return 0

    @property
    def goals_per_seed(self) -> int:
        """The most goals that one seed can have. By default, all."""
        return self.goal_count

    def margins(self, trial: Trial, goals: Tensor) -> Tensor:
        """Measure how near each row is to some goals, in a way that has gradients.

        Use only the trial's answers, labels and `seed_scores`: its inputs and distances are not
        filled in while a gradient is taken.

        Args:
            trial: The rows.
            goals: `[rows, count]` int64, each from 0 to `goal_count - 1`.

        Returns:
            `[rows, count]`, above 0 once the goal is reached, and on the scale of logits. It is
            minus infinity for a goal that the row's seed cannot have.
        """
        raise NotImplementedError("a task with goals must implement `margins`")

    def nearest_goals(self, seeds: Trial, count: int) -> Tensor:
        """Choose the goals to aim at for each seed. By default, those with the highest margins.

        Args:
            seeds: The seeds themselves, with the model's answers.
            count: How many to choose. It is at most `goals_per_seed`.

        Returns:
            `[rows, count]` int64, the most promising first, and padded with -1.
        """
        every = torch.arange(self.goal_count, device=seeds.seed_ids.device)
        margins = self.margins(seeds, every.expand(len(seeds), -1))
        margins = margins.where(margins <= 0, -torch.inf)
        margins, goals = margins.sort(dim=1, descending=True, stable=True)
        return goals.where(margins.isfinite(), -1)[:, :count]

    def random_goals(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        """Draw `[rows]` int64 goals for seeds with these labels, where no tracker has named one."""
        return torch.randint(self.goal_count, (len(labels),), generator=rng, device=rng.device)

    def reached_goals(self, trial: Trial) -> Tensor | None:
        """Return `[rows]` int64: the one goal that each row counts for, should it fail.

        By default it is None, and a failure counts for the goal with the highest margin above 0.
        """
        return None

    def finding_margin(self, examples: Trial, outcomes: Tensor) -> FindingMargin | None:
        """Return the margin that `minimize` follows for these findings, or None if there is none.

        By default, it is the margin of the goal that has the outcome's number, or None if some
        outcome is not the number of a goal.

        Args:
            examples: Each finding's stored example.
            outcomes: `[findings]` int64, or -1 for a finding that is to be ignored.
        """
        if outcomes.max() >= self.goal_count:
            return None
        goals = outcomes.clamp(min=0)[:, None]
        return FindingMargin(lambda trial, findings: self.margins(trial, goals[findings])[:, 0])
