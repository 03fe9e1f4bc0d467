"""The result of `check` in words."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from fuzzcore.report.terminal import say

if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.check import Check

_MOST_LINES = 10


def print_check(result: "Check", corpus: Path, salvage: Path | None, console: Console) -> None:
    if result.whole:
        say(console, f"{corpus} is whole: all {result.records:,} records are in order.", "green")
    else:
        say(console, f"{corpus} is damaged:", "bold red")
        for flaw in result.damage[:_MOST_LINES]:
            say(console, f"  {flaw}")
        if len(result.damage) > _MOST_LINES:
            say(console, f"  and {len(result.damage) - _MOST_LINES:,} more; --json lists all")
    if kept := result.salvaged:
        say(console, f"Saved {kept['findings']:,} findings in {salvage}.")
        losses = [f"{n:,} {what}" for what in ("findings", "seeds") if (n := kept[f"{what}_lost"])]
        losses += ["the queue"] * kept["queue_lost"]
        losses += (f"the coverage of '{name}'" for name in kept["coverage_lost"])
        if kept["findings_lost"] is None:
            losses.append("the totals, so that more findings may be gone")
        if losses:
            say(console, f"Lost: {', '.join(losses)}. A merge with an older pack brings some back.")
    elif not (result.whole or salvage):
        say(console, "To save what is whole:")
        say(console, f"  fuzzcore check {shlex.quote(str(corpus))} --salvage NEW")
