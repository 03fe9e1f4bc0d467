"""The geometry of line charts. The page draws them as SVG, which follows its theme and width."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.summary import Summary
from fuzzcore.report.format import counted, duration
from fuzzcore.report.html.gallery import features_of, kind_of

#: The plot's edges, in a picture of 420 by 240.
LEFT, RIGHT, TOP, BOTTOM = 52, 402, 12, 196
_MOST_POINTS = 400


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    #: Each tick's place, and its text.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    #: By name, the points of a polyline.
    lines: dict[str, str]


def short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def chart(
    title: str,
    x_name: str,
    series: Mapping[str, tuple[NDArray[Any], NDArray[Any]]],
    y_text: Callable[[float], str] = short,
) -> Chart:
    """Both axes start at 0. Points that are not finite are left out."""
    points = {name: np.stack(xy, 1).astype(float) for name, xy in series.items()}
    points = {name: own[np.isfinite(own).all(1)] for name, own in points.items()}
    ends = np.concatenate([np.zeros((1, 2)), *points.values()]).max(0)
    x_ticks, y_ticks = map(_ticks, ends)

    def place(x: float, y: float) -> tuple[float, float]:
        across = LEFT + (RIGHT - LEFT) * x / x_ticks[-1]
        return round(across, 1), round(BOTTOM - (BOTTOM - TOP) * y / y_ticks[-1], 1)

    def line(own: NDArray[Any]) -> str:
        rows = np.linspace(0, len(own) - 1, min(len(own), _MOST_POINTS)).round().astype(int)
        return " ".join("{},{}".format(*place(x, y)) for x, y in own[rows].tolist())

    return Chart(
        title,
        x_name,
        [(place(x, 0)[0], short(x)) for x in x_ticks],
        [(place(0, y)[1], y_text(y)) for y in y_ticks],
        {name: line(own) for name, own in points.items()},
    )


def _ticks(end: float) -> list[float]:
    end = end if end > 1e-30 else 1.0
    power = 10.0 ** math.floor(math.log10(end / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= end * 0.999)
    return [step * number for number in range(1 + math.ceil(end / step * 0.999))]


_MOST_CLASSES, _MOST_ROWS = 16, 20
_SHADES = 5
_TIME_UNITS = (("hours", 3600), ("minutes", 60))
_NORMS = {"l2": "L2", "linf": "L-infinity", "l1": "L1", "l0": "L0"}
_REGIONS = {"ball": "within the radius", "transform": "by a transformation"}


def closest_by_region(entries: Sequence[FindingRecord]) -> dict[str, list[float]]:
    """Each broken seed's least distance, in order."""
    closest: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for entry in entries:
        own = closest[entry.region]
        own[entry.seed] = min(entry.distance, own.get(entry.seed, math.inf))
    return {region: sorted(closest[region].values()) for region in sorted(closest)}


def answer(summary: Summary, closest: Mapping[str, Sequence[float]]) -> tuple[str, list[str]]:
    """The headline, and how easily that happened."""
    s, broken = summary, summary.seeds_broken - summary.seeds_dismissed
    effort = f"{s.queries:,} queries in {duration(s.seconds)}"
    if not broken:
        but = f" but {counted(s.dismissed, 'dismissed finding')}" if s.dismissed else ""
        line = f"{effort} found nothing{but}, which is no proof. A longer search may find more."
        if any(claim["proved"] for claim in s.claims):
            line = f"{effort} found nothing{but}. What is proved stands below."
        return f"None of {counted(s.seeds, 'seed')} broke.", [line]
    lines = []
    for region, distances in closest.items():
        median = statistics.median_low(distances)
        share = f" ({median / s.radius:.0%} of the radius)" if region == "ball" else ""
        lines.append(
            f"{counted(len(distances), 'seed')} broke {_REGIONS[region]}: half of them at "
            f"{_NORMS.get(s.norm, s.norm)} distance {median:.3g} or less{share}, "
            f"and the easiest at {distances[0]:.3g}."
        )
    ways = counted(s.findings - s.dismissed, "distinct finding")
    lines.append(f"The search took {effort}, and has {ways}.")
    return f"{broken:,} of {counted(s.seeds, 'seed')} broke ({broken / s.seeds:.1%}).", lines


@dataclass(frozen=True)
class HeatMap:
    columns: list[str]
    #: Each row's name, and its cells: the failures, a shade from 0, and the pair's name.
    rows: list[tuple[str, list[tuple[int, int, str]]]]
    #: The class pairs that do not show.
    left_out: int


