"""`compare` for corpora of `conditions`: two models, paired by seed and level.

The unchanged seeds, each level, each condition and all levels together are tested. A seed counts
once in each test, with its mean over the levels, since its levels are not independent.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.conditions import CLEAN, Level
from fuzzcore.corpus.scores.table import ScoreTable, seed_means
from fuzzcore.errors import InputError
from fuzzcore.triage.pairing import Campaign, Pair
from fuzzcore.util.parsing import score_text
from fuzzcore.util.statistics import paired_test, sign_test

#: The chance of calling any of several equally good models worse. The tests of levels, those of
#: conditions, and the test of all levels together each get a third of it.
_SIGNIFICANCE = 0.05
#: Two errors for a seed tie if they differ by less than this share of the mean result.
_TIE = 0.001
#: Two mean errors tie if they differ by less than this share, however many seeds show it.
_LEAST_CHANGE = 0.02
#: Two other scores tie if they differ by less than this.
_ROUNDING = 1e-6
#: An error that has grown by this factor is never put down to chance.
_ERROR_GROWTH = 2


#: The same level in the old and in the new corpus.
_Both = tuple[Level, Level]


class LevelPair:
    """A later corpus of `conditions` compared with the first. `later` is how many are compared."""

    def __init__(self, pair: Pair, later: int) -> None:
        self.pair, old, new = pair, pair.old, pair.new
        if old.scores.levels and new.scores.levels and old.scores.metric != new.scores.metric:
            raise InputError(
                f"{old.path} measures {old.scores.metric.name}, "
                f"and {new.path} {new.scores.metric.name}.",
                "Run both with the same task, and with labels for both or for neither.",
            )
        self._is_mean = old.scores.metric.is_mean and new.scores.metric.is_mean
        if not (self._is_mean or len(old.seeds) == len(new.seeds) == len(pair.shared)):
            raise InputError(
                f"{old.path} and {new.path} differ in their seeds or labels, and their score is "
                "known only for all seeds together.",
                "Run both on the same seeds and labels.",
            )
        self._tables = ScoreTable(old.scores, old.table), ScoreTable(new.scores, new.table)
        self._ids = old.ids(pair.shared), new.ids(pair.shared)
        self._is_error = new.scores.metric.is_error
        #: The levels that both have finished, by condition.
        self._shared = {
            name: both
            for name, levels in self._tables[0].levels.items()
            if (both := _same_amounts(levels, self._tables[1].levels.get(name, [])))
        }
        every = [both for levels in self._shared.values() for both in levels]
        self._significance = _SIGNIFICANCE / later / 3
        #: Each test's place in words, with its result.
        self._tests: list[tuple[str, dict[str, Any]]] = []
        conditions = {}
        for name, levels in self._shared.items():
            where = f"under {name}" if name else "on the unchanged seeds"
            conditions[name] = self._test(where, levels, len(self._shared))
            conditions[name]["levels"] = [
                {"level": new.number, "amount": new.amount}
                | self._test(f"at {name} {new.text}", [(old, new)], len(every))
                for old, new in levels
                if name
            ]
        overall = self._test("over all levels", every, 1) if every else None
        verdicts = {test["verdict"] for _, test in self._tests}
        clean = conditions.pop(CLEAN.condition, None)
        #: This pair's entry in the JSON output.
        self.result = {
            "corpus": str(new.path),
            "seeds": len(pair.shared),
            "clean": clean and {key: value for key, value in clean.items() if key != "levels"},
            "conditions": conditions,
            "overall": overall,
            "verdict": next((each for each in ("worse", "better") if each in verdicts), "alike"),
        }

    def _test(self, where: str, levels: Sequence[_Both], tests: int) -> dict[str, Any]:
        """Compare the models on some levels. `tests` is the number of tests of this kind."""
        sides = [table.values([e[side] for e in levels]) for side, table in enumerate(self._tables)]
        before, after = (values[:, ids] for values, ids in zip(sides, self._ids, strict=True))
        is_paired = ~(np.isnan(before) | np.isnan(after))
        before, after = (np.where(is_paired, each, np.nan) for each in (before, after))
        old, new = (seed_means(each)[is_paired.any(0)] for each in (before, after))
        with np.errstate(invalid="ignore"):  # Both errors may be infinite.
            losses = self._tables[1].losses(new - old)
        size = np.abs(old[np.isfinite(old)]).mean() if np.isfinite(old).any() else 0
        losses = np.where(
            np.abs(losses) > (_TIE * size + 1e-12 if self._is_error else _ROUNDING), losses, 0
        )
        p_worse, p_better = paired_test(losses), paired_test(-losses)
        is_worse, is_better = (each < self._significance / tests for each in (p_worse, p_better))
        if self._is_error and abs(losses.clip(-1e100, 1e100).sum()) < _LEAST_CHANGE * size * len(
            old
        ):
            is_worse = is_better = False
        verdict = "better" if is_better else "alike"
        result = {
            "first": _mean(old),
            "score": _mean(new),
            "samples": int(is_paired.sum()),
            "worse": int((losses > 0).sum()),
            "better": int((losses < 0).sum()),
            "p_worse": p_worse,
            "verdict": "worse" if is_worse else verdict,
        }
        if not self._is_mean:  # No seed is worse or better by itself, and a duplicate counts twice.
            first, score = (_mean(values[~np.isnan(values)]) for values in sides)
            result |= {"first": first, "score": score, "worse": None, "better": None}
        self._tests.append((where, result))
        return result

    def differences(self) -> Iterator[str]:
        """Yield each difference that rules out a gate, as the end of "they differ in ..."."""
        old, new = self.pair.old, self.pair.new
        yield from self.pair.differences
        if old.header.levels != new.header.levels:
            yield f"--levels: {old.header.levels} against {new.header.levels}"
        if old.header.labelled != new.header.labelled:
            yield "their labels, which only one has"
        ours, theirs = ({e.condition: e.code for e in c.scores.levels} for c in (old, new))
        for name in (name for name in ours if ours[name] != theirs.get(name, ours[name])):
            yield f"the code of the mutator '{name}'"

    def why_worse(self) -> str:
        """Say where the new model is most surely worse."""
        worse = [each for each in self._tests if each[1]["verdict"] == "worse"]
        where, test = min(worse, key=lambda each: each[1]["p_worse"])
        return f"{self._against(where, test)}, beyond what chance explains"

    def _against(self, where: str, test: dict[str, Any]) -> str:
        old, new = self.pair.old, self.pair.new
        before, after = (score_text(test[key], self._is_error) for key in ("first", "score"))
        name = new.scores.metric.name
        if test["score"] is None:
            return f"{where}, {new.path} has no {name}, and does worse than {old.path}"
        return f"{where}, the {name} of {new.path} is {after}, against {before} in {old.path}"

    def why_inconclusive(self) -> Iterator[str]:
        """Yield the reasons why the new model could be worse, although no test found it so."""
        old, new = self.pair.old, self.pair.new
        for each in (old, new):
            progress = each.scores.progress(each.header, each.table) or {}
            if progress["levels_done"] < progress["levels"]:
                yield f"{each.path} has levels that are not done; let it finish"
        if sum(map(len, self._shared.values())) < len(old.scores.levels):
            yield f"{new.path} lacks some levels of {old.path}; run both with the same mutators"
        for name, levels in self._shared.items():
            for both in levels:
                where = f"at {name} {both[1].text}" if name else "on the unchanged seeds"
                yield from self._doubts_at(where, both)
        if sign_test(len(self.pair.shared), 0) >= self._significance / len(self._tests):
            count = len(self.pair.shared)
            yield f"only {count} seeds could show that {new.path} is worse; use more seeds"

    def _doubts_at(self, where: str, both: _Both) -> Iterator[str]:
        """Yield the signs of a worse model that a count of seeds can miss at one level."""
        old, new = (table.of_level(each) for table, each in zip(self._tables, both, strict=True))
        if new["invalid"] and not old["invalid"]:
            yield (
                f"{where}, the model of {self.pair.new.path} raises, or returns NaN or infinity, "
                f"on {new['invalid']:,} seeds, and that of {self.pair.old.path} on none; fix it"
            )
        if old["score"] is None:
            return
        if new["score"] is None:
            is_far = True
        elif self._is_error and old["high"] is not None:
            is_far = new["score"] > _ERROR_GROWTH * old["high"] + 1e-9
        else:
            is_far = None not in (old["low"], new["high"]) and new["high"] < old["low"]
        if is_far:
            scores = {"first": old["score"], "score": new["score"]}
            yield f"{self._against(where, scores)}, though few seeds differ; use more seeds"


def totals_of(campaign: Campaign) -> dict[str, Any]:
    """Return the entry of `Comparison.campaigns` for a corpus of `conditions`."""
    done = ScoreTable(campaign.scores, campaign.table)
    return {
        "corpus": str(campaign.path),
        "model": campaign.header.model,
        "seeds": int(done.seeds.sum()),
        "metric": done.metric.name,
        "is_error": done.metric.is_error,
        "clean": done.of_level(CLEAN) if done.has_clean else None,
    }


def _same_amounts(old: Sequence[Level], new: Sequence[Level]) -> list[_Both]:
    return [(a, b) for a in old for b in new if math.isclose(a.amount, b.amount, rel_tol=1e-6)]


def _mean(values: NDArray[np.float64]) -> float | None:
    return float(values.mean()) if len(values) and np.isfinite(values).all() else None
