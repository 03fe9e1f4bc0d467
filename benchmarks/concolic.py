"""Measure what solving for coverage goals finds and covers, against searches that do not solve.

`faults` plants faults behind ReLUs that no seed switches on, and counts the seeds on which they are
found. `criteria` compares the coverage of `concolic` with that of five times as many queries.
"""

from collections.abc import Sequence
from typing import get_args

import numpy as np
import torch
from torch import nn

import fuzzcore
from benchmarks.feedback import mean_and_range
from benchmarks.search import torchattacks
from benchmarks.support import networks
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import temporary_corpus
from benchmarks.support.data import CASES, as_batch, converted_module
from benchmarks.support.planted import Fault, Planted

_QUERIES, _SEEDS = 20_000, 100
_WITHOUT_CONCOLIC = ["gradient", "texture", "patch", "splice", "crossover", "sphere"]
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


def faults(rngs: Sequence[int]) -> None:
    for name, (radius, depth) in _BALLS.items():
        case = CASES[name]
        network: nn.Module = networks.Normalised(converted_module(case.model), **case.normalisation)
        seeds = case.first_seeds(_SEEDS)
        x, y = as_batch(seeds[0]), torch.from_numpy(seeds[1]).long()
        for fault in get_args(Fault):
            model = Planted(network, fault, x, depth).eval().requires_grad_(False)
            figures = []
            for title, mutators in (("default", None), ("without concolic", _WITHOUT_CONCOLIC)):
                runs = [
                    _seeds_with_fault(model, seeds, radius=radius, rng=rng, mutator=mutators)
                    for rng in (rngs if name == "lenet5" else rngs[:1])
                ]
                opened, named = map(mean_and_range, zip(*runs, strict=True))
                figures.append(f"{title} {opened}, named {named}")
            steps = _QUERIES // _SEEDS
            pgd = torchattacks("PGDL2", eps=radius, alpha=2.5 * radius / steps, steps=steps)
            by_pgd = int((model.last_gate(pgd(model, x, y)) > 0).sum())
            print(f"{name}, {fault}: {'; '.join(figures)}; PGD {by_pgd}", flush=True)


def criteria(rngs: Sequence[int]) -> None:
    case = CASES["lenet5"]
    for name in ("nc", "kmnc", "nbc", "snac", "tknc", "ss", "sv", "ds", "dv"):
        figures = []
        for mutators, queries in ((["concolic"], _QUERIES), (_WITHOUT_CONCOLIC, 5 * _QUERIES)):
            runs = [
                case.campaign(radius=2, coverage=name, mutator=mutators, queries=queries, rng=rng)
                for rng in rngs
            ]
            figures.append(mean_and_range([run.coverage[name]["covered"] for run in runs]))
        total = runs[0].coverage[name]["total"]
        print(f"{name}, of {total:,}: concolic {figures[0]}, the others {figures[1]}", flush=True)


def main(arguments: list[str]) -> None:
    parts = {part.__name__: part for part in (faults, criteria)}
    parser = make_parser(__doc__, parts)
    parser.add_argument("--rngs", type=int, default=5, help="how many values of --rng")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    for part in options.parts:
        parts[part](range(1, options.rngs + 1))
