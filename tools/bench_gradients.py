"""A transfer campaign's gradient passes a second, against a bare loop and torchattacks' VMI.

A machine's own speed drifts, so the sides alternate at every commit, about once a second.
"""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torchattacks
from torch import Tensor, nn

import bench_transfer
import fuzzcore
import networks
from bench_speed import LAYOUTS
from fuzzcore.target.allocator import keep_freed_memory
from fuzzcore.target.weights import load_weights, read_weights
from fuzzcore_plugins.loaders.onnx import OnnxFile
from reference import CASES

#: From a duration to the passes a second.
Loop = Callable[[float], float]


def lenet5() -> tuple[nn.Module, dict[str, Any]]:
    case = CASES["lenet5"]
    module = OnnxFile().load(str(case.model)).module
    return module, {"model": CASES["lenet4"].model, "seeds": case.seeds, "surrogate": module}


def resnet20() -> tuple[nn.Module, dict[str, Any]]:
    settings, module = bench_transfer.cifar(200), networks.resnet20()
    weights = settings["surrogate"]["weights"]
    load_weights(module, read_weights(weights), weights)
    return module, settings


def resnet18() -> tuple[nn.Module, dict[str, Any]]:
    settings = bench_transfer.photos(8, "hf:microsoft/resnet-50")
    return settings["surrogate"]["model"], settings


#: By name: the surrogate with a campaign's settings, one input's shape, and batches to try.
SURROGATES = {
    "lenet5": (lenet5, (1, 28, 28), (64, 128, 256, 512, 1024)),
    "resnet20": (resnet20, (3, 32, 32), (16, 32, 64, 128, 256)),
    "resnet18": (resnet18, (3, 224, 224), (2, 4, 8, 16)),
}


def rate(work: Callable[[], int], seconds: float) -> float:
    passes, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        passes += work()
    return passes / (time.perf_counter() - started)


def bare(module: nn.Module, inputs: Tensor) -> int:
    leaf, labels = inputs.detach().requires_grad_(), torch.zeros(len(inputs), dtype=torch.int64)
    torch.autograd.grad(nn.functional.cross_entropy(module(leaf), labels), leaf)
    return len(inputs)


def peer(module: nn.Module, inputs: Tensor) -> int:
    torchattacks.VMIFGSM(module, steps=1, N=3)(inputs, torch.zeros(len(inputs), dtype=torch.int64))
    return 4 * len(inputs)


def best(
    work: Callable[[nn.Module, Tensor], int], module: nn.Module, examples: list[Tensor]
) -> Loop:
    """At its fastest batch size and memory layout, with the weights frozen."""
    loops = []
    for layout, inputs in itertools.product(LAYOUTS, examples):
        frozen = copy.deepcopy(module).eval().requires_grad_(False)
        frozen.to(memory_format=layout)  # type: ignore[call-overload]
        loops.append(partial(rate, partial(work, frozen, inputs.clone(memory_format=layout))))
    finalists = sorted(loops, key=lambda loop: -max(loop(0.01), loop(0.3)))[:3]
    return max(finalists, key=lambda loop: loop(1.0))


@dataclass(eq=False)
class Alternation:
    loops: list[Loop]
    rates: list[list[float]] = field(default_factory=list)
    paused: float = 0.0

    @fuzzcore.hookimpl
    def fuzzcore_progress(self, summary: fuzzcore.Summary) -> None:
        if summary.surrogate_queries and not summary.stopped:
            started = time.perf_counter()
            with torch.enable_grad():
                self.rates.append([loop(0.4) for loop in self.loops])
            self.paused += time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(SURROGATES), help=", ".join(SURROGATES))
    parser.add_argument("--mutators", nargs="+", default=["rmi", "vmi"])
    parser.add_argument("--seconds", type=float, default=30, help="of a campaign, all sides")
    options = parser.parse_args()
    keep_freed_memory()  # the command does, so the others get the same advantage
    for name in options.cases:
        load, shape, batches = SURROGATES[name]
        (module, settings), examples = load(), [torch.rand(batch, *shape) for batch in batches]
        loops = [best(work, module, examples) for work in (bare, peer)]
        for mutator in options.mutators:
            turns = Alternation(loops)
            summary, _ = bench_transfer.campaign(
                mutator=mutator, time=options.seconds, plugin=turns, **settings
            )
            ours = summary.surrogate_queries / (summary.seconds - turns.paused)
            loop, theirs = (statistics.mean(rates) for rates in zip(*turns.rates, strict=True))
            print(
                f"{name}, {mutator}: {ours:,.0f} passes/s, {ours / loop:.0%} of the bare loop, "
                f"{ours / theirs:.0%} of torchattacks' VMI",
                flush=True,
            )


if __name__ == "__main__":
    main()