def heat_map(listed: FindingReader, summary: Summary) -> HeatMap | None:
    cells = {(label, predicted): count for label, predicted, count in summary.confusion}
    if not cells:
        return None
    rows, columns = set[int](), set[int]()
    if (classes := summary.classes or 0) <= _MOST_CLASSES:
        rows = columns = set(range(classes))
    for label, predicted in sorted(cells, key=lambda cell: -cells[cell]):
        if len(rows | {label}) <= _MOST_CLASSES and len(columns | {predicted}) <= _MOST_CLASSES:
            rows, columns = rows | {label}, columns | {predicted}
    most = max(cells.values())

    def cell(row: int, column: int) -> tuple[int, int, str]:
        count = cells.get((row, column), 0)
        shade = math.ceil(_SHADES * math.log1p(count) / math.log1p(most))
        return count, min(shade, _SHADES), kind_of(listed, row, column, "")

    return HeatMap(
        [listed.class_name(column) for column in sorted(columns)],
        [(listed.class_name(r), [cell(r, c) for c in sorted(columns)]) for r in sorted(rows)],
        sum(label not in rows or predicted not in columns for label, predicted in cells),
    )


def errors(
    listed: FindingReader, entries: Sequence[FindingRecord]
) -> list[tuple[str, int, float, float, float]]:
    """In a regression, by symptom: findings, their seeds' median error, theirs, and the worst."""
    table, groups = listed.table, defaultdict(list)
    for entry in entries if listed.header.settings["task"] == "regression" else ():
        groups[entry.symptom].append(entry)
    rows = []
    for symptom, own in sorted(groups.items(), key=lambda item: -len(item[1]))[:_MOST_ROWS]:
        ids = [entry.seed for entry in own]
        answers = np.array([(entry.predicted, entry.label) for entry in own], np.float64)
        usual = np.abs(table.scores[ids] - table.labels[ids]).max(1)
        sizes = np.abs(answers[:, 0] - answers[:, 1]).max(1)
        rows.append(
            (symptom, len(own), float(np.median(usual)), float(np.median(sizes)), sizes.max())
        )
    return rows


def changed_features(
    listed: FindingReader, entries: Sequence[FindingRecord]
) -> list[tuple[str, int]]:
    """For tabular data: in how many findings each differs from the seed."""
    if "features" not in listed.header.space:
        return []
    features, counts = features_of(listed), Counter[int]()
    for entry in entries:
        changed = listed.example(entry) != listed.seeds.one(listed.records, entry.seed)
        counts.update(changed.nonzero()[0].tolist())
    return [(features[number].name, count) for number, count in counts.most_common(_MOST_ROWS)]


def charts(
    summary: Summary, closest: Mapping[str, Sequence[float]], history: Mapping[str, NDArray[Any]]
) -> list[Chart]:
    def percent(share: float) -> str:
        return f"{100 * share:.3g}%"

    made, curves = [], {}
    for region, distances in closest.items():
        end = summary.radius if region == "ball" else distances[-1]
        shares = np.arange(len(distances) + 1) / summary.seeds
        curves[_REGIONS[region]] = np.array([0, *np.repeat(distances, 2), end]), shares.repeat(2)
    if curves:
        name = f"{_NORMS.get(summary.norm, summary.norm)} distance"
        made.append(chart("Share of seeds broken within a distance", name, curves, percent))
    seconds = history.get("seconds", np.zeros(0))
    unit, size = next((u for u in _TIME_UNITS if summary.seconds >= 3 * u[1]), ("seconds", 1))
    counts = {
        key.replace("_", " "): (seconds / size, history[key])
        for key in ("findings", "seeds_broken")
        if key in history
    }
    made.append(chart("Findings over time", unit, counts))
    covered = {
        n: (history[f"coverage/{n}"], p["total"])
        for n, p in summary.coverage.items()
        if f"coverage/{n}" in history
    }
    if shares_over_time := {
        n: (seconds / size, y / total) for n, (y, total) in covered.items() if total
    }:
        made.append(chart("Coverage over time", unit, shares_over_time, percent))
    endless = ((name, y) for name, (y, total) in covered.items() if not total)
    return made + [
        chart(f"Coverage over time: {n}", unit, {n: (seconds / size, y)}) for n, y in endless
    ]


def omissions(listed: FindingReader, summary: Summary) -> list[tuple[int, str, str]]:
    """What was skipped, dropped or not judged."""
    s, table = summary, listed.table
    names = [table.name(seed) for seed in np.flatnonzero(~table.usable)[:_MOST_ROWS]]
    skipped = ", ".join(names) + ", …" * (s.seeds_skipped > len(names))
    rows = [
        (
            s.seeds_skipped,
            "Seeds that were skipped, as they fail without any change",
            f"({skipped})",
        ),
        (s.seeds - s.seeds_tried, "Seeds that have had no sample yet", ""),
        (
            s.abstained,
            "Samples on which an oracle abstained",
            "(as between two classes, or on NaN)",
        ),
        (s.rejected, "Mutants dropped before the model ran", "(beyond a limit, or unchanged)"),
        (s.dismissed, "Findings that were dismissed", "(the figures at the top leave them out)"),
        (s.fixed, "Findings of an earlier model that are fixed", ""),
    ]
    return [row for row in rows if row[0]]
