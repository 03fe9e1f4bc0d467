"""The results of sweeps and verifications, in words."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from fuzzcore.report import words
from fuzzcore.report.terminal import print_gate, say

if TYPE_CHECKING:
    from fuzzcore.proving.results import Proofs, Verification

_MOST_SHOWN = 10
_MEANINGS = {
    "unsat": "proved: no input within the property's bounds meets its conditions",
    "sat": "refuted: the model meets the property's conditions at this input",
    "timeout": "neither proved nor refuted. Give it more --time",
    "unknown": "float32 rounding, a tie or an overflow may decide it",
}


def print_verification(result: "Verification", console: Console) -> None:
    style = {"unsat": "bold green", "sat": "bold red"}.get(result.verdict, "bold")
    say(console, f"{result.verdict}, {_MEANINGS[result.verdict]}.", style)
    for letter, values in (("X", result.counterexample), ("Y", result.outputs)):
        for place, value in enumerate((values or [])[:_MOST_SHOWN]):
            say(console, f"  {letter}_{place} = {value:.9g}")
        if len(values or ()) > _MOST_SHOWN:
            say(console, "  ... (--json has all)")
    say(console, f"{words.counted(result.regions, 'region')} in {words.duration(result.seconds)}.")


def print_proofs(result: "Proofs", corpus: Path | None, console: Console) -> None:
    say(console, f"Claim: {result.claim}")
    for verdict, style in (("proved", "green"), ("refuted", "red"), ("unknown", "")):
        rows = [each["seed"] for each in result.results if each["verdict"] == verdict]
        which = f": {words.ranges(rows)}" if rows else ""
        say(console, f"  {verdict:<8} {len(rows):,} of {result.seeds:,} seeds{which}", style)
    if result.seeds_skipped:
        say(console, f"  skipped  {result.seeds_skipped:,}, as they already fail")
    if result.off_grid:
        say(console, f"{result.off_grid:,} fail only off the grid, or too narrowly to be stored.")
    for each in [each for each in result.results if "steps" in each][:_MOST_SHOWN]:
        say(console, f"Seed {each['seed']} first fails at {each['steps']}.")
    cases = "" if result.cases is None else f", for {words.counted(result.cases, 'case')} so far"
    say(console, f"It took {words.duration(result.seconds)}{cases}.")
    print_gate(result.gate, console)
    if corpus and result.unknown:
        more = " with more --time" if result.stopped == "done" and result.cases is None else ""
        say(console, f"To go on, repeat the command{more}.")
    if corpus:
        say(console, f"Next: fuzzcore report {shlex.quote(str(corpus))} -o report.html")
    elif result.refuted or result.unknown:
        say(console, "Nothing was saved. With -o CORPUS it keeps its findings, and can go on.")
