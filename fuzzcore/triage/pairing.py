"""Matching the seeds of two campaigns, and testing whether the later one is worse."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.reader import Corpus, open_findings
from fuzzcore.corpus.schema.findings import NONFINITE, FindingRecord
from fuzzcore.corpus.schema.header import EXCEPTION
from fuzzcore.corpus.unresolved import label_only, stored_shortfalls
from fuzzcore.triage.compare_clean import clean_pair
from fuzzcore.triage.differences import differences
from fuzzcore.util.statistics import sign_test

#: The significance level of a sign test. It is divided by the number of later campaigns.
_SIGNIFICANCE = 0.005
#: Two distances tie if the smaller is at least this share of the larger, because one search may be
#: a little luckier on every seed.
_TIE_RATIO = 0.95
#: Two budgets are similar if the smaller is at least this share of the larger.
SIMILAR_BUDGET_RATIO = 0.8
#: With gradients, this many queries a seed bring the least distances to within a tie.
_CONVERGED_BUDGET = 60
#: Two examples are about as far past the boundary if their confidences differ by less than this.
_TIE_CONFIDENCE = 0.2
#: The fewest seeds whose confidences are compared.
_LEAST_GAPS = 8
#: The errors of two equally good models may differ by this ratio, however many seeds there are.
_LEAST_ERROR_RATIO = 1.1

#: A digest of a seed's values. It identifies the seed in any campaign, whatever its row there.
SeedDigest = bytes


class Break(NamedTuple):
    """The distance of a seed's closest finding. A skipped seed counts as broken at distance 0."""

    distance: float
    is_minimized: bool = False
    #: The probability of the wrong class, or NaN if that is unknown.
    confidence: float = math.nan


class SeedScores(NamedTuple):
    """Both models' `[seeds, outputs]` scores on the same seeds, and those seeds' labels."""

    old: NDArray[np.float64]
    new: NDArray[np.float64]
    labels: NDArray[Any]


