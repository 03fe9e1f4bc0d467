"""A whole campaign's speed, as a share of a loop that only calls the model.

A machine's own speed drifts, so the two sides alternate at every commit, about once a second.
"""

import argparse
import itertools
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fuzzcore
from fuzzcore.target.machine import keep_freed_memory
from fuzzcore_plugins.loaders.onnx import OnnxFile
from reference import CASES, Case

BATCHES = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
LAYOUTS = (torch.contiguous_format, torch.channels_last)
CAMPAIGNS: dict[str, dict[str, object]] = {
    "mul2": {"preset": "mul2", "radius": 4},
    "mul2+nc": {"preset": "mul2", "radius": 4, "coverage": "nc"},
    "black-box": {"black_box": True},
    "deephunter": {"preset": "deephunter", "radius": None},
    "deeptest": {"preset": "deeptest", "radius": None},
}


def with_stock_layers(module: nn.Module) -> nn.Module:
    """The network as its author would write it: without the converter's faster layers."""
    for name, layer in module.named_children():
        if isinstance(layer, nn.MaxPool2d):
            geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
            setattr(module, name, nn.MaxPool2d(*geometry, ceil_mode=layer.ceil_mode))
        elif isinstance(layer, nn.BatchNorm1d):
            stock = nn.BatchNorm2d(layer.num_features, layer.eps).eval()
            stock.load_state_dict(layer.state_dict())
            setattr(module, name, stock)
    return module


def forward_rate(module: nn.Module, inputs: Tensor, seconds: float) -> float:
    with torch.inference_mode():
        module(inputs).sum().item()
        rows, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            scores = module(inputs)
            rows += len(inputs)
        scores.sum().item()  # waits for a GPU
    return rows / (time.perf_counter() - started)


def best_bare_loop(case: Case, stock: bool, device: str) -> Callable[[float], float]:
    """The loop at its fastest batch size and memory layout, as a function of its duration."""
    loops = []
    most = 2**23 // case.first_seeds(1)[0].size  # larger batches only take long to rule out
    for layout, batch in itertools.product(LAYOUTS, (size for size in BATCHES if size <= most)):
        model = OnnxFile().load(str(case.model))
        module = with_stock_layers(model.module) if stock else model.module
        module.to(device=device, memory_format=layout)  # type: ignore[call-overload]
        inputs = torch.rand(batch, *(size or 1 for size in model.input_shape or ()), device=device)
        loops.append(partial(forward_rate, module, inputs.clone(memory_format=layout)))
    finalists = sorted(loops, key=lambda loop: -loop(0.2))[:3]
    return max(finalists, key=lambda loop: loop(1.0))


@dataclass(eq=False)
class Alternation:
    """A plugin that pauses the campaign after each commit, to give the bare loop a turn."""

    bare_loop: Callable[[float], float]
    bare_rates: list[float] = field(default_factory=list)
    paused: float = 0.0

    @fuzzcore.hookimpl
    def fuzzcore_progress(self, summary: fuzzcore.Summary) -> None:
        if summary.samples and not summary.stopped:  # the others are outside the campaign's clock
            started = time.perf_counter()
            self.bare_rates.append(self.bare_loop(0.5))
            self.paused += time.perf_counter() - started


def side_by_side(
    case: Case, model: object, bare_loop: Callable[[float], float], **settings: Any
) -> tuple[float, float]:
    """The rates of a new campaign, from its first sample, and of the bare loop meanwhile."""
    turns = Alternation(bare_loop)
    summary = case.campaign(model=model, plugin=turns, **settings)
    return summary.samples / (summary.seconds - turns.paused), statistics.mean(turns.bare_rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["lenet5", "resnet20"], help=", ".join(CASES))
    parser.add_argument("--campaigns", nargs="+", default=list(CAMPAIGNS)[:3], choices=CAMPAIGNS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=15, help="of a round, both sides")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    keep_freed_memory()  # a campaign does, so the bare loop gets the same advantage
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in options.cases:
        case = CASES[name]
        stock, converted = (best_bare_loop(case, kind, options.device) for kind in (True, False))
        module = with_stock_layers(OnnxFile().load(str(case.model)).module)
        comparisons = (
            ("ONNX against stock layers", case.model, stock),
            ("ONNX against converted layers", case.model, converted),
            ("a module against itself", module, stock),
        )
        for campaign, (sides, model, bare_loop) in itertools.product(
            options.campaigns, comparisons
        ):
            settings = {
                "radius": case.radii.get("l2"),
                "time": options.seconds,
                "device": options.device,
            }
            rounds = [
                side_by_side(case, model, bare_loop, **settings | CAMPAIGNS[campaign])
                for _ in range(options.rounds)
            ]
            shares = sorted(ours / bare for ours, bare in rounds)
            ours, bare = (statistics.median(rates) for rates in zip(*rounds, strict=True))
            print(
                f"{name}, {campaign}, {sides}: {statistics.median(shares):.0%} "
                f"({shares[0]:.0%} to {shares[-1]:.0%}), {ours:,.0f}/s against {bare:,.0f}/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
