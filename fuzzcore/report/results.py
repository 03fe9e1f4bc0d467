"""What each command prints without --json. A campaign's totals are in `dashboard`."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from fuzzcore.errors import escape_controls
from fuzzcore.report.conditions import print_paired_levels
from fuzzcore.report.format import counted, covered, duration, number, ranges, share_covered
from fuzzcore.report.terminal import number_column, plain_table, print_gate, print_line
from fuzzcore.util.parsing import score_text

if TYPE_CHECKING:  # Importing NumPy or torch would slow --help.
    from fuzzcore.corpus.integrity import Check
    from fuzzcore.hardening.harden import Hardening
    from fuzzcore.testsets.coverage import Measurement
    from fuzzcore.testsets.mutation_score import Adequacy
    from fuzzcore.testsets.rank import Ranking
    from fuzzcore.triage.compare import Comparison
    from fuzzcore.triage.minimize.run import Minimization
    from fuzzcore.triage.replay import Replay
    from fuzzcore.verification.context import Proofs, Verification

#: Longer lists are cut. The JSON output has every item.
_MOST_LISTED, _MOST_RANKED = 10, 20
_DEFENCES = {"before": "original", "after": "hardened", "jpeg": "JPEG 75", "bit_depth": "4 bits"}
_VERDICTS = {
    "unsat": "proved: no input within the property's bounds meets its conditions",
    "sat": "refuted: the model meets the property's conditions at this input",
    "timeout": "neither proved nor refuted. Give it more --time",
    "unknown": "float32 rounding, a tie or an overflow may decide it",
}


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table of texts, numbers and Nones. Only its first column is aligned to the left."""
    columns = (
        Column(_cell(header), justify="right" if index else "left", overflow="fold")
        for index, header in enumerate(headers)
    )
    table = plain_table(*columns)
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def _cell(value: Any) -> Text:
    if isinstance(value, str):
        return Text(escape_controls(value))
    return Text("" if value is None else number(value))


def _cut_list(items: Sequence[str], hint: str) -> list[str]:
    """Return the first few items as indented lines. A last line counts any others, with `hint`."""
    lines = [f"  {item}" for item in items[:_MOST_LISTED]]
    if len(items) > _MOST_LISTED:
        lines.append(f"  and {len(items) - _MOST_LISTED:,} more; {hint}")
    return lines


def replay_lines(replay: "Replay") -> list[str]:
    """Return a replay's result as lines. `assert_fixed` uses them as its message."""
    share = "All" if replay.still_failing == replay.findings > 0 else f"{replay.still_failing:,} of"
    headline = f"{share} {counted(replay.findings, 'finding')} still fail on {replay.model}"
    if replay.not_reproduced:
        headline += f"; {replay.not_reproduced:,} do not reproduce"
    if replay.dismissed:
        headline += f" ({replay.dismissed:,} more are dismissed)"
    failing = [
        f"{result['id']}  seed {result['seed_name']}: {result['symptom']}"
        for result in replay.results
        if result["status"] == "still_failing"
    ]
    lines = [f"{headline}.", *_cut_list(failing, "--json and --junit list all"), replay.note]
    return [escape_controls(line) for line in lines if line]


def print_minimization(result: "Minimization", console: Console) -> None:
    """Print how many findings `minimize` improved, and by how much."""
    if not result.before or result.after is None:
        print_line(console, "There is no finding to minimise.")
        return
    cost = f"{duration(result.seconds)} and {result.queries:,} queries"
    print_line(console, f"Improved {result.improved:,} of {result.findings:,} findings in {cost}.")
    for name, own in result.transformations.items():
        counts = f"{name}: {own['milder']:,} of {own['findings']:,} are milder."
        line = f"{counts} The median went from {own['before']} to {own['after']}."
        print_line(console, escape_controls(line) if own["milder"] else counts)
    # A transformation's findings are minimised by their amounts, so their distances say little.
    if sum(own["findings"] for own in result.transformations.values()) < result.findings:
        scope = " of all findings" if result.transformations else ""
        print_line(
            console,
            f"The median distance{scope} went from {number(result.before)} to "
            f"{number(result.after)} ({result.after / result.before - 1:z.0%}).",
        )
    if result.left:
        print_line(console, f"{result.left:,} are still to do. The same command goes on with them.")


