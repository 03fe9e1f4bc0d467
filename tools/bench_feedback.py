"""What each kind of feedback adds, at equal queries, over several RNG seeds.

`search` leaves out one part of the default search at a time, and counts findings.
`criteria` lets each criterion guide a campaign alone, and compares it with unguided sampling.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import fuzzcore
from reference import CASES

_WITHOUT_GRADIENTS = ["patch", "splice", "crossover", "sphere"]
FEEDBACK: dict[str, dict[str, Any]] = {
    "margin and nc": {},
    "margin": {"coverage": "margin"},
    "margin and kmnc": {"coverage": ["margin", "kmnc"]},
    "nc": {"coverage": "nc"},
    "none": {"coverage": "none"},
    "margin and nc, uniform": {"scheduler": "uniform"},
    "margin and nc, falling": {"scheduler": "falling"},
    "margin and nc, recent": {"scheduler": "recent"},
}
CRITERIA = ("nc", "kmnc", "nbc", "snac", "tknc", "nlc", "ss", "sv", "ds", "dv", "nearest", "margin")

Campaigns = Callable[..., list[fuzzcore.Summary]]


def spread(values: Sequence[float]) -> str:
    figures = (statistics.mean(values), min(values), max(values))
    digits = 0 if all(isinstance(value, int) for value in values) else 2
    return "{} ({} to {})".format(*(f"{figure:,.{digits}f}" for figure in figures))


def search(campaigns: Campaigns) -> None:
    for steps, mutators in (("gradients", None), ("no gradients", _WITHOUT_GRADIENTS)):
        for name, settings in FEEDBACK.items():
            runs = campaigns(mutator=mutators, **settings)
            print(
                f"{steps}, {name}: {spread([run.seeds_broken for run in runs])} seeds broken, "
                f"{spread([run.findings for run in runs])} findings",
                flush=True,
            )


def criteria(campaigns: Campaigns) -> None:
    for name in CRITERIA:
        guided, unguided = (campaigns(coverage=name, preset=p) for p in ("guided", "mul2"))
        ours, theirs = (
            [run.coverage[name]["covered"] for run in runs] for runs in (guided, unguided)
        )
        print(
            f"{name}, of {guided[0].coverage[name]['total']}: guided {spread(ours)}, "
            f"unguided {spread(theirs)}; findings {spread([run.findings for run in guided])}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["search", "criteria"])
    parser.add_argument("--case", default="lenet5", choices=CASES)
    parser.add_argument("--queries", type=int, default=100_000)
    parser.add_argument("--rngs", type=int, default=5)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    case = CASES[options.case]
    campaign = partial(
        case.campaign, radius=case.radii["l2"], queries=options.queries, threads=options.threads
    )

    def campaigns(**settings: Any) -> list[fuzzcore.Summary]:
        return [campaign(rng=rng + 1, **settings) for rng in range(options.rngs)]

    (search if options.table == "search" else criteria)(campaigns)


if __name__ == "__main__":
    main()
