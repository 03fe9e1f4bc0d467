"""The report of a corpus of `conditions`: curves, heat maps and the mildest failures."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.scores.result import Conditions
from fuzzcore.corpus.scores.slices import UNCHANGED, Grouping, groupings
from fuzzcore.corpus.scores.table import ScoreTable, seed_means
from fuzzcore.report.conditions import estimate_text
from fuzzcore.report.html.gallery import Card, add_change, has_exact_pictures, new_card
from fuzzcore.report.html.sections import SHADES, round_ticks
from fuzzcore.util.parsing import score_text

_MOST_GROUPS = 20
#: As many examples as fill a row of the page: of small images, and of large ones.
_SMALL_EXAMPLES, _LARGE_EXAMPLES = 4, 2
#: A card with overlays is large, so with more conditions than this each gets only one.
_FEW_CONDITIONS = 10
#: The edges of a curve's plot. They must fit the `viewBox` in conditions.html.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 268, 10, 130

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Curve:
    """One condition's score by level, laid out for SVG."""

    name: str
    #: Each point's x and y, and its figures in words. A level without a score has no point.
    points: list[tuple[float, float, str]]
    #: The outline of the intervals.
    band: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    #: The worst level, in words.
    worst: str


class Cell(NamedTuple):
    """One group's mean score under one condition."""

    text: str
    #: From 0 for the best score to `SHADES` for the worst.
    shade: int
    #: Whether the slice is worse than chance explains.
    is_named: bool


@dataclass(frozen=True)
class GroupMap:
    """A heat map with a row for each group, such as a class, and a column for each condition."""

    by: str
    columns: list[str]
    #: Each group's name, its number of seeds, and its cells.
    rows: list[tuple[str, int, list[Cell]]]
    #: The number of groups that do not fit.
    left_out: int


def headline(result: Conditions) -> str:
    """Say how far the score falls."""
    levels = [(name, level) for name, each in result.conditions.items() for level in each]
    if not (levels and result.clean):
        return "No level is finished yet."
    name, worst = max(levels, key=lambda each: _loss(each[1], result.is_error))
    before, after = (score_text(each["score"], result.is_error) for each in (result.clean, worst))
    return f"The {result.metric} is {before} unchanged, and {after} at {name} {worst['text']}."


def _loss(level: Json, is_error: bool) -> float:
    """Return a number that is greatest for the worst level. One without a score is the worst."""
    if level["score"] is None:
        return math.inf
    return float(level["score"] if is_error else -level["score"])


def curves(result: Conditions) -> list[Curve]:
    """Return a curve for each condition, the most harmful first. All have the same y axis."""
    if not result.clean:
        return []
    clean = {**result.clean, "level": 0, "text": "unchanged"}
    every = [clean, *(level for each in result.conditions.values() for level in each)]
    # A long tail may put an error's interval far above every score.
    known = [each[key] for each in every for key in ("score", "low") if each[key] is not None]
    highs = [each["high"] for each in every if each["high"] is not None]
    top = min(max([*known, *highs], default=1), 2 * max(map(abs, known), default=1))
    ticks = round_ticks(top, 0 if result.is_error else min(known, default=0))
    by_harm = sorted(
        result.conditions.items(),
        key=lambda item: -max(_loss(level, result.is_error) for level in item[1]),
    )
    return [_curve(name, [*levels, clean], ticks, result.is_error) for name, levels in by_harm]


def _curve(name: str, levels: Sequence[Json], ticks: Sequence[float], is_error: bool) -> Curve:
    levels = sorted(levels, key=lambda each: each["level"])
    first, last = levels[0]["level"], levels[-1]["level"]

    def across(level: Json) -> float:
        share = (level["level"] - first) / (last - first)
        # A range that lies only below neutral is mirrored, so that it also grows to the right.
        return float(round(_LEFT + (_RIGHT - _LEFT) * (share if last else 1 - share), 1))

    def down(score: float) -> float:
        share = min(1, (score - ticks[0]) / (ticks[-1] - ticks[0]))
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    bounded = [each for each in levels if each["low"] is not None]
    worst = max((each for each in levels if each["level"]), key=lambda e: _loss(e, is_error))
    return Curve(
        name,
        points=[
            (across(each), down(each["score"]), f"{each['text']}: {estimate_text(each, is_error)}")
            for each in levels
            if each["score"] is not None
        ],
        band=[(across(each), down(each["high"])) for each in bounded]
        + [(across(each), down(each["low"])) for each in reversed(bounded)],
        x_ticks=[(across(e), e["text"]) for e in levels if e["level"] in (first, 0, last)],
        y_ticks=[(down(y), score_text(y, is_error).replace(".0%", "%")) for y in ticks],
        worst=f"{score_text(worst['score'], is_error)} at {worst['text']}",
    )


