"""A campaign's totals: the one object behind `--json`, the live view and the Python API."""

import dataclasses
import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, Literal, Self

import numpy as np

from fuzzcore.corpus.records import Record, expect
from fuzzcore.corpus.schema import typed
from fuzzcore.result import Result, gate
from fuzzcore.units import rounded_up

Stopped = Literal["samples", "queries", "time", "plateau", "signal", "error", "done"]

_CONFIDENCE = 0.95
#: Samples a seed, with which a search that is fair to all seeds has made every real attempt.
_PLENTY = 2000
#: For each kind of seed in `doubts`: how many times it counts against a gate, and why.
_DOUBTS = {
    "unsearched": (1, "had no real attempt"),
    "label_only": (1, "get only a class from the model, which cannot guide a search of this ball"),
    "unconfirmed": (1, "failed by too little to store, or not again"),
    "unjudged": (1, "had other failures than the dismissed ones"),
    "late": (2, "first broke in the last half of the queries, and count twice more"),
}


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
    doubts: dict[str, int | bool]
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
        if verdict["passed"] and (doubt := self._doubt(bad, fail_above)):
            verdict = {"passed": False, "reason": f"inconclusive: {verdict['reason']}, but {doubt}"}
        return dataclasses.replace(self, gate=verdict)

    def _doubt(self, bad: int, most: float) -> str | None:
        """Why more search could plausibly fail the gate, and what to do about that."""
        doubts, total = self.doubts, self.seeds + self.seeds_skipped
        more = doubts["queries"]
        budget = (
            f"Give it a larger budget: `fuzzcore resume` with --queries {more}, "
            f"or a new run with --queries {rounded_up(self.queries + more)}"
        )
        if (doubts["untried"] or doubts["unsearched"]) and self.samples >= _PLENTY * self.seeds:
            budget += (
                ". Others have had plenty, so it may be quicker to give every seed its turns, with "
                "--scheduler promising, or to raise a --radius or range that leaves some unchanged"
            )
        if not gate(bad + doubts["label_only"], total, "", most)["passed"]:
            return (
                f"{doubts['label_only']:,} {_DOUBTS['label_only'][1]}, whatever the budget. "
                "Have it return unrounded scores, such as logits or an estimator's "
                "decision_function. If it has none, a gate on this ball can fail but not pass"
            )
        if self.stopped == "error":
            return f"the campaign ended in an error, or was killed. {budget}"
        if doubts["untried"]:
            return f"{doubts['untried']:,} of {self.seeds:,} seeds were never tried. {budget}"
        at_risk = sum(weight * doubts[key] for key, (weight, _) in _DOUBTS.items())
        if not gate(min(bad + at_risk, total), total, "", most)["passed"]:
            parts = (
                f"{doubts[key]:,} {words}" for key, (_, words) in _DOUBTS.items() if doubts[key]
            )
            return f"more could be: {'; '.join(parts)}. {budget}"
        if doubts["one_class"]:
            what = "class" if self.classes else "output"
            return (
                f"the model has given every input the same {what}, as a dead model would. "
                f"Add a seed with another {what}. {budget.replace('Give', 'Or give')}"
            )
        if doubts["no_skill"]:
            return (
                "an output of the model fits the seeds' labels no better than a constant, "
                "whatever the budget. "
                "Check its weights, --mean and --std, or use more seeds, whose labels vary more"
            )
        return None

    def record(self) -> Record:
        facts = self.as_dict()
        return Record(
            facts, {"confusion": np.array(facts.pop("confusion"), np.int64).reshape(-1, 3)}
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        expect(
            record.facts["doubts"].keys()
            >= {*_DOUBTS, "untried", "one_class", "no_skill", "queries"}
        )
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
