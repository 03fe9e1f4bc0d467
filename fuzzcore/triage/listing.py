"""The `findings` command: selecting findings, and giving them as JSON without their examples."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from fuzzcore.corpus.reader import FindingReader, open_findings
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import RETIRED
from fuzzcore.corpus.storage.structs import without_garbage_collection
from fuzzcore.errors import InputError
from fuzzcore.triage.filters import Filters, Names
from fuzzcore.util.paths import without_folders
from fuzzcore.util.result import Result


@dataclass(frozen=True)
class Findings(Result):
    """The result of `fuzzcore.findings`. It can be counted, indexed and iterated like its list."""

    findings: list[dict[str, Any]]

    def __len__(self) -> int:
        return len(self.findings)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.findings)

    def __getitem__(self, place: Any) -> Any:
        return self.findings[place]


@dataclass
class Listing:
    """Some findings of a corpus. Nothing here reads a record, so the snapshot may be closed."""

    reader: FindingReader
    #: In the order of the seeds.
    findings: Sequence[FindingRecord]
    #: How many findings there were before the filters.
    total: int
    #: False if none of the findings can be dismissed, which saves testing each.
    may_have_dismissed: bool = True

    @cached_property
    def shared_text(self) -> Callable[[str], str]:
        """A function that gives a finding's text as an export has it: without folders."""
        is_older_format = bool(self.reader.records.changes)
        return cache(without_folders) if is_older_format else str

    @cached_property
    def seed_rows(self) -> list[int]:
        """Each seed's row in the user's data. A list is quicker to index than an array."""
        return list(self.reader.table.rows.tolist())

    @cached_property
    def seed_names(self) -> list[str]:
        return self.reader.table.names or list(map(str, self.seed_rows))

    def as_json(self, findings: Sequence[FindingRecord]) -> list[dict[str, Any]]:
        """Return the attributes of `Finding` for each of `findings`, without the two arrays."""
        reader, text = self.reader, self.shared_text
        seed_rows, seed_names, must_test = self.seed_rows, self.seed_names, self.may_have_dismissed
        items = [
            {
                "id": each.id,
                "seed_index": seed_rows[each.seed],
                "seed_name": seed_names[each.seed],
                "label": each.label,
                "predicted": each.predicted,
                "confidence": each.confidence,
                "against": each.against,
                "outcome": each.outcome,
                "symptom": text(each.symptom),
                "distance": each.distance,
                "mutator": each.mutator,
                "steps": text(each.steps),
                "oracle": each.oracle,
                "region": each.region,
                "dismissed": must_test and each in reader.dismissals,
                "trigger": each.trigger,
                "uncounted": each.uncounted or "",
                "kind": each.explanation.kind if each.explanation else "",
                "box": each.explanation.box if each.explanation else None,
            }
            for each in findings
        ]
        if reader.header.task.has_classes and reader.class_names:
            class_name = cache(reader.class_name)
            for item in items:
                item["label_name"] = class_name(item["label"])
                item["predicted_name"] = class_name(item["predicted"])
        elif reader.header.task.has_values and reader.header.outputs == 1:
            for item in items:
                item["label"], item["predicted"] = item["label"][0], item["predicted"][0]
                item["against"] = [answer[0] for answer in item["against"]]
        return items


def read_listing(
    corpus: str | os.PathLike[str], filters: Filters, fixed: bool, uncounted: bool
) -> Listing:
    """Read the current, the `fixed` or the `uncounted` findings that pass the filters."""
    if fixed and uncounted:
        raise InputError("--fixed and --uncounted name two different lists.", "Pass one of them.")
    with open_findings(Path(corpus).expanduser(), with_totals=False) as reader:
        stored: list[Any] = (
            reader.uncounted if uncounted else reader.listed(RETIRED if fixed else "")
        )
    if fixed:
        stored = [finding for finding in stored if finding.retired_as == "fixed"]
    may_have_dismissed = bool(filters.dismissed and reader.dismissals.judged)
    return Listing(reader, filters.apply(stored, reader), len(stored), may_have_dismissed)


def findings(
    corpus: str | os.PathLike[str],
    *,
    label: Names = None,
    predicted: Names = None,
    mutator: Names = None,
    oracle: Names = None,
    region: Names = None,
    max_distance: float | str | None = None,
    closest: int | str | None = None,
    dismissed: bool = False,
    fixed: bool = False,
    uncounted: bool = False,
) -> Findings:
    """List every finding that passes the filters, which are those of `export`.

    This reads no example, needs neither the model nor torch, and works while the campaign runs.

    Args:
        corpus: The campaign's folder, or a pack.
        label: Keep findings of this true class, given by name or number. If an answer has several
            classes, as a detector's has, this is the class that the finding is about.
        predicted: Keep findings that the model took for this class.
        mutator: Keep findings that this mutator made.
        oracle: Keep findings that this oracle failed. "exception" means that the model raised.
        region: Keep findings in this region: "ball" or "transform".
        max_distance: Keep findings at most this far from their seeds, such as 2 or "8/255".
        closest: Of the findings that pass the other filters, keep only this many of the closest.
        dismissed: Whether to include dismissed findings.
        fixed: List the findings of earlier models that the current model gets right, in place of
            the current model's findings.
        uncounted: List the findings that do not count since the campaign changed, in place of those
            that do.

    Returns:
        A result whose `findings` has a dict for each finding, in the order of the seeds. A dict
        has the attributes of `Finding` as JSON, except `input` and `seed`. The result can also be
        counted, indexed and iterated, as that list can.

    Raises:
        InputError: If the corpus cannot be read, or if a filter names something that the campaign
            does not have.
    """
    filters = Filters(label, predicted, mutator, oracle, region, max_distance, closest, dismissed)
    with without_garbage_collection():
        listing = read_listing(corpus, filters, fixed, uncounted)
        return Findings(listing.as_json(listing.findings))
