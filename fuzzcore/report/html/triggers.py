"""The report's section on triggers: their findings, and what the inputs of those have in common."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header
from fuzzcore.report.format import first_few, ranges
from fuzzcore.report.html.gallery import Card, add_change, feature_at

_MOST_TRIGGERS, _MOST_EXAMPLES, _MOST_LISTED = 20, 100, 6
#: A change is common if this share of the examples have it, in the same direction. An example has a
#: change if that is at least the second share of its largest.
_COMMON_SHARE, _LARGE_SHARE = 0.75, 0.2


@dataclass(frozen=True)
class TriggerGroup:
    """What the page shows of one trigger."""

    name: str
    findings: int
    seeds: int
    symptoms: str
    #: What the examples have in common, in words.
    common: str
    #: A card for the mean seed and the mean example.
    means: Card


def trigger_groups(reader: FindingReader, records: Sequence[FindingRecord]) -> list[TriggerGroup]:
    """Return the triggers with the most findings among these records, the commonest first."""
    by_trigger = defaultdict(list)
    for record in records:
        if record.trigger:
            by_trigger[record.trigger].append(record)
    groups = sorted(by_trigger.values(), key=len, reverse=True)[:_MOST_TRIGGERS]
    return [_group(reader, group) for group in groups]


def _group(reader: FindingReader, records: Sequence[FindingRecord]) -> TriggerGroup:
    closest = sorted(records, key=lambda record: record.distance)[:_MOST_EXAMPLES]
    findings = list(map(reader.finding, closest))
    inputs, seeds = (np.stack([getattr(each, n) for each in findings]) for n in ("input", "seed"))
    means = Card(replace(findings[0], input=inputs.mean(0), seed=seeds.mean(0)), "", "", "", [])
    if reader.header.input_kind != "table":
        add_change(means, reader.header)
    symptoms = Counter(record.symptom for record in records).most_common()
    return TriggerGroup(
        name=records[0].trigger,
        findings=len(records),
        seeds=len({record.seed for record in records}),
        symptoms=first_few([f"{text} ({count:,})" for text, count in symptoms], _MOST_LISTED),
        common=_in_common(reader.header, inputs, seeds),
        means=means,
    )


def _in_common(header: Header, inputs: NDArray[Any], seeds: NDArray[Any]) -> str:
    """Say which values most of these `[rows, *shape]` examples change in the same direction."""
    changes = (inputs - seeds).reshape(len(inputs), -1)
    if header.input_kind == "table":  # Features have different units.
        changes = changes / (np.ptp(np.concatenate([inputs, seeds]), axis=0) + 1e-30)
    least = _LARGE_SHARE * np.abs(changes).max(1, keepdims=True)
    rises, falls = ((sign * changes > least).mean(0) >= _COMMON_SHARE for sign in (1, -1))
    is_common = (rises | falls).reshape(inputs.shape[1:])
    if not is_common.any():
        return "No change is common to most of them, so the trigger may be a pattern in any place."
    if header.input_kind == "table":
        texts = []
        for column in np.flatnonzero(is_common).tolist():
            feature, values = feature_at(header, column), inputs[:, column]
            span = " to ".join(dict.fromkeys(map(feature.text, (values.min(), values.max()))))
            texts.append(f"{'raise' if rises[column] else 'lower'} {feature.name} (now {span})")
        return f"Most of them {first_few(texts, _MOST_LISTED)}."
    axes = {"rows": -2, "columns": -1} if header.input_kind == "image" else {"positions": -1}
    places = is_common.nonzero()
    where = (f"{name} {ranges(np.unique(places[axis]).tolist())}" for name, axis in axes.items())
    moves = {"raise": rises.sum(), "lower": falls.sum()}
    what = (f"{verb} the same {count:,} values" for verb, count in moves.items() if count)
    return f"Most of them {' and '.join(what)}, in {' and '.join(where)}."
