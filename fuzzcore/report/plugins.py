"""The catalogue of plugins as text."""

import re
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from fuzzcore.report.terminal import say


def print_list(catalogue: dict[str, Any], console: Console) -> None:
    table = Table.grid(padding=(0, 2))
    for no_wrap in (True, True, False):
        table.add_column(no_wrap=no_wrap)
    for kind, entries in _kinds(catalogue):
        table.add_row(Text(kind, "bold"))
        for entry in entries:
            about = Text(entry["description"].partition("\n")[0])
            if options := [option["name"] for option in entry.get("options", ())]:
                about.append(f" Options: {', '.join(options)}.", "dim")
            name = entry.get("form") or entry["name"]
            table.add_row(Text(f"  {name}", "cyan"), Text(entry["origin"], "dim"), about)
    console.print(table)
    say(console, "\nFor the details of one: fuzzcore plugins NAME")


def print_details(catalogue: dict[str, Any], console: Console) -> None:
    for kind, entries in _kinds(catalogue):
        for entry in entries:
            name = f"{entry['package']}/{entry['name']}"
            say(console, f"{name}: {kind.removesuffix('s')} from {entry['origin']}", "bold")
            # An indented line goes on from the one before, which the terminal wraps anew.
            about = re.sub(r"\n +", " ", entry["description"])
            lines = [about, entry.get("form"), entry.get("settings")]
            lines.append("\n".join(map(_option_line, entry.get("options", ()))))
            console.print(
                Padding(Text("\n\n".join(filter(None, lines))), (0, 0, 0, 2), expand=False)
            )


def _option_line(option: dict[str, Any]) -> str:
    default = "required" if option["default"] is None else f"default {option['default']}"
    return f"{option['name']}={option['values']}  ({default})"


def _kinds(catalogue: dict[str, Any]) -> list[tuple[str, list[dict[str, Any]]]]:
    return [(kind, entries) for kind, entries in catalogue.items() if entries and kind != "broken"]
