"""A campaign's totals: the one object behind `--json`, the live view and the Python API."""

import dataclasses
import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, Literal, Self

import numpy as np

from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import typed
from fuzzcore.result import Result, gate

Stopped = Literal["samples", "queries", "time", "plateau", "signal", "error", "done"]

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Summary(Result):
    """Each attribute is a key of the JSON output; docs/results.md describes them."""

    model: str
    against: list[str]
    surrogates: list[str]
    task: str
    claim: str
    seeds: int
    seeds_skipped: int
    seeds_tried: int
    classes: int | None
    radius: float
    norm: str
    rng: int
    samples: int
    queries: int
    surrogate_queries: int
    rejected: int
    failures: int
    abstained: int
    findings: int
    seeds_broken: int
    class_pairs: int | None
    fixed: int
    dismissed: int
    seeds_dismissed: int
    failure_rate: dict[str, Any] | None
    regions: dict[str, dict[str, int]]
    seconds: float
    last_finding_seconds: float | None
    plateau_seconds: float
    coverage: dict[str, dict[str, Any]]
    queue: int
    mutators: dict[str, dict[str, Any]]
    claims: list[dict[str, Any]]
    confusion: list[list[int]] = field(repr=False)
    limits: dict[str, int | float | None]
    stopped: Stopped | None
    workers: int = 1
    gate: dict[str, Any] | None = None
    quality: dict[str, dict[str, float]] | None = None

    def gated(self, fail_above: float | None) -> Self:
        """With the verdict of `--fail-above` under `gate`."""
        if fail_above is None:
            return self
        # Skipped seeds count, or a worse model would pass by getting its weak seeds wrong.
        bad = self.seeds_broken - self.seeds_dismissed + self.seeds_skipped
        verdict = gate(bad, self.seeds + self.seeds_skipped, "broken or skipped", fail_above)
        if verdict["passed"] and self.seeds_tried < self.seeds:
            reason = (
                f"{self.seeds - self.seeds_tried:,} of {self.seeds:,} seeds were never tried; "
                "give the campaign a larger budget"
            )
            verdict = {"passed": False, "reason": reason}
        return dataclasses.replace(self, gate=verdict)

    def record(self) -> Record:
        facts = self.as_dict()
        return Record(
            facts, {"confusion": np.array(facts.pop("confusion"), np.int64).reshape(-1, 3)}
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return typed(cls, record.facts | {"confusion": record.arrays["confusion"].tolist()})


@dataclass(frozen=True)
class Measurement(Result):
    """The coverage of a test set. Each attribute is a key of the JSON output."""

    model: str
    inputs: int
    #: By criterion, `covered` and `total`.
    coverage: dict[str, dict[str, Any]]
    #: The same by criterion, and then by layer.
    layers: dict[str, dict[str, dict[str, Any]]]


def estimate_rate(mutator: str, failures: int, samples: int) -> dict[str, Any]:
    """The share of samples that fail, with Wilson's interval, which holds near 0 and 1 too."""
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    centre = (failures + z**2 / 2) / (samples + z**2)
    reach = z * math.sqrt(failures * (samples - failures) / samples + z**2 / 4) / (samples + z**2)
    return {
        "mutator": mutator,
        "rate": failures / samples,
        "low": centre - reach if failures else 0.0,
        "high": centre + reach if failures < samples else 1.0,
        "confidence": _CONFIDENCE,
    }
