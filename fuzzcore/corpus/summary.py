"""A campaign's totals: the one object behind `--json`, the live view and the Python API."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import Counters, ResumeState, SeedFlags
from fuzzcore.corpus.schema.findings import Dismissals, FindingRecord
from fuzzcore.corpus.schema.header import Components, Header, Region, typed
from fuzzcore.corpus.schema.proofs import Claims
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.storage.records import Record, expect
from fuzzcore.corpus.unresolved import doubts
from fuzzcore.inputs.features import domain_words
from fuzzcore.util.parsing import rounded_up
from fuzzcore.util.result import Result, gate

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


@dataclass(frozen=True)
class Counts:
    #: Over all origins.
    tally: Counters
    marks: SeedFlags
    #: `[mutators]`: the findings whose closest example each one made.
    held: NDArray[np.int64]
    coverage: Mapping[str, dict[str, Any]]
    queue: int
    entries: Sequence[FindingRecord]
    dismissals: Dismissals
    claims: Claims


def summarise(
    header: Header, table: SeedTable, progress: ResumeState, counts: Counts, stopped: Stopped | None
) -> Summary:
    tally, marks, settings = counts.tally, counts.marks, header.settings
    has_classes, names = settings["task"] == "classification", list(header.components.mutators)
    # Bare labels may go beyond the classes that were known at the start.
    classes = max(header.outputs, 1 + max((cell[1] for cell in tally.confusion), default=0))
    dismissed = counts.dismissals.seeds(counts.entries)
    return Summary(
        model=header.model,
        against=[model.name for model in header.others["against"]],
        surrogates=[model.name for model in header.others["surrogate"]],
        task=settings["task"],
        claim=claim_of(header),
        seeds=int(table.usable.sum()),
        seeds_skipped=int((~table.usable).sum()),
        seeds_tried=int(marks.tried.any(0).sum()),
        classes=classes if has_classes else None,
        radius=settings["radius"],
        norm=settings["norm"],
        rng=settings["rng"],
        samples=int(tally.samples.sum()),
        queries=tally.queries,
        surrogate_queries=tally.surrogate_queries,
        rejected=int(tally.rejected.sum()),
        failures=int(tally.failures.sum()),
        abstained=int(tally.abstained.sum()),
        findings=int(counts.held.sum()),
        seeds_broken=int(marks.broken.any(0).sum()),
        class_pairs=len(marks.pairs) if has_classes else None,
        fixed=progress.fixed,
        dismissed=counts.dismissals.count(counts.entries),
        seeds_dismissed=len(dismissed),
        failure_rate=_failure_rate(names, tally),
        regions=_by_region(header.components, counts),
        seconds=tally.seconds,
        last_finding_seconds=progress.last_finding,
        plateau_seconds=tally.seconds - progress.last_news,
        coverage=dict(counts.coverage),
        queue=counts.queue,
        mutators={name: _yield_of(counts, number) for number, name in enumerate(names)},
        claims=counts.claims.totals(header, table, counts.entries),
        confusion=tally.cells(),
        limits=progress.limits,
        stopped=stopped,
        doubts=doubts(header, table, marks, tally, counts.dismissals, dismissed, counts.claims),
    )


def _by_region(components: Components, counts: Counts) -> dict[str, dict[str, int]]:
    """The ball, and any other region that a mutator samples."""
    regions = [scope.region for scope in components.mutators.values()]
    members = {region: np.equal(regions, region) for region in get_args(Region)}
    return {
        region: {
            "findings": int(counts.held[mutators].sum()),
            "seeds_broken": int(counts.marks.broken[mutators].any(0).sum()),
        }
        for region, mutators in members.items()
        if region == "ball" or mutators.any()
    }


def _yield_of(counts: Counts, mutator: int) -> dict[str, object]:
    tally, marks = counts.tally, counts.marks
    # An attack that gives up returns the seed itself, which makes no sample, but is no success.
    attempted, broken = int(marks.attempted[mutator].sum()), marks.broken[mutator]
    on_target = int((marks.on_target[mutator] & broken).sum())
    return {
        "samples": int(tally.samples[mutator]),
        "failures": int(tally.failures[mutator]),
        "findings": int(counts.held[mutator]),
        "seeds_attempted": attempted,
        "seeds_tried": int(marks.tried[mutator].sum()),
        "seeds_broken": int(broken.sum()),
        "success_rate": int(broken.sum()) / attempted if attempted else None,
        "target_rate": on_target / attempted if attempted and tally.aimed[mutator] else None,
        "seconds": float(tally.mutator_seconds[mutator]),
    }


def claim_of(header: Header) -> str:
    return _claim(header.components) + _domain(header)


def _claim(components: Components) -> str:
    claim, ball = components.claim, f"Every input within {components.ball} of a seed"
    scopes = components.mutators
    changes = [scope.limits or name for name, scope in scopes.items() if scope.region != "ball"]
    if not changes:
        return f"{ball} {claim}."
    inputs = f"{ball}, and every" if len(changes) < len(scopes) else "Every"
    # The claim comes first, since the list may be too long for the screen.
    return f"{inputs} transformed seed {claim}. Transformations: {'; '.join(changes)}."


def _domain(header: Header) -> str:
    has_ball = any(scope.region == "ball" for scope in header.components.mutators.values())
    radius = header.settings["radius"] if has_ball else None
    return domain_words(header.space, header.settings["norm"], radius)


def _failure_rate(names: list[str], tally: Counters) -> dict[str, object] | None:
    """From one unguided mutator: a mix, or a search, would estimate nothing."""
    for name, failures, samples in zip(
        names, tally.unguided_failures, tally.unguided_samples, strict=True
    ):
        if samples:
            return estimate_rate(name, int(failures), int(samples))
    return None
