"""Measure the README's figures and MuL_2's tables in one run, of about 15 minutes."""

import platform

import torch

from benchmarks import mul2, peers, proofs, search, speed
from benchmarks.support.arguments import make_parser

#: Each part's benchmark, with its arguments.
PARTS = {
    "speed": (speed, []),
    "search": (search, ["lenet5"]),
    "peers": (peers, []),
    "mul2": (mul2, []),
    "acasxu": (proofs, ["acasxu"]),
}


def main(arguments: list[str]) -> None:
    options = make_parser(__doc__, PARTS).parse_args(arguments)
    machine = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for part in options.parts:
        print(f"\n{part}", flush=True)
        benchmark, its_arguments = PARTS[part]
        benchmark.main(its_arguments)
