"""Printing lines and tables in which a user's text stays text."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from fuzzcore.errors import escape_controls


class PlainConsole(Console):
    """A console that escapes control characters.

    Names come from files and models, and must not be able to send commands to the terminal.
    """

    def on_broken_pipe(self) -> None:
        """Go on without output, so that `| head` changes neither the work nor the exit code."""
        with suppress(SystemExit):
            super().on_broken_pipe()

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            lines = map(escape_controls, segment.text.split("\n"))
            yield segment if segment.control else segment._replace(text="\n".join(lines))


def plain_table(*columns: Column) -> Table:
    """Return an empty table without borders."""
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def number_column(header: str) -> Column:
    """Return a column that is aligned to the right and never wraps."""
    return Column(Text(header), justify="right", no_wrap=True)


def print_line(console: Console, line: str = "", style: str = "") -> None:
    """Print a line with control characters escaped, and without reading markup in it.

    The line is not wrapped, so that a command in it can be copied.
    """
    console.print(Text(escape_controls(line), style), soft_wrap=True)


def print_gate(gate: Mapping[str, Any] | None, console: Console) -> None:
    """Print whether the gate passed and why, if the command had a gate."""
    if gate:
        verdict, style = ("passed", "green") if gate["passed"] else ("failed", "bold red")
        print_line(console, f"Gate {verdict}: {gate['reason']}.", style)