def group_maps(reader: FindingReader, result: Conditions) -> list[GroupMap]:
    """Return a heat map for the classes, and one for each column of --by."""
    scores = ScoreTable(reader.scores(), reader.table)
    if not scores.conditions:
        return []
    divisions = groupings(reader.header, reader.table, reader.class_names or ())
    cells = [_group_means(grouping, scores) for grouping in divisions]
    shown = [_shown_groups(*each, scores, result) for each in zip(divisions, cells, strict=True)]
    # All maps share one scale, so that a shade means the same in each.
    losses = np.concatenate(
        [[], *(scores.losses(c[s]).ravel() for c, s in zip(cells, shown, strict=True))]
    )
    finite = losses[np.isfinite(losses)]
    scale = (float(finite.min()), float(np.ptp(finite)) or 1) if len(finite) else (0, 1)
    return [
        _group_map(*each, scale, scores, result)
        for each in zip(divisions, cells, shown, strict=True)
    ]


def _group_means(grouping: Grouping, scores: ScoreTable) -> NDArray[np.float64]:
    """Return `[groups, conditions]`: each group's mean score over the levels, or NaN."""
    count, columns = len(grouping.names), []
    for levels in scores.levels.values():
        means = seed_means(scores.values(levels, grouping.number))
        numbers, means = grouping.numbers[~np.isnan(means)], means[~np.isnan(means)]
        with np.errstate(invalid="ignore"):
            columns.append(
                np.bincount(numbers, means, count) / np.bincount(numbers, minlength=count)
            )
    return np.stack(columns, 1)


def _shown_groups(
    grouping: Grouping, cells: NDArray[np.float64], scores: ScoreTable, result: Conditions
) -> list[int]:
    """Return the groups that have seeds or, if those are too many, the worst of them."""
    sizes = grouping.sizes(scores.seeds)
    shown, losses = np.flatnonzero(sizes).tolist(), scores.losses(cells)
    if len(shown) > _MOST_GROUPS:
        # A group of one seed is often the worst by chance, so larger groups count for more.
        typical = np.nanmedian(losses[shown])
        harm = np.nan_to_num(losses - typical).clip(-1e30, 1e30).mean(1) * np.sqrt(sizes)
        with_slice = {each["value"] for each in result.slices if each["by"] == grouping.by}
        shown.sort(key=lambda group: (grouping.names[group] not in with_slice, -harm[group]))
    return [int(group) for group in shown[:_MOST_GROUPS]]


def _group_map(
    grouping: Grouping,
    cells: NDArray[np.float64],
    shown: Sequence[int],
    scale: tuple[float, float],
    scores: ScoreTable,
    result: Conditions,
) -> GroupMap:
    """Return one heat map. `scale` has the least loss, and how far above it the greatest lies."""
    columns, sizes = [name or UNCHANGED for name in scores.levels], grouping.sizes(scores.seeds)
    losses, (best, span) = scores.losses(cells), scale
    named = {(e["value"], e["condition"]) for e in result.slices if e["by"] == grouping.by}

    def cell(group: int, column: int) -> Cell:
        score = float(cells[group, column])
        if math.isnan(score):
            return Cell("", 0, False)
        shade = round(SHADES * min(1, (losses[group, column] - best) / span))
        is_share = not result.is_error and 0 <= score <= 1
        text = f"{100 * score:.0f}" if is_share else f"{score:.2g}"
        return Cell(text, shade, (grouping.names[group], columns[column]) in named)

    return GroupMap(
        grouping.by,
        columns,
        rows=[
            (
                grouping.names[group],
                int(sizes[group]),
                [cell(group, n) for n in range(len(columns))],
            )
            for group in shown
        ],
        left_out=int(np.count_nonzero(sizes)) - len(shown),
    )


def mildest_failures(
    reader: FindingReader, records: Sequence[FindingRecord]
) -> dict[str, tuple[int, list[Card]]]:
    """Return for each condition how many seeds it broke, and cards for its mildest failures."""
    by_seed: dict[str, dict[int, FindingRecord]] = defaultdict(dict)
    for record in sorted(records, key=lambda each: each.sort_key):
        by_seed[record.mutator].setdefault(record.seed, record)
    failures = {}
    most = _SMALL_EXAMPLES if has_exact_pictures(reader.header) else _LARGE_EXAMPLES
    if any(any(each.explanation.overlays) for each in records if each.explanation):
        most = _LARGE_EXAMPLES if len(by_seed) <= _FEW_CONDITIONS else 1
    for name, mildest in by_seed.items():
        cards = [new_card(reader, each) for each in list(mildest.values())[:most]]
        for card in cards:
            add_change(card, reader.header)
        failures[name] = len(mildest), cards
    return failures
