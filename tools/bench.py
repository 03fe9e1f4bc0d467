"""The main benchmarks in one run: speed, peers, MuL_2's tables and ACAS Xu.

Each `bench_NAME.py` beside it also runs alone, with more options.
"""

import argparse
import platform
from collections.abc import Callable

import torch

import bench_peers
import bench_proofs
import bench_speed
from reference import CASES

#: The shares of samples that are misclassified, and of those that are abstained on.
_MUL2_PAPER = {
    ("lenet1", 4): ("2.93%", ""),
    ("lenet5", 4): ("0.150%", ""),
    ("lenet1", 11): ("81.1%", "1.79%"),
    ("lenet5", 11): ("41.5%", "2.83%"),
}


def mul2() -> None:
    print("| Model, radius | Misclassified | Paper | Of those, abstained | Paper |")
    for (name, radius), (wrong, abstained) in _MUL2_PAPER.items():
        run = CASES[name].campaign(preset="mul2", radius=radius, samples=200_000, rng=1)
        missed = run.failures + run.abstained
        print(
            f"| {name}, {radius} | {missed / run.samples:.3%} | {wrong} "
            f"| {run.abstained / missed:.2%} | {abstained} |"
        )


def search() -> None:
    print("| Settings | Seeds broken | Class pairs | Findings | Time |")
    for settings in ({}, {"black_box": True}, {"preset": "mul2"}):
        run = CASES["lenet5"].campaign(1000, radius=2, queries=370_000, rng=1, **settings)
        figures = f"{run.seeds_broken} | {run.class_pairs} | {run.findings:,} | {run.seconds:.0f} s"
        print(f"| {settings} | {figures} |")


PARTS: dict[str, Callable[[], None]] = {
    "speed": lambda: bench_speed.main([]),
    "search": search,
    "peers": lambda: bench_peers.main([]),
    "mul2": mul2,
    "acasxu": lambda: bench_proofs.main(["acasxu"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parts = parser.parse_args().parts
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    machine = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for part in parts:
        print(f"\n{part}", flush=True)
        PARTS[part]()


if __name__ == "__main__":
    main()
