"""The task `segmentation`, and its oracle."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.label import OfOneTask
from fuzzcore_plugins.tasks import clear_change
from fuzzcore_plugins.tasks.segmentation import checks, label_reading, masks, overlays
from fuzzcore_plugins.tasks.segmentation.masks import NONE
from fuzzcore_plugins.tasks.segmentation.output_reading import (
    LEADS,
    Channels,
    OutputReader,
    Reading,
    Scores,
)
from fuzzcore_plugins.tasks.segmentation.pixel_logits import PixelLogits
from fuzzcore_plugins.tasks.segmentation.rule import Comparison, Rule, count_each

#: By default a change needs this share of the image's pixels, and at least this many.
_IMAGE_SHARE, _FEWEST_PIXELS = 0.001, 16
#: By default an edge is one pixel wide for each this many of the image's side.
_SIDE_PER_EDGE = 128
#: A model is unsure throughout if it leads by the margin on less than this share of the pixels.
_SURE_SHARE = 0.01
#: The seeds from which the reading of a second model's output is learnt.
_SEEDS_TO_ALIGN = 4
_MOST_OBJECTS = 64


class Segmentation(fuzzcore.Task):
    """The model gives each pixel a class. No class may clearly shrink or grow.

    It is recognised from labels that are a folder of masks. A goal is one class's loss or gain.

    margin: how far past 0.5 a wrong class must go, against the right one alone.
    share: the share of a class's area that must be lost or gained.
    pixels: the fewest pixels that must be. By default 0.1% of the image, and at least 16.
    edge: the pixels on each side of an edge that do not count. By default 1 for each 128 of a side.
    scores: whether the model returns logits or probabilities, if its answers do not show that.
    channels: whether its classes come first or last, if the sizes do not show that.
    first: the masks' value for the model's first class.
    """

    oracle, score_name = "segmentation", "mIoU"
    takes_threshold = takes_ignore = excuses_borders = True
    lists_things = True
    claim = "keeps the area of each class that is found on its seed"

    def __init__(
        self,
        options: fuzzcore.TaskOptions,
        *,
        margin: clear_change.MarginOption = clear_change.DEFAULT_MARGIN,
        share: Annotated[float, Field(gt=0, le=1)] = 0.1,
        pixels: Annotated[int, Field(ge=1)] | None = None,
        edge: Annotated[int, Field(ge=0, le=256)] | None = None,
        scores: Scores = "auto",
        channels: Channels = "auto",
        first: Annotated[int, Field(ge=0, le=255)] = 0,
    ) -> None:
        super().__init__(options)
        self._margin, self._share = clear_change.margin_in_logits(margin), share
        self._pixels, self._edge, self._first = pixels, edge, first
        self._reader = OutputReader(options, scores, channels)
        #: How the masks that this instance has read stand for classes.
        self._coding: label_reading.Coding | None = None
        #: Whether the model is sure of next to no pixel, as one with random weights is.
        self._is_unsure = False

    def _rule(self, labels: Tensor) -> Rule:
        """Return the rule for masks of this size."""
        size = math.prod(labels.shape[-2:])
        pixels = self._pixels or max(_FEWEST_PIXELS, round(_IMAGE_SHARE * size))
        edge = max(1, round(size**0.5 / _SIDE_PER_EDGE)) if self._edge is None else self._edge
        return Rule(self._reader.reading.classes, self._margin, self._share, pixels, edge)

    @classmethod
    def recognises(cls, labels: NDArray[Any] | None, options: fuzzcore.TaskOptions) -> bool:
        return labels is not None and options.label_form.get("format") == "masks"

    def place_labels(
        self, labels: NDArray[Any], placements: Sequence[fuzzcore.Placement]
    ) -> NDArray[Any]:
        placed, self._coding = label_reading.read_masks(
            labels, placements, self.options, self._first
        )
        return placed

    def decode(self, output: fuzzcore.Output) -> fuzzcore.Decoded:
        return self._reader.decode(output)

    def predict(self, decoded: fuzzcore.Decoded) -> Tensor:
        """Return masks in which a pixel is untested if its class leads by less than the margin."""
        assert decoded.details is not None
        leads, classes = PixelLogits.of(decoded.details.detach()).leads()
        predicted: Tensor = masks.untested(classes, leads < self._margin)
        return predicted.view(-1, *decoded.details.shape[-2:])

    def calibrate(
        self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, answer: fuzzcore.Answer
    ) -> fuzzcore.Decoded | None:
        """Settle what the model's numbers mean, and match its classes with the masks' values."""
        if self._reader.is_settled:  # The campaign's stored state holds for this model.
            return None
        self._reader.settle(model.role)
        if self.options.ignore is not None and not seeds.labelled:
            raise fuzzcore.InputError(
                "--ignore is for a value in the masks, and the seeds have none.",
                "Name their folder with --label, or leave it out.",
            )
        self._name_classes()
        decoded = None
        if self._reader.has_changed:
            answer = model.run(seeds.inputs(slice(None)))
            decoded = fuzzcore.Decoded(answer.scores, answer.details, answer.labels)
        sure = sum(int((row >= 0).sum()) for row in answer.predicted)
        self._is_unsure = sure < _SURE_SHARE * answer.predicted.numel()
        return decoded

    def _name_classes(self) -> None:
        """Check the names and the masks' values against the model's classes, and store both."""
        reading = self._reader.reading
        names = label_reading.with_background(self.options.classes.names)
        checks.require_names(names, reading.classes)
        if self._coding:
            values, ignore = checks.values_for(self._coding, reading, self.options)
            form = cast(dict[str, Any], self.options.label_form)
            form.update(values=values, ignore=ignore)
            if not names and (categories := label_reading.categories_of(form)):
                names = [categories.get(value or 0, str(value)) for value in values]
        self.class_names = names

    def align(
        self, model: fuzzcore.ModelProbe, target: fuzzcore.Task, seeds: fuzzcore.Seeds
    ) -> int:
        """Learn this model's own reading, since it may return logits where the target does not."""
        scores = model.run(seeds.inputs(slice(_SEEDS_TO_ALIGN))).scores
        self._reader.settle(model.role)
        return scores.shape[1]

    def state_dict(self) -> dict[str, Any]:
        return self._reader.reading._asdict() | {"is_unsure": self._is_unsure}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reader.reading = Reading._make(state[name] for name in Reading._fields)
        self._reader.is_settled, self._is_unsure = True, state["is_unsure"]

    def reference(self, answer: fuzzcore.Answer, labels: Tensor | None) -> Tensor:
        if labels is None:
            return masks.classes_of(answer.predicted) if self._is_unsure else answer.predicted
        rule = self._rule(labels)
        checks.require_classes(labels, rule.classes)
        return masks.for_each(rule.right_part, labels, answer.predicted)

    def check_seeds(self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds) -> Tensor:
        """Take the seeds that have enough to test. Refuse masks that are not of this model."""
        rule = self._rule(seeds.labels)
        if seeds.labelled and not self.options.force:
            checks.require_agreement(seeds.labels, rule, model.advice)
        if self._is_unsure:
            fuzzcore.log.warning(
                "the model is sure of next to no pixel, so a change will seldom be clear enough to "
                f"be stored.\n{model.advice} If its scores are just small, lower the margin: "
                "--task segmentation:margin=0.01."
            )
        regions = map(rule.regions, seeds.labels.split(1))
        is_enough = [(r.counted.sum(1) >= rule.pixels) | r.objects.any(1) for r in regions]
        return self.is_finite(seeds.scores) & torch.cat(is_enough)

    def check_answers(self, scores: Tensor, references: Tensor, labels: Tensor) -> None:
        """Refuse a model that gives all seeds the same mask, unless the campaign's model did."""
        super().check_answers(scores, *(masks.classes_of(each) for each in (references, labels)))

    def tests_enough(self, references: Tensor) -> bool:
        """Return whether two seeds must have different classes at some pixel."""
        lowest = references.where(references >= 0, torch.iinfo(references.dtype).max).amin(0)
        return bool((references.amax(0) > lowest).any())

    def _compare(self, trial: fuzzcore.Trial) -> Comparison:
        regions = self._rule(trial.labels).regions(trial.labels)
        return Comparison(regions, PixelLogits.of(trial.details), self._margin)

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        comparison = self._compare(trial)
        progress = comparison.progress()
        failed, goals = (progress >= 1).any(1), self._worst_goals(comparison, progress)
        severity = torch.zeros_like(progress[:, 0])
        if failed.any():
            severity = comparison.margins(goals).where(failed, 0)
        if self._is_unsure:
            # Such a model could never fail clearly. Its unclear failures keep a gate from passing.
            unclear = Comparison(comparison.regions, PixelLogits.of(trial.details), 0)
            failed |= (unclear.progress() >= 1).any(1)
        slack = self._slack(trial, comparison, progress) if trial.region == "ball" else None
        return fuzzcore.Verdict(failed, outcome=goals, severity=severity, slack=slack)

    def _worst_goals(self, comparison: Comparison, progress: Tensor) -> Tensor:
        """Return `[rows]`: the goal that each row has passed furthest, or is nearest to.

        One error is a loss of one class and a gain of another. So the ground is named last, and an
        object's loss before any gain.
        """
        ranks = torch.ones_like(progress).unflatten(1, (-1, 2))
        ranks[:, :, 0] = 2
        ranks[torch.arange(len(ranks)), self._grounds(comparison)] = 0
        ranks = ranks.flatten(1).where(progress >= 1, -1)
        return progress.where(ranks == ranks.amax(1, keepdim=True), -1).argmax(1)

    def _grounds(self, comparison: Comparison) -> Tensor:
        areas, rule = comparison.regions.areas, self._rule(self.setup.seeds.labels)
        return areas.new_tensor([rule.ground(row) for row in areas.cpu().numpy()])

    def _slack(self, trial: fuzzcore.Trial, comparison: Comparison, progress: Tensor) -> Tensor:
        """Return a cautious estimate of the share that is left of a seed's way to a failure.

        The seed's logits are not stored. The way that is behind is therefore taken to be the most
        that the winner's lead has fallen in any of the scores' summaries of it.
        """
        errors, regions = comparison.errors, comparison.regions
        is_open = (regions.counted | (regions.objects > 0)) & (errors < 0)
        count = min(self._rule(trial.labels).smallest_object, errors.shape[1])
        nearest = errors.where(is_open, -torch.inf).topk(count, 1).values[:, -1]
        fall = (trial.seed_scores - trial.scores)[:, -LEADS:].amax(1).clamp(min=0)
        return ((1 - progress.amax(1)) / (1 - fall / nearest)).nan_to_num(0, 0, 0).clamp(min=0)

    def describe(self, outcome: int) -> str:
        kind, number = overlays.kind_and_class(outcome)
        verb = "shrinks" if kind == "shrank" else "grows"
        return f"the area of {self.setup.class_name(number)} {verb}"

    def explain(
        self, outcome: int | None, seed_label: Tensor, label: Tensor, predicted: Tensor | None
    ) -> fuzzcore.Explanation:
        answer = None if predicted is None else predicted.cpu().numpy()
        return overlays.explanation(outcome, seed_label.cpu().numpy(), label.cpu().numpy(), answer)

    def labels_to_json(self, labels: NDArray[Any]) -> Sequence[Any]:
        return overlays.largest_areas(labels)

    def predictions_to_json(self, predicted: NDArray[Any]) -> Sequence[Any]:
        return overlays.largest_areas(predicted)

    def row_statistics(self, answer: fuzzcore.Answer, labels: Tensor) -> Tensor:
        """Return `[rows, 2, classes]`: the pixels in each class's intersection and union."""
        truth, found = (masks.classes_of(each).flatten(1) for each in (labels, answer.predicted))
        count = partial(count_each, count=self._reader.reading.classes)
        both = count(truth, truth == found)
        either = count(truth, truth != NONE) + count(found, truth != NONE) - both
        return torch.stack([both, either], 1)

    def score_of(self, statistics: Tensor) -> float | None:
        """Return the mean IoU over the classes that the labels or the predictions have."""
        both, either = statistics.sum(0).double()
        return float((both / either).nanmean()) if either.any() else None

    def move(self, labels: Tensor, matrices: Tensor) -> Tensor:
        return masks.for_each(partial(masks.moved, edge=self._rule(labels).edge), labels, matrices)

    def loosen(self, labels: Tensor, pixels: Tensor) -> Tensor:
        return masks.for_each(partial(masks.loosened, edge=self._rule(labels).edge), labels, pixels)

    def cover(self, labels: Tensor, covers: Tensor) -> Tensor:
        return masks.for_each(masks.covered, labels, covers)

    def objects(self, labels: Tensor) -> Tensor:
        """Return the boxes of the largest connected parts, of every class but the ground."""
        rule, rows = self._rule(labels), []
        for truth in masks.classes_of(labels).cpu().numpy():
            parts = masks.parts_of(truth)
            order = (-parts.sizes).argsort(kind="stable")
            order = order[~np.isin(parts.classes[order], (NONE, rule.ground(rule.areas(truth))))]
            classes = np.where(parts.sizes >= rule.pixels, parts.classes, NONE)
            chosen = np.c_[parts.boxes, classes][order[:_MOST_OBJECTS]]
            rows.append(torch.from_numpy(np.r_[chosen, [[0, 0, 0, 0, NONE]]]))
        found = torch.nn.utils.rnn.pad_sequence(rows, True, NONE)
        return found.to(labels.device, torch.float32)

    @property
    def goal_count(self) -> int:
        """Goal `2 * c` is that class `c` shrinks, and goal `2 * c + 1` that it grows."""
        return 2 * self._reader.reading.classes

    def margins(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        # Padding repeats a goal, and each distinct column is measured once.
        columns, places = goals.unique(dim=1, return_inverse=True)
        comparison = self._compare(trial)
        return torch.stack([comparison.margins(column) for column in columns.T], 1)[:, places]

    def nearest_goals(self, seeds: fuzzcore.Trial, count: int) -> Tensor:
        """Choose among the losses of the seed's classes, and the gains of their usual rivals."""
        comparison = self._compare(seeds)
        weights, areas = comparison.candidates().unflatten(1, (-1, 2)), comparison.regions.areas
        weights[:, :, 0] *= 2**31
        # If the ground is the largest class, others change by their share before it does.
        rows, grounds = torch.arange(len(seeds)), self._grounds(comparison)
        is_implied = areas[rows, grounds] == areas.amax(1)
        is_implied &= weights.sum((1, 2)) > weights[rows, grounds].sum(1)
        weights[rows, grounds] *= ~is_implied[:, None]
        weights, goals = weights.flatten(1).sort(dim=1, descending=True, stable=True)
        width = min(2 * count, max(1, int((weights > 0).sum(1).max())))
        margins = torch.full_like(weights, -torch.inf, dtype=torch.float32)
        for place in range(width):
            margins[:, place] = comparison.margins(goals[:, place])
        margins = margins.where((weights > 0) & (margins <= 0), -torch.inf)
        margins, order = margins.sort(dim=1, descending=True, stable=True)
        chosen: Tensor = goals.gather(1, order).where(margins.isfinite(), -1)
        return chosen[:, :count]

    def random_goals(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        """Draw the loss or the gain of one of each seed's classes."""
        labels = labels.flatten(1)
        is_present = count_each(labels, labels >= 0, self._reader.reading.classes) > 0
        weights = is_present.repeat_interleave(2, 1) | ~is_present.any(1, keepdim=True)
        return torch.multinomial(weights.float(), 1, generator=rng)[:, 0]

    def reached_goals(self, trial: fuzzcore.Trial) -> Tensor:
        comparison = self._compare(trial)
        return self._worst_goals(comparison, comparison.progress())


class KeepsAreas(OfOneTask):
    """Fail an image in which a class clearly shrinks or grows, away from the edges of objects."""

    task = "segmentation"
