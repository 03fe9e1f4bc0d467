"""Numbers and totals as text. The terminal, the log and the HTML report share this wording."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from fuzzcore.errors import escape_controls

if TYPE_CHECKING:  # Importing NumPy would slow --help.
    from fuzzcore.corpus.summary import Summary

#: The state of a campaign in words, by `Summary.stopped`.
STATES = {
    None: "running",
    "samples": "stopped at its limit on samples",
    "queries": "stopped at its limit on queries",
    "time": "stopped at its time limit",
    "plateau": "stopped, as nothing new was found for the time of --plateau",
    "signal": "interrupted, and saved",
    "error": "stopped by an error",
    "done": "finished",
}
_MOST_CLASS_PAIRS, _MOST_TRIGGERS, _MOST_KINDS = 4, 2, 4


def diagnostic(level: str, message: str) -> str:
    """Format an error, a warning or a note: the level first, and later lines indented."""
    return f"{level}: " + "\n  ".join(map(escape_controls, message.split("\n")))


def printable(text: str, encoding: str) -> str:
    """Spell out control characters and what `encoding` lacks, so that the text's width is known."""
    if text.isascii() and text.isprintable():
        return text
    return escape_controls(text).encode(encoding, "backslashreplace").decode(encoding)


def duration(seconds: float) -> str:
    """Format a time in its two largest units, such as "3.2s", "5m 07s" or "3d 11h"."""
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days}d {hours:02}h" if days else f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def percent(share: float) -> str:
    """Format a share as a percentage with three significant digits, never with an exponent."""
    value = 100 * share
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:.{max(0, 2 - exponent)}f}%" if value else "0%"


def number(value: float) -> str:
    """Format an int, or a float from 1,000, as a whole number, and others to four digits."""
    return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun: "1 seed" or "1,200 seeds"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def speed(samples: float, seconds: float) -> str:
    """Format a number of samples a second."""
    rate = samples / seconds if seconds else 0
    return f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s"


def first_few(texts: Sequence[str], most: int, ellipsis: str = "…") -> str:
    """Join the first `most` texts with commas, and end with an ellipsis if there are more."""
    return ", ".join([*texts[:most], ellipsis] if len(texts) > most else texts)


def ranges(rows: Sequence[int], most: int = 12) -> str:
    """Format sorted numbers as up to `most` ranges, such as "0-4, 7, 9-10"."""
    # Consecutive numbers all differ from their index by the same amount.
    groups = groupby(enumerate(rows), key=lambda item: item[1] - item[0])
    runs = [[row for _, row in group] for _, group in groups]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return first_few(texts, most, "...")


def success_rate(counts: Mapping[str, Any]) -> str:
    """Format the share of seeds that a mutator broke, and any share that reached a target class.

    The text is empty if the mutator has no success rate.
    """
    rate, on_target = counts["success_rate"], counts["target_rate"]
    if rate is None:
        return ""
    return f"{rate:.1%}" if on_target is None else f"{rate:.0%}, {on_target:.0%} on target"


def share_covered(coverage: Mapping[str, Any]) -> str:
    """Format coverage as a percentage, or as a number if its criterion has no total."""
    count, total = coverage["covered"], coverage["total"]
    return percent(count / total) if total else number(count)


def covered(coverage: Mapping[str, Any]) -> str:
    """Format coverage in full, such as "50 of 200 (25.0%)"."""
    count, total, share = coverage["covered"], coverage["total"], share_covered(coverage)
    return f"{count:,} of {total:,} ({share})" if total else share


def proof_counts(claim: Mapping[str, Any]) -> str:
    """Say how many seeds of a sweep or a verification are broken, proved and open."""
    off_grid = f" ({claim['off_grid']:,} of them refuted off the grid)" if claim["off_grid"] else ""
    return (
        f"{claim['broken']:,} broken, {claim['proved']:,} proved, {claim['open']:,} open{off_grid}"
    )


class LimitUsage(NamedTuple):
    """How much of one limit a campaign has used."""

    name: str
    share: float
    #: For example "500 of 2,000".
    text: str


def nearest_limit(summary: "Summary") -> LimitUsage | None:
    """Return the limit of which the largest share is used, or None if there is no limit."""
    used = {
        "samples": summary.samples,
        "queries": summary.queries,
        "time": summary.seconds,
        "plateau": summary.plateau_seconds,
    }
    limits = {name: limit for name, limit in summary.limits.items() if limit}
    if not limits:
        return None
    name = max(limits, key=lambda name: used[name] / limits[name])
    as_text = duration if name in ("time", "plateau") else "{:,.0f}".format
    text = f"{as_text(used[name])} of {as_text(limits[name])}"
    return LimitUsage(name, min(1, used[name] / limits[name]), text)


