"""Count what the guided search finds on LeNet-5, against a black-box search and random sampling."""

from benchmarks.support.arguments import make_parser
from benchmarks.support.data import CASES


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--queries", type=int, default=370_000)
    options = parser.parse_args(arguments)
    print("| Settings | Seeds broken | Class pairs | Findings | Time |")
    for settings in ({}, {"black_box": True}, {"preset": "mul2"}):
        run = CASES["lenet5"].campaign(1000, radius=2, queries=options.queries, rng=1, **settings)
        figures = f"{run.seeds_broken} | {run.class_pairs} | {run.findings:,} | {run.seconds:.0f} s"
        print(f"| {settings} | {figures} |")
