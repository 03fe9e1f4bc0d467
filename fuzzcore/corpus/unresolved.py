"""What a campaign has left open. A gate counts these seeds against the model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import Counters, SeedFlags
from fuzzcore.corpus.schema.findings import Dismissals, FindingRecord
from fuzzcore.corpus.schema.header import Header, Region
from fuzzcore.corpus.schema.proofs import Claims
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.util.parsing import rounded_up

#: So many independent samples miss a failure that fills a tenth of the region once in 200 times.
LEAST_SAMPLES = 50
LEAST_STEPS = 8
_MOST_SAMPLES = 1000
#: With so many values in an input, labels find three in four of a linear model's weak seeds.
_MOST_VALUES_FOR_LABELS = 16
#: Every commit asks what form the scores have, and so many seeds show that.
_SEEDS_TO_INSPECT = 100
#: A regression's squared error must be below this share of a constant's.
_LEAST_GAIN = 0.99


class Shortfall(NamedTuple):
    """What each seed lacks of a real attempt in one region. The counts are `[seeds]`."""

    #: `[mutators]` bool: those that search the region, and those of them that take gradients.
    mutators: NDArray[np.bool_]
    climbers: NDArray[np.bool_]
    random: NDArray[np.int64]
    #: Either of these two will do.
    steps: NDArray[np.int64]
    samples: NDArray[np.int64]

    @property
    def is_short(self) -> NDArray[np.bool_]:
        return (self.random > 0) | (self.samples > 0)


def shortfalls(
    marks: SeedFlags, regions: Sequence[Region | None], values: int
) -> Iterator[Shortfall]:
    """`regions` has each mutator's, or None if it has no turns. An input has so many `values`."""
    for region in filter(regions.__contains__, get_args(Region)):
        own = np.array([each == region for each in regions])
        climbers = own & (marks.steps.any(1) | marks.flat.any(1))
        random, steps, samples = (
            counts[rows].sum(0, dtype=np.int64)
            for counts, rows in (
                (marks.judged, own & marks.random),
                (marks.steps, own),
                (marks.judged, own),
            )
        )
        # A larger ball takes longer to search by scores. Where gradients are expected but are zero,
        # samples must stand in for them, and one gradient tells as much as a sample for each value.
        wanted = values if climbers.any() else math.isqrt(values) if region == "ball" else 0
        wanted = min(max(wanted, LEAST_SAMPLES), _MOST_SAMPLES)
        yield Shortfall(
            mutators=own,
            climbers=climbers,
            random=(LEAST_SAMPLES * (own & marks.random).any() - random).clip(0),
            steps=(LEAST_STEPS - steps).clip(0),
            samples=np.where(steps >= LEAST_STEPS, 0, (wanted - samples).clip(0)),
        )


def label_only(header: Header, table: SeedTable, marks: SeedFlags) -> NDArray[np.bool_]:
    """`[seeds]`: the unbroken ones that have only a class to guide the search of a large ball."""
    scopes = header.components.mutators.values()
    in_ball = np.array([scope.region == "ball" and not scope.idle for scope in scopes], bool)
    is_large = math.prod(header.space["shape"]) > _MOST_VALUES_FOR_LABELS
    if not (in_ball.any() and is_large and table.labels.ndim == 1):
        return np.zeros_like(table.usable)
    has_no_lead = _has_only_class(table) & ~marks.steps[in_ball].any(0)
    return np.asarray(has_no_lead & table.usable & ~marks.broken.any(0))


def _has_only_class(table: SeedTable) -> NDArray[np.bool_]:
    """`[seeds]`: whether their scores are one-hot, which is also how bare labels are stored."""
    scores = table.scores[table.usable.nonzero()[0][:_SEEDS_TO_INSPECT]]
    # Smoothing, clipping or a logarithm only changes which two values stand for 0 and 1.
    is_low, is_high = (np.isclose(scores, end, atol=0) for end in (scores.min(), scores.max()))
    has_two_values = len(scores) > 2 and (is_low | is_high).all()
    is_one_hot = np.isin(table.scores.max(1), (0, 1, 100)) & ((table.scores != 0).sum(1) <= 1)
    return np.asarray(is_one_hot & (table.scores.min(1) >= 0) | has_two_values)


