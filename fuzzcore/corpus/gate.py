"""The verdict of `--fail-above` on a campaign's totals, with advice if it is inconclusive."""

from typing import TYPE_CHECKING, Any, NoReturn

from fuzzcore.errors import InputError
from fuzzcore.util.parsing import round_up_budget
from fuzzcore.util.result import gate

if TYPE_CHECKING:
    from fuzzcore.corpus.summary import Summary

#: From this many samples per seed, a seed without a real attempt suggests an uneven search.
_AMPLE_SAMPLES = 2000
#: For each kind of seed in `doubts`: how many times it counts against a gate, and why.
UNRESOLVED = {
    "unsearched": (1, "had no real attempt"),
    "delayed": (1, "may fail behind a neuron that no seed switches on, and that is not tried yet"),
    "within_reach": (1, "could still break in a longer search"),
    "label_only": (1, "get only a class from the model, which cannot guide a search of this ball"),
    "partly_wrong": (1, "are partly wrong without any change"),
    "excluded": (1, "are left out by a mutator that cannot search them"),
    "unconfirmed": (1, "failed by too little to store, or not again"),
    "unjudged": (1, "had other failures than the dismissed ones"),
    "late": (2, "first broke in the last half of the queries, and count twice more"),
}


def verdict_of(summary: "Summary", fail_above: float) -> dict[str, Any]:
    """Return whether the gate has `passed`, and the `reason`."""
    if summary.conditions:
        refuse_search_gate()
    # Skipped seeds count, or a worse model would pass by getting its weak seeds wrong.
    bad = summary.seeds_broken - summary.seeds_dismissed + summary.seeds_skipped
    verdict = gate(bad, summary.seeds + summary.seeds_skipped, "broken or skipped", fail_above)
    if verdict["passed"] and (why := _why_inconclusive(summary, bad, fail_above)):
        verdict = {"passed": False, "reason": f"inconclusive: {verdict['reason']}, but {why}"}
    return verdict


def _why_inconclusive(summary: "Summary", bad: int, fail_above: float) -> str | None:
    """Return why a passing gate cannot be trusted, with advice, or None if it can.

    `bad` is the number of seeds that count against the gate: the broken and the skipped.
    """
    counts, total = summary.doubts, summary.seeds + summary.seeds_skipped
    more = counts["queries"]
    budget = (
        f"Give it a larger budget: `fuzzcore resume` with --queries {more}, "
        f"or a new run with --queries {round_up_budget(summary.queries + more)}"
    )
    if (
        counts["untried"] or counts["unsearched"]
    ) and summary.samples >= _AMPLE_SAMPLES * summary.seeds:
        budget += (
            ". Others have had plenty, so it may be quicker to give every seed its turns, with "
            "--scheduler promising, or to raise a --radius or range that leaves some unchanged"
        )
    if not gate(bad + counts["partly_wrong"], total, "", fail_above)["passed"]:
        return partly_wrong_reason(counts["partly_wrong"])
    if not gate(bad + counts["label_only"], total, "", fail_above)["passed"]:
        return (
            f"{counts['label_only']:,} {UNRESOLVED['label_only'][1]}, whatever the budget. "
            "Have it return unrounded scores, such as logits or an estimator's "
            "decision_function. If it has none, a gate on this ball can fail but not pass"
        )
    if not gate(bad + counts["excluded"], total, "", fail_above)["passed"]:
        return (
            f"{counts['excluded']:,} more {UNRESOLVED['excluded'][1]}, whatever the budget. "
            "Follow the advice that the campaign gave at its start, or allow a larger share"
        )
    if summary.stopped == "error":
        return f"the campaign ended in an error, or was killed. {budget}"
    if counts["untried"]:
        return f"{counts['untried']:,} of {summary.seeds:,} seeds were never tried. {budget}"
    at_risk = sum(weight * counts[key] for key, (weight, _) in UNRESOLVED.items())
    if not gate(min(bad + at_risk, total), total, "", fail_above)["passed"]:
        parts = (
            f"{counts[key]:,} {words}" for key, (_, words) in UNRESOLVED.items() if counts[key]
        )
        return f"more could be: {'; '.join(parts)}. {budget}"
    if counts["one_class"]:
        what = "class" if summary.classes else "output"
        unsure = "" if summary.classes else ", or is sure of too little to be tested"
        return (
            f"the model has given every input the same {what}, as a dead model would{unsure}. "
            f"Add a seed with another {what}. {budget.replace('Give', 'Or give')}"
        )
    if counts["no_skill"]:
        return (
            "an output of the model fits the seeds' labels no better than a constant, "
            "whatever the budget. "
            "Check its weights, --mean and --std, or use more seeds, whose labels vary more"
        )
    return None


def refuse_search_gate() -> NoReturn:
    """Refuse a gate on the share of broken seeds, for a corpus that has tried only some levels."""
    raise InputError(
        "here --fail-above gates a search, and this corpus holds the scores of `conditions`.",
        "Repeat the `conditions` command with --fail-below or --fail-above, and the same -o. "
        "It reuses the stored scores.",
    )


def partly_wrong_reason(seeds: int) -> str:
    """Return why a gate is inconclusive for a model that gets part of some labels wrong."""
    return (
        f"{seeds:,} more {UNRESOLVED['partly_wrong'][1]}. Check the labels and the model, or "
        "pass --label none to gate only on whether its answers stay the same"
    )
