"""Two campaigns side by side, for `compare`.

`differences` says whether they searched for the same thing. A `Pair` matches their seeds, and tests
whether the later campaign is worse.
"""

import hashlib
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.reader import Corpus, open_findings
from fuzzcore.corpus.schema.findings import NONFINITE, FindingRecord
from fuzzcore.corpus.schema.header import EXCEPTION, Declaration, Header, MutatorInfo, claim_changes
from fuzzcore.corpus.unresolved import label_only, stored_shortfalls
from fuzzcore.errors import InputError
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import option_values, parse_spec
from fuzzcore.settings.declarations import Trait, flag_name, settings_with
from fuzzcore.util.paths import shown_spec

_BUILT_IN = f"{PROJECT}/"


def short_spec(spec: str) -> str:
    """Return a stored spec as a user would type it. A built-in plugin needs no package name."""
    return shown_spec(spec).removeprefix(_BUILT_IN)


@dataclass(frozen=True)
class _Component:
    """A mutator or an oracle of one campaign, as its header describes it."""

    kind: str
    name: str
    spec: str
    #: None in a corpus of format 1.
    declaration: Declaration | None
    #: None for an oracle.
    info: MutatorInfo | None

    @property
    def plugin(self) -> str:
        """The spec without its options, such as "fuzzcore/rotate"."""
        return self.spec.partition(":")[0]

    @property
    def explicit_options(self) -> dict[str, str]:
        """The options that the spec sets, as text. `as=` only renames, and is left out."""
        items = (item.partition("=") for item in self.spec.partition(":")[2].split(","))
        texts = {key.strip().replace("-", "_"): text.strip() for key, _, text in items}
        return {key: text for key, text in texts.items() if key not in ("", "as")}

    def options(self) -> dict[str, Any] | None:
        """Return every option's value, including defaults, or None if the values are unknown.

        A corpus of format 1 does not store the defaults, so they come from the installed plugin.
        """
        if self.declaration:
            return self.declaration.options
        with suppress(InputError):
            return option_values(parse_spec(Registry(), self.kind, self.spec))
        return None

    def __str__(self) -> str:
        claim = self.declaration.claim if self.declaration else None
        description = self.info.limits if self.info else claim
        return short_spec(self.spec) + (f" ({description})" if description else "")


def differences(one: Header, other: Header, with_findings: Collection[str]) -> Iterator[str]:
    """Yield each difference that makes a comparison unfair, as the end of "they differ in ...".

    `with_findings` names the mutators that have findings in either campaign.
    """
    # A task's options change what counts as a failure, so its whole spec must agree.
    ours: dict[str, Any] = one.settings | {"task": one.task.spec}
    theirs: dict[str, Any] = other.settings | {"task": other.task.spec}
    for key in settings_with(Trait.SAME_IN_COMPARISON):
        if ours.get(key) != theirs.get(key):
            values = (short_spec(str(side.get(key))) for side in (ours, theirs))
            yield f"{flag_name(key)}: {' against '.join(values)}"
    if one.task.spec == other.task.spec and one.task.code != other.task.code:
        yield f"the code of the task '{one.task.name}'"
    # The radius matters only to a mutator that stays in the ball.
    mutators = (*one.components.mutators.values(), *other.components.mutators.values())
    has_ball = any(mutator.region == "ball" for mutator in mutators)
    if has_ball and not math.isclose(ours["radius"], theirs["radius"], rel_tol=1e-6):
        yield f"--radius: {ours['radius']:.7g} against {theirs['radius']:.7g}"
    for kind in ("oracle", "mutator"):
        only_ours, only_theirs = (
            [component for component in components if _affects_results(component, with_findings)]
            for components in _unmatched(_components(one, kind), _components(other, kind))
        )
        if only_ours or only_theirs:
            yield f"--{kind}: {_contrast(only_ours, only_theirs)}"
    # A corpus of format 1 has no declarations, so its oracles' claims were not compared above.
    if not (one.components.declared and other.components.declared):
        yield from (f"{what}: {old} against {new}" for what, old, new in claim_changes(one, other))
    if difference := _space_difference(one.space, other.space):
        yield difference


