"""Measure what each kind of feedback adds, at equal queries, over several values of --rng.

`search` leaves out one part of the default search at a time, and counts findings.
`mutators` leaves out one mutator at a time, without gradients.
`criteria` lets each criterion guide a campaign alone, and compares that with unguided sampling and
with `concolic`, which gets a fifth of the queries.
"""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.data import CASES

_WITHOUT_GRADIENTS = ["texture", "patch", "splice", "crossover", "sphere"]
WITHOUT_CONCOLIC = ["gradient", *_WITHOUT_GRADIENTS]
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
CRITERIA = ("nc", "kmnc", "nbc", "snac", "tknc", "nlc", "ss", "sv", "ds", "dv", "nearest")
_WITHOUT_GOALS = ("nlc", "nearest")

#: Runs a campaign with the given settings once for each value of --rng.
Campaigns = Callable[..., list[fuzzcore.Summary]]


def mean_and_range(values: Sequence[float]) -> str:
    """Return text such as "975 (972 to 976)"."""
    style = ",.0f" if all(isinstance(value, int) for value in values) else ",.2f"
    return f"{statistics.mean(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def search(campaigns: Campaigns) -> None:
    rows: dict[str, Any] = {"without concolic": {"mutator": WITHOUT_CONCOLIC}}
    for title, mutators in (("gradients", None), ("no gradients", _WITHOUT_GRADIENTS)):
        rows |= {f"{title}, {name}": {"mutator": mutators, **s} for name, s in FEEDBACK.items()}
    for title, settings in rows.items():
        runs = campaigns(**settings)
        broken = mean_and_range([run.seeds_broken for run in runs])
        findings = mean_and_range([run.findings for run in runs])
        print(f"{title}: {broken} seeds broken, {findings} findings", flush=True)


def mutators(campaigns: Campaigns) -> None:
    for left_out in (None, *_WITHOUT_GRADIENTS):
        names = [name for name in _WITHOUT_GRADIENTS if name != left_out]
        for ball in ({"norm": "l2", "radius": 2}, {"norm": "linf", "radius": 38 / 255}):
            runs = campaigns(mutator=names, black_box=True, **ball)
            broken = mean_and_range([run.seeds_broken for run in runs])
            print(f"without {left_out}, {ball['norm']}: {broken} seeds broken", flush=True)


def criteria(campaigns: Campaigns) -> None:
    for name in CRITERIA:
        searches = {
            "guided": campaigns(coverage=name, mutator=WITHOUT_CONCOLIC),
            "unguided": campaigns(coverage=name, preset="mul2"),
        }
        if name not in _WITHOUT_GOALS:
            searches["concolic"] = campaigns(coverage=name, mutator="concolic", share=1 / 5)
        figures = (
            f"{title} {mean_and_range([run.coverage[name]['covered'] for run in runs])}"
            for title, runs in searches.items()
        )
        total = searches["guided"][0].coverage[name]["total"]
        print(f"{name}, of {total}: {', '.join(figures)}", flush=True)


def main(arguments: list[str]) -> None:
    parts = {"search": search, "mutators": mutators, "criteria": criteria}
    parser = make_parser(__doc__, parts)
    parser.add_argument("--case", default="lenet5", choices=CASES)
    parser.add_argument("--queries", type=int, default=100_000)
    parser.add_argument("--rngs", type=int, default=5, help="how many values of --rng")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args(arguments)
    case = CASES[options.case]

    def campaigns(share: float = 1, **settings: Any) -> list[fuzzcore.Summary]:
        settings = {"radius": case.radii["l2"], "threads": options.threads} | settings
        settings["queries"] = round(share * options.queries)
        return [case.campaign(rng=rng, **settings) for rng in range(1, options.rngs + 1)]

    for part in options.parts:
        parts[part](campaigns)