def print_comparison(comparison: "Comparison", console: Console) -> None:
    """Print the campaigns' totals side by side, and then each campaign against the first."""
    campaigns, first = comparison.campaigns, comparison.campaigns[0]
    if "metric" in first:
        print_paired_levels(comparison, console)
        return
    keys = [key for key in first if key not in ("corpus", "broken_within")]
    keys = [key for key in keys if any(each[key] for each in campaigns)]
    rows = [[key.replace("_", " "), *(each[key] for each in campaigns)] for key in keys]
    for points in zip(*(each["broken_within"] for each in campaigns), strict=True):
        distance = points[0][0]
        name = f"broken within {distance:.3g}" if distance else "wrong without any change"
        rows.append([name, *(f"{share:.1%}" for _, share in points)])
    console.print(_table(["", *(each["corpus"] for each in campaigns)], rows))
    for pair in comparison.pairs:
        print_line(console)
        print_line(
            console,
            f"{pair['corpus']} against {first['corpus']}, on {pair['seeds']:,} seeds: "
            f"{pair['verdict']}",
            "bold",
        )
        print_line(
            console,
            f"  broken or skipped: {pair['broken_in_both']:,} in both, "
            f"{pair['only_here']:,} only here, {pair['only_in_first']:,} only in the first "
            f"(p = {pair['p_more_broken']:.2g} for more here)",
        )
        print_line(
            console,
            f"  of those in both: {pair['closer']:,} closer here, {pair['farther']:,} farther "
            f"(p = {pair['p_closer']:.2g} for closer)",
        )
        if clean := pair.get("clean"):
            before, after = (score_text(clean[k], clean["is_error"]) for k in ("first", "score"))
            print_line(
                console,
                f"  {clean['metric']} on the unchanged seeds: {after} here, {before} in the first "
                f"(p = {clean['p_worse']:.2g} for worse)",
            )
    print_gate(comparison.gate, console)


def print_ranking(ranking: "Ranking", console: Console, in_full: bool) -> None:
    """Print the inputs that the model is least sure of: all of them, or only the first few."""
    rows = ranking.ranking if in_full else ranking.ranking[:_MOST_RANKED]
    print_line(
        console, f"The {len(rows):,} of {ranking.inputs:,} inputs that {ranking.model} doubts most"
    )
    keys = [key for key in ("seed_name", "gini", "predicted", "label") if rows[0][key] is not None]
    console.print(_table(["input", *keys[1:]], ([row[key] for key in keys] for row in rows)))
    if len(rows) < len(ranking.ranking):
        print_line(console, "--top, --json and -o FILE.csv give more.")


def print_adequacy(result: "Adequacy", console: Console) -> None:
    """Print a test set's mutation score, in total and for each operator."""

    def score(value: float | None) -> str:
        return "none" if value is None else f"{value:.1%}"

    train = getattr(result, "train", None)
    title, subject = ("Source-level mutation", train) if train else ("Mutation", result.model)
    print_line(
        console,
        f"{title} score of {result.inputs:,} inputs on {subject}: {score(result.score)}",
        "bold",
    )
    print_line(
        console,
        f"They notice {result.killed:,} of {result.mutants:,} mutants; "
        f"{result.broken:,} more were simply broken, and are left out.",
    )
    rows = (
        [name.replace("_", " "), row["mutants"], row["killed"], row["broken"], score(row["score"])]
        for name, row in result.operators.items()
    )
    console.print(_table(["operator", "mutants", "noticed", "broken", "score"], rows))
    for name, note in getattr(result, "notes", {}).items():
        print_line(console, f"{name.replace('_', ' ')}: {note}")


def print_check(result: "Check", console: Console, corpus: Path, salvage: Path | None) -> None:
    """Print the damage that `check` found, and what a salvage saved and lost."""
    if result.whole:
        print_line(
            console, f"{corpus} is whole: all {result.records:,} records are in order.", "green"
        )
    else:
        print_line(console, f"{corpus} is damaged:", "bold red")
        for line in _cut_list(result.damage, "--json lists all"):
            print_line(console, line)
    if result.salvaged:
        print_line(console, f"Saved {result.salvaged['findings']:,} findings in {salvage}.")
        if losses := ", ".join(_salvage_losses(result.salvaged)):
            print_line(console, f"Lost: {losses}. A merge with an older pack brings some back.")
    elif not (result.whole or salvage):
        print_line(console, "To save what is whole:")
        print_line(console, f"  fuzzcore check {shlex.quote(str(corpus))} --salvage NEW")


