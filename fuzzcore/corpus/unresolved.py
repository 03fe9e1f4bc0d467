"""The seeds that a campaign has left unresolved. A gate counts them against the model.

docs/campaigns.md explains each kind, and what a *real attempt* on a seed is.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import MOST_NEARNESS, Counters, SeedFlags
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header, Region
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.inputs.scores import tell_only_classes
from fuzzcore.util.parsing import round_up_budget

#: The fewest samples in a real attempt. If failures fill a tenth of the region, this many
#: independent samples miss them once in 200 times.
LEAST_SAMPLES = 50
#: The fewest gradient steps in a real attempt, and the most samples that one can need.
_LEAST_STEPS = 8
_MOST_SAMPLES = 1000
#: The most values that an input may have for a search by bare labels to count as a real attempt.
#: At this size, such a search finds three in four of a linear model's weak seeds.
_MOST_VALUES_FOR_LABELS = 16
#: The most extreme of n normal values lies about this share of sqrt(2 ln n) from their mean.
_RANGE_FACTOR = 0.8
#: Attacks on LeNet-5, ResNet-20 and robust networks gain up to this many times as much as they
#: would on a linear model, and at least this many times as much as a search by scores.
_BENDING, _LEAST_GROWTH = 1.75, 1.5
#: A search by scores gains as the root of its samples, until it has this many for each value.
_SAMPLES_PER_VALUE = 6
#: Gradients may yet gain this share of what they have gained, divided by the root of their steps.
#: In L0 they say less, since a value jumps across its whole range.
_GROWTH_BY_STEPS, _GROWTH_BY_STEPS_IN_L0 = 0.6, 3
#: If random samples promise this many times what gradients have gained, those have missed a goal.
_MISSED_GOAL = 3
#: In L0, a search by scores must have changed each value this often, on average.
_TRIES_PER_VALUE = 2
#: Slacks that differ by less than this share are equal but for rounding.
_SAME_SLACK = 1e-6
#: A model shows skill if its squared error is below this share of a constant prediction's.
_MOST_ERROR_SHARE = 0.99


class Shortfall(NamedTuple):
    """What each seed still needs for a real attempt in one region."""

    #: `[mutators]`: the mutators that search the region.
    mutators: NDArray[np.bool_]
    #: `[mutators]`: the mutators that search the region by gradients.
    gradient_mutators: NDArray[np.bool_]
    #: `[seeds]`: the missing independent samples.
    random: NDArray[np.int64]
    #: `[seeds]`: the missing gradient steps, and the missing samples. Making up either is enough.
    steps: NDArray[np.int64]
    samples: NDArray[np.int64]


def shortfalls(
    flags: SeedFlags, regions: Sequence[Region | None], input_size: int, is_partial: bool
) -> Iterator[Shortfall]:
    """Yield a shortfall for each region that is searched.

    `regions` has each mutator's region, or None for a mutator that does not search. `input_size` is
    the number of values in one input. If the gradient `is_partial`, no steps replace samples.
    """
    for region in (region for region in get_args(Region) if region in regions):
        in_region = np.array([each == region for each in regions])
        takes_gradients = in_region & (flags.steps.any(1) | flags.zero_gradient.any(1))
        is_random = in_region & flags.random
        if takes_gradients.any():
            # Samples must stand in for gradients that are zero, and one gradient tells as much as
            # one sample for each value.
            needed = input_size
        else:
            # A larger ball takes longer to search by scores.
            needed = math.isqrt(input_size) if region == "ball" else 0
        needed = min(max(needed, LEAST_SAMPLES), _MOST_SAMPLES)
        needed_random = LEAST_SAMPLES if is_random.any() else 0
        steps = flags.steps[in_region].sum(0, dtype=np.int64)
        samples = flags.judged[in_region].sum(0, dtype=np.int64)
        yield Shortfall(
            mutators=in_region,
            gradient_mutators=takes_gradients,
            random=(needed_random - flags.judged[is_random].sum(0, dtype=np.int64)).clip(0),
            steps=(_LEAST_STEPS - steps).clip(0),
            samples=(needed - samples).clip(0) * ((steps < _LEAST_STEPS) | is_partial),
        )


def stored_shortfalls(header: Header, flags: SeedFlags) -> Iterator[Shortfall]:
    """Yield `shortfalls` for the mutators and the input size that a header gives."""
    mutators = header.components.mutators.values()
    regions = [mutator.region if mutator.searches else None for mutator in mutators]
    size, is_partial = _input_size(header), header.has_partial_gradient
    yield from shortfalls(flags, regions, size, is_partial)
    # Other transformations' samples say nothing about a generator's codes.
    for own in (mutator for mutator in mutators if mutator.uses_generator and mutator.searches):
        alone = [mutator.region if mutator is own else None for mutator in mutators]
        yield from shortfalls(flags, alone, size, is_partial)


def _input_size(header: Header) -> int:
    return int(math.prod(header.space["shape"]))


def _ball_mutators(header: Header) -> NDArray[np.bool_]:
    mutators = header.components.mutators.values()
    return np.array([each.region == "ball" and each.searches for each in mutators], bool)


def label_only(header: Header, table: SeedTable, flags: SeedFlags) -> NDArray[np.bool_]:
    """Return a mask of the unbroken seeds whose search has neither scores nor gradients to go by.

    The mask is all False in a regression, and unless the ball is searched and inputs are large.
    """
    in_ball, is_large = _ball_mutators(header), _input_size(header) > _MOST_VALUES_FOR_LABELS
    # A generator's codes are searched in a ball of their own.
    in_ball |= [
        each.uses_generator and each.searches for each in header.components.mutators.values()
    ]
    if header.task.has_values or not (in_ball.any() and is_large):
        return np.zeros_like(table.usable)
    # In other tasks the scores may be only a summary, but then no sample changes the slack.
    is_unguided = np.isclose(flags.nearness * flags.random_slack, 1, rtol=_SAME_SLACK)
    is_unguided &= header.task.answer_kind == "other"
    is_unguided[table.usable] |= tell_only_classes(
        table.scores[table.usable], header.task.has_classes
    )
    is_unguided |= bool(header.model_traits.get("gives_labels"))
    is_unguided &= ~flags.steps[in_ball].any(0)
    return np.asarray((is_unguided | header.scores_jump) & table.usable & ~flags.broken.any(0))


def within_reach(header: Header, flags: SeedFlags) -> NDArray[np.bool_]:
    """Return a mask of the seeds that a longer search could plausibly break.

    A search by scores gains so slowly that it may break no seed for a long time. So this estimates
    each seed's *reach*: the share of its way to a failure that a search could go in the end.
    """
    in_ball, size, norm = _ball_mutators(header), _input_size(header), header.settings["norm"]
    draws, samples = (flags.judged[each].sum(0) for each in (in_ball & flags.random, in_ball))
    steps = flags.steps[in_ball].sum(0) * (not header.has_partial_gradient)
    with np.errstate(all="ignore"):  # A seed without slacks gets NaN, and is left out at the end.
        gained = 1 - 1 / flags.nearness
        # What all random samples lose alike comes from the model's bending, and not from its slope.
        extreme = flags.random_slack.clip(max=1) - 1 / flags.random_nearness
        # In a linear model, the best change does the root of the size times as much as a random
        # one of the same L2 length.
        linear = math.sqrt(size) * extreme / (_RANGE_FACTOR * np.sqrt(2 * np.log(draws)))
        most = gained * (1 + np.sqrt(_SAMPLES_PER_VALUE * size / samples))

        # In L1, the best change is also far longer than a random one.
        by_spread = _BENDING * linear * (size**0.25 if norm == "l1" else 1)
        by_scores = np.maximum(by_spread, _LEAST_GROWTH * gained).clip(max=most)
        growth = _GROWTH_BY_STEPS_IN_L0 if norm == "l0" else _GROWTH_BY_STEPS
        by_steps = gained * (1 + growth / np.sqrt(steps))
        if norm in ("l2", "l1"):  # In the other norms, `linear` may be far too high.
            by_steps = np.where(
                linear > _MISSED_GOAL * gained,
                np.maximum(by_steps, linear.clip(max=most)),
                by_steps,
            )
        elif norm == "l0":  # A sample says nothing about the values that it leaves as they are.
            by_scores[samples * header.settings["radius"] < _TRIES_PER_VALUE * size] = 1
        reach = np.where(steps < _LEAST_STEPS, by_scores, by_steps)
    # Where an oracle has excused a failure, the search has been past the boundary already.
    return np.asarray((reach >= 1) & (flags.random_slack > 0) & (flags.nearness < MOST_NEARNESS))


def broken_lately(flags: SeedFlags, queries: int) -> NDArray[np.bool_]:
    """Return a mask of the seeds that first broke in the last half of their search's queries."""
    start = flags.added_at.clip(flags.start[0])
    return np.asarray(flags.broken.any(0) & (2 * flags.broken_at > start + queries))


