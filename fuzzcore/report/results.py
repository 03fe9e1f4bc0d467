"""Replays, minimisations, comparisons, rankings and mutation scores in words."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from fuzzcore.errors import escape_controls
from fuzzcore.report.dashboard import print_gate, print_line
from fuzzcore.report.format import amount, counted, covered, duration, ranges, share_covered

if TYPE_CHECKING:
    from fuzzcore.testsets.mutation_score import Adequacy
    from fuzzcore.testsets.rank import Ranking
    from fuzzcore.triage.compare import Comparison
    from fuzzcore.triage.minimize.run import Minimization
    from fuzzcore.triage.replay import Replay

_MOST_LINES = 10
_MOST_RANKED = 20


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    def cell(value: Any) -> Text:
        text = value if isinstance(value, str) else "" if value is None else amount(value)
        return Text(escape_controls(text))

    table = Table(box=None, pad_edge=False, header_style="dim")
    for place, name in enumerate(header):
        table.add_column(cell(name), justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    return table


def replay_lines(replay: "Replay") -> list[str]:
    r = replay
    share = "All" if r.still_failing == r.findings > 0 else f"{r.still_failing:,} of"
    first = f"{share} {counted(r.findings, 'finding')} still fail on {r.model}"
    first += f"; {r.not_reproduced:,} do not reproduce" * bool(r.not_reproduced)
    lines = [first + f" ({r.dismissed:,} more are dismissed)" * bool(r.dismissed) + "."]
    failing = [result for result in r.results if result["status"] == "still_failing"]
    lines += ("  {id}  seed {seed_name}: {symptom}".format(**f) for f in failing[:_MOST_LINES])
    if len(failing) > _MOST_LINES:
        lines.append(f"  and {len(failing) - _MOST_LINES:,} more; --json and --junit list all")
    return list(map(escape_controls, [*lines, r.note] if r.note else lines))


def print_minimization(result: "Minimization", console: Console) -> None:
    if not result.before or result.after is None:
        print_line(console, "There is no finding to minimise.")
        return
    spent = f"{duration(result.seconds)} and {result.queries:,} queries"
    print_line(console, f"Improved {result.improved:,} of {result.findings:,} findings in {spent}.")
    distances = f"{amount(result.before)} to {amount(result.after)}"
    print_line(
        console,
        f"The median distance went from {distances} ({result.after / result.before - 1:.0%}).",
    )
    if result.left:
        print_line(console, f"{result.left:,} are still to do. The same command goes on with them.")


def print_comparison(comparison: "Comparison", console: Console) -> None:
    first, *_ = campaigns = comparison.campaigns
    keys = [key for key in first if key != "corpus" and any(each[key] for each in campaigns)]
    rows = ([key.replace("_", " "), *(each[key] for each in campaigns)] for key in keys)
    console.print(_table(["", *(each["corpus"] for each in campaigns)], rows))
    for pair in comparison.pairs:
        print_line(console)
        print_line(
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
            print_line(console, line.format(**pair))
    print_gate(comparison.gate, console)


def print_ranking(ranking: "Ranking", is_cut: bool, console: Console) -> None:
    rows = ranking.ranking[: _MOST_RANKED if is_cut else None]
    print_line(
        console, f"The {len(rows):,} of {ranking.inputs:,} inputs that {ranking.model} doubts most"
    )
    keys = [key for key in ("seed_name", "gini", "predicted", "label") if rows[0][key] is not None]
    console.print(_table(["input", *keys[1:]], ([row[key] for key in keys] for row in rows)))
    if len(rows) < len(ranking.ranking):
        print_line(console, "--top, --json and -o FILE.csv give more.")


def print_adequacy(result: "Adequacy", console: Console) -> None:
    def score(value: float | None) -> str:
        return "none" if value is None else f"{value:.1%}"

    print_line(
        console,
        f"Mutation score of {result.inputs:,} inputs on {result.model}: {score(result.score)}",
        "bold",
    )
    print_line(
        console,
        f"They notice {result.killed:,} of {result.mutants:,} mutants; "
        f"{result.broken:,} more were simply broken, and are left out.",
    )
    rows = (
        [name.replace("_", " "), own["mutants"], own["killed"], own["broken"], score(own["score"])]
        for name, own in result.operators.items()
    )
    console.print(_table(["operator", "mutants", "noticed", "broken", "score"], rows))


if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.check import Check

_MOST_FLAW_LINES = 10


def print_check(result: "Check", corpus: Path, salvage: Path | None, console: Console) -> None:
    if result.whole:
        print_line(
            console, f"{corpus} is whole: all {result.records:,} records are in order.", "green"
        )
    else:
        print_line(console, f"{corpus} is damaged:", "bold red")
        for flaw in result.damage[:_MOST_FLAW_LINES]:
            print_line(console, f"  {flaw}")
        if len(result.damage) > _MOST_FLAW_LINES:
            print_line(
                console, f"  and {len(result.damage) - _MOST_FLAW_LINES:,} more; --json lists all"
            )
    if kept := result.salvaged:
        print_line(console, f"Saved {kept['findings']:,} findings in {salvage}.")
        losses = [f"{n:,} {what}" for what in ("findings", "seeds") if (n := kept[f"{what}_lost"])]
        losses += ["the queue"] * kept["queue_lost"]
        losses += (f"the coverage of '{name}'" for name in kept["coverage_lost"])
        if kept["findings_lost"] is None:
            losses.append("the totals, so that more findings may be gone")
        if losses:
            print_line(
                console, f"Lost: {', '.join(losses)}. A merge with an older pack brings some back."
            )
    elif not (result.whole or salvage):
        print_line(console, "To save what is whole:")
        print_line(console, f"  fuzzcore check {shlex.quote(str(corpus))} --salvage NEW")


if TYPE_CHECKING:
    from fuzzcore.hardening.harden import Hardening

_NAMES = {"before": "original", "after": "hardened", "jpeg": "JPEG 75", "bit_depth": "4 bits"}


def print_hardening(result: "Hardening", console: Console) -> None:
    print_line(
        console,
        f"Trained for {result.steps:,} steps ({duration(result.seconds)}) on "
        f"{result.trained_on['findings']:,} findings "
        f"and {result.trained_on['clean']:,} clean inputs.",
    )
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(f"{result.measure} on held-out")
    for name in result.clean:
        table.add_column(_NAMES[name], justify="right")
    form = "{:.1%}" if result.measure == "accuracy" else "{:.3g}"
    for kind, noun in (("clean", "clean inputs"), ("findings", "findings")):
        figures = ("NaN" if v is None else form.format(v) for v in getattr(result, kind).values())
        table.add_row(f"{result.held_out[kind]:,} {noun}", *figures)
    console.print(table)
    search = result.campaign
    print_line(
        console,
        f"A fresh campaign of {search['queries']:,} queries on {search['seeds']:,} held-out seeds "
        f"broke {search['broken_before']:,} on the original "
        f"and {search['broken_after']:,} on the hardened model.",
    )
    for warning in result.warnings:
        print_line(console, warning, "bold yellow")
    what = "It includes the preprocessing, so it takes no --mean or --std"
    what = what if result.includes_model else "It is the denoiser alone: put it before the model"
    print_line(console, f"Wrote {result.path} and {result.weights}. {what}.")


if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.summary import Measurement


def print_measurement(measurement: "Measurement", console: Console) -> None:
    print_line(console, f"Coverage of {measurement.model} by {measurement.inputs:,} inputs")
    width = max(map(len, measurement.coverage))
    for name, part in measurement.coverage.items():
        print_line(console, f"  {name:<{width}}  {covered(part)}")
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
        table.add_row(Text(layer), *(share_covered(part) if part else "" for part in parts))
    print_line(console)
    console.print(table)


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
    print_line(console, "\nFor the details of one: fuzzcore plugins NAME")


def print_details(catalogue: dict[str, Any], console: Console) -> None:
    for kind, entries in _kinds(catalogue):
        for entry in entries:
            name = f"{entry['package']}/{entry['name']}"
            print_line(console, f"{name}: {kind.removesuffix('s')} from {entry['origin']}", "bold")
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


if TYPE_CHECKING:
    from fuzzcore.verification.job import Proofs, Verification

_MOST_SHOWN = 10
_MEANINGS = {
    "unsat": "proved: no input within the property's bounds meets its conditions",
    "sat": "refuted: the model meets the property's conditions at this input",
    "timeout": "neither proved nor refuted. Give it more --time",
    "unknown": "float32 rounding, a tie or an overflow may decide it",
}


def print_verification(result: "Verification", console: Console) -> None:
    style = {"unsat": "bold green", "sat": "bold red"}.get(result.verdict, "bold")
    print_line(console, f"{result.verdict}, {_MEANINGS[result.verdict]}.", style)
    for letter, values in (("X", result.counterexample), ("Y", result.outputs)):
        for place, value in enumerate((values or [])[:_MOST_SHOWN]):
            print_line(console, f"  {letter}_{place} = {value:.9g}")
        if len(values or ()) > _MOST_SHOWN:
            print_line(console, "  ... (--json has all)")
    print_line(console, f"{counted(result.regions, 'region')} in {duration(result.seconds)}.")


def print_proofs(result: "Proofs", corpus: Path | None, console: Console) -> None:
    print_line(console, f"Claim: {result.claim}")
    for verdict, style in (("proved", "green"), ("refuted", "red"), ("unknown", "")):
        rows = [each["seed"] for each in result.results if each["verdict"] == verdict]
        which = f": {ranges(rows)}" if rows else ""
        print_line(console, f"  {verdict:<8} {len(rows):,} of {result.seeds:,} seeds{which}", style)
    if result.seeds_skipped:
        print_line(console, f"  skipped  {result.seeds_skipped:,}, as they already fail")
    if result.off_grid:
        print_line(
            console, f"{result.off_grid:,} fail only off the grid, or too narrowly to be stored."
        )
    for each in [each for each in result.results if "steps" in each][:_MOST_SHOWN]:
        print_line(console, f"Seed {each['seed']} first fails at {each['steps']}.")
    cases = "" if result.cases is None else f", for {counted(result.cases, 'case')} so far"
    print_line(console, f"It took {duration(result.seconds)}{cases}.")
    print_gate(result.gate, console)
    if corpus and result.unknown:
        more = " with more --time" if result.stopped == "done" and result.cases is None else ""
        print_line(console, f"To go on, repeat the command{more}.")
    if corpus:
        print_line(console, f"Next: fuzzcore report {shlex.quote(str(corpus))} -o report.html")
    elif result.refuted or result.unknown:
        print_line(
            console, "Nothing was saved. With -o CORPUS it keeps its findings, and can go on."
        )