def _salvage_losses(salvaged: dict[str, Any]) -> list[str]:
    counts = {noun: salvaged[f"{noun}_lost"] for noun in ("findings", "seeds")}
    losses = [f"{count:,} {noun}" for noun, count in counts.items() if count]
    if salvaged["queue_lost"]:
        losses.append("the queue")
    losses += [f"the coverage of '{name}'" for name in salvaged["coverage_lost"]]
    if counts["findings"] is None:
        losses.append("the totals, so that more findings may be gone")
    return losses


def print_hardening(result: "Hardening", console: Console) -> None:
    """Print how the hardened model compares with the original and with two simple defences."""
    print_line(
        console,
        f"Trained for {result.steps:,} steps ({duration(result.seconds)}) on "
        f"{result.trained_on['findings']:,} findings "
        f"and {result.trained_on['clean']:,} clean inputs.",
    )
    template = "{:.1%}" if result.measure == "accuracy" else "{:.3g}"

    def row(title: str, scores: Iterable[float | None]) -> list[str]:
        return [title, *("NaN" if score is None else template.format(score) for score in scores)]

    headers = [f"{result.measure} on held-out", *(_DEFENCES[name] for name in result.clean)]
    rows = [
        row(f"{result.held_out['clean']:,} clean inputs", result.clean.values()),
        row(f"{result.held_out['findings']:,} findings", result.findings.values()),
    ]
    console.print(_table(headers, rows))
    search = result.campaign
    print_line(
        console,
        f"A fresh campaign of {search['queries']:,} queries on {search['seeds']:,} held-out seeds "
        f"broke {search['broken_before']:,} on the original "
        f"and {search['broken_after']:,} on the hardened model.",
    )
    for warning in result.warnings:
        print_line(console, warning, "bold yellow")
    usage = (
        "It includes the preprocessing, so it takes no --mean or --std"
        if result.includes_model
        else "It is the denoiser alone: put it before the model"
    )
    print_line(console, f"Wrote {result.path} and {result.weights}. {usage}.")


def print_measurement(measurement: "Measurement", console: Console) -> None:
    """Print a test set's coverage for each criterion and each layer, and what it misses."""
    print_line(console, f"Coverage of {measurement.model} by {measurement.inputs:,} inputs")
    width = max(map(len, measurement.coverage))
    for name, coverage in measurement.coverage.items():
        print_line(console, f"  {name:<{width}}  {covered(coverage)}")
    if criteria := {name: layers for name, layers in measurement.layers.items() if layers}:
        _print_layers(criteria, console)
    if any(measurement.uncovered.values()):
        _print_uncovered(measurement, console)


def _print_uncovered(measurement: "Measurement", console: Console) -> None:
    """Print the first uncovered neurons of each layer, and the first that cannot be reached."""
    for name, neurons in measurement.uncovered.items():
        if neurons:
            print_line(console)
            _print_neurons(
                f"{name} leaves {counted(len(neurons), 'neuron')} uncovered:", neurons, console
            )
        if unreachable := measurement.unreachable[name]:
            title = (
                f"{len(unreachable):,} of them {'are' if unreachable[1:] else 'is'} unreachable "
                f"within {measurement.ball} of any input:"
            )
            _print_neurons(title, unreachable, console)
    print_line(console)
    if measurement.note:
        print_line(console, measurement.note)
    elif not any(measurement.unreachable.values()):
        print_line(console, f"Bounds rule out none of these neurons within {measurement.ball}.")
    print_line(console, "--json lists every neuron.")


def _print_neurons(title: str, neurons: Sequence[str], console: Console) -> None:
    """Print a title, and a line for each layer of these neurons, such as relu2[0-4, 17]."""
    by_layer: dict[str, list[int]] = {}
    for neuron in neurons:
        layer, _, index = neuron.removesuffix("]").rpartition("[")
        by_layer.setdefault(layer, []).append(int(index))
    lines = [f"{layer}[{ranges(indices)}]" for layer, indices in by_layer.items()]
    for line in (title, *_cut_list(lines, "--json lists every layer")):
        print_line(console, line)


