"""The filters with which `findings` and `export` select findings."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import EXCEPTION
from fuzzcore.errors import InputError, log, suggest
from fuzzcore.inputs.classes import ClassNames
from fuzzcore.util.parsing import parse_count, parse_number

Names = str | int | Iterable[str | int] | None
F = TypeVar("F", bound=FindingRecord)
_MOST_CLASSES_IN_HINT = 30


@dataclass(frozen=True)
class Filters:
    """The filters as the user gave them. `fuzzcore.export` describes each."""

    label: Names = None
    predicted: Names = None
    mutator: Names = None
    oracle: Names = None
    region: Names = None
    max_distance: float | str | None = None
    closest: int | str | None = None
    dismissed: bool = False

    def apply(self, findings: list[F], reader: FindingReader) -> list[F]:
        """Return the findings that pass every filter, in their old order.

        Raise InputError if a filter names something that the campaign does not have.
        """
        task = reader.header.task
        subjects = set() if task.has_classes else set(map(_subject, findings)) - {None}
        # Without findings, nothing shows whether they would each be about one class.
        has_subjects = bool(subjects) or (task.answer_kind == "other" and not findings)
        if not self.dismissed and reader.dismissals.judged:
            kept = [finding for finding in findings if finding not in reader.dismissals]
            if left_out := len(findings) - len(kept):
                log.info(
                    f"{left_out:,} dismissed findings are left out. --dismissed includes them."
                )
            findings = kept
        for key in ("label", "predicted", "mutator", "oracle", "region"):
            names = _as_texts(getattr(self, key))
            if names and task.has_gallery and key in ("label", "predicted"):
                findings = _with_identity(findings, key, names, reader)
            elif names and has_subjects and key in ("label", "predicted"):
                classes = _subject_numbers(key, names, reader, subjects)
                findings = [finding for finding in findings if _subject(finding) in classes]
            elif names:
                accepted = _accepted_values(key, names, reader)
                findings = [finding for finding in findings if getattr(finding, key) in accepted]
        return _nearest(findings, self.max_distance, self.closest)


def _with_identity(
    findings: list[F], key: str, names: Sequence[str], reader: FindingReader
) -> list[F]:
    """Return the findings whose label or prediction is one of these identities."""
    if key == "label" and not reader.header.labelled:
        raise InputError("--label names an identity, and the seeds have none.", "Leave it out.")
    identities = [str(getattr(finding, key)) for finding in findings]
    known = {str(getattr(finding, key)) for finding in reader.findings}.union(identities)
    if unknown := [name for name in names if name not in known]:
        log.info(f"no finding has --{key} {unknown[0]}.")
    return [finding for finding, name in zip(findings, identities, strict=True) if name in names]


def _subject(finding: FindingRecord) -> int | None:
    return finding.explanation.subject if finding.explanation else None


def _subject_numbers(
    key: str, names: Sequence[str], reader: FindingReader, subjects: Iterable[Any]
) -> list[int]:
    """Return the classes that a filter names, for a task whose answers have several classes."""
    if key == "predicted":
        raise InputError(
            f"--predicted names one class, and an answer of the task '{reader.header.task.name}' "
            "is not one class.",
            "Use --label, which keeps the findings that are about a class.",
        )
    # The number of such a model's scores does not show how many classes it has.
    count = len(reader.class_names or ()) or ClassNames.MOST
    return _numbers_of(key, names, reader, max(count, max(subjects, default=0) + 1))


def _as_texts(value: Names) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(each) for each in value]
    return [] if value is None else [str(value)]


def _accepted_values(key: str, names: Sequence[str], reader: FindingReader) -> Sequence[object]:
    """Return the values of a finding's attribute `key` that the user's filter accepts."""
    if key in ("label", "predicted"):
        return _class_numbers(key, names, reader)
    components = reader.header.components
    declared = [
        name.partition("/")[2] for name in components.declared if name.startswith("oracle/")
    ]
    known = {
        "mutator": list(components.mutators),
        # A removed oracle keeps its declaration, and has uncounted findings.
        "oracle": list(dict.fromkeys([*components.oracles, *declared, EXCEPTION])),
        "region": ["ball", "transform"],
    }[key]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"the campaign has no {key} '{unknown[0]}'.", suggest(unknown[0], known))
    return names


def _class_numbers(key: str, names: Sequence[str], reader: FindingReader) -> list[int]:
    """Return the classes with these names or numbers. Several classes may share a name."""
    task = reader.header.task
    if not task.has_classes:
        raise InputError(
            f"--{key} names a class, and the answers of the task '{task.name}' are not classes.",
            "Leave it out.",
        )
    count = max(reader.header.outputs, len(reader.class_names or ()))
    return _numbers_of(key, names, reader, count)


def _numbers_of(key: str, names: Sequence[str], reader: FindingReader, count: int) -> list[int]:
    """Return the numbers for `names` among `count` classes, or raise for an unknown name."""
    by_name = defaultdict(list)
    for number in range(count):
        by_name[reader.class_name(number).casefold()].append(number)
    known = {str(number): [number] for number in range(count)} | dict(by_name)
    if unknown := [name for name in names if name.casefold() not in known]:
        can_list = count <= _MOST_CLASSES_IN_HINT
        hint = suggest(unknown[0], by_name) if can_list else f"Write a name, or 0 to {count - 1}."
        raise InputError(f"--{key} {unknown[0]} is no class of the model.", hint)
    return [number for name in names for number in known[name.casefold()]]


def _nearest(records: list[F], max_distance: object, closest: object) -> list[F]:
    """Return the `closest` nearest records that lie within `max_distance`, in their old order."""
    try:
        # Distances are float32, so a distance of 8/255 may be slightly above that number.
        limit = math.inf if max_distance is None else parse_number(max_distance) * (1 + 1e-6)
        count = len(records) if closest is None else parse_count(closest)
        if min(limit, count) < 0:
            raise ValueError("write a number from 0")
    except ValueError as error:
        raise InputError(
            "--max-distance or --closest is wrong.", f"{error}.".capitalize()
        ) from None
    if limit < math.inf:
        records = [record for record in records if record.distance <= limit]
    if count >= len(records):
        return records
    by_distance = np.argsort([record.distance for record in records], kind="stable")
    return [records[place] for place in sorted(by_distance[:count].tolist())]
