"""The report's gallery, in which each finding is a card.

A card has two parts. The task's kind of answer decides how the answers are worded, and the kind of
input decides how the change is shown.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from fuzzcore.corpus.overlays import svg, words
from fuzzcore.corpus.overlays.scene import Scene, scene_of
from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import Finding, FindingRecord
from fuzzcore.corpus.schema.header import Header
from fuzzcore.inputs.features import Feature
from fuzzcore.inputs.pictures import EXACT_SIDE, close_up_of, pictures_of
from fuzzcore.inputs.scores import class_probabilities, confidences
from fuzzcore.report.format import first_few, percent

_MOST_CARDS, _MOST_BYTES = 1500, 7_000_000
_MARKUP_BYTES_PER_CARD = 900
#: A card shows at most this many changed features, values of an answer, and characters of JSON.
_MOST_CHANGES, _MOST_VALUES, _MOST_CHARACTERS = 12, 4, 200
#: The size of a signal's plot. It must match the `viewBox` in page.html.
_PLOT_WIDTH, _PLOT_HEIGHT = 100, 60
_MOST_CHANNELS = 3


@dataclass
class Card:
    """What the page shows of one finding."""

    finding: Finding
    #: The heading, by which the gallery can be filtered: a class pair, a kind, or the symptom.
    title: str
    #: The answers for the seed and for the mutant.
    before: str
    after: str
    remarks: list[str]
    #: The seed, the mutant and their difference. For an image each is a data URL, and for a signal
    #: each is a list of SVG polylines.
    figures: list[str] | list[list[str]] = field(default_factory=list)
    #: How many times the difference is magnified.
    magnification: float = 1.0
    #: For a row of a table: each changed feature's name, old value and new value.
    changes: list[tuple[str, str, str]] = field(default_factory=list)
    #: The boxes and masks to draw, until `add_change` has drawn them.
    scene: Scene | None = None
    #: The SVG over the seed and over the mutant, and what a legend must explain of it.
    overlays: Sequence[Markup] = ()
    parts: set[str] = field(default_factory=set)
    #: The data URL of the part of the mutant that the finding is about, if that is small.
    close_up: str = ""

    @property
    def size(self) -> int:
        """An estimate of the bytes that the card adds to the page."""
        texts = self.finding.steps, self.finding.seed_name, self.title, self.before, self.after
        # Escaping and repetition in the markup roughly double the text.
        text_bytes = 2 * len(repr((texts, self.changes, self.remarks)))
        figures = *self.figures, *self.overlays, self.close_up
        return _MARKUP_BYTES_PER_CARD + text_bytes + sum(len(str(each)) for each in figures)


def make_cards(reader: FindingReader) -> list[Card]:
    """Return cards for as many findings as fit on the page, with the closest first."""
    header = reader.header
    cards: list[Card] = []
    size = 0
    for record in _most_varied_first(reader)[:_MOST_CARDS]:
        card = new_card(reader, record)
        add_change(card, header)
        size += card.size
        if cards and size > _MOST_BYTES:
            break
        cards.append(card)
    return sorted(cards, key=lambda card: card.finding.distance)


def new_card(reader: FindingReader, record: FindingRecord) -> Card:
    """Return a card with a finding's answers in words, and without its change."""
    header, explanation, names = reader.header, record.explanation, reader.class_names or ()
    card = _CARD_FOR_ANSWERS[header.task.answer_kind](reader, record)
    if explanation is None:
        return card
    # The heat map of a task with classes finds its cards by their class pairs.
    if not header.task.has_classes and (title := words.title_of(explanation, names)):
        card.title = title
        card.remarks.insert(0, record.symptom)
    if header.input_kind == "image":
        card.scene = scene_of(explanation, header.space["shape"], names)
        card.remarks += words.remarks_on(card.scene)
    return card


def legend_of(cards: Iterable[Card]) -> Markup | None:
    """Return the legend for the overlays of some cards, or None if they have none."""
    drawn = [card.parts for card in cards if card.overlays]
    return svg.legend(set().union(*drawn)) if drawn else None