class Campaign:
    """What a comparison reads from one corpus."""

    def __init__(self, path: Path) -> None:
        self.path, self.summary = path, Corpus(path).summary()
        with open_findings(path) as reader:
            self.header, self.table, self.flags = reader.header, reader.table, reader.seed_flags()
            self.findings, self.dismissals = reader.findings, reader.dismissals
            self.scores = reader.scores()
            #: Each seed's digest, by its id.
            self.digests = [
                hashlib.sha256(reader.seeds.one(reader.records, seed).tobytes()).digest()
                for seed in range(len(self.table))
            ]
        ids = np.flatnonzero(self.table.has_input & ~self.table.dropped)
        #: Each seed's id, by its digest. Dropped seeds, and those lost in a salvage, are left out.
        self.seeds = {self.digests[seed]: int(seed) for seed in ids}

    @property
    def budget(self) -> float:
        """The mean number of queries spent on a seed. Queries on an earlier model do not count."""
        return (self.summary.queries - int(self.flags.start[0])) / self.summary.seeds

    def has_sought(self, least: Break) -> bool:
        """Return whether a seed's least distance says something about the model.

        It does not if a search of the ball has stayed at the radius, or has only drawn at random.
        """
        mutators = self.header.components.mutators.values()
        if least.is_minimized or any(each.region != "ball" for each in mutators):
            return True
        return least.distance < _TIE_RATIO * self.summary.radius and not self.flags.random.all()

    @property
    def least_distance(self) -> float:
        """The distance of the smallest possible change, with room for rounding, or else 0."""
        steps = 1 if self.summary.norm == "l0" else self.header.space.get("levels")
        return 1.001 / steps if steps else 0.0

    @property
    def has_converged(self) -> bool:
        """Whether a larger budget would hardly lower its least distances. That takes gradients."""
        return bool(self.flags.steps.any()) and self.budget >= _CONVERGED_BUDGET

    @property
    def follows_gradients(self) -> bool:
        """Whether more seeds had gradient steps that were of use than only useless ones."""
        works = self.flags.steps.any(0)
        return bool(works.sum() > (self.flags.zero_gradient.any(0) & ~works).sum())

    @property
    def has_bad_gradients(self) -> bool:
        """Whether its search tried gradients, and they were partial, zero or misleading."""
        if self.follows_gradients:
            return self.header.has_partial_gradient
        return bool(self.flags.zero_gradient.any())

    def select(self, mask: NDArray[np.bool_]) -> set[SeedDigest]:
        """Return the digests of the seeds for which a `[seeds]` mask is true."""
        return {self.digests[seed] for seed in np.flatnonzero(mask)}

    def ids(self, seeds: Sequence[SeedDigest]) -> list[int]:
        """Return the ids that these seeds have in this campaign."""
        return [self.seeds[seed] for seed in seeds]

    def has_dismissed(self, finding: FindingRecord, seed: SeedDigest) -> bool:
        """Return whether this campaign has dismissed a finding, which may be another campaign's.

        `seed` is the digest of the finding's seed, since seed ids differ between campaigns.
        """
        if not (self.dismissals.judged and seed in self.seeds):
            return False
        return replace(finding, seed=self.seeds[seed]) in self.dismissals

    def valid_findings(self, campaigns: Sequence["Campaign"]) -> list[FindingRecord]:
        """Return the findings that none of `campaigns` has dismissed.

        An example that is no real bug for one model is no real bug for the other models either.
        """
        return [
            finding
            for finding in self.findings
            if not any(
                each.has_dismissed(finding, self.digests[finding.seed]) for each in campaigns
            )
        ]

    def breaks(self, campaigns: Sequence["Campaign"]) -> dict[SeedDigest, Break]:
        """Return a `Break` for each broken or skipped seed, from `valid_findings(campaigns)`."""
        breaks = dict.fromkeys(self.select(self.table.has_input & self.table.skipped), Break(0.0))
        for finding in self.valid_findings(campaigns):
            seed = self.digests[finding.seed]
            candidate = Break(finding.distance, finding.minimized, finding.confidence or math.nan)
            breaks[seed] = min(candidate, breaks.get(seed, candidate))
        return breaks

    def crashes(self, campaigns: Sequence["Campaign"]) -> set[SeedDigest]:
        """Return the seeds near which the model raises, or returns NaN or infinity."""
        return {
            self.digests[finding.seed]
            for finding in self.valid_findings(campaigns)
            if finding.oracle == EXCEPTION or finding.outcome == NONFINITE
        }

    def tried(self) -> set[SeedDigest]:
        """Return the seeds that had a sample, and the skipped seeds, which need none."""
        return self.select(self.flags.tried.any(0) | self.table.skipped)

    def unsettled(self) -> set[SeedDigest]:
        """Return the unbroken seeds whose lack of findings is no evidence of robustness.

        Such a seed had no judged sample, had a failure that was not stored, had gradients that
        are zero or partial and too few samples instead, or had only a bare label as its guide.
        """
        flags, lacks_samples = self.flags, np.zeros_like(self.table.usable)
        for shortfall in stored_shortfalls(self.header, flags):
            lacks_samples |= shortfall.samples > 0
        # Corpora of format 1 did not count judged samples, so any sample stands for a judged one.
        has_counts = flags.judged.any() or self.summary.abstained == self.summary.samples
        was_judged = (flags.judged if has_counts else flags.tried).any(0) | flags.steps.any(0)
        lacks_gradient = flags.zero_gradient.any(0) | self.header.has_partial_gradient
        is_unsettled = ~was_judged | flags.failed.any(0) | (lacks_samples & lacks_gradient)
        is_unsettled |= label_only(self.header, self.table, flags)
        return self.select(is_unsettled & self.table.usable & ~flags.broken.any(0))


