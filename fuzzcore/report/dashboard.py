"""The confusion matrix in a terminal, cut to the classes that fail most if it does not fit."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from fuzzcore.errors import escape_controls
from fuzzcore.report import format as words

if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.summary import Summary


# Shade and colour say the same, so that the map reads without either.
_SHADES, _ASCII_SHADES = "░▒▓█", ":+*#"
_COLOURS = ("color(222)", "color(214)", "color(202)", "color(160)")
_COUNT_WIDTH = 6
_LINES_AROUND = 3


@dataclass(frozen=True)
class HeatMap:
    summary: "Summary"
    lines: int

    @property
    def _classes(self) -> int:
        return self.summary.classes or 0

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        cells = {(label, predicted): count for label, predicted, count in self.summary.confusion}
        classes, digits = self._classes, len(str(self._classes - 1))
        space, width = options.max_width - digits, max(3, digits + 1)
        rows = self._busiest(cells, 0, max(1, self.lines - _LINES_AROUND))
        columns = self._busiest({c: n for c, n in cells.items() if c[0] in rows}, 1, space // width)
        width = max(width, _COUNT_WIDTH) if len(columns) * _COUNT_WIDTH <= space else width
        shades, most = (
            _ASCII_SHADES if options.ascii_only else _SHADES,
            max(cells.values(), default=1),
        )
        is_cut = sum(row in rows and column in columns for row, column in cells) < len(cells)
        yield Text(
            "true class down, predicted across" if cells else "no failures yet", "dim", no_wrap=True
        )
        if not cells and classes > len(columns):
            return
        yield Text(" " * digits + "".join(f"{column:>{width}}" for column in columns), "dim")
        for row in rows:
            line = Text.assemble((f"{row:>{digits}}", "dim"))
            for column in columns:
                line.append(_cell(cells.get((row, column), 0), most, width, shades, row == column))
            yield line
        if cells:
            scale = [(shade, colour) for shade, colour in zip(shades, _COLOURS, strict=True)]
            end = f" {_short(most)} failures" + (", top classes" if is_cut else "")
            yield Text.assemble(("1 ", "dim"), *scale, (end, "dim"), no_wrap=True)

    def _busiest(self, cells: dict[tuple[int, int], int], axis: int, most: int) -> list[int]:
        if self._classes <= most:
            return list(range(self._classes))
        totals: Counter[int] = Counter()
        for cell, count in cells.items():
            totals[cell[axis]] += count
        return sorted(index for index, _ in totals.most_common(most))


def _cell(count: int, most: int, width: int, shades: str, on_diagonal: bool) -> Text:
    if not count:
        return Text(("" if on_diagonal else ".").rjust(width), "dim")
    level = min(len(shades) - 1, int(len(shades) * math.log(count) / math.log(most + 1)))
    if width < _COUNT_WIDTH:
        return Text.assemble(" ", (shades[level] * (width - 1), _COLOURS[level]))
    ink = "color(231)" if level == len(shades) - 1 else "color(16)"
    return Text.assemble(" ", (_short(count).rjust(width - 1), f"{ink} on {_COLOURS[level]}"))


def _short(count: int) -> str:
    for suffix in ("", "k", "M", "G"):
        if count < 10_000:
            return f"{count}{suffix}"
        count //= 1000
    return f"{count}T"


if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.summary import Summary

_FACTS_WIDTH = 41
_NARROWEST_WITH_MAP = 72
_WIDEST = 120
#: The border, the claim, the progress bar, a table's header and the cursor.
_FRAME_LINES = 7
_LINES_WHEN_PRINTED = 1000
_LINES_FOR_TEN_CLASSES, _MOST_MAP_LINES = 13, 24
_YIELD_COLUMNS = ("samples", "failures", "findings", "seeds_broken")


class PlainConsole(Console):
    """Names come from files and models. No character of theirs reaches a terminal as a command."""

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            lines = map(escape_controls, segment.text.split("\n"))
            yield segment if segment.control else segment._replace(text="\n".join(lines))


def dashboard(summary: "Summary", corpus: Path, console: Console, rate: str | None = None) -> Panel:
    """While it is live it must fit the screen. Ten classes fit 80 by 24."""
    is_live = rate is not None and summary.stopped is None
    room = console.height - _FRAME_LINES if rate else _LINES_WHEN_PRINTED
    mutators = min(len(summary.mutators), max(2, room - _LINES_FOR_TEN_CLASSES))
    gap = [""] if room - mutators - 2 >= _LINES_FOR_TEN_CLASSES else []
    lines = max(8, room - mutators - 2 * len(gap))
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(no_wrap=True)
    for row, (name, value) in enumerate(words.facts(summary, rate)[:lines]):
        headline = "bold red" if summary.seeds_broken else "bold green"
        facts.add_row(name, Text(value, headline if row == 0 else ""))
    body = Table.grid(expand=True)
    body.add_column(width=min(_FACTS_WIDTH, console.width - 4))
    body.add_column(ratio=1)
    heat_map = HeatMap(summary, min(lines, _MOST_MAP_LINES)) if summary.classes else ""
    body.add_row(facts, heat_map if console.width >= _NARROWEST_WITH_MAP else "")
    return Panel(
        Group(
            _claim(summary, console, rate is not None),
            _progress(summary),
            *gap,
            body,
            *gap,
            _yields(summary, mutators),
        ),
        title=Text.assemble(
            (escape_controls(summary.model), "bold"), f" in {corpus}, --rng {summary.rng}"
        ),
        subtitle=Text("Ctrl-C saves and stops" if is_live else words.state(summary)),
        title_align="left",
        subtitle_align="right",
        border_style="blue",
        width=min(console.width, _WIDEST),
    )


def _claim(summary: "Summary", console: Console, must_fit: bool) -> Text:
    lines = Text(summary.claim).wrap(console, min(console.width, _WIDEST) - 8)
    if must_fit and len(lines) > 2:
        return Text(f"{lines[0].plain.strip()} {lines[1].plain.strip()} ...")
    return Text(summary.claim)


def _progress(summary: "Summary") -> RenderableType:
    nearest = words.progress(summary)
    if nearest is None:
        return Text("No limit: it runs until it is interrupted.", "dim")
    name, share, spent = nearest
    left = summary.seconds * (1 - share) / share if share and summary.stopped is None else 0
    line = Table.grid(padding=(0, 1), expand=True)
    for ratio in (None, 1, None):
        line.add_column(ratio=ratio, no_wrap=True)
    figures = f"{share:.0%}  {spent}" + (f", {words.duration(left)} left" if left else "")
    line.add_row(Text(name, "dim"), ProgressBar(1, share, complete_style="blue"), figures)
    return line


def _yields(summary: "Summary", most: int) -> Table:
    """If there are too many mutators, those that have found the least share the last row."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("mutator", no_wrap=True, max_width=16)
    for column in (*_YIELD_COLUMNS, "success", "time"):
        table.add_column(column.replace("_", " "), justify="right", no_wrap=True)
    best = sorted(summary.mutators, key=lambda name: -summary.mutators[name]["findings"])
    rest = best[most - 1 :] if len(best) > most else []
    for name, counts in summary.mutators.items():
        if name not in rest:
            figures = (f"{counts[column]:,}" for column in _YIELD_COLUMNS)
            table.add_row(
                Text(name), *figures, words.success(counts), words.duration(counts["seconds"])
            )
    if rest:
        *sums, _, seconds = (
            sum(summary.mutators[name][key] for name in rest)
            for key in (*_YIELD_COLUMNS, "seconds")
        )
        # Their broken seeds overlap, so those have no sum.
        table.add_row(
            f"{len(rest)} more", *map("{:,}".format, sums), "", "", words.duration(seconds)
        )
    return table


