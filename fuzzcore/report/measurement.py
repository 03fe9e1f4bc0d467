"""The coverage of a test set as a table."""

from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fuzzcore.report import words
from fuzzcore.report.terminal import say

if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.summary import Measurement


def print_measurement(measurement: "Measurement", console: Console) -> None:
    say(console, f"Coverage of {measurement.model} by {measurement.inputs:,} inputs")
    width = max(map(len, measurement.coverage))
    for name, part in measurement.coverage.items():
        say(console, f"  {name:<{width}}  {words.covered(part)}")
    criteria = {name: layers for name, layers in measurement.layers.items() if layers}
    if not criteria:
        return
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("layer", overflow="fold")
    for name in criteria:
        table.add_column(Text(name), justify="right", no_wrap=True)
    fullest_first = sorted(criteria.values(), key=len, reverse=True)
    for layer in dict.fromkeys(layer for layers in fullest_first for layer in layers):
        parts = (layers.get(layer) for layers in criteria.values())
        table.add_row(Text(layer), *(words.share_covered(part) if part else "" for part in parts))
    say(console)
    console.print(table)
