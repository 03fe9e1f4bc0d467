"""Showing a campaign's totals, both while it runs and when it has stopped.

A terminal gets a panel with a heat map, which `LiveView` redraws at each commit. A pipe or a log
file gets plain lines, which `LogView` prints from time to time.
"""

import math
import shlex
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from fuzzcore.errors import escape_controls
from fuzzcore.registry.hooks import hookimpl
from fuzzcore.report.conditions import print_scores
from fuzzcore.report.format import (
    STATES,
    duration,
    most_confused,
    nearest_limit,
    number,
    progress_line,
    proof_counts,
    ranges,
    speed,
    success_rate,
    summary_rows,
)
from fuzzcore.report.terminal import number_column, plain_table, print_gate, print_line

if TYPE_CHECKING:  # Importing NumPy would slow --help.
    from fuzzcore.corpus.summary import Summary

#: Widths, in columns of the terminal.
_TOTALS_WIDTH, _LEAST_WIDTH_FOR_MAP, _MOST_WIDTH = 41, 72, 120
#: Lines for the border, the claim, the progress bar, a table's header and the cursor.
_FRAME_LINES = 7
#: A panel that is printed once may scroll, so its height is practically unlimited.
_LINES_WHEN_PRINTED = 1000
_LINES_FOR_TEN_CLASSES, _MOST_MAP_LINES = 13, 24
_MUTATOR_COUNTS = ("samples", "failures", "findings", "seeds_broken")

#: A cell's shade and its colour both show its count, so the heat map can be read without colour.
_SHADES, _ASCII_SHADES = "░▒▓█", ":+*#"
_COLOURS = ("color(222)", "color(214)", "color(202)", "color(160)")
#: A cell of this width shows its count as a number. A narrower cell shows only a shade.
_COUNT_WIDTH = 6
#: Lines for the heat map's caption, column numbers and legend.
_MAP_FRAME_LINES = 3

#: The live view shows the speed over this many of the latest commits.
_COMMITS_FOR_SPEED = 10
_MOST_SECONDS_BETWEEN_LINES = 60


def print_summary(summary: "Summary", console: Console, corpus: Path) -> None:
    """Print a campaign's totals and, if it has stopped, the commands to try next."""
    if console.is_terminal:
        console.print(dashboard(summary, corpus, console))
    else:
        _print_plain_totals(summary, console, corpus)
    for claim in summary.claims:
        print_line(console, claim["claim"], "bold")
        print_line(console, f"  {proof_counts(claim)}")
        for status in ("broken", "proved", "open"):
            if rows := claim.get("seeds", {}).get(status):
                print_line(console, f"  {status:<7} seeds {ranges(rows)}", "dim")
    if summary.conditions and "metric" in summary.conditions:
        print_scores(summary.conditions, console)
    if summary.quality:
        console.print(_quality_table(summary.quality))
    print_gate(summary.gate, console)
    if summary.stopped is not None:
        _print_next_commands(summary, console, corpus)


def dashboard(
    summary: "Summary",
    corpus: Path,
    console: Console,
    recent_speed: str | None = None,
    is_watching: bool = False,
) -> Panel:
    """Return the panel of a campaign's totals.

    The live view passes `recent_speed`, and the panel is then cut to fit the screen. A campaign
    with ten classes fits 80 columns by 24 lines. `is_watching` says that the campaign runs in
    another process, which Ctrl-C does not stop.
    """
    must_fit = recent_speed is not None
    height = console.height - _FRAME_LINES if must_fit else _LINES_WHEN_PRINTED
    mutator_lines = min(len(summary.mutators), max(2, height - _LINES_FOR_TEN_CLASSES))
    gap = [""] if height - mutator_lines - 2 >= _LINES_FOR_TEN_CLASSES else []
    body_lines = max(8, height - mutator_lines - 2 * len(gap))

    totals = Table.grid(Column(style="dim", no_wrap=True), Column(no_wrap=True), padding=(0, 2))
    headline_style = "bold red" if summary.seeds_broken else "bold green"
    for row, (name, value) in enumerate(summary_rows(summary, recent_speed)[:body_lines]):
        totals.add_row(name, Text(value, headline_style if row == 0 else ""))
    body = Table.grid(
        Column(width=min(_TOTALS_WIDTH, console.width - 4)), Column(ratio=1), expand=True
    )
    if summary.classes and console.width >= _LEAST_WIDTH_FOR_MAP:
        cells = {(label, predicted): count for label, predicted, count in summary.confusion}
        body.add_row(totals, _HeatMap(cells, summary.classes, min(body_lines, _MOST_MAP_LINES)))
    elif summary.kinds:  # Their row needs more than the usual width.
        body = totals
    else:
        body.add_row(totals, "")

    is_running = must_fit and summary.stopped is None
    hint = "Ctrl-C stops watching" if is_watching else "Ctrl-C saves and stops"
    return Panel(
        Group(
            _claim_text(summary.claim, console, must_fit),
            _progress_bar(summary),
            *gap,
            body,
            *gap,
            _mutator_table(summary.mutators, mutator_lines),
        ),
        title=Text.assemble(
            (escape_controls(summary.model), "bold"), f" in {corpus}, --rng {summary.rng}"
        ),
        subtitle=Text(hint if is_running else STATES[summary.stopped]),
        title_align="left",
        subtitle_align="right",
        border_style="blue",
        width=min(console.width, _MOST_WIDTH),
    )