def _quality(by_mutator: Mapping[str, Mapping[str, float]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("mean change", no_wrap=True, max_width=16)
    for measure in next(iter(by_mutator.values())):
        table.add_column(measure, justify="right", no_wrap=True)
    for name, means in by_mutator.items():
        table.add_row(Text(name), *map(words.amount, means.values()))
    return table


def print_line(console: Console, line: str = "", style: str = "") -> None:
    """One line as it is: no markup is read in it, and a command stays whole for copying."""
    console.print(Text(escape_controls(line), style), soft_wrap=True)


def print_summary(summary: "Summary", corpus: Path, console: Console) -> None:
    if console.is_terminal:
        console.print(dashboard(summary, corpus, console))
    else:
        print_line(
            console, f"{summary.model} in {corpus}, --rng {summary.rng}: {words.state(summary)}"
        )
        for name, value in _plain_facts(summary):
            print_line(console, f"  {name:<14} {value}")
    for claim in summary.claims:
        print_line(console, claim["claim"], "bold")
        print_line(console, f"  {words.standings(claim)}")
        for kind in ("broken", "proved", "open"):
            if rows := claim.get("seeds", {}).get(kind):
                print_line(console, f"  {kind:<7} seeds {words.ranges(rows)}", "dim")
    if summary.quality:
        console.print(_quality(summary.quality))
    print_gate(summary.gate, console)
    if summary.stopped is not None:
        _print_next_commands(summary, corpus, console)


def print_gate(gate: Mapping[str, Any] | None, console: Console) -> None:
    if gate:
        verdict, style = ("passed", "green") if gate["passed"] else ("failed", "bold red")
        print_line(console, f"Gate {verdict}: {gate['reason']}.", style)


def _plain_facts(summary: "Summary") -> list[tuple[str, str]]:
    rows = [("claim", summary.claim), *words.facts(summary)]
    if summary.confusion:
        rows.append(("most confused", words.commonest_pairs(summary)))
    for name, counts in summary.mutators.items():
        figures = (f"{counts[column]:,} {column.replace('_', ' ')}" for column in _YIELD_COLUMNS)
        rate = f", success {words.success(counts)}" if counts["seeds_attempted"] else ""
        rows.append(("mutator", f"{name}: {', '.join(figures)}{rate}"))
    return rows


def _print_next_commands(summary: "Summary", path: Path, console: Console) -> None:
    is_spent, corpus = summary.stopped not in ("signal", "error"), shlex.quote(str(path))
    into = " -o CORPUS" if path.is_file() else ""
    commands = [(f"resume {corpus}{into}" + (" --time 10m" if is_spent else ""), "go on searching")]
    if is_proving := all(
        name in (c["mutator"] for c in summary.claims) for name in summary.mutators
    ):
        commands = [(commands[0][0], "go on proving")] * any(c["open"] for c in summary.claims)
    if summary.findings:
        commands.insert(0, (f"export {corpus} -o findings", "the failing inputs"))
        if summary.surrogates and not summary.quality:
            commands.insert(1, (f"status {corpus} --quality", "how visible they are"))
        commands.insert(0, (f"report {corpus} -o report.html", "see what broke"))
    elif is_proving:
        commands.insert(0, (f"report {corpus} -o report.html", "see every seed"))
    elif is_spent and not summary.samples:
        print_line(
            console, "No sample was finished. Give it a larger budget, or a cheaper mutator."
        )
    elif is_spent:
        wider = "Wider ranges find" if "transform" in summary.regions else "A larger --radius finds"
        print_line(console, f"Nothing was found, which is no proof. {wider} more.")
    commands.append((f"status {corpus} --json", "these totals, for scripts"))
    print_line(console, "Next:")
    width = max(len(command) for command, _ in commands)
    for command, why in commands:
        print_line(console, f"  fuzzcore {command:<{width}}  # {why}")