def count_unresolved(
    header: Header,
    table: SeedTable,
    flags: SeedFlags,
    counters: Counters,
    dismissed: Mapping[int, Sequence[FindingRecord]],
    proofs: StoredProofs,
) -> dict[str, Any]:
    """Return the summary's `doubts`: the unresolved seeds of each kind, and the `queries` to add.

    It also has two flags for a useless model. `dismissed` is the result of `dismissed_seeds`.
    """
    unbroken = table.usable & ~flags.broken.any(0)
    partly_wrong = table.is_partly_wrong & (
        unbroken | np.isin(np.arange(len(table)), list(dismissed))
    )
    unbroken &= ~partly_wrong  # No seed is counted twice.
    mutators = header.components.mutators.values()
    excluded = np.isin(np.arange(len(table)), [seed for m in mutators for seed in m.excluded])
    excluded, unbroken = unbroken & excluded, unbroken & ~excluded
    unconfirmed = unbroken & flags.failed.any(0)
    unsearched, missing_samples = np.zeros_like(unbroken), 0
    for missing in stored_shortfalls(header, flags):
        unsearched |= (missing.random > 0) | (missing.samples > 0)
        is_flat = flags.zero_gradient[missing.gradient_mutators].any(0)
        has_gradients = missing.gradient_mutators.any() & ~(is_flat | header.has_partial_gradient)
        search = np.where(has_gradients, missing.samples.clip(max=_LEAST_STEPS), missing.samples)
        missing_samples += int((missing.random + search)[unbroken].sum())
    late, untried = broken_lately(flags, counters.queries), table.usable & ~flags.tried.any(0)
    late[list(dismissed)] = False
    if not header.components.searching:  # the corpus has only proofs
        totals = proofs.totals(header, table, [], with_rows=True)
        open_rows = [row for each in totals for row in each["seeds"]["open"]]
        # Verifications of format 1 allowed too little for rounding. They record no basis.
        is_old = any(c.proof_spec.radius and not c.proof_spec.basis for c in proofs.all.values())
        unsearched = np.isin(table.rows, open_rows) | is_old
        late = untried = np.zeros_like(late)
    by_label = label_only(header, table, flags) & unbroken & ~unconfirmed
    others = unbroken & ~unconfirmed & ~by_label
    searched, is_delayed = others & ~unsearched, flags.delays % 2 == 1
    # The queries that one missing sample will take. Gradient steps raise the average so far, but
    # the missing samples are mostly cheap ones, so the root of that average is used.
    cost = math.sqrt(max(1, counters.queries / (counters.samples.sum() or math.inf)))
    return {
        "untried": int((untried & ~excluded).sum()),
        "unsearched": int((others & unsearched).sum()),
        "delayed": int((searched & is_delayed).sum()),
        "within_reach": int((searched & ~is_delayed & within_reach(header, flags)).sum()),
        "label_only": int(by_label.sum()),
        "partly_wrong": int(partly_wrong.sum()),
        "excluded": int(excluded.sum()),
        "unconfirmed": int(unconfirmed.sum()),
        "unjudged": sum(_dismissals_hide_a_failure(header, flags, e) for e in dismissed.values()),
        "late": int(late.sum()),
        "one_class": _has_one_answer(header, table, flags),
        "no_skill": _is_no_better_than_constant(header, table),
        "queries": round_up_budget(
            max(counters.queries - flags.start[0], 1.5 * missing_samples * cost)
        ),
    }


