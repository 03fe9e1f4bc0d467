"""The result of `conditions`, and its gate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from fuzzcore.corpus.schema.conditions import CLEAN, Metric, StoredScores
from fuzzcore.corpus.schema.header import Header
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.scores.slices import groupings, worst_slices
from fuzzcore.corpus.scores.table import ScoreTable
from fuzzcore.errors import InputError
from fuzzcore.util.parsing import score_text
from fuzzcore.util.result import Result

#: A score may miss its limit by this share, since both are rounded.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Conditions(Result):
    """The result of `conditions`. Each attribute is a key of the JSON."""

    #: The model's name.
    model: str
    #: The name of the task's score. For a classifier without labels it is "agreement".
    metric: str
    #: Whether a lower score is better.
    is_error: bool
    #: Whether the scores are against the user's labels, and not the seeds' own answers.
    labelled: bool
    #: The number of seeds, including those that the model gets wrong without any change.
    seeds: int
    #: The `score` on the unchanged seeds, its 95% interval from `low` to `high`, the number of
    #: `samples`, and how many had an `invalid` answer. None until it is measured.
    clean: dict[str, Any] | None
    #: For each transformation, its finished levels in ascending order. Each has `level`, `amount`,
    #: the amount as `text`, and the keys of `clean`.
    conditions: dict[str, list[dict[str, Any]]]
    #: The groups of seeds that do worse than chance explains, the worst first. Each has its
    #: `condition`, `by`, `value`, `score`, `low`, `high`, `samples`, and the score of the `others`.
    slices: list[dict[str, Any]]
    #: The number of slices that were tested.
    slices_tested: int
    #: The number of levels, counting the unchanged seeds as one.
    levels: int
    #: How many of the levels are finished.
    levels_done: int
    #: The verdict of `--fail-below` or `--fail-above`, with `passed` and `reason`, or else None.
    gate: dict[str, Any] | None = None

    def gated(self, limit: float | None, has_one_answer: bool) -> Self:
        """Return this result with the verdict on whether every score is as good as `limit`.

        Args:
            limit: The worst score that passes, or None for no gate.
            has_one_answer: Whether the model gave every input the same answer.
        """
        if limit is None:
            return self
        levels = [("on the unchanged seeds", self.clean)] if self.clean else []
        levels += [
            (f"at {name} {level['text']}", level)
            for name, each in self.conditions.items()
            for level in each
        ]
        passed, reason = self._verdict([each for each in levels if each[1]["samples"]], limit)
        why = None
        if self.levels_done < self.levels:
            why = f"only {self.levels_done:,} of {self.levels:,} levels are finished; let it finish"
        elif empty := [where for where, level in levels if not level["samples"]]:
            why = f"the transformation admits no sample {empty[0]}; narrow its range"
        elif has_one_answer:
            why = (
                "the model gave every input the same answer, as a constant model would. "
                "Add a seed with another answer"
            )
        if passed and why:
            passed, reason = False, f"inconclusive: {why}"
        return replace(self, gate={"passed": passed, "reason": reason})

    def _verdict(
        self, levels: Sequence[tuple[str, dict[str, Any]]], limit: float
    ) -> tuple[bool, str]:
        """Return whether these levels, each with its place in words, keep the limit, and why."""
        sign, side = (1, "above") if self.is_error else (-1, "below")
        for where, level in levels:
            if level["score"] is None:
                cause = f", since {level['invalid']:,} answers are invalid" * bool(level["invalid"])
                return False, f"there is no {self.metric} {where}{cause}"
        if not levels:
            return True, ""
        where, worst = max(levels, key=lambda each: sign * each[1]["score"])
        slack = _ROUNDING * abs(limit)
        missed = sum(sign * (level["score"] - limit) > slack for _, level in levels)
        texts = [score_text(each, self.is_error, 4) for each in (worst["score"], limit)]
        reason = f"the worst {self.metric} is {texts[0]}, {where}"
        if missed:
            are = "is" if missed == 1 else "are"
            return False, f"{reason}. {missed:,} of {len(levels):,} levels {are} {side} {texts[1]}"
        return True, f"{reason}, which is not {side} {texts[1]}"


def conditions_of(
    header: Header, table: SeedTable, scores: StoredScores, class_names: Sequence[str] | None
) -> Conditions:
    """Return the result for a corpus that `conditions` made, as far as it has come."""
    done = ScoreTable(scores, table)
    slices, tested = worst_slices(done, groupings(header, table, class_names or ()))
    return Conditions(
        model=header.model,
        metric=scores.metric.name,
        is_error=scores.metric.is_error,
        labelled=header.labelled,
        seeds=int(done.seeds.sum()),
        clean=done.of_level(CLEAN) if done.has_clean else None,
        conditions={
            name: [
                {"level": each.number, "amount": each.amount, "text": each.text}
                | done.of_level(each)
                for each in levels
            ]
            for name, levels in done.conditions.items()
        },
        slices=slices,
        slices_tested=tested,
        levels=(progress := scores.progress(header, table) or {})["levels"],
        levels_done=progress["levels_done"],
    )


def limit_for(metric: Metric, fail_below: float | None, fail_above: float | None) -> float | None:
    """Return the gate's limit. Raise `InputError` if it is on the wrong side of this score."""
    if metric.is_error and fail_below is not None:
        raise InputError(
            f"--fail-below does not suit {metric.name}, which is an error: lower is better.",
            f"Pass --fail-above with the largest {metric.name} that may pass.",
        )
    if not metric.is_error and fail_above is not None:
        raise InputError(
            f"--fail-above does not suit {metric.name}, since higher is better.",
            f"Pass --fail-below with the least {metric.name} that may pass, such as 80%.",
        )
    return fail_above if metric.is_error else fail_below