def broken_lately(marks: SeedFlags, queries: int) -> NDArray[np.bool_]:
    """`[seeds]`: those that first broke in the last half of the queries on this model."""
    return np.asarray(marks.broken.any(0) & (2 * marks.broken_at > marks.start[0] + queries))


def doubts(
    header: Header,
    table: SeedTable,
    marks: SeedFlags,
    tally: Counters,
    dismissals: Dismissals,
    dismissed: Mapping[int, Sequence[FindingRecord]],
    claims: Claims,
) -> dict[str, Any]:
    """The summary's `doubts`. `dismissed` has the seeds whose findings are all dismissed."""
    scopes, unbroken = header.components.mutators, table.usable & ~marks.broken.any(0)
    regions = [None if scope.idle else scope.region for scope in scopes.values()]
    unconfirmed, short, missing = unbroken & marks.failed.any(0), np.zeros_like(unbroken), 0
    for lack in shortfalls(marks, regions, math.prod(header.space["shape"])):
        short |= lack.is_short
        can_climb = lack.climbers.any() & ~marks.flat[lack.climbers].any(0)
        search = np.where(can_climb, lack.samples.clip(max=LEAST_STEPS), lack.samples)
        missing += int((lack.random + search)[unbroken].sum())
    late, untried = broken_lately(marks, tally.queries), table.usable & ~marks.tried.any(0)
    late[list(dismissed)] = False
    if not header.components.searching:
        rows = [
            row for each in claims.totals(header, table, [], True) for row in each["seeds"]["open"]
        ]
        # Verifications of format 1 allowed too little for rounding. They record no basis.
        is_old = any(c.terms.radius and not c.terms.basis for c in claims.all.values())
        short = np.isin(table.rows, rows) | is_old
        late = untried = np.zeros_like(late)
    by_label = label_only(header, table, marks) & ~unconfirmed
    # Gradient steps raise the average cost, but the samples that are missing are mostly cheap ones.
    cost = math.sqrt(max(1, tally.queries / (tally.samples.sum() or math.inf)))
    return {
        "untried": int(untried.sum()),
        "unsearched": int((short & unbroken & ~unconfirmed & ~by_label).sum()),
        "label_only": int(by_label.sum()),
        "unconfirmed": int(unconfirmed.sum()),
        "unjudged": sum(_hides_others(header, marks, dismissals, e) for e in dismissed.values()),
        "late": int(late.sum()),
        "one_class": _has_one_answer(table, marks),
        "no_skill": _is_no_better_than_constant(header, table),
        "queries": rounded_up(max(tally.queries - marks.start[0], 1.5 * missing * cost)),
    }


def _hides_others(
    header: Header, marks: SeedFlags, dismissals: Dismissals, entries: Sequence[FindingRecord]
) -> bool:
    """Whether their seed had a failure that these dismissed findings kept from being stored."""
    seed = entries[0].seed
    for number, (name, scope) in enumerate(header.components.mutators.items()):
        own = [entry for entry in entries if entry.region == scope.region]
        if 0 < marks.crowded[number, seed] >= len(own):
            return True
        is_transformation = scope.region != "ball" and marks.broken[number, seed]
        if is_transformation and not any(dismissals.names_mutator(entry, name) for entry in own):
            return True
    return False


def _has_one_answer(table: SeedTable, marks: SeedFlags) -> bool:
    if marks.other_class[0] or len(marks.pairs):
        return False
    answers = table.scores[np.isfinite(table.scores.max(1))]
    if table.labels.ndim == 1:
        answers = answers.argmax(1)
    return bool((answers == answers[:1]).all())


def _is_no_better_than_constant(header: Header, table: SeedTable) -> bool:
    """A regression's limit on errors follows its usual error, so a useless model would keep it."""
    rows = np.isfinite(table.scores).all(1)
    if table.labels.ndim == 1 or not header.labelled or not rows.any():
        return False
    scores, labels = table.scores[rows].astype(np.float64), table.labels[rows].astype(np.float64)
    errors, spreads = np.square(scores - labels).mean(0), labels.var(0)
    # Labels that are all alike cannot show skill, but can show that 0 would be a better answer.
    spreads = np.where(np.ptp(labels, axis=0) > 0, spreads, np.square(labels[0]))
    return bool(((errors >= _LEAST_GAIN * spreads) & (spreads > 0)).any())
