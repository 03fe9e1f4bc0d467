"""The default search against Foolbox, ART and torchattacks, at equal queries and at equal time."""

import argparse
import itertools

import peers
from reference import CASES


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["lenet5", "deepxplore-lenet1", "resnet20"])
    parser.add_argument("--seeds", type=int, help="by default 500, or 50 in colour")
    parser.add_argument("--rng", type=int, default=1)
    options = parser.parse_args(arguments)
    print("| Model | Ball | Seeds | Peer | Broken | Its time | Equal queries | Equal time |")
    for name, peer in itertools.product(options.cases, peers.PEERS):
        case, (_, black_box, queries) = CASES[name], peers.PEERS[peer]
        count = options.seeds or (50 if case.normalisation else 500)
        for norm, radius in case.radii.items():
            right, theirs, seconds = peers.attack(case, count, peer, norm, radius)
            settings = {"norm": norm, "radius": radius, "black_box": black_box, "rng": options.rng}
            runs = (
                case.campaign(count, **settings, **limit)
                for limit in ({"queries": queries * right}, {"time": seconds})
            )
            ours = " | ".join(f"{run.seeds_broken} ({run.findings:,})" for run in runs)
            ball = f"{norm} {radius:.3g}"
            print(
                f"| {name} | {ball} | {right} | {peer} | {theirs} | {seconds:.1f} s | {ours} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
