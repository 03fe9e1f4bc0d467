"""A campaign's totals.

`Summary` is the one object behind `--json`, the live view and the Python API.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.gate import UNRESOLVED, verdict_of
from fuzzcore.corpus.schema.conditions import StoredScores
from fuzzcore.corpus.schema.counters import Counters, ResumeState, SeedFlags
from fuzzcore.corpus.schema.dismissals import Dismissals
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header, Region
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.storage.records import (
    Record,
    by_key,
    expect,
    from_json,
    stored_as,
    stored_dataclass,
)
from fuzzcore.corpus.temporary import TemporaryCorpus, temporary_at
from fuzzcore.corpus.unresolved import count_unresolved
from fuzzcore.inputs.features import describe_bounds
from fuzzcore.util.result import Result
from fuzzcore.util.statistics import CONFIDENCE, share_interval

if TYPE_CHECKING:
    from fuzzcore.corpus.reader import Corpus

S = TypeVar("S", bound="Summary")
#: Why a campaign stopped.
Stopped = Literal["samples", "queries", "time", "plateau", "signal", "error", "done"]


class _Located:
    """A result that may know its corpus. That is kept in a slot, so it is no part of the JSON."""

    __slots__ = ("_location",)
    #: The corpus's path and, for a temporary corpus, the object that keeps it from being deleted.
    _location: tuple[Path, TemporaryCorpus | None]

    def __getstate__(self) -> dict[str, Any]:
        """Leave the corpus out of a pickle, which may outlive a temporary corpus."""
        return vars(self)


@stored_dataclass(frozen=True)
class Summary(Result, _Located):
    """A campaign's totals, as `run`, `resume` and `Corpus.summary` return them.

    Each attribute is a key of the commands' JSON output, and `as_dict()` returns that JSON. The
    manual's page on results lists the keys within the dicts.

    Attributes:
        model: The name of the model under test.
        against: The names of the models that it is compared with.
        surrogates: The names of the surrogate models.
        task: The name of the task.
        claim: The claim under test, in words.
        seeds: The number of seeds in use.
        seeds_skipped: Seeds that were left out, such as those that the model gets wrong.
        seeds_dropped: Seeds that the user has dropped. No other total includes them.
        seeds_tried: Seeds with at least one sample.
        classes: The model's number of classes, or None in a task without classes.
        radius: The radius of the ball around each seed.
        norm: The norm in which distances are measured.
        rng: The campaign's random seed.
        samples: Mutants that the model ran and the oracles judged.
        queries: All inputs that were run through the model, including checks and gradients.
        surrogate_queries: Inputs that were run through the surrogates after the start-up.
        rejected: Mutants that were dropped before the model ran.
        failures: Samples that an oracle failed.
        abstained: Samples on which an oracle abstained.
        findings: The number of findings.
        seeds_broken: Seeds with at least one finding.
        median_least_distance: The median, over all seeds in use, of the distance of each one's
            closest finding in the ball. It is None if half or more have none that is not dismissed.
        class_pairs: Distinct pairs of a true and a wrong class, or None in a task without classes.
        fixed: Findings of an earlier model that the current model gets right.
        dismissed: How many of the `findings` are dismissed.
        seeds_dismissed: How many of the `seeds_broken` have only dismissed findings.
        failure_rate: The share of unguided samples that fail, with its interval, or None.
        regions: The `findings` and `seeds_broken` of each region.
        seconds: The time spent searching.
        last_finding_seconds: The value of `seconds` at the last new finding, or None.
        plateau_seconds: The time since the last new finding or new coverage.
        coverage: `covered` and `total` for each coverage criterion.
        queue: The number of queue entries, not counting the seeds.
        mutators: The totals of each mutator, by its name.
        claims: How many seeds each sweep or verification has broken, proved and left open.
        confusion: `[label, predicted, failures]` for each confusion cell that is not empty.
        limits: The limits `samples`, `queries`, `time` and `plateau`. None means no limit.
        stopped: Why the campaign stopped, or None while it runs.
        doubts: Counts of the seeds and cases that can make a gate inconclusive.
        workers: The number of processes that searched most recently.
        triggers: The number of findings with each trigger, the commonest first. Dismissed findings
            do not count.
        kinds: The same for each kind of finding, such as "vanished", if the task names kinds.
        uncounted: Findings that are kept, but are not among the `findings` since the campaign
            changed, such as those outside a narrower ball.
        changes: The `time`, the `samples` so far and the `text` of each change to the campaign.
        conditions: None unless `conditions` made the corpus. Then it has `levels` and
            `levels_done`, and from `resume` and `status` also that command's other keys.
        gate: `passed` and `reason` if `fail_above` was given, and else None.
        quality: How visible each mutator's findings are, if that was asked for, and else None.
    """

    model: str = stored_as("model")
    against: list[str] = stored_as("against")
    surrogates: list[str] = stored_as("surrogates")
    task: str = stored_as("task")
    claim: str = stored_as("claim")
    seeds: int = stored_as("seeds")
    seeds_skipped: int = stored_as("seeds_skipped")
    seeds_tried: int = stored_as("seeds_tried")
    classes: int | None = stored_as("classes")
    radius: float = stored_as("radius")
    norm: str = stored_as("norm")
    rng: int = stored_as("rng")
    samples: int = stored_as("samples")
    queries: int = stored_as("queries")
    surrogate_queries: int = stored_as("surrogate_queries")
    rejected: int = stored_as("rejected")
    failures: int = stored_as("failures")
    abstained: int = stored_as("abstained")
    findings: int = stored_as("findings")
    seeds_broken: int = stored_as("seeds_broken")
    median_least_distance: float | None = stored_as("median_least_distance")
    class_pairs: int | None = stored_as("class_pairs")
    fixed: int = stored_as("fixed")
    dismissed: int = stored_as("dismissed")
    seeds_dismissed: int = stored_as("seeds_dismissed")
    failure_rate: dict[str, Any] | None = stored_as("failure_rate")
    regions: dict[str, dict[str, int]] = stored_as("regions")
    seconds: float = stored_as("seconds")
    last_finding_seconds: float | None = stored_as("last_finding_seconds")
    plateau_seconds: float = stored_as("plateau_seconds")
    coverage: dict[str, dict[str, Any]] = stored_as("coverage")
    queue: int = stored_as("queue")
    mutators: dict[str, dict[str, Any]] = stored_as("mutators")
    claims: list[dict[str, Any]] = stored_as("claims")
    confusion: list[list[int]] = stored_as("confusion", repr=False)
    limits: dict[str, int | float | None] = stored_as("limits")
    stopped: Stopped | None = stored_as("stopped")
    doubts: dict[str, int | bool] = stored_as("doubts")
    workers: int = stored_as("workers", default=1)
    triggers: dict[str, int] = stored_as("triggers", default_factory=dict)
    kinds: dict[str, int] = stored_as("kinds", default_factory=dict)
    seeds_dropped: int = stored_as("seeds_dropped", default=0)
    uncounted: int = stored_as("uncounted", default=0)
    changes: list[dict[str, Any]] = stored_as("changes", default_factory=list)
    conditions: dict[str, Any] | None = stored_as("conditions", default=None)
    gate: dict[str, Any] | None = stored_as("gate", default=None)
    quality: dict[str, dict[str, float]] | None = stored_as("quality", default=None)
    #: The result of `least_distances`, so that adding seeds needs no findings to get the median.
    _least: Any = field(default=None, repr=False, compare=False, metadata={"alias": "least"})

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    @property
    def corpus(self) -> "Corpus":
        """The campaign's corpus, with its `findings()`. It is no key of the JSON.

        Any function that takes a corpus's path takes it too. A temporary corpus lasts while this
        summary or a `Corpus` on it does. A copy of a summary, and one that a hook gets, have none.
        """
        from fuzzcore.corpus.reader import Corpus  # That module imports this one.

        if not hasattr(self, "_location"):
            raise AttributeError("this summary does not know its corpus. Use fuzzcore.open(PATH).")
        return Corpus(self._location[0])

    def _repr_html_(self) -> str:
        from fuzzcore.corpus.display import summary_html  # Only a notebook needs it.

        return summary_html(self)

    def gated(self, fail_above: float | None) -> Self:
        """Return the summary with the verdict of `--fail-above` under `gate`, unless that is None.

        An inconclusive gate does not pass, and its reason says what to do.
        """
        if fail_above is None:
            return self
        gated = dataclasses.replace(self, gate=verdict_of(self, fail_above))
        return with_corpus(gated, self._location[0]) if hasattr(self, "_location") else gated

    def record(self) -> Record:
        meta = by_key(self)
        confusion = np.array(meta.pop("confusion"), np.int64).reshape(-1, 3)
        least = meta.pop("least")
        return Record(meta, {"confusion": confusion} | ({} if least is None else {"least": least}))

    @classmethod
    def from_record(cls, record: Record) -> Self:
        required = {*UNRESOLVED, "untried", "one_class", "no_skill", "queries"}
        expect(record.meta["doubts"].keys() >= required)
        least = record.arrays.get("least")
        expect(least is None or (least.shape == (record.meta["seeds"],) and (least >= 0).all()))
        if progress := record.meta.get("conditions"):
            expect(from_json(dict[str, int], progress).keys() == {"levels", "levels_done"})
        confusion = record.arrays["confusion"].tolist()
        return from_json(cls, record.meta | {"confusion": confusion, "least": least})


def with_corpus(summary: S, path: Path) -> S:
    """Tell a summary where its corpus is, and return the summary."""
    object.__setattr__(summary, "_location", (path.absolute(), temporary_at(path)))
    return summary


def estimate_rate(mutator: str, failures: int, samples: int) -> dict[str, Any]:
    """Return the share of samples that fail, with Wilson's interval, which holds near 0 and 1."""
    low, high = share_interval(failures / samples, samples)
    return {
        "mutator": mutator,
        "rate": failures / samples,
        "low": low,
        "high": high,
        "confidence": CONFIDENCE,
    }