def _claim_text(claim: str, console: Console, must_fit: bool) -> Text:
    """Return the claim, cut to two lines if the panel must fit the screen."""
    lines = Text(claim).wrap(console, min(console.width, _MOST_WIDTH) - 8)
    if must_fit and len(lines) > 2:
        return Text(f"{lines[0].plain.strip()} {lines[1].plain.strip()} ...")
    return Text(claim)


def _progress_bar(summary: "Summary") -> RenderableType:
    """Return a bar for the limit that is most used up, with an estimate of the time left."""
    limit = nearest_limit(summary)
    if limit is None:
        return Text("No limit: it runs until it is interrupted.", "dim")
    figures = f"{limit.share:.0%}  {limit.text}"
    if 0 < limit.share < 1 and summary.seconds and summary.stopped is None:
        figures += f", {duration(summary.seconds * (1 - limit.share) / limit.share)} left"
    columns = (Column(ratio=ratio, no_wrap=True) for ratio in (None, 1, None))
    line = Table.grid(*columns, padding=(0, 1), expand=True)
    bar = ProgressBar(1, limit.share, complete_style="blue")
    line.add_row(Text(limit.name, "dim"), bar, figures)
    return line


def _mutator_table(mutators: Mapping[str, Mapping[str, Any]], most_rows: int) -> Table:
    """Return a row for each mutator. Past `most_rows`, those with fewest findings share a row."""
    headers = (key.replace("_", " ") for key in (*_MUTATOR_COUNTS, "success", "time"))
    table = plain_table(Column("mutator", no_wrap=True, max_width=16), *map(number_column, headers))
    by_findings = sorted(mutators, key=lambda name: -mutators[name]["findings"])
    rest = by_findings[most_rows - 1 :] if len(mutators) > most_rows else []
    for name, counts in mutators.items():
        if name not in rest:
            figures = (f"{counts[key]:,}" for key in _MUTATOR_COUNTS)
            table.add_row(Text(name), *figures, success_rate(counts), duration(counts["seconds"]))
    if rest:
        # Several mutators can break the same seed, so their broken seeds cannot be added up.
        *sums, seconds = (
            sum(mutators[name][key] for name in rest)
            for key in ("samples", "failures", "findings", "seconds")
        )
        table.add_row(f"{len(rest)} more", *map(number, sums), "", "", duration(seconds))
    return table


def _quality_table(quality: Mapping[str, Mapping[str, float]]) -> Table:
    """Return the table of `status --quality`: a row for each mutator, a column for each metric."""
    metrics = map(number_column, next(iter(quality.values())))
    table = plain_table(Column("mean change", no_wrap=True, max_width=16), *metrics)
    for mutator, means in quality.items():
        table.add_row(Text(mutator), *map(number, means.values()))
    return table


def _print_plain_totals(summary: "Summary", console: Console, corpus: Path) -> None:
    rows = [("claim", summary.claim), *summary_rows(summary)]
    if summary.confusion:
        rows.append(("most confused", most_confused(summary)))
    for name, counts in summary.mutators.items():
        figures = (f"{counts[key]:,} {key.replace('_', ' ')}" for key in _MUTATOR_COUNTS)
        success = f", success {success_rate(counts)}" if counts["seeds_attempted"] else ""
        rows.append(("mutator", f"{name}: {', '.join(figures)}{success}"))
    state = STATES[summary.stopped]
    print_line(console, f"{summary.model} in {corpus}, --rng {summary.rng}: {state}")
    for name, value in rows:
        print_line(console, f"  {name:<14} {value}")


