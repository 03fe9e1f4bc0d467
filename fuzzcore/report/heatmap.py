"""The confusion matrix in a terminal, cut to the classes that fail most if it does not fit."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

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