def _print_layers(criteria: dict[str, dict[str, Any]], console: Console) -> None:
    """Print a table with each layer's coverage by each criterion."""
    table = plain_table(Column("layer", overflow="fold"), *map(number_column, criteria))
    # The criterion with the most layers sets the order of the rows.
    longest_first = sorted(criteria.values(), key=len, reverse=True)
    for layer in dict.fromkeys(layer for layers in longest_first for layer in layers):
        cells = (share_covered(each[layer]) if layer in each else "" for each in criteria.values())
        table.add_row(Text(layer), *cells)
    print_line(console)
    console.print(table)


def print_plugin_list(catalogue: dict[str, Any], console: Console) -> None:
    """Print a line for each component and preset."""
    table = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(), padding=(0, 2))
    for kind, entries in _entries_by_kind(catalogue).items():
        table.add_row(Text(kind, "bold"))
        for entry in entries:
            description = Text(entry["description"].partition("\n")[0])
            if options := [option["name"] for option in entry.get("options", ())]:
                description.append(f" Options: {', '.join(options)}.", "dim")
            name = entry.get("form") or entry["name"]
            table.add_row(Text(f"  {name}", "cyan"), Text(entry["origin"], "dim"), description)
    console.print(table)
    print_line(console, "\nFor the details of one: fuzzcore plugins NAME")


def print_plugin_details(catalogue: dict[str, Any], console: Console) -> None:
    """Print the whole description and the options of each entry of the catalogue."""
    for kind, entries in _entries_by_kind(catalogue).items():
        for entry in entries:
            name = f"{entry['package']}/{entry['name']}"
            print_line(console, f"{name}: {kind.removesuffix('s')} from {entry['origin']}", "bold")
            # An indented line continues the line before it. Join them, and let the terminal wrap.
            description = re.sub(r"\n +", " ", entry["description"])
            options = "\n".join(map(_option_line, entry.get("options", ())))
            paragraphs = [description, entry.get("form"), entry.get("settings"), options]
            text = Text("\n\n".join(filter(None, paragraphs)))
            console.print(Padding(text, (0, 0, 0, 2), expand=False))


def _option_line(option: dict[str, Any]) -> str:
    default = "required" if option["default"] is None else f"default {option['default']}"
    return f"{option['name']}={option['values']}  ({default})"


def _entries_by_kind(catalogue: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Return the catalogue without empty kinds, and without the plugins that failed to load."""
    return {kind: entries for kind, entries in catalogue.items() if entries and kind != "broken"}


def print_verification(result: "Verification", console: Console) -> None:
    """Print the verdict on a VNN-LIB property, and the counterexample if there is one."""
    style = {"unsat": "bold green", "sat": "bold red"}.get(result.verdict, "bold")
    print_line(console, f"{result.verdict}, {_VERDICTS[result.verdict]}.", style)
    for letter, values in (("X", result.counterexample or []), ("Y", result.outputs or [])):
        for index, value in enumerate(values[:_MOST_LISTED]):
            print_line(console, f"  {letter}_{index} = {value:.9g}")
        if len(values) > _MOST_LISTED:
            print_line(console, "  ... (--json has all)")
    print_line(console, f"{counted(result.regions, 'region')} in {duration(result.seconds)}.")


def print_proofs(result: "Proofs", console: Console, corpus: str | None) -> None:
    """Print which seeds a sweep or a verification proved and refuted, and how to continue."""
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
    failures = [each for each in result.results if "steps" in each]
    for failure in failures[:_MOST_LISTED]:
        print_line(console, f"Seed {failure['seed']} first fails at {failure['steps']}.")
    cases = "" if result.cases is None else f", for {counted(result.cases, 'case')} so far"
    print_line(console, f"It took {duration(result.seconds)}{cases}.")
    print_gate(result.gate, console)
    if corpus and result.unknown:
        more = " with more --time" if result.stopped == "done" and result.cases is None else ""
        print_line(console, f"To go on, repeat the command{more}.")
    if corpus:
        path = shlex.quote(str(Path(corpus)))
        print_line(console, f"Next: fuzzcore report {path} -o report.html")
    elif result.refuted or result.unknown:
        print_line(
            console, "Nothing was saved. With -o CORPUS it keeps its findings, and can go on."
        )