def add_change(card: Card, header: Header) -> None:
    """Have a card show how its example differs from its seed, as suits the kind of input."""
    _CHANGE_FOR_INPUTS[header.input_kind](card, header)


def _most_varied_first(reader: FindingReader) -> list[FindingRecord]:
    """Order the findings so that a gallery that is cut short still shows every kind of failure.

    Findings are grouped by mutator, oracle, outcome, trigger and true class. A kind and its class
    stand in for the outcome. The closest of each group comes first, then each second closest, and
    so on. Within such a round, a finding comes earlier if its seed has fewer closer findings.
    Outside the ball, a mutator's further findings on a seed come last, so that the page has an
    example for as many of its seeds as it can.
    """
    shown = set()
    group_counts, seed_counts, ranks = Counter[object](), Counter[int](), {}
    by_distance = sorted(reader.findings, key=lambda record: record.distance)
    for record in by_distance:
        true_class = record.label if reader.header.task.has_classes else None
        explanation = record.explanation
        way = (record.kind, explanation.subject) if explanation and record.kind else record.outcome
        group = record.mutator, record.oracle, way, record.trigger, true_class
        is_spare = record.region != "ball" and record.group in shown and group_counts[group] > 0
        ranks[record.key] = is_spare, group_counts[group], seed_counts[record.seed]
        shown.add(record.group)
        group_counts[group] += 1
        seed_counts[record.seed] += 1
    return sorted(by_distance, key=lambda record: ranks[record.key])


def class_pair(reader: FindingReader, label: int, predicted: int) -> str:
    """Return the title of a class pair. The heat map's cells find their cards by it."""
    return f"{reader.class_name(label)} → {reader.class_name(predicted)}"


def _card_for_classes(reader: FindingReader, record: FindingRecord) -> Card:
    """Return a card whose answers are class names, with their probabilities where known."""

    def answer(number: int, confidence: float | None) -> str:
        name = reader.class_name(number)
        return name if confidence is None else f"{name} ({percent(confidence)})"

    finding, scores = reader.finding(record), reader.table.scores
    seed_class = int(reader.table.labels[record.seed])
    has_scores = not reader.header.model_traits.get("gives_labels")
    seed_confidence = (
        confidences(class_probabilities(scores[[record.seed]], scores))[0] if has_scores else None
    )
    remarks = _other_answers(reader.header, list(map(reader.class_name, finding.against)))
    if finding.label != seed_class:  # A transformation may change the right class.
        remarks.insert(0, f"should be {reader.class_name(finding.label)}")
    is_pair = finding.label != finding.predicted
    return Card(
        finding,
        title=class_pair(reader, finding.label, finding.predicted) if is_pair else finding.symptom,
        before=answer(seed_class, seed_confidence),
        after=answer(finding.predicted, finding.confidence),
        remarks=remarks,
    )


def _card_for_values(reader: FindingReader, record: FindingRecord) -> Card:
    """Return a card whose answers are numbers, with their error."""

    def answer(values: Any, sign: str = "") -> str:
        return first_few([f"{value:{sign}.3g}" for value in np.atleast_1d(values)], _MOST_VALUES)

    finding = reader.finding(record)
    error = answer(np.subtract(finding.predicted, finding.label), "+")
    return Card(
        finding,
        title=finding.symptom,
        before=answer(reader.table.scores[record.seed]),
        after=answer(finding.predicted),
        remarks=[
            f"label {answer(finding.label)}, error {error}",
            *_other_answers(reader.header, list(map(answer, finding.against))),
        ],
    )


def _card_for_json(reader: FindingReader, record: FindingRecord) -> Card:
    """Return a card whose answers are the JSON that the task stored.

    The seed's answer is left empty, because only the task's plugin could decode it. A finding with
    an explanation gets short forms in place of JSON.
    """
    if explanation := record.explanation:
        shape, names = reader.header.space["shape"], reader.class_names or ()
        seed, expected, after = words.answers_of(
            explanation, record.label, record.predicted, shape, names
        )
        others = [words.short_form(each) or "…" for each in record.against]
        remarks = [f"should be {expected}"] if expected and not seed else []
        remarks += _other_answers(reader.header, others)
        return Card(reader.finding(record), record.symptom, seed, after, remarks)

    def answer(value: object) -> str:
        text = "no answer" if value is None else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"

    remarks = _other_answers(reader.header, list(map(answer, record.against)))
    if record.label is not None:
        remarks.insert(0, f"label {answer(record.label)}")
    return Card(reader.finding(record), record.symptom, "", answer(record.predicted), remarks)