def summary_rows(summary: "Summary", recent_speed: str | None = None) -> list[tuple[str, str]]:
    """Return the totals as (name, value) rows, with the most important first.

    The live view passes `recent_speed`, which replaces the campaign's average speed.
    """
    seeds, broken, classes = summary.seeds, summary.seeds_broken, summary.classes
    rows = [
        ("seeds broken", f"{broken:,} of {seeds:,} ({broken / seeds:.1%})"),
        ("findings", f"{summary.findings:,}"),
    ]
    if len(summary.regions) > 1:
        rows += [
            (f"  {region}", f"{counts['findings']:,} on {counts['seeds_broken']:,} seeds")
            for region, counts in summary.regions.items()
            if counts["findings"]
        ]
    if summary.kinds:
        texts = [f"{count:,} {kind}" for kind, count in summary.kinds.items()]
        rows.append(("kinds", first_few(texts, _MOST_KINDS, "...")))
    if progress := summary.conditions:
        rows.append(("levels", f"{progress['levels_done']:,} of {progress['levels']:,} done"))
    if summary.triggers:
        texts = [f"{name} ({count:,})" for name, count in summary.triggers.items()]
        rows.append(("triggers", first_few(texts, _MOST_TRIGGERS, "...")))
    if summary.median_least_distance is not None:
        rows.append(("least distance", f"{number(summary.median_least_distance)} (median)"))
    if summary.fixed:
        rows.append(("fixed", f"{summary.fixed:,} (of an earlier model)"))
    if summary.dismissed:
        rows.append(("dismissed", f"{summary.dismissed:,} (of those findings)"))
    if classes:
        rows.append(("class pairs", f"{summary.class_pairs:,} of {classes * (classes - 1):,}"))
    on_workers = f" on {summary.workers} workers" if summary.workers > 1 else ""
    rows += [
        ("last finding", _since_last_finding(summary)),
        ("samples", f"{summary.samples:,} in {duration(summary.seconds)}"),
        ("speed", (recent_speed or speed(summary.samples, summary.seconds)) + on_workers),
        ("failures", f"{summary.failures:,}"),
    ]
    if summary.surrogates:
        rows.append(("on surrogates", f"{summary.surrogate_queries:,} passes"))
    rows += [(name, covered(coverage)) for name, coverage in summary.coverage.items()]
    if estimate := summary.failure_rate:
        source = f" ({estimate['mutator']})" if len(summary.mutators) > 1 else ""
        interval = f"{percent(estimate['low'])} to {percent(estimate['high'])}"
        rows += [
            ("failure rate", percent(estimate["rate"]) + source),
            (f"{estimate['confidence']:.0%} interval", interval),
        ]
    # An excluded seed may never get a sample, and has its own row.
    untried = (
        summary.doubts["untried"] if summary.doubts["excluded"] else seeds - summary.seeds_tried
    )
    optional = [
        ("seeds skipped", summary.seeds_skipped, "already fail"),
        ("seeds dropped", summary.seeds_dropped, "not counted"),
        ("uncounted", summary.uncounted, "findings, kept"),
        ("changes", len(summary.changes), "since it began"),
        ("seeds excluded", summary.doubts["excluded"], "a mutator cannot search them"),
        ("seeds untried", untried, "no sample yet"),
        ("abstained", summary.abstained, "not judged"),
        ("rejected", summary.rejected, "never run"),
        ("queue", summary.queue, "besides seeds"),
    ]
    rows += [(name, f"{count:,} ({meaning})") for name, count, meaning in optional if count]
    return [*rows, ("queries", f"{summary.queries:,}")]


def progress_line(summary: "Summary") -> str:
    """Return the main totals as one line for a log."""
    limit, median = nearest_limit(summary), summary.median_least_distance
    share = f" {limit.share:4.0%}" if limit else ""
    coverage = ", ".join(f"{name} {covered(each)}" for name, each in summary.coverage.items())
    return (
        f"[{duration(summary.seconds):>7}{share}] {summary.samples:,} samples, "
        f"{speed(summary.samples, summary.seconds)}, "
        f"{summary.seeds_broken:,} of {summary.seeds:,} seeds broken, "
        f"{summary.findings:,} findings, "
        + (f"median least distance {number(median)}, " if median is not None else "")
        + (f"{summary.class_pairs:,} class pairs, " if summary.classes else "")
        + (f"{summary.surrogate_queries:,} passes on surrogates, " if summary.surrogates else "")
        + f"last finding {_since_last_finding(summary)}"
        + (f"; {coverage}" if coverage else "")
    )


def most_confused(summary: "Summary") -> str:
    """List the class pairs with the most failures, such as "4 as 9 (120), 3 as 8 (75)"."""
    cells = sorted(summary.confusion, key=lambda cell: -cell[2])[:_MOST_CLASS_PAIRS]
    return ", ".join(f"{label} as {predicted} ({count:,})" for label, predicted, count in cells)


def _since_last_finding(summary: "Summary") -> str:
    last = summary.last_finding_seconds
    return "none yet" if last is None else f"{duration(summary.seconds - last)} ago"
