"""The result of `conditions`, and of `compare` on its corpora, as text for a terminal."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column
from rich.text import Text

from fuzzcore.errors import escape_controls
from fuzzcore.report.format import counted
from fuzzcore.report.terminal import number_column, plain_table, print_gate, print_line
from fuzzcore.util.parsing import score_text

#: Longer lists are cut. The JSON output has every item.
_MOST_LISTED = 10
#: The widths of the columns for a score and for an interval, and of that for the names.
_SHARE_WIDTHS, _ERROR_WIDTHS, _NAME_WIDTH = (8, 16), (9, 17), 18

Json = Mapping[str, Any]


def interval_text(estimate: Json, is_error: bool) -> str:
    """Return a score's interval, such as "91.2% to 95.0%", or "" if it has none."""
    if estimate["low"] is None:
        return ""
    return " to ".join(score_text(estimate[end], is_error) for end in ("low", "high"))


def estimate_text(estimate: Json, is_error: bool) -> str:
    """Return a score with its interval, such as "93.0% (91.2% to 95.0%)"."""
    interval = interval_text(estimate, is_error)
    return score_text(estimate["score"], is_error) + (f" ({interval})" if interval else "")


def slice_name(found: Json) -> str:
    """Return a slice in words, such as "class 8 under fog"."""
    where = "without any change" if found["condition"] == "clean" else f"under {found['condition']}"
    return f"{found['by']} {found['value'] or '(empty)'} {where}"


def metric_name(result: Json) -> str:
    """Return what the scores measure, such as "accuracy"."""
    if result["labelled"]:
        return str(result["metric"])
    word = "with" if result["metric"] == "agreement" else "against"
    return f"{result['metric']} {word} each seed's own answer"


def no_slice_text(result: Json) -> str:
    """Say why no slice is named."""
    if not result["slices_tested"]:
        return "No slice was tested: that takes a class, or a value of --by, with 3 seeds or more."
    return f"None of {counted(result['slices_tested'], 'slice')} is worse than chance explains."


def print_scores(result: Json, console: Console) -> None:
    """Print the scores by level, and the worst slices. `result` is the JSON of `conditions`."""
    is_error, seeds = result["is_error"], counted(result["seeds"], "seed")
    print_line(console, f"{result['model']} on {seeds}: {metric_name(result)}", "bold")
    if result["clean"]:
        print_line(console, f"Unchanged: {estimate_text(result['clean'], is_error)}")
    if result["conditions"]:
        print_line(console)
        _print_levels(result["conditions"], is_error, console)
        print_line(console)
        _print_slices(result, console)
    invalid = sum(level["invalid"] for each in result["conditions"].values() for level in each)
    if invalid:
        print_line(
            console, f"The model raised, or gave NaN or infinity, on {invalid:,} samples.", "red"
        )
    if result["levels_done"] < result["levels"]:
        print_line(console, f"{result['levels_done']:,} of {result['levels']:,} levels are done.")


def print_conditions(result: Any, console: Console, corpus: str | None) -> None:
    """Print the result of `conditions`, with its gate and the commands to try next."""
    print_scores(result.as_dict(), console)
    print_gate(result.gate, console)
    if not corpus:
        print_line(console, "Nothing was saved. With -o CORPUS it keeps examples, and can go on.")
        return
    if result.levels_done < result.levels:
        print_line(console, "To go on, repeat the command.")
    print_line(console, f"Next: fuzzcore report {shlex.quote(str(Path(corpus)))} -o report.html")


def _sides(conditions: Mapping[str, Sequence[Json]]) -> Iterator[tuple[str, list[Json]]]:
    """Yield each condition's name with the levels of one side, the mildest first."""
    for name, levels in conditions.items():
        below = [level for level in reversed(levels) if level["level"] < 0]
        above = [level for level in levels if level["level"] > 0]
        yield from ((name, side) for side in (below, above) if side)


def _print_levels(
    conditions: Mapping[str, Sequence[Json]], is_error: bool, console: Console
) -> None:
    """Print a row for each side of each condition. Levels that do not fit are left out evenly."""
    sides = list(_sides(conditions))
    count = max(len(side) for _, side in sides)
    longest = max(len(f"{name} {side[-1]['text']}") for name, side in sides)
    score_width, interval_width = _ERROR_WIDTHS if is_error else _SHARE_WIDTHS
    room = (console.width - min(longest, _NAME_WIDTH) - interval_width) // score_width
    shown = min(count, max(2, room))
    places = [(index + 1) * count // shown - 1 for index in range(shown)]
    table = plain_table(
        Column("up to", overflow="fold"),
        *(number_column(f"{'level ' if not n else ''}{at + 1}") for n, at in enumerate(places)),
        Column("95% interval", justify="right", style="dim", overflow="fold"),
    )
    for name, side in sides:
        # A side with fewer levels has its last one in the next column.
        chosen = [side[at] for at in dict.fromkeys(min(at, len(side) - 1) for at in places)]
        scores = [score_text(level["score"], is_error) for level in chosen]
        table.add_row(
            Text(escape_controls(f"{name} {side[-1]['text']}")),
            *scores,
            *[""] * (shown - len(scores)),
            interval_text(side[-1], is_error).replace("% to ", " to ").replace(" to ", "-"),
        )
    console.print(table)
    print_line(console, "Each interval is for the last level. --json has them all.", "dim")


def _print_slices(result: Json, console: Console) -> None:
    slices, is_error = result["slices"], result["is_error"]
    if not slices:
        print_line(console, no_slice_text(result))
        return
    print_line(console, f"The worst of {counted(result['slices_tested'], 'slice')}:", "bold")
    for found in slices[:_MOST_LISTED]:
        own, others = estimate_text(found, is_error), score_text(found["others"], is_error)
        print_line(console, f"  {slice_name(found)}: {own}, against {others} for the rest")
    if len(slices) > _MOST_LISTED:
        print_line(console, f"  and {len(slices) - _MOST_LISTED:,} more; --json lists all")


def print_paired_levels(comparison: Any, console: Console) -> None:
    """Print each later model against the first: a row for each condition, with its mean scores."""
    first = comparison.campaigns[0]
    for pair in comparison.pairs:
        is_error = first["is_error"]
        title = f"{pair['corpus']} against {first['corpus']}, on {counted(pair['seeds'], 'seed')}"
        print_line(console, f"{title}: {pair['verdict']}", "bold")
        headers = "first", "here", "worse here", "better here"
        table = plain_table(
            Column(Text(escape_controls(f"mean {first['metric']}")), overflow="fold"),
            *map(number_column, headers),
            Column(""),
        )
        for name, row in {"unchanged": pair["clean"], **pair["conditions"]}.items():
            if row:
                table.add_row(
                    Text(escape_controls(name)),
                    *(score_text(row[key], is_error) for key in ("first", "score")),
                    *("" if row[key] is None else f"{row[key]:,}" for key in ("worse", "better")),
                    "" if row["verdict"] == "alike" else row["verdict"],
                )
        console.print(table)
        print_line(console, "The counts are of seeds. --json lists every level.", "dim")
    print_gate(comparison.gate, console)