def _print_next_commands(summary: "Summary", console: Console, path: Path) -> None:
    """Print the commands that suit the campaign's result, with advice if it found nothing."""
    corpus = shlex.quote(str(path))
    reached_limit = summary.stopped not in ("signal", "error")
    has_only_proofs = summary.mutators.keys() <= {claim["mutator"] for claim in summary.claims}
    commands = {}
    if summary.findings:
        commands[f"report {corpus} -o report.html"] = "see what broke"
        commands[f"export {corpus} -o findings"] = "the failing inputs"
        if summary.surrogates and not summary.quality:
            commands[f"status {corpus} --quality"] = "how visible they are"
    elif summary.conditions:
        commands[f"report {corpus} -o report.html"] = "see the curves"
    elif has_only_proofs:
        commands[f"report {corpus} -o report.html"] = "see every seed"
    elif reached_limit and not summary.samples:
        print_line(
            console, "No sample was finished. Give it a larger budget, or a cheaper mutator."
        )
    elif reached_limit:
        wider = "Wider ranges find" if "transform" in summary.regions else "A larger --radius finds"
        print_line(console, f"Nothing was found, which is no proof. {wider} more.")
    output = " -o CORPUS" if path.is_file() else ""  # A pack is resumed into a new folder.
    if summary.conditions:
        if summary.conditions["levels_done"] < summary.conditions["levels"]:
            commands[f"resume {corpus}{output}"] = "finish the levels"
    elif not has_only_proofs or any(claim["open"] for claim in summary.claims):
        limit = " --time 10m" if reached_limit else ""
        purpose = "go on proving" if has_only_proofs else "go on searching"
        commands[f"resume {corpus}{output}{limit}"] = purpose
    commands[f"status {corpus} --json"] = "these totals, for scripts"
    print_line(console, "Next:")
    width = max(map(len, commands))
    for command, purpose in commands.items():
        print_line(console, f"  fuzzcore {command:<{width}}  # {purpose}")