def _other_answers(header: Header, answers: Sequence[str]) -> list[str]:
    """Return a remark for each model of --against, with its answer."""
    models = header.extra_models["against"]
    return [f"{model.name}: {answer}" for model, answer in zip(models, answers, strict=False)]


_CARD_FOR_ANSWERS = {
    "class": _card_for_classes,
    "values": _card_for_values,
    "other": _card_for_json,
}


def has_exact_pictures(header: Header) -> bool:
    """Return whether a campaign's images are small enough to be embedded without loss."""
    return bool(max(header.space["shape"][1:]) <= EXACT_SIDE)


def _add_pictures(card: Card, header: Header) -> None:
    """Give a card pictures of its seed, its example and their difference (mid-grey for none)."""
    scene, mutant = card.scene, card.finding.input
    card.figures, card.magnification = pictures_of(card.finding.seed, mutant, bool(scene))
    if scene:
        card.overlays, card.parts = svg.overlays_of(scene), svg.parts_of(scene)
        card.close_up = close_up_of(mutant, focus) if (focus := scene.focus) else ""
    card.scene = None  # The masks of many cards would take much memory.


def feature_at(header: Header, column: int) -> Feature:
    """Return one feature of a table. If the features have no names, it is named by its column."""
    features = header.space.get("features")
    return Feature(**features[column]) if features else Feature(f"x{column}")


def _add_changed_features(card: Card, header: Header) -> None:
    """Give a card the first few features in which its row of a table differs from its seed."""
    seed, mutant = card.finding.seed, card.finding.input
    changed = np.flatnonzero(mutant != seed).tolist()
    for column in changed[:_MOST_CHANGES]:
        feature = feature_at(header, column)
        old, new = feature.text(seed[column]), feature.text(mutant[column])
        card.changes.append((feature.name, old, new))
    if len(changed) > _MOST_CHANGES:
        card.remarks.append(f"{len(changed) - _MOST_CHANGES:,} more changed")


def _add_plots(card: Card, header: Header) -> None:
    """Give a card plots of its seed, its example and their difference, along the last axis.

    Each of the most changed channels gets a line.
    """
    length = header.space["shape"][-1]
    both = np.stack([card.finding.seed, card.finding.input]).astype(float).reshape(2, -1, length)
    if (channels := both.shape[1]) > _MOST_CHANNELS:
        change_by_channel = np.abs(both[1] - both[0]).sum(1)
        both = both[:, np.sort(change_by_channel.argsort()[-_MOST_CHANNELS:])]
        card.remarks.append(f"the {_MOST_CHANNELS} most changed of {channels:,} channels")
    seed, mutant = (both - both.min()) / (np.ptp(both) or 1)
    change = mutant - seed
    if change.any():
        card.magnification = 0.5 / float(np.abs(change).max())
    plots = seed, mutant, 0.5 + card.magnification * change
    card.figures = [[_polyline(channel) for channel in plot] for plot in plots]


def _polyline(values: NDArray[np.float64]) -> str:
    """Return the SVG points for `[length]` values in 0..1.

    A long signal is cut into slices. Both extremes of each slice are drawn, so no spike is lost.
    """
    slices = min(len(values), _PLOT_WIDTH)
    starts = np.arange(slices) * len(values) // slices
    extremes = np.stack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)])
    xs = np.linspace(0, _PLOT_WIDTH, slices).repeat(2)
    ys = _PLOT_HEIGHT * (1 - extremes.T.ravel())
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))


_CHANGE_FOR_INPUTS = {"image": _add_pictures, "table": _add_changed_features, "signal": _add_plots}
