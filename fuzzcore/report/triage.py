"""Replays, minimisations, comparisons, rankings and mutation scores in words."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fuzzcore.errors import harmless
from fuzzcore.report import words
from fuzzcore.report.terminal import print_gate, say

if TYPE_CHECKING:
    from fuzzcore.triage.adequacy import Adequacy
    from fuzzcore.triage.compare import Comparison
    from fuzzcore.triage.minimize.driver import Minimization
    from fuzzcore.triage.rank import Ranking
    from fuzzcore.triage.replay import Replay

_MOST_LINES = 10
_MOST_RANKED = 20


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    def cell(value: Any) -> Text:
        text = value if isinstance(value, str) else "" if value is None else words.amount(value)
        return Text(harmless(text))

    table = Table(box=None, pad_edge=False, header_style="dim")
    for place, name in enumerate(header):
        table.add_column(cell(name), justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    return table


def replay_lines(replay: "Replay") -> list[str]:
    r = replay
    share = "All" if r.still_failing == r.findings > 0 else f"{r.still_failing:,} of"
    first = f"{share} {words.counted(r.findings, 'finding')} still fail on {r.model}"
    first += f"; {r.not_reproduced:,} do not reproduce" * bool(r.not_reproduced)
    lines = [first + f" ({r.dismissed:,} more are dismissed)" * bool(r.dismissed) + "."]
    failing = [result for result in r.results if result["status"] == "still_failing"]
    lines += ("  {id}  seed {seed_name}: {symptom}".format(**f) for f in failing[:_MOST_LINES])
    if len(failing) > _MOST_LINES:
        lines.append(f"  and {len(failing) - _MOST_LINES:,} more; --json and --junit list all")
    return list(map(harmless, [*lines, r.note] if r.note else lines))


def print_minimization(result: "Minimization", console: Console) -> None:
    if not result.before or result.after is None:
        say(console, "There is no finding to minimise.")
        return
    spent = f"{words.duration(result.seconds)} and {result.queries:,} queries"
    say(console, f"Improved {result.improved:,} of {result.findings:,} findings in {spent}.")
    distances = f"{words.amount(result.before)} to {words.amount(result.after)}"
    say(
        console,
        f"The median distance went from {distances} ({result.after / result.before - 1:.0%}).",
    )
    if result.left:
        say(console, f"{result.left:,} are still to do. The same command goes on with them.")


def print_comparison(comparison: "Comparison", console: Console) -> None:
    first, *_ = campaigns = comparison.campaigns
    keys = [key for key in first if key != "corpus" and any(each[key] for each in campaigns)]
    rows = ([key.replace("_", " "), *(each[key] for each in campaigns)] for key in keys)
    console.print(_table(["", *(each["corpus"] for each in campaigns)], rows))
    for pair in comparison.pairs:
        say(console)
        say(
            console,
            "{corpus} against {0}, on {seeds:,} seeds: {verdict}".format(first["corpus"], **pair),
            "bold",
        )
        for line in (
            "  broken or skipped: {broken_in_both:,} in both, {only_here:,} only here, "
            "{only_in_first:,} only in the first (p = {p_more_broken:.2g} for more here)",
            "  of those in both: {closer:,} closer here, {farther:,} farther "
            "(p = {p_closer:.2g} for closer)",
        ):
            say(console, line.format(**pair))
    print_gate(comparison.gate, console)


def print_ranking(ranking: "Ranking", is_cut: bool, console: Console) -> None:
    rows = ranking.ranking[: _MOST_RANKED if is_cut else None]
    say(console, f"The {len(rows):,} of {ranking.inputs:,} inputs that {ranking.model} doubts most")
    keys = [key for key in ("seed_name", "gini", "predicted", "label") if rows[0][key] is not None]
    console.print(_table(["input", *keys[1:]], ([row[key] for key in keys] for row in rows)))
    if len(rows) < len(ranking.ranking):
        say(console, "--top, --json and -o FILE.csv give more.")


def print_adequacy(result: "Adequacy", console: Console) -> None:
    def score(value: float | None) -> str:
        return "none" if value is None else f"{value:.1%}"

    say(
        console,
        f"Mutation score of {result.inputs:,} inputs on {result.model}: {score(result.score)}",
        "bold",
    )
    say(
        console,
        f"They notice {result.killed:,} of {result.mutants:,} mutants; "
        f"{result.broken:,} more were simply broken, and are left out.",
    )
    rows = (
        [name.replace("_", " "), own["mutants"], own["killed"], own["broken"], score(own["score"])]
        for name, own in result.operators.items()
    )
    console.print(_table(["operator", "mutants", "noticed", "broken", "score"], rows))