@dataclass(frozen=True)
class _HeatMap:
    """The confusion matrix. If it does not fit, only the classes that fail most are shown."""

    #: The number of failures for each pair of a true and a predicted class.
    cells: dict[tuple[int, int], int]
    classes: int
    most_lines: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        cells, digits = self.cells, len(str(self.classes - 1))
        free_width, width = options.max_width - digits, max(3, digits + 1)
        rows = self._top_classes(cells, 0, max(1, self.most_lines - _MAP_FRAME_LINES))
        in_rows = {pair: count for pair, count in cells.items() if pair[0] in rows}
        columns = self._top_classes(in_rows, 1, free_width // width)
        if len(columns) * _COUNT_WIDTH <= free_width:
            width = max(width, _COUNT_WIDTH)
        shades = _ASCII_SHADES if options.ascii_only else _SHADES
        largest = max(cells.values(), default=1)

        caption = "true class down, predicted across" if cells else "no failures yet"
        yield Text(caption, "dim", no_wrap=True)
        if not cells and self.classes > len(columns):
            return
        yield Text(" " * digits + "".join(f"{column:>{width}}" for column in columns), "dim")
        for row in rows:
            line = Text.assemble((f"{row:>{digits}}", "dim"))
            for column in columns:
                if count := cells.get((row, column)):
                    line.append(_shaded_cell(count, largest, width, shades))
                else:
                    line.append(("" if row == column else ".").rjust(width), "dim")
            yield line
        if cells:
            is_cut = any(row not in rows or column not in columns for row, column in cells)
            end = f" {_short_count(largest)} failures" + (", top classes" if is_cut else "")
            scale = zip(shades, _COLOURS, strict=True)
            yield Text.assemble(("1 ", "dim"), *scale, (end, "dim"), no_wrap=True)

    def _top_classes(self, cells: dict[tuple[int, int], int], axis: int, most: int) -> list[int]:
        """Return the `most` true (axis 0) or predicted (axis 1) classes with the most failures.

        If the model has no more classes than that, return them all. The result is in class order.
        """
        if self.classes <= most:
            return list(range(self.classes))
        totals: Counter[int] = Counter()
        for pair, count in cells.items():
            totals[pair[axis]] += count
        return sorted(index for index, _ in totals.most_common(most))


def _shaded_cell(count: int, largest: int, width: int, shades: str) -> Text:
    """Return a cell of the heat map. Its shade grows with the logarithm of the count."""
    darkest = len(shades) - 1
    level = min(darkest, int(len(shades) * math.log(count) / math.log(largest + 1)))
    if width < _COUNT_WIDTH:
        return Text.assemble(" ", (shades[level] * (width - 1), _COLOURS[level]))
    style = f"color({231 if level == darkest else 16}) on {_COLOURS[level]}"  # white or black
    return Text.assemble(" ", (_short_count(count).rjust(width - 1), style))


def _short_count(count: int) -> str:
    """Format a count in at most five characters, such as "9999" or "10k"."""
    for suffix in ("", "k", "M", "G"):
        if count < 10_000:
            return f"{count}{suffix}"
        count //= 1000
    return f"{count}T"


class LiveView:
    """Redraws the dashboard at each commit."""

    def __init__(self, corpus: Path, live: Live, is_watching: bool = False) -> None:
        self._corpus, self._live, self._is_watching = corpus, live, is_watching
        #: The samples and the seconds at each of the latest commits.
        self._recent: deque[tuple[int, float]] = deque(maxlen=_COMMITS_FOR_SPEED)

    @hookimpl
    def fuzzcore_starting(self, task: str, done: int, total: int) -> None:
        line = Table.grid(padding=(0, 1))
        line.add_row(task, ProgressBar(total, done, width=30), f"{done:,} of {total:,}")
        self._live.update(line, refresh=True)

    @hookimpl
    def fuzzcore_progress(self, summary: "Summary") -> None:
        now = summary.samples, summary.seconds
        # The totals may go down if another command has changed the corpus.
        if any(samples > now[0] or seconds > now[1] for samples, seconds in self._recent):
            self._recent.clear()
        if now not in self._recent:
            self._recent.append(now)
        # Until there are two commits to compare, the campaign's average speed is shown.
        samples, seconds = self._recent[0] if len(self._recent) > 1 else (0, 0.0)
        recent_speed = speed(summary.samples - samples, summary.seconds - seconds)
        panel = dashboard(
            summary, self._corpus, self._live.console, recent_speed, self._is_watching
        )
        self._live.update(panel, refresh=True)


class LogView:
    """Prints progress as plain lines. The pause between lines doubles until it is a minute."""

    def __init__(self, console: Console) -> None:
        self._console = console
        #: Start-up lines are timed by `time.monotonic()`, and later lines by the campaign's
        #: seconds.
        self._start_up_pause, self._start_up_due = 1.0, 0.0
        self._pause = 1.0
        self._due: float | None = None

    @hookimpl
    def fuzzcore_starting(self, task: str, done: int, total: int) -> None:
        if time.monotonic() >= self._start_up_due:
            print_line(self._console, f"{task}: {done:,} of {total:,}")
            self._start_up_pause = min(2 * self._start_up_pause, _MOST_SECONDS_BETWEEN_LINES)
            self._start_up_due = time.monotonic() + self._start_up_pause

    @hookimpl
    def fuzzcore_progress(self, summary: "Summary") -> None:
        if self._due is None:
            print_line(
                self._console,
                f"Fuzzing {summary.model} from {summary.seeds:,} seeds "
                f"({summary.seeds_skipped:,} skipped, as they already fail), --rng {summary.rng}",
            )
            print_line(self._console, f"Claim: {summary.claim}")
            self._due = summary.seconds + self._pause
        elif summary.seconds + self._pause < self._due:  # The totals have gone down.
            self._due = summary.seconds + self._pause
        elif summary.seconds >= self._due and summary.stopped is None:
            print_line(self._console, progress_line(summary))
            self._pause = min(2 * self._pause, _MOST_SECONDS_BETWEEN_LINES)
            self._due = summary.seconds + self._pause


@contextmanager
def open_view(
    corpus: Path, console: Console, is_watching: bool = False
) -> Iterator[LiveView | LogView]:
    """Yield the live view if the console can redraw, and otherwise the view for a log."""
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(
            "" if is_watching else "Loading the model and the seeds...",
            console=console,
            auto_refresh=False,  # A thread for redrawing would take CPU time from the campaign.
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
        ) as live:
            yield LiveView(corpus, live, is_watching)
    else:
        yield LogView(console)