def _dismissals_hide_a_failure(
    header: Header, flags: SeedFlags, findings: Sequence[FindingRecord]
) -> bool:
    """Return whether the dismissed findings of one seed kept another failure from being stored."""
    seed = findings[0].seed
    for number, (name, mutator) in enumerate(header.components.mutators.items()):
        own = [finding for finding in findings if finding.region == mutator.region]
        if mutator.region != "ball":
            own = [finding for finding in own if finding.mutator == name]
        # A failure was dropped for lack of a slot, and the seed has gained no finding since.
        in_slots = sum(not finding.trigger for finding in own)
        if flags.findings_when_full[number, seed] >= max(1, in_slots):
            return True
        # A transformation broke the seed, but nobody has judged an example that it made.
        if mutator.region != "ball" and flags.broken[number, seed] and not own:
            return True
    return False


def _has_one_answer(header: Header, table: SeedTable, flags: SeedFlags) -> bool:
    """Return whether every seed and sample got the same class or, without classes, equal scores.

    In a plugin's task the scores do not tell. There, all seeds must have the same label, and no
    sample may have failed, unless the task itself finds that the labels test too little.
    """
    if header.task.has_gallery:  # Its answers are the scores, and its seeds may have no labels.
        return bool((table.scores == table.scores[0]).all())
    if header.task.answer_kind == "other":
        return not header.task.tests_enough or bool(
            (table.labels == table.labels[0]).all() and not (flags.failed | flags.broken).any()
        )
    if flags.answer_changed[0] or len(flags.pairs):
        return False
    answers = table.scores[np.isfinite(table.scores.max(1))]
    if header.task.has_classes:
        answers = answers.argmax(1)
    return bool((answers == answers[:1]).all())


def _is_no_better_than_constant(header: Header, table: SeedTable) -> bool:
    """Return whether any output fits the seeds' labels no better than a constant would.

    The error that is allowed for values follows the model's usual error, so a useless model would
    pass without this test. In other tasks the scores are not estimates of the labels.
    """
    rows = np.isfinite(table.scores).all(1) & ~table.dropped
    if not (header.task.has_values and header.labelled and rows.any()):
        return False
    scores, labels = table.scores[rows].astype(np.float64), table.labels[rows].astype(np.float64)
    errors, spreads = np.square(scores - labels).mean(0), labels.var(0)
    # Labels that are all alike cannot show skill, but can show that 0 would be a better answer.
    spreads = np.where(np.ptp(labels, axis=0) > 0, spreads, np.square(labels[0]))
    return bool(((errors >= _MOST_ERROR_SHARE * spreads) & (spreads > 0)).any())