class Pair:
    """A later campaign (`new`) compared with the first (`old`), seed by seed."""

    def __init__(self, old: Campaign, new: Campaign, campaigns: Sequence[Campaign]) -> None:
        """`campaigns` holds every campaign of the comparison, including these two."""
        self.old, self.new = old, new
        self.significance = _SIGNIFICANCE / (len(campaigns) - 1)
        self.is_labelled = old.header.labelled or new.header.labelled
        with_findings = {finding.mutator for finding in (*old.findings, *new.findings)}
        with_findings |= {level.condition for level in (*old.scores.levels, *new.scores.levels)}
        self.differences = list(differences(old.header, new.header, with_findings))

        self.shared = _shared_seeds(old, new, "given_labels")
        if old.header.task.has_gallery:
            self.differences += _gallery_differences(old, new, len(self.shared))
        #: How well the models do on the unchanged seeds, if their answers are of another kind than
        #: classes and values, and their task has scored them.
        self.clean = clean_pair(
            (old.table, old.ids(self.shared)),
            (new.table, new.ids(self.shared)),
            new.header.task,
            self.significance,
        )
        # A model that gets less right on a seed has less to lose near it. Only `clean` shows that.
        comparable = self.shared if self.clean else _shared_seeds(old, new, "labels")
        self.tried = old.tried() & new.tried() & set(comparable)
        self.old_breaks = old.breaks(campaigns) | _misclassified(old, new)
        self.new_breaks = new.breaks(campaigns) | _misclassified(new, old)
        self.broken_in_both = self.old_breaks.keys() & self.new_breaks.keys() & self.tried
        both = ((self.old_breaks[seed], self.new_breaks[seed]) for seed in self.broken_in_both)
        #: The old and the new break of each seed that is broken in both. A seed is left out if
        #: only one of its two examples was minimised, unless a distance is 0.
        self.distances = [
            (before, after)
            for before, after in both
            if before.is_minimized == after.is_minimized or not (before.distance and after.distance)
        ]
        poorer, richer = sorted((old, new), key=lambda campaign: campaign.budget)
        is_unfair = (
            poorer.budget < SIMILAR_BUDGET_RATIO * richer.budget and not poorer.has_converged
        )
        are_searched = any(
            richer.has_sought(each) and not each.is_minimized and each.distance
            for each in (both[richer is new] for both in self.distances)
        )
        #: The campaign whose bad gradients have weakened its search, unless both went by scores.
        self.misled = None
        if old.follows_gradients or new.follows_gradients:
            self.misled = next((each for each in (new, old) if each.has_bad_gradients), None)
        #: The campaign whose gradients or smaller budget may have left its distances larger.
        self.lagging = poorer if is_unfair and are_searched else None
        if self.lagging is not new:
            self.lagging = self.misled or self.lagging
        gaps = [b.confidence - a.confidence for a, b in self.distances if not b.is_minimized]
        #: Whether the new campaign's closest findings are far more confident than the old one's.
        #: Its scores have then not led it to the boundary, as is the aim of some defences.
        self.misses_boundary = (
            not new.follows_gradients
            and 2 * sum(gap > _TIE_CONFIDENCE for gap in gaps) > len(gaps) >= _LEAST_GAPS
        )
        # If both models break on nearly every seed, only the next two measures tell them apart.
        #: The seeds that the old and the new model get wrong without any change.
        self.wrong = [
            {seed for seed in self.shared if seed in breaks and not breaks[seed].distance}
            | (campaign.select(campaign.table.is_partly_wrong) & set(self.shared))
            for campaign, breaks in ((old, self.old_breaks), (new, self.new_breaks))
        ]
        #: The seeds near which the old and the new model crash.
        self.crashes = [campaign.crashes(campaigns) & self.tried for campaign in (old, new)]
        self.scores = self._seed_scores()
        self.error_growth = self._error_growth()
        #: This pair's entry in the JSON output.
        self.result = self._test()

    def has_grown(self, before: set[SeedDigest], after: set[SeedDigest]) -> bool:
        """Return whether significantly more seeds are only in `after` than only in `before`."""
        return sign_test(len(after - before), len(before - after)) < self.significance

    def _test(self) -> dict[str, Any]:
        """Run the tests, and return their counts and p-values with the verdict."""
        only_new = len((self.new_breaks.keys() & self.tried) - self.broken_in_both)
        only_old = len((self.old_breaks.keys() & self.tried) - self.broken_in_both)
        distances = [(old.distance, new.distance) for old, new in self.distances]
        if self.old.summary.norm != self.new.summary.norm:
            distances = []
        closer = sum(new < _TIE_RATIO * old for old, new in distances)
        farther = sum(old < _TIE_RATIO * new for old, new in distances)
        p_more_broken, p_closer = sign_test(only_new, only_old), sign_test(closer, farther)
        if (
            p_more_broken < self.significance
            or (p_closer < self.significance and self.lagging is not self.old)
            or self.error_growth is not None
            or (self.clean and self.clean.why_worse)
            or self.has_grown(*self.wrong)
            or self.has_grown(*self.crashes)
        ):
            verdict = "worse"
        else:
            p_farther = 1 if self.lagging is self.new else sign_test(farther, closer)
            p_better = min(sign_test(only_old, only_new), p_farther)
            is_misled = self.misled is self.new or self.misses_boundary
            has_doubt = bool(self.clean and self.clean.why_doubtful)
            is_doubtful = is_misled or has_doubt or self._is_less_decided()
            verdict = "better" if p_better < self.significance and not is_doubtful else "alike"
        return {
            "corpus": str(self.new.path),
            "seeds": len(self.tried),
            "broken_in_both": len(self.broken_in_both),
            "only_here": only_new,
            "only_in_first": only_old,
            "closer": closer,
            "farther": farther,
            "p_more_broken": p_more_broken,
            "p_closer": p_closer,
            "verdict": verdict,
        } | ({"clean": self.clean.result} if self.clean else {})

    def _is_less_decided(self) -> bool:
        """Return whether the new model may have fewer findings only because it is less sure.

        It then has more seeds that are partly wrong, or whose failures are too slight to store.
        """
        before, after = (
            each.select(
                each.table.is_partly_wrong | (each.flags.failed.any(0) & ~each.flags.broken.any(0))
            )
            & self.tried
            for each in (self.old, self.new)
        )
        return self.new.header.task.answer_kind == "other" and len(after) > len(before)

    def _seed_scores(self) -> SeedScores | None:
        """Return both models' scores on the shared seeds for which both answers are finite.

        Return None if there is no such seed, or unless both campaigns' answers are classes, or are
        equally many values.
        """
        old, new = self.old.header, self.new.header
        are_classes = old.task.has_classes and new.task.has_classes
        are_values = old.task.has_values and new.task.has_values and old.outputs == new.outputs
        if not (are_classes or are_values):
            return None
        scores = [each.table.scores[each.ids(self.shared)] for each in (self.old, self.new)]
        # A score of minus infinity rules out one class, and the other classes still give an answer.
        deciding = [each.max(1, keepdims=True) for each in scores] if are_classes else scores
        answered = np.isfinite(np.hstack(deciding)).all(1)
        if not answered.any():
            return None
        labelled = self.new if new.labelled else self.old
        before, after = (each[answered].astype(np.float64) for each in scores)
        return SeedScores(before, after, labelled.table.labels[labelled.ids(self.shared)][answered])

    def _error_growth(self) -> float | None:
        """Return the factor by which a regression's error on the seeds grew, if significantly.

        The error is the root mean square, and the output with the largest factor counts. Counting
        broken seeds cannot show this growth, because an oracle may allow a multiple of the error.
        """
        if not (self.scores and self.old.header.task.has_values and self.is_labelled):
            return None
        old, new, labels = self.scores.old, self.scores.new, self.scores.labels.astype(np.float64)
        rounding = 1e-5 * np.abs(labels).max(0) + 1e-300
        before, after = (np.sqrt(np.square(y - labels).mean(0)) + rounding for y in (old, new))
        growth = float((after / before).max())
        # For equally good models, the logarithm of the ratio has a deviation of about 1 / sqrt(n).
        allowed = max(_LEAST_ERROR_RATIO, math.exp(3 / math.sqrt(len(labels))))
        return growth if growth > allowed else None


