"""Inputs as pictures inside the page."""

import base64
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import Finding, FindingRecord
from fuzzcore.inputs.features import Feature
from fuzzcore.inputs.scores import confidences
from fuzzcore.report.format import percent

#: Larger inputs are compressed, and scaled down to the second.
_EXACT_SIDE, _LONGEST_SIDE = 64, 256


def is_exact(shape: tuple[int, ...]) -> bool:
    return max(shape[-2:]) <= _EXACT_SIDE


def picture(values: NDArray[Any]) -> str:
    """A data URL for values in 0..1. Of channels that are no colours, the mean shows."""
    values = values.reshape(-1, *values.shape[-2:])
    values = values.transpose(1, 2, 0) if len(values) == 3 else values.mean(0)
    image = Image.fromarray(np.rint(255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8))
    file, kind = io.BytesIO(), "png" if is_exact(image.size) else "jpeg"
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def difference(mutant: NDArray[Any], seed: NDArray[Any]) -> tuple[str, float]:
    """Around mid-grey, and by how much it is magnified. A few large changes hide no others."""
    change = mutant - seed
    sizes = np.abs(change[change != 0])
    factor = 1 / float(np.quantile(sizes, 0.99)) if len(sizes) else 1.0
    return picture(0.5 + 0.5 * factor * change), factor


_MOST_CARDS, _MOST_BYTES = 1500, 7_000_000
_BYTES_OF_MARKUP = 900
_MOST_CHANGES, _MOST_VALUES = 12, 4


@dataclass
class Card:
    finding: Finding
    #: What the filter calls its class pair or, in a regression, its symptom.
    kind: str
    #: The answers for the seed and for the mutant, and what else is to be said of them.
    before: str
    after: str
    remarks: list[str]
    #: Of the seed, the mutant and the difference, with the magnification.
    pictures: list[str] = field(default_factory=list)
    factor: float = 1.0
    #: For rows: each changed feature, with its old and its new value.
    changes: list[tuple[str, str, str]] = field(default_factory=list)


def kind_of(listed: FindingReader, label: object, predicted: object, symptom: str) -> str:
    if isinstance(label, int) and isinstance(predicted, int) and label != predicted:
        return f"{listed.class_name(label)} → {listed.class_name(predicted)}"
    return symptom


def features_of(listed: FindingReader) -> list[Feature]:
    space = listed.header.space
    known = [Feature(**feature) for feature in space.get("features", ())]
    return known or [Feature(f"x{number}") for number in range(space["shape"][0])]


def cards(listed: FindingReader) -> list[Card]:
    """The closest first."""
    chosen, size = list[Card](), 0
    features = features_of(listed) if len(listed.header.space["shape"]) == 1 else []
    for entry in _by_interest(listed):
        card = _card(listed, entry, features)
        texts = card.finding.steps, card.finding.seed_name, card.kind, card.before, card.after
        size += _BYTES_OF_MARKUP + 2 * len(repr((texts, card.changes, card.remarks)))
        size += sum(map(len, card.pictures))
        if chosen and (size > _MOST_BYTES or len(chosen) == _MOST_CARDS):
            break
        chosen.append(card)
    return sorted(chosen, key=lambda card: card.finding.distance)


def _by_interest(listed: FindingReader) -> Iterator[FindingRecord]:
    """The closest of each kind and mutator, then the second closest, with seeds taking turns."""
    groups, seeds, ranked = Counter[object](), Counter[int](), []
    for entry in sorted(listed.entries, key=lambda entry: entry.distance):
        is_class = isinstance(entry.label, int)
        group = entry.mutator, entry.oracle, entry.outcome, entry.label if is_class else None
        ranked.append(((groups[group], seeds[entry.seed]), entry))
        groups[group] += 1
        seeds[entry.seed] += 1
    return (entry for _, entry in sorted(ranked, key=lambda pair: pair[0]))


def _card(listed: FindingReader, entry: FindingRecord, features: Sequence[Feature]) -> Card:
    finding, table = listed.finding(entry), listed.table
    own = table.scores[entry.seed]
    if listed.header.settings["task"] == "classification":
        has_scores = not listed.header.habits.get("gives_labels")
        sureness = confidences(own[None], table.scores)[0] if has_scores else None
        before = _sure(listed.class_name(int(table.labels[entry.seed])), sureness)
        after = _sure(listed.class_name(finding.predicted), finding.confidence)
        remarks = [f"should be {listed.class_name(finding.label)}"]
        remarks *= finding.label != table.labels[entry.seed].item()
        others = map(listed.class_name, finding.against)
    else:
        before, after = _values(own), _values(finding.predicted)
        error = _values(np.subtract(finding.predicted, finding.label), "+")
        remarks, others = (
            [f"label {_values(finding.label)}, error {error}"],
            map(_values, finding.against),
        )
    models = listed.header.others["against"]
    remarks += (f"{model.name}: {answer}" for model, answer in zip(models, others, strict=False))
    kind = kind_of(listed, entry.label, entry.predicted, entry.symptom)
    card = Card(finding, kind, before, after, remarks)
    if features:
        (changed,) = (finding.input != finding.seed).nonzero()
        card.changes = [
            (
                features[n].name,
                features[n].text(finding.seed[n]),
                features[n].text(finding.input[n]),
            )
            for n in changed[:_MOST_CHANGES]
        ]
        card.remarks += [f"{len(changed) - _MOST_CHANGES:,} more changed"] * (
            len(changed) > _MOST_CHANGES
        )
    else:
        change, card.factor = difference(finding.input, finding.seed)
        card.pictures = [picture(finding.seed), picture(finding.input), change]
    return card


def _sure(name: str, confidence: float | None) -> str:
    return name if confidence is None else f"{name} ({percent(confidence)})"


def _values(values: Any, sign: str = "") -> str:
    numbers = np.atleast_1d(values).tolist()
    shown = ", ".join(f"{number:{sign}.3g}" for number in numbers[:_MOST_VALUES])
    return shown + ", …" * (len(numbers) > _MOST_VALUES)