def _components(header: Header, kind: str) -> list[_Component]:
    """Return a campaign's mutators, or its oracles."""
    stored = header.components
    infos = stored.mutators if kind == "mutator" else dict.fromkeys(stored.oracles)
    return [
        _Component(kind, name, spec, stored.declared.get(f"{kind}/{name}"), infos[name])
        for name, spec in zip(infos, header.settings[kind], strict=True)
    ]


def _affects_results(component: _Component, with_findings: Collection[str]) -> bool:
    """Return False for the mutator of a sweep or a verification that found nothing."""
    is_for_proof = component.info is not None and component.info.proof_only
    return not is_for_proof or component.name in with_findings


def _unmatched(
    ours: list[_Component], theirs: list[_Component]
) -> tuple[list[_Component], list[_Component]]:
    """Return the components of each side that have no equivalent on the other side.

    The order of the components, and the names that `as=` gives them, do not matter.
    """
    only_ours, only_theirs = [], list(theirs)
    for component in ours:
        if match := next((each for each in only_theirs if _are_equivalent(component, each)), None):
            only_theirs.remove(match)
        else:
            only_ours.append(component)
    return only_ours, only_theirs


def _are_equivalent(one: _Component, other: _Component) -> bool:
    """Return whether two components are the same plugin, with the same limits and options."""
    if one.plugin != other.plugin or one.info != other.info:
        return False
    if one.declaration and other.declaration:
        if one.declaration.claim != other.declaration.claim:
            return False
    elif one.explicit_options == other.explicit_options:
        return True
    ours, theirs = one.options(), other.options()
    if ours is None or theirs is None:
        return False
    # An option that exists in only one release is ignored, unless the user set it.
    keys = {*(ours.keys() & theirs.keys()), *one.explicit_options, *other.explicit_options}
    return all(_options_agree(ours.get(key), theirs.get(key), one) for key in keys)


def _options_agree(ours: object, theirs: object, component: _Component) -> bool:
    """Return whether two values of one option mean the same.

    A built-in mutator fills in a range that is left as None, and states the result in its limits.
    The limits are already known to be equal, so None agrees with any numbers there.
    """
    if ours is not None and theirs is not None:
        return ours == theirs
    value = theirs if ours is None else ours
    values = value if isinstance(value, list) else [value]
    are_numbers = all(type(each) in (int, float) for each in values)
    has_limits = component.info is not None and bool(component.info.limits)
    return value is None or (are_numbers and has_limits and component.plugin.startswith(_BUILT_IN))


def _contrast(ours: list[_Component], theirs: list[_Component]) -> str:
    """Describe two lists of components as "A, B against C"."""
    # If both lists read the same, a default has changed, and only the options show how.
    needs_options = list(map(str, ours)) == list(map(str, theirs))

    def text(component: _Component) -> str:
        return f"{component} with {component.options()}" if needs_options else str(component)

    return " against ".join(", ".join(map(text, side)) or "nothing" for side in (ours, theirs))


def _space_difference(one: dict[str, Any], other: dict[str, Any]) -> str | None:
    """Describe the first difference in valid inputs between two input spaces, or return None."""
    if one["shape"] != other["shape"]:  # They share no seed, and the caller reports that.
        return None
    if (one["kind"], one.get("levels")) != (other["kind"], other.get("levels")):
        return "the bounds or the grid of their inputs"
    for ours, theirs in zip(one.get("features", ()), other.get("features", ()), strict=True):
        if _range_text(ours) != _range_text(theirs):
            name = ours["name"]
            return f"the feature '{name}': {_range_text(ours)} against {_range_text(theirs)}"
    return None


def _range_text(feature: dict[str, Any]) -> str:
    if feature["frozen"] or feature["low"] == feature["high"]:
        return "frozen"
    return f"{feature['kind']} from {feature['low']:.9g} to {feature['high']:.9g}"


#: The significance level of a sign test. It is divided by the number of later campaigns.
_SIGNIFICANCE = 0.005
#: Two distances tie if the smaller is at least this share of the larger, because one search may be
#: a little luckier on every seed.
_TIE_RATIO = 0.95
#: The errors of two equally good models may differ by this ratio, however many seeds there are.
_LEAST_ERROR_RATIO = 1.1