def summary_of(
    header: Header,
    table: SeedTable,
    resume_state: ResumeState,
    stopped: Stopped | None,
    *,
    counters: Counters,
    flags: SeedFlags,
    findings: Sequence[FindingRecord],
    findings_by_mutator: NDArray[np.int64],
    dismissals: Dismissals,
    proofs: StoredProofs,
    scores: StoredScores,
    coverage: Mapping[str, dict[str, Any]],
    queue: int,
    uncounted: Set[str],
) -> Summary:
    """Return the totals of a campaign, whether it is running or stored.

    `counters` are summed over all streams. `findings_by_mutator` is `[mutators]`, and counts each
    finding for the mutator that made its example. The engine keeps that count up to date, which
    saves going through all `findings` at every commit. `uncounted` has the keys of the findings
    that do not count, of which the search may since have found examples that do.
    """
    flags, least = flags.of_seeds(~table.dropped), least_distances(table, findings, dismissals)
    settings, names = header.settings, list(header.components.mutators)
    # A model that gives bare labels may name classes beyond those that were known at the start.
    classes = max(header.outputs, 1 + max((cell[1] for cell in counters.confusion), default=0))
    dismissed = dismissals.dismissed_seeds(findings)
    triggers = Counter(each.trigger for each in findings if each.trigger and each not in dismissals)
    kinds = Counter(each.kind for each in findings if each.kind and each not in dismissals)
    return Summary(
        model=header.model,
        against=[model.name for model in header.extra_models["against"]],
        surrogates=[model.name for model in header.extra_models["surrogate"]],
        task=header.task.name,
        claim=claim_of(header),
        seeds=int(table.usable.sum()),
        seeds_skipped=int(table.skipped.sum()),
        seeds_dropped=int(table.dropped.sum()),
        seeds_tried=int(flags.tried.any(0).sum()),
        classes=classes if header.task.has_classes else None,
        radius=settings["radius"],
        norm=settings["norm"],
        rng=settings["rng"],
        samples=int(counters.samples.sum()),
        queries=counters.queries,
        surrogate_queries=counters.surrogate_queries,
        rejected=int(counters.rejected.sum()),
        failures=int(counters.failures.sum()),
        abstained=int(counters.abstained.sum()),
        findings=int(findings_by_mutator.sum()),
        seeds_broken=int(flags.broken.any(0).sum()),
        median_least_distance=median_distance(least),
        class_pairs=len(flags.pairs) if header.task.has_classes else None,
        fixed=resume_state.fixed,
        dismissed=dismissals.count(findings),
        seeds_dismissed=len(dismissed),
        failure_rate=_failure_rate(names, counters),
        regions=_region_totals(header, flags, findings_by_mutator),
        seconds=counters.seconds,
        last_finding_seconds=resume_state.last_finding,
        plateau_seconds=counters.seconds - resume_state.last_progress,
        coverage=dict(coverage),
        queue=queue,
        mutators={
            name: _mutator_totals(number, counters, flags, int(findings_by_mutator[number]))
            for number, name in enumerate(names)
        },
        claims=proofs.totals(header, table, findings),
        confusion=counters.confusion_cells(),
        limits=resume_state.limits,
        stopped=stopped,
        doubts=count_unresolved(header, table, flags, counters, dismissed, proofs),
        triggers=_commonest_first(triggers),
        kinds=_commonest_first(kinds),
        uncounted=len(uncounted - {finding.key for finding in findings}) if uncounted else 0,
        changes=list(map(by_key, header.edits)),
        conditions=scores.progress(header, table),
        _least=least,
    )


