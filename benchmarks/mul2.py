"""Reproduce the failure rates in Tables I and II of the MuL_2 paper."""

from benchmarks.support.arguments import make_parser
from benchmarks.support.data import CASES

#: By model and radius: the share of samples that are misclassified, and of those, abstained on.
_PUBLISHED = {
    ("lenet1", 4): ("2.93%", ""),
    ("lenet5", 4): ("0.150%", ""),
    ("lenet1", 11): ("81.1%", "1.79%"),
    ("lenet5", 11): ("41.5%", "2.83%"),
}


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--samples", type=int, default=200_000)
    options = parser.parse_args(arguments)
    print("| Model, radius | Misclassified | Paper | Of those, abstained | Paper |")
    for (name, radius), (paper_misclassified, paper_abstained) in _PUBLISHED.items():
        run = CASES[name].campaign(preset="mul2", radius=radius, samples=options.samples, rng=1)
        misclassified = run.failures + run.abstained
        print(
            f"| {name}, {radius} | {misclassified / run.samples:.3%} | {paper_misclassified} "
            f"| {run.abstained / max(1, misclassified):.2%} | {paper_abstained} |"
        )