def _shared_seeds(old: Campaign, new: Campaign, column: str) -> list[SeedDigest]:
    """Return the seeds that both campaigns have, less those that the two label differently.

    The labels are those in `column` of the seed table. They are compared only if the user gave
    labels to both campaigns.
    """
    seeds = [seed for seed in old.seeds if seed in new.seeds]
    if not (old.header.labelled and new.header.labelled):
        return seeds
    labels = (getattr(each.table, column)[each.ids(seeds)] for each in (old, new))
    rows = zip(seeds, *labels, strict=True)
    return [seed for seed, ours, theirs in rows if np.array_equal(ours, theirs, equal_nan=True)]


def _gallery_differences(old: Campaign, new: Campaign, shared: int) -> Iterator[str]:
    """Yield what makes the same seed harder to break in one of two campaigns with a gallery."""
    if not len(old.seeds) == len(new.seeds) == shared:
        yield "their galleries, which are all of their seeds and labels"
    before, after = (each.header.settings.get("threshold") for each in (old, new))
    if before != after:
        yield f"--threshold: {before} against {after}"


def _misclassified(campaign: Campaign, other: Campaign) -> dict[SeedDigest, Break]:
    """Return a `Break` at distance 0 for each seed whose class contradicts `other`'s label.

    This applies only if `campaign` has no labels and `other` has. Without labels, the model's own
    classes are taken as right, so `campaign` did not skip such seeds.
    """
    are_classes = campaign.header.task.has_classes and other.header.task.has_classes
    if campaign.header.labelled or not (other.header.labelled and are_classes):
        return {}
    return {
        seed: Break(0.0)
        for seed in campaign.seeds.keys() & other.seeds.keys()
        if campaign.table.labels[campaign.seeds[seed]] != other.table.labels[other.seeds[seed]]
    }
