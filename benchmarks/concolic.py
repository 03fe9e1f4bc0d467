"""Measure whether faults behind ReLUs that no seed switches on are found.

Each part plants three faults in a trained model, and counts the seeds on which each is found.
"""

from collections.abc import Sequence
from typing import get_args

import numpy as np
import torch
from torch import nn

import fuzzcore
from benchmarks.feedback import WITHOUT_CONCOLIC, mean_and_range
from benchmarks.search import torchattacks
from benchmarks.support import networks
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import temporary_corpus
from benchmarks.support.data import CASES, as_batch, converted_module
from benchmarks.support.planted import Fault, Planted

_QUERIES, _SEEDS = 20_000, 100
#: By case: the L2 radius, and how far a gate lies beyond the seeds.
_BALLS = {"lenet5": (3.0, 1.1), "resnet20": (3.0, 0.5)}


def _seeds_with_fault(model: Planted, seeds: object, **settings: object) -> tuple[int, int]:
    """Return the seeds with a finding that opens the last gate, and those that name it."""
    with temporary_corpus() as corpus:
        fuzzcore.run(model, seeds, corpus=corpus, queries=_QUERIES, **settings)
        findings = list(fuzzcore.open(corpus).findings())
    is_open = model.last_gate(torch.tensor(np.stack([each.input for each in findings])))[:, 0] > 0
    opened = {each.seed_index for each, flag in zip(findings, is_open, strict=True) if flag}
    return len(opened), len({e.seed_index for e in findings if e.trigger == model.trigger})


def faults(name: str, rngs: Sequence[int]) -> None:
    radius, depth = _BALLS[name]
    case = CASES[name]
    network: nn.Module = networks.Normalised(converted_module(case.model), **case.normalisation)
    seeds = case.first_seeds(_SEEDS)
    x, y = as_batch(seeds[0]), torch.from_numpy(seeds[1]).long()
    for fault in get_args(Fault):
        model = Planted(network, fault, x, depth).eval().requires_grad_(False)
        figures = []
        for title, mutators in (("default", None), ("without concolic", WITHOUT_CONCOLIC)):
            runs = [
                _seeds_with_fault(model, seeds, radius=radius, rng=rng, mutator=mutators)
                for rng in rngs
            ]
            opened, named = map(mean_and_range, zip(*runs, strict=True))
            figures.append(f"{title} {opened}, named {named}")
        steps = _QUERIES // _SEEDS
        pgd = torchattacks("PGDL2", eps=radius, alpha=2.5 * radius / steps, steps=steps)
        by_pgd = int((model.last_gate(pgd(model, x, y)) > 0).sum())
        print(f"{name}, {fault}: {'; '.join(figures)}; PGD {by_pgd}", flush=True)


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, _BALLS)
    parser.add_argument("--rngs", type=int, default=5, help="how many values of --rng on LeNet-5")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    for name in options.parts:
        faults(name, range(1, 1 + (options.rngs if name == "lenet5" else 1)))
