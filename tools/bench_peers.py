"""The default search against Foolbox's PGD and torchattacks' Square, at equal queries.

pip install foolbox tqdm && pip install --no-deps torchattacks
"""

import argparse
import itertools

import peers
from reference import CASES

#: For each seed, by whether the model is a black box.
QUERIES = {False: 100, True: 400}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=[n for n in CASES if CASES[n].radii], help=", ".join(CASES)
    )
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--rng", type=int, default=1)
    options = parser.parse_args()
    for name, black_box in itertools.product(options.cases, QUERIES):
        case, queries = CASES[name], QUERIES[black_box]
        for norm, radius in case.radii.items():
            right, theirs = peers.attack(case, options.seeds, black_box, norm, radius, queries)
            ours = case.campaign(
                options.seeds,
                norm=norm,
                radius=radius,
                black_box=black_box,
                queries=queries * right,
                rng=options.rng,
            )
            print(
                f"{name}, {norm} {radius:.4g}, {right} seeds: "
                f"{'Square' if black_box else 'PGD'} breaks {theirs}; "
                f"fuzzcore breaks {ours.seeds_broken}, with {ours.findings} findings",
                flush=True,
            )


if __name__ == "__main__":
    main()
