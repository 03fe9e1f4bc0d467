"""The task `multilabel`, and its oracle."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.label import OfOneTask
from fuzzcore_plugins.tasks import clear_change
from fuzzcore_plugins.tasks.margins import leads
from fuzzcore_plugins.tasks.multilabel import checks, label_reading, outputs

#: A label is 1 for a tag that the seed has, and else 0. This is added if the tag is not tested.
_UNTESTED = 2
#: This is added instead if the model has the tag right, but within the margin of its threshold.
_UNSURE = 4
#: An outcome, and so a goal, is twice the tag's number plus the position of one of these.
_KINDS = ("lost", "gained")
_DEFAULT_THRESHOLD = 0.5


class Multilabel(fuzzcore.Task):
    """The model gives each input any number of tags. Those that are right on the seed must stay.

    It is recognised from labels that give some seed several tags. A goal is to lose or gain a tag.

    margin: how far past a threshold of 0.5 a score must go. Other thresholds get the same logits.
    returns: what the outputs are. By default they are probabilities if they all lie in 0..1.
    """

    oracle, score_name = "multilabel", "micro-F1"
    claim = "keeps the tags that are right for its seed, and gains no false one"
    takes_threshold = takes_thresholds = takes_text = True
    lists_things = True

    def __init__(
        self,
        options: fuzzcore.TaskOptions,
        *,
        margin: clear_change.MarginOption = clear_change.DEFAULT_MARGIN,
        returns: outputs.Scale | None = None,
    ) -> None:
        super().__init__(options)
        single = _DEFAULT_THRESHOLD if options.threshold is None else options.threshold
        self._thresholds = options.thresholds or (single,)
        if invalid := [each for each in self._thresholds if not 0 < each < 1]:
            raise fuzzcore.InputError(
                f"--threshold has {invalid[0]:g}, and a tag's threshold is a probability, "
                "also if the model returns logits.",
                "Pass a value between 0 and 1. The logit 0 is the probability 0.5.",
            )
        self._margin, self._returns = clear_change.margin_in_logits(margin), returns
        self._are_probabilities = returns == "probabilities"

    # Reading the seeds and the model.

    @classmethod
    def recognises(cls, labels: NDArray[Any] | None, options: fuzzcore.TaskOptions) -> bool:
        return labels is not None and label_reading.are_tags(labels, options.classes)

    def read_labels(self, labels: NDArray[Any]) -> NDArray[np.uint8]:
        titles = self.options.label_form.get("titles", ())
        rows, form = label_reading.read_tags(labels, self.options.classes, titles)
        self.options = replace(self.options, label_form=form)
        return rows

    def decode(self, output: fuzzcore.Output) -> fuzzcore.Decoded:
        scores = outputs.tag_scores(output)
        if len(self._thresholds) not in (1, scores.shape[1]):
            raise fuzzcore.InputError(
                f"--threshold has {len(self._thresholds):,} values, "
                f"and {output.role} {scores.shape[1]:,} tags.",
                "Give one value, or one for each tag in the order of the model's outputs.",
            )
        return fuzzcore.Decoded(scores)

    def predict(self, decoded: fuzzcore.Decoded) -> Tensor:
        return self._answers(decoded.scores).byte()

    def calibrate(
        self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, answer: fuzzcore.Answer
    ) -> fuzzcore.Decoded:
        """Learn whether the outputs are logits, and complete the form of the labels."""
        self._check_names(answer.scores.shape[1])
        scale = self._learn_scale(model, seeds, answer.scores)
        levels = "its threshold" if len(self._thresholds) > 1 else f"{self._thresholds[0]:g}"
        fuzzcore.log.info(
            f"the model's outputs are taken for the {scale} of tags. "
            f"A tag is given if its probability is above {levels}."
        )
        tags = list(map(self._name_of, range(answer.scores.shape[1])))
        form = {**self.options.label_form, "tags": tags}
        self.options = replace(self.options, label_form=form)
        return fuzzcore.Decoded(answer.scores)

    def align(
        self, model: fuzzcore.ModelProbe, target: fuzzcore.Task, seeds: fuzzcore.Seeds
    ) -> int:
        """Read another model on its own scale. It has the target's thresholds unless it has one."""
        scores = model.run(seeds.inputs(seeds.some(32))).scores
        self._returns = None
        self._learn_scale(model, seeds, scores)
        if self.options.threshold is None and isinstance(target, Multilabel):
            self._thresholds = target._thresholds
        return scores.shape[1]

    def _learn_scale(
        self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, scores: Tensor
    ) -> outputs.Scale:
        scale = self._returns or outputs.scale_of(model, seeds, scores)
        self._are_probabilities = scale == "probabilities"
        if self._are_probabilities:
            outputs.require_probabilities(model, scores)
        return scale

    def _check_names(self, tags: int) -> None:
        classes = self.options.classes
        if classes.are_given and len(classes.names or ()) != tags:
            raise fuzzcore.InputError(
                f"--classes has {len(classes.names or ()):,} names, and the model {tags:,} tags.",
                "List every tag, in the order of the model's outputs.",
            )
        if len(self.class_names or ()) != tags:  # Any names are for another of its outputs.
            self.class_names = None

    def reference(self, answer: fuzzcore.Answer, labels: Tensor | None) -> Tensor:
        """Mark the tags that the model gets wrong, or is not sure of."""
        answers = answer.predicted
        low, high = (self._limits(side, answer.scores) for side in (-1, 1))
        is_sure = (answer.scores <= low) | (answer.scores >= high)
        if labels is not None:
            self._require_width(labels, answers)
            # Any mark counts against a gate, or a model could pass by never being sure.
            return labels + (_UNSURE * ~is_sure).masked_fill(labels != answers, _UNTESTED).to(
                labels
            )
        if (answers == answers[0]).all():
            # A gate knows a model that tells no seeds apart by their equal labels.
            is_sure = is_sure.all(0)
        return answers + _UNTESTED * (~is_sure).to(answers)

    def _require_width(self, labels: Tensor, answers: Tensor) -> None:
        if labels.shape != answers.shape:
            raise fuzzcore.InputError(
                f"the labels have {labels.shape[1]:,} tags, "
                f"and the model {answers.shape[1]:,} outputs.",
                "Give each seed a 0 or a 1 for each output, or list all tags with --classes.",
            )

    def check_seeds(self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds) -> Tensor:
        """Refuse labels that do not fit, and return which seeds have a tag to test."""
        has_tests = _are_tested(seeds.labels).any(1)
        if seeds.labelled:
            checks.check_labels(model, seeds, self._answers, self._name_of, self.options.force)
            if unsure := int((seeds.labels >= _UNSURE).any(1).sum()):
                fuzzcore.log.info(
                    f"{unsure:,} seeds have a tag that is right, but close to its threshold. They "
                    "count as partly wrong. A lower multilabel:margin= asks for less."
                )
        elif not has_tests.any():
            raise fuzzcore.InputError(
                "the model is sure of no seed's tags, so the task multilabel has none to keep.",
                f"{model.advice} Check --threshold too, or lower multilabel:margin=.",
            )
        elif not self._answers(seeds.scores).any():
            fuzzcore.log.warning(
                f"the model gives no seed a tag. Only false tags are sought.\n{model.advice}"
            )
        return has_tests & self.is_finite(seeds.scores)

    def check_answers(self, scores: Tensor, references: Tensor, labels: Tensor) -> None:
        advice = "Check that its weights are loaded, and its --mean, --std and --threshold."
        checks.require_several_answers(self._answers(scores), labels % 2, advice)

    def state_dict(self) -> dict[str, Any]:
        return {"are_probabilities": self._are_probabilities}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._are_probabilities = state["are_probabilities"]

    # Judging.

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        """Fail a row in which a tested tag is clearly wrong. The worst one gives the outcome.

        A tag that was sure on the seed also fails if it is barely wrong, but with the severity 0.
        """
        labels = trial.labels
        worst, goals = self._goal_margins(trial.scores, labels).max(1)
        is_sure, is_wrong = labels < _UNTESTED, self._answers(trial.scores) != labels % 2
        now, at_seed = (
            self._goal_margins(scores, labels, ~is_sure)
            for scores in (trial.scores, trial.seed_scores)
        )
        failed = (worst > 0) | (is_sure & is_wrong).any(1)
        # A sweep of a transformation must not prove a seed whose unsure tag has changed. In the
        # ball, the search has to go on from such inputs.
        is_swept = trial.region == "transform" and not trial.tight
        return fuzzcore.Verdict(
            failed,
            abstained=((labels >= _UNSURE) & is_wrong).any(1) & ~failed if is_swept else None,
            outcome=goals.where(worst > 0, now.argmax(1)),
            severity=worst.clamp(min=0),
            # A goal that the seed cannot have gives NaN.
            slack=(now / at_seed).nan_to_num_(torch.inf, torch.inf).amin(1),
        )

    def describe(self, outcome: int) -> str:
        return f"{('loses', 'gains')[outcome % 2]} the tag {self._name_of(outcome // 2)}"

    def explain(
        self, outcome: int | None, seed_label: Tensor, label: Tensor, predicted: Tensor | None
    ) -> fuzzcore.Explanation | None:
        if outcome is None:
            return None
        return fuzzcore.Explanation(kind=_KINDS[outcome % 2], subject=outcome // 2)

    def labels_to_json(self, labels: NDArray[Any]) -> Sequence[Any]:
        """List each row's tags, also those that are not tested."""
        return [list(map(self._name_of, np.flatnonzero(row % 2).tolist())) for row in labels]

    def predictions_to_json(self, predicted: NDArray[Any]) -> Sequence[Any]:
        return self.labels_to_json(predicted)

    def row_statistics(self, answer: fuzzcore.Answer, labels: Tensor) -> Tensor:
        return checks.counts(answer.predicted.bool() & _are_tested(labels), _signs(labels) > 0)

    def score_of(self, statistics: Tensor) -> float:
        return checks.micro_f1(statistics)

    def conditions(self, labels: Tensor, scores: Tensor) -> Tensor:
        """Return `Oracle.conditions`: each tested tag stays on its side of its threshold."""
        signs = _signs(labels).to(scores)
        constants = (-signs * self._limits(0, scores)).where(signs != 0, 1)
        return torch.cat([signs.diag_embed(), constants[..., None]], 2)

    # Guiding the search.

    @property
    def goal_count(self) -> int:
        return 2 * self.setup.outputs

    @property
    def goals_per_seed(self) -> int:
        return self.setup.outputs

    def margins(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        return self._goal_margins(trial.scores, trial.labels).gather(1, goals)

    def random_goals(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        draws = torch.rand(labels.shape, generator=rng, device=rng.device)
        tags = (draws + _are_tested(labels)).argmax(1, keepdim=True)
        return (2 * tags + 1 - labels.gather(1, tags) % 2)[:, 0]

    def finding_margin(
        self, examples: fuzzcore.Trial, outcomes: Tensor
    ) -> fuzzcore.FindingMargin | None:
        """Return a margin that is above 0 while the finding's tag fails, and fails the most."""
        goals = outcomes.clamp(min=0)[:, None]
        if goals.max() >= self.goal_count:
            return None

        def measure(trial: fuzzcore.Trial, findings: Tensor) -> Tensor:
            margins, own = self._goal_margins(trial.scores, trial.labels), goals[findings]
            return margins.gather(1, own).minimum(leads(margins, own))[:, 0]

        return fuzzcore.FindingMargin(measure, is_exact=True)

    def _limits(self, sides: Tensor | int, like: Tensor) -> Tensor:
        """Return the scores that lie one margin below (-1), at (0) or above (1) the thresholds."""
        thresholds = torch.tensor(self._thresholds, dtype=torch.float64, device=like.device)
        logits = thresholds.logit() + self._margin * sides
        return (logits.sigmoid() if self._are_probabilities else logits).to(like)

    def _answers(self, scores: Tensor) -> Tensor:
        return scores > self._limits(0, scores)

    def _goal_margins(self, scores: Tensor, labels: Tensor, has_margin: Tensor | int = 1) -> Tensor:
        """Return `[rows, goals]`: how far each tag is beyond the limit for its loss or its gain.

        That limit is the threshold itself for the `[rows, tags]` where `has_margin` is False.
        """
        signs = _signs(labels)
        now, limits = (
            clear_change.as_logits(each) if self._are_probabilities else each
            for each in (scores, self._limits(-signs * has_margin, scores))
        )
        lost = (limits - now).where(signs > 0, -torch.inf)
        gained = (now - limits).where(signs < 0, -torch.inf)
        return torch.stack([lost, gained], 2).flatten(1)

    @cached_property
    def _names(self) -> list[str]:
        """The tags' short names, or none if those do not tell all tags apart."""
        names = [name.partition(",")[0] for name in self.class_names or ()]
        return names if len(set(names)) == len(names) else []

    def _name_of(self, tag: int) -> str | int:
        return self._names[tag] if self._names else tag


def _are_tested(labels: Tensor) -> Tensor:
    return (labels < _UNTESTED) | (labels >= _UNSURE)


def _signs(labels: Tensor) -> Tensor:
    """Return 1 for each tag that must stay, -1 for each that must not come, and else 0."""
    return (2 * (labels % 2).to(torch.int8) - 1) * _are_tested(labels)


class KeepsTags(OfOneTask):
    """Fail a sample that clearly loses a tag of its seed, or clearly gains a false one."""

    task = "multilabel"

    def conditions(self, samples: fuzzcore.Samples) -> Tensor | None:
        # A plugin's subclass may judge by another rule.
        if type(self._task) is not Multilabel:
            return None
        return self._task.conditions(samples.labels, samples.seed_scores)