#: A digest of a seed's values. It identifies the seed in any campaign, whatever its row there.
SeedDigest = bytes


class Break(NamedTuple):
    """The distance of a seed's closest finding. A skipped seed counts as broken at distance 0."""

    distance: float
    is_minimized: bool = False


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
            #: Each seed's digest, by its id.
            self.digests = [
                hashlib.sha256(reader.seeds.one(reader.records, seed).tobytes()).digest()
                for seed in range(len(self.table))
            ]
        #: Each seed's id, by its digest. Seeds that a salvage lost are left out.
        self.seeds = {
            self.digests[seed]: int(seed) for seed in np.flatnonzero(self.table.has_input)
        }

    @property
    def budget(self) -> float:
        """The mean number of queries spent on a seed. Queries on an earlier model do not count."""
        return (self.summary.queries - int(self.flags.start[0])) / self.summary.seeds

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
        breaks = dict.fromkeys(self.select(self.table.has_input & ~self.table.usable), Break(0.0))
        for finding in self.valid_findings(campaigns):
            seed, candidate = self.digests[finding.seed], Break(finding.distance, finding.minimized)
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
        return self.select(self.flags.tried.any(0) | ~self.table.usable)

    def unsettled(self) -> set[SeedDigest]:
        """Return the unbroken seeds whose lack of findings is no evidence of robustness.

        Such a seed had no judged sample, had a failure that was not stored, had gradients of zero
        and too few samples to make up for that, or had only a bare label to guide its search.
        """
        flags, lacks_samples = self.flags, np.zeros_like(self.table.usable)
        for shortfall in stored_shortfalls(self.header, flags):
            lacks_samples |= shortfall.samples > 0
        # Corpora of format 1 did not count judged samples, so any sample stands for a judged one.
        has_counts = flags.judged.any() or self.summary.abstained == self.summary.samples
        was_judged = (flags.judged if has_counts else flags.tried).any(0) | flags.steps.any(0)
        is_unsettled = (
            ~was_judged | flags.failed.any(0) | (lacks_samples & flags.zero_gradient.any(0))
        )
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
        self.differences = list(differences(old.header, new.header, with_findings))

        self.shared = _shared_seeds(old, new, "given_labels")
        # Where the task tests different parts of a seed's label, the two searches do not compare.
        self.tried = old.tried() & new.tried() & set(_shared_seeds(old, new, "labels"))
        self.old_breaks = old.breaks(campaigns) | _misclassified(old, new)
        self.new_breaks = new.breaks(campaigns) | _misclassified(new, old)
        self.broken_in_both = self.old_breaks.keys() & self.new_breaks.keys() & self.tried
        both = ((self.old_breaks[seed], self.new_breaks[seed]) for seed in self.broken_in_both)
        #: The old and the new distance of each seed that is broken in both. A seed is left out if
        #: only one of its two examples was minimised, unless a distance is 0.
        self.distances = [
            (before.distance, after.distance)
            for before, after in both
            if before.is_minimized == after.is_minimized or not (before.distance and after.distance)
        ]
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
        distances = self.distances if self.old.summary.norm == self.new.summary.norm else []
        closer = sum(new < _TIE_RATIO * old for old, new in distances)
        farther = sum(old < _TIE_RATIO * new for old, new in distances)
        p_more_broken, p_closer = sign_test(only_new, only_old), sign_test(closer, farther)
        if (
            min(p_more_broken, p_closer) < self.significance
            or self.error_growth is not None
            or self.has_grown(*self.wrong)
            or self.has_grown(*self.crashes)
        ):
            verdict = "worse"
        else:
            p_better = min(sign_test(only_old, only_new), sign_test(farther, closer))
            verdict = "better" if p_better < self.significance else "alike"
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
        }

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


def sign_test(heads: int, tails: int) -> float:
    """Return the probability of at least `heads` heads in `heads + tails` throws of a fair coin.

    This is the p-value of the exact one-sided sign test, and of McNemar's test. SciPy has it too,
    but importing SciPy would slow the command.
    """
    throws, ways, total = heads + tails, 1, 0
    for count in range(tails + 1):
        total += ways  # There are this many ways to throw exactly `count` tails.
        ways = ways * (throws - count) // (count + 1)
    return float(total / 2**throws)
