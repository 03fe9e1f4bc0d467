"""The task of a model that gives each input one class."""

import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.excess import RELATIVE_ERROR
from fuzzcore_plugins.tasks import class_checks, class_reading
from fuzzcore_plugins.tasks.embedding.signs import EMBEDDING_HINT
from fuzzcore_plugins.tasks.margins import FAR, direction_margin, leads

_SEEDS_FOR_THRESHOLD = 1024
_LEAST_PROBABILITY = 1e-30


class Classification(fuzzcore.Task):
    """The model gives each input one class: by a score for each, a single score, or a bare label.

    It is the task unless another is named or recognised. A goal is a wrong class.
    """

    answer_kind, oracle, score_name = "class", "label", "accuracy"
    claim = "keeps the seed's class"
    takes_threshold = suits_every_component = True

    def __init__(self, options: fuzzcore.TaskOptions) -> None:
        super().__init__(options)
        #: For a model that returns bare labels: the width of the one-hot scores made from them.
        self._classes = 2
        #: Whether the model's single floating-point output is a class number.
        self._returns_whole_floats = False
        #: The class number of each name that the model has answered with.
        self._numbers: dict[str, int] = {}

    @classmethod
    def recognises(cls, labels: NDArray[Any] | None, options: fuzzcore.TaskOptions) -> bool:
        return True

    def read_labels(self, labels: NDArray[Any]) -> NDArray[np.int64]:
        numbers = super().read_labels(self.options.classes.numbers(labels))
        classes = class_reading.class_numbers(
            numbers.reshape(len(labels), -1), self.options.is_named
        )
        self._classes = max(self._classes, int(classes.max()) + 1)
        return classes

    def read_targets(self, targets: NDArray[Any], seeds: int) -> NDArray[np.int64]:
        hint = "Give each seed one class number as its target, or leave the targets out."
        targets = self.options.classes.numbers(np.atleast_1d(targets))
        try:
            if len(targets) != seeds:
                raise fuzzcore.InputError(
                    f"there are {seeds:,} seeds, and {len(targets):,} labels."
                )
            return self.read_labels(targets)
        except fuzzcore.InputError as error:
            cause = error.cause.replace("label", "target")
            raise fuzzcore.InputError(f"the seeds' targets cannot be read: {cause}", hint) from None

    def decode(self, output: fuzzcore.Output) -> fuzzcore.Decoded:
        value = output.main if isinstance(output.main, Tensor) else self._names_as_numbers(output)
        is_whole = value is not None and (
            self._returns_whole_floats or not value.is_floating_point()
        )
        if is_whole and not value.is_complex() and value.numel() == output.rows:
            return self._one_hot(class_reading.bare_labels(value.reshape(-1), output))
        scores = output.scores()
        if self.threshold and scores.shape[1] == 1:
            scores = self.threshold.scores(scores)
        return fuzzcore.Decoded(scores)

    def predict(self, decoded: fuzzcore.Decoded) -> Tensor:
        return decoded.scores.argmax(1) if decoded.labels is None else decoded.labels

    def calibrate(
        self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, answer: fuzzcore.Answer
    ) -> fuzzcore.Decoded:
        """Decide how to read the model's output, and return the seeds' answers read that way.

        That settles how many classes bare labels have, and what a single output means.
        """
        options, scores = self.options, answer.scores
        self._classes = max(self._classes, model.least_outputs, len(options.classes.names or ()))
        is_meant = seeds.labelled or options.is_named or options.threshold is not None
        if answer.labels is not None:
            self._classes = max(self._classes, int(answer.labels.max()) + 1)
            decoded = self._one_hot(answer.labels)
        elif scores.shape[1] > 1:
            if is_meant or seeds.targets is not None:
                if not options.is_named:
                    class_checks.note_sigmoids(scores)
            elif options.classes.names:  # Tags have names too.
                class_checks.refuse_sigmoids(model, seeds, scores)
            else:
                class_checks.require_class_scores(model, seeds, scores)
            decoded = fuzzcore.Decoded(scores)
        elif is_meant or options.classes.are_given:
            decoded = self._read_single_output(model, seeds, scores)
        else:
            raise fuzzcore.InputError(
                "the model has a single output, and without labels it is not plain what that "
                "means.",
                "Pass --task classification if it tells class 1 from class 0, or "
                "--task regression.",
            )
        self._check_names(decoded)
        if options.threshold is not None and not self.threshold:
            raise fuzzcore.InputError(
                "--threshold is for a classifier with a single output.",
                "Leave it out or, if each output is a tag, pass --task multilabel.",
            )
        return decoded

    def align(
        self, model: fuzzcore.ModelProbe, target: fuzzcore.Task, seeds: fuzzcore.Seeds
    ) -> int:
        """Prepare to read another model, and return its number of classes.

        The other model may return bare labels, or a single output for two classes.
        """
        self._classes = seeds.scores.shape[1]
        answer = model.run(seeds.inputs(slice(2)))
        if answer.labels is not None:
            return max(self._classes, int(answer.labels.max()) + 1)
        if answer.scores.shape[1] > 1 or self._classes != 2:
            return answer.scores.shape[1]
        ids = seeds.some(_SEEDS_FOR_THRESHOLD)
        single = model.run(seeds.inputs(ids)).scores
        self.threshold = class_reading.choose_threshold(
            model, seeds, single, seeds.labels[ids], self.options.threshold
        )
        return 2

    def check_seeds(self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds) -> Tensor:
        """Refuse labels or preprocessing that do not fit, and return which seeds are right."""
        answers = class_checks.classes_of(seeds.scores)
        class_checks.check_labels(model, seeds, answers, bool(self.threshold), self.options)
        return answers == seeds.labels

    def check_answers(self, scores: Tensor, references: Tensor, labels: Tensor) -> None:
        class_checks.require_several_classes(class_checks.classes_of(scores), labels)

    def is_finite(self, scores: Tensor) -> Tensor:
        """Return which rows have a finite best score. Other classes may score minus infinity."""
        return scores.amax(-1).isfinite()

    def state_dict(self) -> dict[str, Any]:
        whole = self._returns_whole_floats
        return {"classes": self._classes, "cut": self.threshold, "are_whole": whole}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._classes, self._returns_whole_floats = state["classes"], state["are_whole"]
        self.threshold = fuzzcore.Threshold(*state["cut"]) if state["cut"] else None

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        """Fail a wrong class. The severity is how far the best score is above the right class's."""
        labels, top = trial.labels, trial.scores.amax(1)
        lead = top - trial.scores.gather(1, labels[:, None]).squeeze(1)
        lead -= RELATIVE_ERROR * top.abs().nan_to_num_()
        lead /= self.setup.seeds.score_unit
        lead += trial.predicted >= trial.scores.shape[1]  # A bare label may have no column.
        now, at_seed = (
            logits.gather(1, labels[:, None]) - logits
            for logits in map(self.setup.seeds.as_logits, (trial.scores, trial.seed_scores))
        )
        # The right class itself gives NaN, and so does a class that is ruled out.
        slack = (now / at_seed).nan_to_num_(torch.inf, torch.inf).amin(1)
        return fuzzcore.Verdict(trial.predicted != labels, lead.isnan(), severity=lead, slack=slack)

    def outcomes(self, trial: fuzzcore.Trial) -> Tensor:
        return trial.predicted

    def describe(self, outcome: int) -> str:
        return f"becomes {self.setup.class_name(outcome)}"

    def row_scores(self, answer: fuzzcore.Answer, labels: Tensor) -> Tensor:
        return (class_checks.classes_of(answer.scores) == labels).float()

    @property
    def goal_count(self) -> int:
        return self.setup.outputs

    @property
    def goals_per_seed(self) -> int:
        return self.setup.outputs - 1

    def margins(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        """Return how far each goal's class is ahead of every other class.

        With --against, a margin is above 0 only if some models choose the class and some do not.
        """
        if not trial.against.numel():
            return leads(trial.logits, goals)
        by_model = torch.stack([leads(scores, goals) for scores in _scores_by_model(trial)])
        return by_model.amax(0).minimum(-by_model.amin(0))

    def nearest_goals(self, seeds: fuzzcore.Trial, count: int) -> Tensor:
        """Return each seed's wrong classes with the highest scores, or -1s if the seed is wrong."""
        wrong = seeds.logits.clamp(-FAR, FAR).scatter(1, seeds.labels[:, None], -torch.inf)
        classes = wrong.argsort(dim=1, descending=True, stable=True)[:, :count]
        return classes.where((seeds.predicted == seeds.labels)[:, None], -1)

    def random_goals(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        shifts = torch.randint(1, self.goal_count, labels.shape, generator=rng, device=rng.device)
        return (labels + shifts) % self.goal_count

    def reached_goals(self, trial: fuzzcore.Trial) -> Tensor | None:
        return None if trial.against.numel() else trial.predicted

    def finding_margin(self, examples: fuzzcore.Trial, outcomes: Tensor) -> fuzzcore.FindingMargin:
        """Return a margin that is above 0 while every model keeps the class it gave the example.

        If the outcomes are not classes, return the margin for outputs that rose or fell too far.
        """
        by_model = _scores_by_model(examples)
        classes = torch.stack([scores.argmax(1) for scores in by_model], 1)
        names_class = (outcomes[:, None] % self.goal_count == classes).any(1)
        if not (names_class | (outcomes < 0)).all():  # The oracle holds scores to a tolerance.
            return direction_margin(outcomes)
        takes_log = [fuzzcore.are_probabilities(scores) for scores in by_model]
        units = [self.setup.seeds.score_unit, *(model.score_unit for model in self.setup.against)]

        def measure(trial: fuzzcore.Trial, findings: Tensor) -> Tensor:
            margins = []
            for model, scores in enumerate(_scores_by_model(trial)):
                # Either way, the margin does not depend on the scale of the model's scores.
                if takes_log[model]:
                    logits = scores.clamp(min=_LEAST_PROBABILITY).log()
                else:
                    logits = scores / units[model]
                margins.append(leads(logits, classes[findings, model, None]))
            return torch.cat(margins, 1).amin(1)

        return fuzzcore.FindingMargin(measure, is_exact=True)

    def _one_hot(self, labels: Tensor) -> fuzzcore.Decoded:
        """Give bare labels one-hot scores. A label beyond the known classes has only zeros."""
        class_reading.check_class_count(self._classes)
        scores = labels[:, None] == torch.arange(self._classes, device=labels.device)
        return fuzzcore.Decoded(scores.float(), labels=labels)

    def _names_as_numbers(self, output: fuzzcore.Output) -> Any:
        """Return the class numbers for an output of names, or None for any other output."""
        names = class_reading.names_in(output.main)
        if names is None:
            return None
        for name in dict.fromkeys(names):
            if name not in self._numbers:
                self._numbers[name] = self._number_of(name, output)
        return torch.tensor(
            [self._numbers[name] for name in names], dtype=torch.int64, device="cpu"
        )

    def _number_of(self, name: str, output: fuzzcore.Output) -> int:
        """Return the class number for a name that the model answered with.

        An unknown name is added to `class_names`. If the labels are numbers, it is refused, unless
        it is a number itself.
        """
        number = fuzzcore.ClassNames(self.class_names).find(name)
        if number is not None:
            return number
        if not self.class_names and re.fullmatch(r"\d{1,9}", name):
            return int(name)
        if self.class_names is None:
            raise output.error(
                f"answers with names, such as '{name}', but labels are numbers.",
                "List the names in the order of those numbers with --classes.",
            )
        self.class_names.append(name)
        return len(self.class_names) - 1

    def _read_single_output(
        self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, single: Tensor
    ) -> fuzzcore.Decoded:
        """Decode `[seeds, 1]` outputs as class numbers, probabilities or logits.

        The choice is remembered, and `decode` applies it to all later outputs.
        """
        are_in_range = single.min() >= 0 and 1 < single.max() < self._classes
        if self.options.threshold is None and are_in_range and not (single % 1).any():
            self._returns_whole_floats = True
            return self._one_hot(single[:, 0].long())
        labels = seeds.labels if seeds.labelled else None
        self.threshold = class_reading.choose_threshold(
            model, seeds, single, labels, self.options.threshold
        )
        kind = "probability" if self.threshold.is_probability else "logit"
        fuzzcore.log.info(
            f"the model's single output is taken for a {kind}: "
            f"above {self.threshold.threshold:g}, it means class 1. --threshold changes that."
        )
        return fuzzcore.Decoded(self.threshold.scores(single))

    def _check_names(self, decoded: fuzzcore.Decoded) -> None:
        """Raise if the user's class names are not as many as the model's scores.

        If the model's own names do not fit, drop them instead.
        """
        classes, outputs = self.options.classes, decoded.scores.shape[1]
        if not classes.names or len(classes.names) == outputs or decoded.labels is not None:
            if classes.are_guessed and classes.names and not self._numbers:
                shown = ", ".join(classes.names[:12]) + (", ..." if len(classes.names) > 12 else "")
                fuzzcore.log.info(
                    f"the classes count in text order: {shown}. --classes gives another."
                )
        elif classes.are_guessed:
            raise fuzzcore.InputError(
                f"the labels name {len(classes.names):,} of the model's {outputs:,} classes, such "
                f"as '{classes.names[0]}', and nothing says which numbers those have.",
                "List all of its classes in order with --classes, or label the seeds by number. "
                "If they are lists of tags, pass --task multilabel. "
                "If those names are no classes, pass --label none.\n" + EMBEDDING_HINT,
            )
        elif classes.are_given:
            raise fuzzcore.InputError(
                f"--classes has {len(classes.names):,} names, and the model {outputs:,} classes.",
                "List every class, in the order of the model's outputs.",
            )
        else:  # They are the model's own names, but for another of its outputs.
            self.class_names = None


def _scores_by_model(trial: fuzzcore.Trial) -> list[Tensor]:
    """Return the target's `[rows, classes]` scores, and then those of each model of --against."""
    return [trial.scores, *(trial.against.unbind(1) if trial.against.numel() else ())]
