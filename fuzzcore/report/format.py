"""A summary in words. The live view, the plain lines and `status` all say the same."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.summary import Summary


_STATES = {
    None: "running",
    "samples": "stopped at its limit on samples",
    "queries": "stopped at its limit on queries",
    "time": "stopped at its time limit",
    "plateau": "stopped, as nothing new was found for the time of --plateau",
    "signal": "interrupted, and saved",
    "error": "stopped by an error",
    "done": "finished its proofs",
}


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days}d {hours:02}h" if days else f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def percent(share: float) -> str:
    """Three digits, however small, and never in exponent form."""
    value = 100 * share
    decimals = 2 - int(f"{value:.2e}".partition("e")[2])
    return f"{value:.{max(0, decimals)}f}%" if value else "0%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def speed(samples: float, seconds: float) -> str:
    rate = samples / seconds if seconds else 0
    return f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s"


def state(summary: "Summary") -> str:
    return _STATES[summary.stopped]


def progress(summary: "Summary") -> tuple[str, float, str] | None:
    """The limit that is nearest: its name, the share of it that is spent, and that in words."""
    spent = {"samples": summary.samples, "queries": summary.queries, "time": summary.seconds}
    spent["plateau"] = summary.plateau_seconds
    limits = {name: limit for name, limit in summary.limits.items() if limit}
    if not limits:
        return None
    name = max(limits, key=lambda name: spent[name] / limits[name])
    show = duration if name in ("time", "plateau") else "{:,.0f}".format
    return name, min(1, spent[name] / limits[name]), f"{show(spent[name])} of {show(limits[name])}"


def since_last_finding(summary: "Summary") -> str:
    last = summary.last_finding_seconds
    return "none yet" if last is None else f"{duration(summary.seconds - last)} ago"


def amount(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4g}"


def success(mutator: Mapping[str, Any]) -> str:
    """The share of the seeds that it tried and broke and, if it aims, that it brought on target."""
    rate, on_target = mutator["success_rate"], mutator["target_rate"]
    if rate is None:
        return ""
    return f"{rate:.1%}" if on_target is None else f"{rate:.0%}, {on_target:.0%} on target"


def share_covered(part: Mapping[str, Any]) -> str:
    """For a criterion without a total, the amount itself."""
    return percent(part["covered"] / part["total"]) if part["total"] else amount(part["covered"])


def covered(part: Mapping[str, Any]) -> str:
    share = share_covered(part)
    return f"{part['covered']:,} of {part['total']:,} ({share})" if part["total"] else share


def coverage_line(summary: "Summary") -> str:
    return ", ".join(f"{name} {covered(part)}" for name, part in summary.coverage.items())


def _in_region(findings: int, seeds_broken: int) -> str:
    return f"{findings:,} on {seeds_broken:,} seeds"


def facts(summary: "Summary", rate: str | None = None) -> list[tuple[str, str]]:
    """Names and values, the most important first. `rate` replaces the average speed."""
    s = summary
    on_workers = f" on {s.workers} workers" if s.workers > 1 else ""
    rows = [
        ("seeds broken", f"{s.seeds_broken:,} of {s.seeds:,} ({s.seeds_broken / s.seeds:.1%})"),
        ("findings", f"{s.findings:,}"),
    ]
    if len(s.regions) > 1:
        rows += [
            (f"  {name}", _in_region(**of)) for name, of in s.regions.items() if of["findings"]
        ]
    if s.fixed:
        rows.append(("fixed", f"{s.fixed:,} (of an earlier model)"))
    if s.dismissed:
        rows.append(("dismissed", f"{s.dismissed:,} (of those findings)"))
    if s.classes:
        rows.append(("class pairs", f"{s.class_pairs:,} of {s.classes * (s.classes - 1):,}"))
    rows += [
        ("last finding", since_last_finding(s)),
        ("samples", f"{s.samples:,} in {duration(s.seconds)}"),
        ("speed", (rate or speed(s.samples, s.seconds)) + on_workers),
        ("failures", f"{s.failures:,}"),
    ]
    if s.surrogates:
        rows.append(("on surrogates", f"{s.surrogate_queries:,} passes"))
    rows += [(name, covered(part)) for name, part in s.coverage.items()]
    if estimate := s.failure_rate:
        source = f" ({estimate['mutator']})" if len(s.mutators) > 1 else ""
        rows.append(("failure rate", percent(estimate["rate"]) + source))
        interval = f"{percent(estimate['low'])} to {percent(estimate['high'])}"
        rows.append((f"{estimate['confidence']:.0%} interval", interval))
    extras = [
        ("seeds skipped", s.seeds_skipped, "already fail"),
        ("seeds untried", s.seeds - s.seeds_tried, "no sample yet"),
        ("abstained", s.abstained, "not judged"),
        ("rejected", s.rejected, "never run"),
        ("queue", s.queue, "besides seeds"),
    ]
    rows += [(name, f"{count:,} ({why})") for name, count, why in extras if count]
    return [*rows, ("queries", f"{s.queries:,}")]


def progress_line(summary: "Summary") -> str:
    s, nearest = summary, progress(summary)
    done = f" {nearest[1]:4.0%}" if nearest else ""
    return (
        f"[{duration(s.seconds):>7}{done}] {s.samples:,} samples, {speed(s.samples, s.seconds)}, "
        f"{s.seeds_broken:,} of {s.seeds:,} seeds broken, {s.findings:,} findings, "
        + (f"{s.class_pairs:,} class pairs, " if s.classes else "")
        + (f"{s.surrogate_queries:,} passes on surrogates, " if s.surrogates else "")
        + f"last finding {since_last_finding(s)}"
        + (f"; {coverage_line(s)}" if s.coverage else "")
    )


def commonest_pairs(summary: "Summary", most: int = 4) -> str:
    cells = sorted(summary.confusion, key=lambda cell: -cell[2])[:most]
    return ", ".join(f"{label} as {predicted} ({count:,})" for label, predicted, count in cells)


def standings(claim: Mapping[str, Any]) -> str:
    off_grid = f" ({claim['off_grid']:,} of them refuted off the grid)" if claim["off_grid"] else ""
    return (
        f"{claim['broken']:,} broken, {claim['proved']:,} proved, {claim['open']:,} open{off_grid}"
    )


def ranges(rows: Sequence[int], most: int = 12) -> str:
    """As in 0-4, 7, 9-10."""
    runs = [[row for _, row in run] for _, run in groupby(enumerate(rows), lambda p: p[1] - p[0])]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most]]
    return ", ".join(shown + ["..."] * (len(runs) > most))
