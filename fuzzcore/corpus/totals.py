"""From a campaign's counts to its summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.claims import Claims
from fuzzcore.corpus.dismissals import Dismissals
from fuzzcore.corpus.doubts import doubts
from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.progress import Progress
from fuzzcore.corpus.schema import Components, Header, Region
from fuzzcore.corpus.seeds import SeedTable
from fuzzcore.corpus.summary import Stopped, Summary, estimate_rate
from fuzzcore.corpus.tally import Marks, Tally
from fuzzcore.inputs.domain import domain_words


@dataclass(frozen=True)
class Counts:
    #: Over all origins.
    tally: Tally
    marks: Marks
    #: `[mutators]`: the findings whose closest example each one made.
    held: NDArray[np.int64]
    coverage: Mapping[str, dict[str, Any]]
    queue: int
    entries: Sequence[Entry]
    dismissals: Dismissals
    claims: Claims


def summarise(
    header: Header, table: SeedTable, progress: Progress, counts: Counts, stopped: Stopped | None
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


def _failure_rate(names: list[str], tally: Tally) -> dict[str, object] | None:
    """From one unguided mutator: a mix, or a search, would estimate nothing."""
    for name, failures, samples in zip(
        names, tally.unguided_failures, tally.unguided_samples, strict=True
    ):
        if samples:
            return estimate_rate(name, int(failures), int(samples))
    return None