def _commonest_first(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def least_distances(
    table: SeedTable,
    findings: Iterable[FindingRecord],
    dismissals: Dismissals,
    region: Region = "ball",
) -> NDArray[np.float64]:
    """Return the distance of the closest finding in a region, for each seed in use.

    It is infinite for a seed that has none. Dismissed findings do not count.
    """
    least = [math.inf] * len(table)
    for finding in findings:
        is_closer = finding.distance < least[finding.seed] and finding.region == region
        if is_closer and finding not in dismissals:
            least[finding.seed] = finding.distance
    return np.array(least)[table.usable]


def median_distance(distances: NDArray[np.float64]) -> float | None:
    """Return the median of some least distances, or None if half or more are infinite."""
    return (
        float(np.median(distances)) if 2 * np.isfinite(distances).sum() > len(distances) else None
    )


def _region_totals(
    header: Header, flags: SeedFlags, findings_by_mutator: NDArray[np.int64]
) -> dict[str, dict[str, int]]:
    """Return the totals of the ball, and of any other region that a mutator samples."""
    regions = [mutator.region for mutator in header.components.mutators.values()]
    members = {region: np.equal(regions, region) for region in get_args(Region)}
    return {
        region: {
            "findings": int(findings_by_mutator[mutators].sum()),
            "seeds_broken": int(flags.broken[mutators].any(0).sum()),
        }
        for region, mutators in members.items()
        if region == "ball" or mutators.any()
    }


def _mutator_totals(
    mutator: int, counters: Counters, flags: SeedFlags, findings: int
) -> dict[str, object]:
    """Return the totals of the mutator with this number."""
    # The rates are of attempted seeds. An attack that gives up returns the seed itself, which is
    # no sample, but must count as an attack that failed.
    attempted, broken = int(flags.attempted[mutator].sum()), flags.broken[mutator]
    on_target = int((flags.on_target[mutator] & broken).sum())
    return {
        "samples": int(counters.samples[mutator]),
        "failures": int(counters.failures[mutator]),
        "findings": findings,
        "seeds_attempted": attempted,
        "seeds_tried": int(flags.tried[mutator].sum()),
        "seeds_broken": int(broken.sum()),
        "success_rate": int(broken.sum()) / attempted if attempted else None,
        "target_rate": on_target / attempted if attempted and counters.aimed[mutator] else None,
        "seconds": float(counters.mutator_seconds[mutator]),
    }


def claim_of(header: Header) -> str:
    """Return the campaign's claim in words, followed by its transformations and input bounds."""
    claim = header.components.claim
    mutators = {n: info for n, info in header.components.mutators.items() if not info.is_removed}
    changes = [each.limits or name for name, each in mutators.items() if each.region != "ball"]
    has_ball = len(changes) < len(mutators)
    radius = header.settings["radius"] if has_ball else None
    bounds = describe_bounds(header.space, header.settings["norm"], radius)
    ball = f"Every input within {header.components.ball} of a seed"
    if not changes:
        return f"{ball} {claim}.{bounds}{_caveats(header)}"
    inputs = f"{ball}, and every" if has_ball else "Every"
    # The claim comes first, since the list may be too long for the screen.
    listed = f"Transformations: {'; '.join(changes)}."
    return f"{inputs} transformed seed {claim}. {listed}{bounds}{_caveats(header)}"


def _caveats(header: Header) -> str:
    """Return the sentences that end a claim, such as on seeds that a mutator leaves out."""
    text, mutators = "", header.components.mutators
    has_ball = any(each.region == "ball" and not each.is_removed for each in mutators.values())
    for name, mutator in mutators.items():
        if mutator.is_removed and not (mutator.region == "ball" and has_ball):
            text += f" '{name}' is removed, but its findings still count."
        if mutator.excluded:
            text += f" '{name}' cannot search {len(mutator.excluded):,} of the seeds."
        if mutator.needs_review:
            text += (
                f" A person should check the labels of the findings of '{name}', "
                "which may change an input's right answer."
            )
    return text


def _failure_rate(names: list[str], counters: Counters) -> dict[str, object] | None:
    """Return the failure rate of the first mutator that has unguided samples, if any has.

    A mix of mutators, or a guided search, would not estimate the rate of any one distribution.
    """
    for name, failures, samples in zip(
        names, counters.unguided_failures, counters.unguided_samples, strict=True
    ):
        if samples:
            return estimate_rate(name, int(failures), int(samples))
    return None
