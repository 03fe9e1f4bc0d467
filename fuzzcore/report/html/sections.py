"""The figures for each section of the report, apart from the gallery.

Charts are only laid out here. The page draws them as SVG, so that they follow its theme and width.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.overlays.words import title_of
from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.explanations import Explanation
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Region
from fuzzcore.corpus.summary import Summary, least_distances
from fuzzcore.report.format import counted, duration, first_few
from fuzzcore.report.html.gallery import class_pair, feature_at

_MOST_CLASSES, _MOST_ROWS, _MOST_POINTS = 16, 20, 400
SHADES = 5
#: Distances get a logarithmic axis if the radius is more than this many times their median.
_WIDE_RANGE = 10
_TIME_UNITS = (("hours", 3600), ("minutes", 60))
_NORMS = {"l2": "L2", "linf": "L-infinity", "l1": "L1", "l0": "L0"}
_REGIONS = {"ball": "within the radius", "transform": "by a transformation"}

#: For each region, the least distance of each broken seed, in ascending order.
Distances = Mapping[str, Sequence[float]]


def distances_by_region(reader: FindingReader) -> Distances:
    """Return, for each region with findings, the sorted least distances of its broken seeds."""
    by_region = {}
    for region in get_args(Region):
        least = least_distances(reader.table, reader.findings, reader.dismissals, region)
        if np.isfinite(least).any():
            by_region[region] = np.sort(least[np.isfinite(least)]).tolist()
    return by_region


def headline(summary: Summary) -> str:
    """Say how many seeds broke, not counting dismissed findings."""
    broken, seeds = summary.seeds_broken - summary.seeds_dismissed, counted(summary.seeds, "seed")
    if not broken:
        return f"None of {seeds} broke."
    return f"{broken:,} of {seeds} broke ({broken / summary.seeds:.1%})."


def overview(summary: Summary, distances: Distances) -> str:
    """Say how easily the seeds broke, and what the search cost."""
    cost = f"{summary.queries:,} queries in {duration(summary.seconds)}"
    if summary.seeds_broken == summary.seeds_dismissed:
        but = f" but {counted(summary.dismissed, 'dismissed finding')}" if summary.dismissed else ""
        if any(claim["proved"] for claim in summary.claims):
            return f"{cost} found nothing{but}. What is proved stands below."
        return f"{cost} found nothing{but}, which is no proof. A longer search may find more."
    sentences = []
    for region, values in distances.items():
        median = statistics.median_low(values)
        share = f" ({median / summary.radius:.0%} of the radius)" if region == "ball" else ""
        sentences.append(
            f"{counted(len(values), 'seed')} broke {_REGIONS[region]}: half of them at "
            f"{_distance_name(summary)} {median:.3g} or less{share}, "
            f"and the easiest at {values[0]:.3g}."
        )
    findings = counted(summary.findings - summary.dismissed, "distinct finding")
    return " ".join([*sentences, f"The search took {cost}, and has {findings}."])


def _distance_name(summary: Summary) -> str:
    return f"{_NORMS.get(summary.norm, summary.norm)} distance"


@dataclass(frozen=True)
class HeatMap:
    """Counts with a row for each class, and a column for each predicted class or kind."""

    columns: list[str]
    #: Each row's class name and cells. A cell has its count, its shade from 0 to `SHADES`,
    #: and the title of its cards.
    rows: list[tuple[str, list[tuple[int, int, str]]]]
    #: The number of class pairs, or of classes, that have failures but do not fit.
    left_out: int


def heat_map(reader: FindingReader, summary: Summary) -> HeatMap | None:
    """Return the heat map of the commonest class pairs, or None if no classes were confused."""
    cells = {(label, predicted): count for label, predicted, count in summary.confusion}
    if not (summary.classes and cells):
        return None
    rows = columns = set(range(summary.classes)) if summary.classes <= _MOST_CLASSES else set()
    for label, predicted in sorted(cells, key=lambda pair: -cells[pair]):
        if len(rows | {label}) <= _MOST_CLASSES and len(columns | {predicted}) <= _MOST_CLASSES:
            rows, columns = rows | {label}, columns | {predicted}
    largest = max(cells.values())

    def cell(row: int, column: int) -> tuple[int, int, str]:
        count = cells.get((row, column), 0)
        return (
            count,
            _shade(count, largest),
            "" if row == column else class_pair(reader, row, column),
        )

    return HeatMap(
        columns=[reader.class_name(column) for column in sorted(columns)],
        rows=[
            (reader.class_name(row), [cell(row, column) for column in sorted(columns)])
            for row in sorted(rows)
        ],
        left_out=sum(label not in rows or predicted not in columns for label, predicted in cells),
    )


def kind_map(reader: FindingReader, records: Sequence[FindingRecord]) -> HeatMap | None:
    """Return the number of findings by class and kind, or None if no finding has a kind."""
    explained = (record.explanation for record in records if record.explanation and record.kind)
    cells = Counter((each.subject, each.kind) for each in explained)
    if not cells or reader.header.task.has_classes:
        return None
    subjects, kinds = Counter[int | None](), Counter[str]()
    for (subject, kind), count in cells.items():
        subjects[subject] += count
        kinds[kind] += count
    columns, largest = [kind for kind, _ in kinds.most_common(_MOST_CLASSES)], max(cells.values())

    def cell(subject: int | None, kind: str) -> tuple[int, int, str]:
        title = title_of(Explanation(kind, subject), reader.class_names or ())
        return cells[subject, kind], _shade(cells[subject, kind], largest), title

    rows = [
        ("any" if each is None else reader.class_name(each), [cell(each, k) for k in columns])
        for each, _ in subjects.most_common(_MOST_CLASSES)
    ]
    return HeatMap(columns, rows, len(subjects) - len(rows))


def _shade(count: int, largest: int) -> int:
    return min(SHADES, math.ceil(SHADES * math.log1p(count) / math.log1p(largest)))


def error_rows(
    reader: FindingReader, records: Sequence[FindingRecord]
) -> list[tuple[str, int, float, float, float]]:
    """Return the rows of the table of errors, or none unless the task's answers are values.

    A row has a symptom, its number of findings, the median error on their seeds, and the median and
    the largest error on their examples. An error is that of the worst output.
    """
    if not reader.header.task.has_values:
        return []
    table, by_symptom, rows = reader.table, defaultdict(list), []
    for record in records:
        by_symptom[record.symptom].append(record)
    for symptom, group in sorted(by_symptom.items(), key=lambda item: -len(item[1]))[:_MOST_ROWS]:
        seeds = [record.seed for record in group]
        seed_errors = np.abs(table.scores[seeds] - table.labels[seeds]).max(1)
        answers = np.array([(record.predicted, record.label) for record in group], np.float64)
        errors = np.abs(answers[:, 0] - answers[:, 1]).max(1)
        medians = float(np.median(seed_errors)), float(np.median(errors))
        rows.append((symptom, len(group), *medians, errors.max()))
    return rows


def changed_features(
    reader: FindingReader, records: Sequence[FindingRecord]
) -> list[tuple[str, int]]:
    """Return the table features that are changed most often, each with its number of findings.

    The list is empty unless the inputs are a table with named features.
    """
    header, counts = reader.header, Counter[int]()
    if header.input_kind != "table" or "features" not in header.space:
        return []
    for record in records:
        changed = reader.example(record) != reader.seeds.one(reader.records, record.seed)
        counts.update(np.flatnonzero(changed).tolist())
    commonest = counts.most_common(_MOST_ROWS)
    return [(feature_at(header, column).name, count) for column, count in commonest]


def omissions(reader: FindingReader, summary: Summary) -> list[tuple[int, str, str]]:
    """Return what the campaign skipped, dropped or did not judge, as (count, what, detail)."""
    skipped = [reader.table.name(seed) for seed in np.flatnonzero(reader.table.skipped).tolist()]
    rows = [
        (
            summary.seeds_skipped,
            "Seeds that were skipped, as they fail without any change",
            f"({first_few(skipped, _MOST_ROWS)})",
        ),
        (summary.seeds_dropped, "Seeds that were dropped", ""),
        (summary.uncounted, "Findings that do not count since the campaign changed", ""),
        (summary.seeds - summary.seeds_tried, "Seeds that have had no sample yet", ""),
        (
            summary.abstained,
            "Samples on which an oracle abstained",
            "(as between two classes, or on NaN)" if summary.classes else "(as on NaN)",
        ),
        (
            summary.rejected,
            "Mutants dropped before the model ran",
            "(beyond a limit, or unchanged)",
        ),
        (
            summary.dismissed,
            "Findings that were dismissed",
            "(the figures at the top leave them out)",
        ),
        (summary.fixed, "Findings of an earlier model that are fixed", ""),
    ]
    return [row for row in rows if row[0]]


@dataclass(frozen=True)
class Chart:
    """A line chart, in the coordinates of an SVG picture of 420 by 240."""

    #: The edges of the plot within the picture.
    LEFT, RIGHT, TOP, BOTTOM = 52, 402, 12, 196

    title: str
    x_name: str
    #: Each tick's coordinate and text.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    #: The points of each SVG polyline, by the line's name.
    lines: dict[str, str]


def charts(
    summary: Summary, distances: Distances, history: Mapping[str, NDArray[Any]]
) -> list[Chart]:
    """Return the charts of broken seeds by distance, and of findings and coverage over time."""
    steps = {}
    for region, values in distances.items():
        # Each point appears twice, which draws a staircase with a step for each broken seed.
        end = summary.radius if region == "ball" else values[-1]
        shares = np.arange(len(values) + 1) / summary.seeds
        steps[_REGIONS[region]] = np.array([0, *np.repeat(values, 2), end]), shares.repeat(2)

    long_enough = (unit for unit in _TIME_UNITS if summary.seconds >= 3 * unit[1])
    unit, unit_seconds = next(long_enough, ("seconds", 1))
    times = history.get("seconds", np.zeros(0)) / unit_seconds
    counts = {
        key.replace("_", " "): (times, history[key])
        for key in ("findings", "seeds_broken")
        if key in history
    }
    # Criteria with a total share one chart of percentages. Each other criterion needs its own axis.
    coverage_shares, separate = {}, []
    for name, coverage in summary.coverage.items():
        covered = history.get(f"coverage/{name}")
        if covered is not None and coverage["total"]:
            coverage_shares[name] = times, covered / coverage["total"]
        elif covered is not None:
            separate.append(_chart(f"Coverage over time: {name}", unit, {name: (times, covered)}))

    # Distances far below the radius would all lie on the left edge of an even scale.
    ball = distances.get("ball")
    is_wide = bool(ball and 0 < _WIDE_RANGE * statistics.median(ball) < summary.radius)
    title = "Share of seeds broken within a distance"
    by_distance = _chart(title, _distance_name(summary), steps, _percent, is_logarithmic=is_wide)
    by_time = _chart("Findings over time", unit, counts)
    by_coverage = _chart("Coverage over time", unit, coverage_shares, _percent)
    every_chart = by_distance, by_time, by_coverage, *separate
    return [chart for chart in every_chart if chart.lines or chart is by_time]


def short_number(value: float) -> str:
    """Format a number with three significant digits and a suffix, such as "12.3k"."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * size:  # This rounds up to the next suffix.
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _chart(
    title: str,
    x_name: str,
    series: Mapping[str, tuple[NDArray[Any], NDArray[Any]]],
    y_text: Callable[[float], str] = short_number,
    is_logarithmic: bool = False,
) -> Chart:
    """Lay out named (xs, ys) series. Points that are not finite are left out.

    The axes start at 0, unless that of x `is_logarithmic`. An x of 0 then lies on its left edge.
    """
    lines = {name: np.stack(xs_and_ys, 1).astype(float) for name, xs_and_ys in series.items()}
    lines = {name: points[np.isfinite(points).all(1)] for name, points in lines.items()}
    all_points = np.concatenate([np.zeros((1, 2)), *lines.values()])
    x_ticks, y_ticks = map(round_ticks, all_points.max(0))
    if is_logarithmic:
        x_ticks = _powers_of_ten(all_points[all_points[:, 0] > 0, 0])

    def across(x: float) -> float:
        first, last = x_ticks[0], x_ticks[-1]
        share = math.log(max(x, first) / first, last / first) if is_logarithmic else x / last
        return round(Chart.LEFT + (Chart.RIGHT - Chart.LEFT) * share, 1)

    def down(y: float) -> float:
        return round(Chart.BOTTOM - (Chart.BOTTOM - Chart.TOP) * y / y_ticks[-1], 1)

    def polyline(points: NDArray[Any]) -> str:
        rows = np.linspace(0, len(points) - 1, min(len(points), _MOST_POINTS)).round().astype(int)
        return " ".join(f"{across(x)},{down(y)}" for x, y in points[rows].tolist())

    return Chart(
        title,
        x_name,
        x_ticks=[(across(x), short_number(x)) for x in x_ticks],
        y_ticks=[(down(y), y_text(y)) for y in y_ticks],
        lines={name: polyline(points) for name, points in lines.items()},
    )


def _powers_of_ten(values: NDArray[Any]) -> list[float]:
    """Return up to seven evenly spaced powers of ten that span these positive values."""
    first, last = math.floor(math.log10(values.min())), math.ceil(math.log10(values.max()))
    step = math.ceil((last - first) / 6)
    return [10.0**power for power in range(first, last + step, step)]


def round_ticks(end: float, start: float = 0) -> list[float]:
    """Return about five evenly spaced round numbers that span `start` to 99.9% of `end`."""
    if end - start <= 1e-30:
        start, end = min(start, 0), end if end > 1e-30 else 1.0
    span = end - start
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= span * 0.999)
    first, last = math.floor(start / step), math.ceil((end - span / 1000) / step)
    return [float(f"{step * index:.12g}") for index in range(first, last + 1)]
