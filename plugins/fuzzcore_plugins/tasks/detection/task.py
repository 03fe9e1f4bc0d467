"""The task `detection`, and its oracle."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

import fuzzcore
from fuzzcore_plugins.oracles.label import OfOneTask
from fuzzcore_plugins.tasks import clear_change
from fuzzcore_plugins.tasks.detection import (
    boxes,
    candidates,
    label_reading,
    layout,
    overlays,
    precision,
)
from fuzzcore_plugins.tasks.detection import references as expected
from fuzzcore_plugins.tasks.detection.candidates import LOGIT, SATURATED
from fuzzcore_plugins.tasks.detection.layout import Role
from fuzzcore_plugins.tasks.detection.rule import LOSS_PREFERENCE, Kind, Rule

_Share = Annotated[float, Field(gt=0, le=1)]
#: An outcome is `(class * _MOST_SLOTS + slot) * len(Kind) + kind`.
_MOST_SLOTS = 4096
#: Each input keeps this many candidates for each object that there is room for, and at least 256.
_CANDIDATES_PER_OBJECT = 5
#: The mAP counts detections from this score on, unless the threshold is lower.
_LEAST_SCORE = 0.01
_DEFAULT_THRESHOLD = 0.5
_SYMPTOMS = {
    Kind.VANISHED: "object {object}, of {name}, vanishes",
    Kind.APPEARED: "a false object of {name} appears",
    Kind.RELABELLED: "object {object} becomes {name}",
    Kind.MOVED: "the box of object {object}, of {name}, moves off it",
}


class Detection(fuzzcore.Task):
    """The model finds objects. Those that it finds on the seed must stay, and no others appear.

    It is recognised from labels that are boxes. A goal is to lose one object, or to gain one.

    margin: how far past a threshold of 0.5 a score must go. Other thresholds get the same logits.
    iou: the overlap from which a box finds an object.
    nms: the overlap above which the weaker of two boxes is dropped, if the model has not done so.
    objects: the most objects in one image.
    """

    oracle, score_name = "detection", "mAP"
    takes_threshold = has_separate_goals = excuses_borders = True
    lists_things = True
    claim = "keeps the objects that are found on its seed, and gains no false one"

    def __init__(
        self,
        options: fuzzcore.TaskOptions,
        *,
        margin: clear_change.MarginOption = clear_change.DEFAULT_MARGIN,
        iou: _Share = 0.5,
        nms: _Share = 0.45,
        objects: Annotated[int, Field(ge=1, le=4000)] = 200,
    ) -> None:
        super().__init__(options)
        threshold = _DEFAULT_THRESHOLD if options.threshold is None else options.threshold
        if not 0 < threshold < 1:
            raise fuzzcore.InputError(
                f"--threshold is {threshold:g}, and a detector's scores are probabilities.",
                "Pass a value between 0 and 1.",
            )
        self._threshold = clear_change.logit(threshold)
        self._margin, self._iou, self._nms = clear_change.margin_in_logits(margin), iou, nms
        self._objects, self._slots = objects, objects + 1 + layout.SPARE_SLOTS
        self._categories = {
            int(id): str(name) for id, name in options.label_form.get("categories", ())
        }
        #: What the last output has shown: the image's box, and the number of classes if it is raw.
        self._canvas = torch.zeros(4)
        self._outputs: int | None = None
        #: Whether the labels still have their file's ids, and the model's number for each of those.
        self._has_ids, self._numbers = False, dict[int, int]()

    @property
    def _rule(self) -> Rule:
        canvas = self._canvas
        if hasattr(self, "setup"):
            canvas = _canvas_of(self.setup.shape, self.setup.device)
        nms = self._nms if self._outputs else 1
        return Rule(self._threshold, self._margin, self._iou, nms, canvas)

    @classmethod
    def recognises(cls, labels: NDArray[Any] | None, options: fuzzcore.TaskOptions) -> bool:
        return label_reading.are_boxes(labels)

    def place_labels(
        self, labels: NDArray[Any], placements: Sequence[fuzzcore.Placement]
    ) -> NDArray[Any]:
        rows = label_reading.placed_boxes(labels, placements, self._objects)
        slots = torch.stack([pad(row, (0, 0, 0, self._slots - len(row))) for row in rows])
        self._has_ids = not self.options.classes.names
        if not self._has_ids:
            ids = label_reading.classes_of(slots)
            self._numbers = label_reading.numbers_by_name(
                ids, self._categories, self.options.classes
            )
            slots = self.renumber(slots)
        return slots.numpy()

    def renumber(self, labels: Tensor) -> Tensor:
        numbers, self._numbers = self._numbers, {}
        return label_reading.renumbered(labels, numbers)

    def decode(self, output: fuzzcore.Output) -> fuzzcore.Decoded:
        if len(output.shape) != 3:
            raise fuzzcore.InputError(
                "the task detection is for images, and the seeds are none.",
                "Save them as image files, or as NxHxW or NxHxWxC.",
            )
        count = max(256, _CANDIDATES_PER_OBJECT * self._objects)
        details, self._outputs = candidates.read_candidates(output, count)
        self._canvas = _canvas_of(output.shape, details.device)
        scores = candidates.summary(details, self._rule.nms, max(output.shape[1:]))
        return fuzzcore.Decoded(scores, details)

    def predict(self, decoded: fuzzcore.Decoded) -> Tensor:
        """Return the detections after NMS, also those that are just below the threshold."""
        assert decoded.details is not None
        least = self._threshold - self._margin
        return candidates.detections(decoded.details, least, self._rule.nms, self._objects)

    def calibrate(
        self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, answer: fuzzcore.Answer
    ) -> None:
        """Refuse boxes in another form, and find out how the model numbers the labels' classes."""
        found = answer.predicted.clone()
        found[found[..., LOGIT] < self._threshold] = -1
        _require_corners(found[found[..., candidates.CLASS] >= 0], model.space.shape)
        if not seeds.labelled:
            return
        if self._has_ids:
            self._numbers = label_reading.numbers_by_answers(
                seeds.labels, found, self._categories, self._outputs
            )
            self.class_names = label_reading.class_names(self._numbers, self._categories)
        if not self.options.force:
            slots = label_reading.renumbered(seeds.labels, self._numbers)
            pairs = label_reading.class_pairs(slots, found)
            label_reading.require_agreement(pairs)
            if self._has_ids and not self.options.label_form.get("has_ids", True):
                # The names were numbered in their sorted order, which may suit only some classes.
                for number in sorted({own for own, _ in pairs}):
                    label_reading.require_agreement([pair for pair in pairs if pair[0] == number])
        if self._has_ids and self.class_names:
            own, number = next(iter(self._numbers.items()), (0, 0))
            fuzzcore.log.info(
                f"going by its answers, the model has the labels' first class, "
                f"'{self._categories.get(own, own)}', as its class {number}. "
                "--classes sets their order."
            )

    def reference(self, answer: fuzzcore.Answer, labels: Tensor | None) -> Tensor:
        rule, found = self._rule, answer.predicted.nan_to_num()
        if labels is None:
            return expected.own_answers(found, rule, self._slots)
        least = rule.threshold if self._outputs else expected.least_to_test(answer.scores, rule)
        return expected.right_answers(found, labels, rule, least)

    def tests_enough(self, references: Tensor) -> bool:
        return expected.are_varied(references)

    def check_seeds(self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds) -> Tensor:
        """Take every seed, since a false object can appear in any. Refuse a model that is blind."""
        tested = int(layout.has_role(seeds.labels, *layout.MUST_STAY).sum())
        missed = int(layout.has_role(seeds.labels, Role.MISSED).sum())
        hint = (
            f"{model.advice} Check --bgr, that its boxes are x1, y1, x2, y2, and that its scores "
            "pass --threshold by the margin."
        )
        if missed and not (tested or self.options.force):
            cause = f"the model clearly finds none of the {missed:,} labelled objects."
            raise fuzzcore.InputError(cause, f"{hint} To fuzz it as it is, pass --force.")
        if not tested:
            fuzzcore.log.warning(
                f"the model is sure of no object in the seeds. Only false ones are sought.\n{hint}"
            )
        elif missed:
            fuzzcore.log.info(
                f"the model finds {tested:,} of the {tested + missed:,} labelled objects."
            )
        return self.is_finite(seeds.scores)

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        rule, slots = self._rule, layout.in_use(trial.labels)
        losses = rule.loss_margins(slots, trial.details)
        gains, false = rule.false_boxes(slots, trial.details)
        worst, goals = torch.cat([gains[:, None], losses], 1).max(1)
        ranked, outcomes = trial.seed_scores[:, : candidates.RANKS], torch.zeros_like(goals)
        # An answer that was sure and has only just crossed the threshold is no finding. But it
        # fails, so that a model whose scores never leave the margin cannot pass a gate.
        crossed = rule.have_crossed(
            slots, losses, gains, ranked if self.setup.seeds.labelled else None
        )
        goals = goals.where(worst > 0, crossed.byte().argmax(1))
        failed = (worst > 0) | crossed.any(1)
        if len(rows := failed.nonzero()[:, 0]):
            lost, is_false = (goals[rows] - 1).clamp(min=0), goals[rows] == 0
            kinds, places = rule.kinds(slots[rows], lost, trial.predicted[rows])
            classes = slots[rows, lost, layout.CLASS].where(
                kinds != Kind.RELABELLED, trial.predicted[rows, places, candidates.CLASS]
            )
            classes = classes.where(~is_false, false[rows, candidates.CLASS]).long()
            kinds = kinds.masked_fill(is_false, Kind.APPEARED)
            outcomes[rows] = (classes * _MOST_SLOTS + lost) * len(Kind) + kinds
        slack = self._slack(losses, gains / LOSS_PREFERENCE, ranked)
        return fuzzcore.Verdict(failed, outcome=outcomes, severity=worst.clamp(min=0), slack=slack)

    def _slack(self, losses: Tensor, gains: Tensor, ranked: Tensor) -> Tensor:
        """Return the least share that is left of a seed's way to a failure.

        The seed's scores do not say which box each belongs to, so objects are paired by rank.
        """
        low, high = self._threshold - self._margin, self._threshold + self._margin
        is_tested = losses.isfinite()
        left = (-losses).clamp(max=SATURATED - low).where(is_tested, -1).sort(1, True).values
        ranks = torch.arange(left.shape[1], device=left.device)
        ways = (ranked[:, ranks.clamp(max=ranked.shape[1] - 1)] - low).maximum(left)
        shares = (left / ways).where(ranks < is_tested.sum(1, keepdim=True), torch.inf)
        way = high - ranked.where(ranked < low, -SATURATED).amax(1)
        return shares.amin(1).minimum((-gains).clamp(max=high + SATURATED) / way).nan_to_num(0, 1)

    def describe(self, outcome: int) -> str:
        kind, slot, number = _parts(outcome)
        return _SYMPTOMS[kind].format(object=slot + 1, name=self.setup.class_name(number))

    def explain(
        self, outcome: int | None, seed_label: Tensor, label: Tensor, predicted: Tensor | None
    ) -> fuzzcore.Explanation:
        rule = self._rule
        kind = slot = number = place = box = None
        if outcome is not None and predicted is not None:
            kind, slot, number = _parts(outcome)
            if kind == Kind.APPEARED:
                false, slot = rule.false_boxes(label[None], predicted[None])[1][0], None
                place = int((predicted == false).all(1).byte().argmax())
                box = boxes.clipped(false, rule.canvas)
            else:
                lost = torch.tensor([slot], device=label.device)
                if kind != Kind.VANISHED:
                    place = int(rule.kinds(label[None], lost, predicted[None])[1])
                box = layout.visible_boxes(layout.in_use(label[None]), rule.canvas)[0, slot]
                number = int(label[slot, layout.CLASS])
        found = (
            None if predicted is None else overlays.of_detections(predicted, rule.threshold, place)
        )
        return fuzzcore.Explanation(
            kind="" if kind is None else kind.name.lower(),
            subject=number,
            box=None if box is None else overlays.rounded(box),
            seed=fuzzcore.Overlay(overlays.of_labels(seed_label, rule.canvas, slot)),
            expected=fuzzcore.Overlay(overlays.of_labels(label, rule.canvas, slot)),
            predicted=None if found is None else fuzzcore.Overlay(found),
        )

    def labels_to_json(self, labels: NDArray[Any]) -> Sequence[Any]:
        """Return the objects that must be found, in torchvision's form."""
        canvas = self._rule.canvas.cpu()
        images = (overlays.of_labels(torch.tensor(row), canvas) for row in labels)
        return [overlays.as_json([b for b in each if b.role == "tested"]) for each in images]

    def predictions_to_json(self, predicted: NDArray[Any]) -> Sequence[Any]:
        images = [overlays.of_detections(torch.tensor(row), self._threshold) for row in predicted]
        return [overlays.as_json(each) | {"scores": [box.score for box in each]} for each in images]

    def row_statistics(self, answer: fuzzcore.Answer, labels: Tensor) -> Tensor:
        rule, found = self._rule, answer.predicted
        least = min(clear_change.logit(_LEAST_SCORE), self._threshold)
        if answer.details is not None:
            rows = answer.details.split(1)  # NMS of many weak boxes takes much memory.
            found = torch.cat(
                [candidates.detections(r, least, rule.nms, self._objects) for r in rows]
            )
        pairs = zip(found.nan_to_num(), labels, strict=True)
        return torch.stack([precision.image_statistics(*pair, rule.canvas) for pair in pairs])

    def score_of(self, statistics: Tensor) -> float | None:
        return precision.mean_average_precision(statistics)

    def move(self, labels: Tensor, matrices: Tensor) -> Tensor:
        return layout.moved(labels, matrices, self._rule.canvas)

    def loosen(self, labels: Tensor, pixels: Tensor) -> Tensor:
        return layout.loosened(labels, pixels, self._rule.canvas)

    def cover(self, labels: Tensor, covers: Tensor) -> Tensor:
        return layout.covered(labels, covers)

    def objects(self, labels: Tensor) -> Tensor:
        slots = layout.in_use(labels)
        is_object = layout.has_role(slots, *layout.IN_VIEW)
        classes = slots[..., layout.CLASS].where(is_object, -1)
        return torch.cat([layout.hulls(slots), classes[..., None]], -1)

    @property
    def goal_count(self) -> int:
        """Goal 0 is a false object, and goal `1 + slot` is the loss of that slot's object."""
        return 1 + self._objects

    def margins(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        rule, slots = self._rule, (goals - 1).clamp(min=0)
        objects = trial.labels.gather(1, slots[..., None].expand(-1, -1, layout.COLUMNS))
        margins = rule.loss_margins(objects, trial.details)
        if (goals == 0).any():
            gains = rule.false_boxes(trial.labels, trial.details)[0]
            margins = margins.where(goals > 0, gains[:, None])
        return margins

    def random_goals(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        """Draw one of each seed's objects or, if it has none, a false object."""
        is_tested = layout.has_role(labels[:, : self._objects], *layout.MUST_STAY)
        weights = torch.cat([~is_tested.any(1, keepdim=True), is_tested], 1).float()
        return torch.multinomial(weights, 1, generator=rng)[:, 0]

    def finding_margin(self, examples: fuzzcore.Trial, outcomes: Tensor) -> fuzzcore.FindingMargin:
        slots = outcomes // len(Kind) % _MOST_SLOTS
        goals = (1 + slots).clamp(max=self._objects) * (outcomes % len(Kind) != Kind.APPEARED)
        return fuzzcore.FindingMargin(
            lambda trial, findings: self.margins(trial, goals[findings, None])[:, 0]
        )


class KeepsObjects(OfOneTask):
    """Fail an image in which an object vanishes, is relabelled or moves, or a false one appears."""

    task = "detection"


def _canvas_of(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0.0, 0.0, shape[2], shape[1]], device=device)


def _parts(outcome: int) -> tuple[Kind, int, int]:
    """Return an outcome's kind, slot and class."""
    rest, kind = divmod(outcome, len(Kind))
    number, slot = divmod(rest, _MOST_SLOTS)
    return Kind(kind), slot, number


def _require_corners(found: Tensor, shape: Sequence[int]) -> None:
    """Refuse `[count, 6]` detections whose boxes are plainly not corners in pixels."""
    if len(found) and found[:, :4].abs().max() <= 2 < min(shape[1:]) / 4:
        problem = "shares of the image"
    elif (found[:, 2:4] < found[:, :2]).any(1).float().mean() > 0.1:
        problem = "places with a width and a height"
    else:
        return
    raise fuzzcore.InputError(
        f"the model's boxes look like {problem}.",
        "Make it return x1, y1, x2, y2 in the pixels of its input.",
    )
