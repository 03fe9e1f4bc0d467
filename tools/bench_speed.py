"""A whole campaign's speed, as a share of a loop that only calls the model.

The two sides alternate, because a machine's own speed drifts. Run it on an idle machine.
"""

import argparse
import itertools
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import fuzzcore
from fuzzcore.target.machine import keep_freed_memory
from fuzzcore_plugins.loaders.onnx import OnnxFile
from reference import CASES, Case

BATCHES = (16, 32, 64, 128, 256, 512, 1024, 2048)
LAYOUTS = (torch.contiguous_format, torch.channels_last)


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
    for layout, batch in itertools.product(LAYOUTS, BATCHES):
        model = OnnxFile().load(str(case.model))
        module = with_stock_layers(model.module) if stock else model.module
        module.to(device=device, memory_format=layout)  # type: ignore[call-overload]
        inputs = torch.rand(batch, *(size or 1 for size in model.input_shape or ()), device=device)
        loops.append(partial(forward_rate, module, inputs.clone(memory_format=layout)))
    finalists = sorted(loops, key=lambda loop: -loop(0.2))[:3]
    return max(finalists, key=lambda loop: loop(1.0))


def campaign_rate(case: Case, seconds: float, **settings: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        summary = fuzzcore.run(
            case.model,
            case.seeds,
            corpus=Path(folder) / "corpus",
            time=seconds,
            **case.normalisation | settings,
        )
    return summary.samples / summary.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=5, help="of each side in each round")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    keep_freed_memory()  # a campaign does, so the bare loop gets the same advantage
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in options.cases:
        case = CASES[name]
        sides = {
            "stock layers": best_bare_loop(case, True, options.device),
            "converted layers": best_bare_loop(case, False, options.device),
        }
        campaign = partial(campaign_rate, case, preset="mul2", radius=4, device=options.device)
        loops: list[Callable[[float], float]] = [*sides.values(), campaign]
        rounds = [[loop(options.seconds) for loop in loops] for _ in range(options.rounds)]
        print(f"{name}: {statistics.median(rates[-1] for rates in rounds):,.0f} samples/s")
        for index, side in enumerate(sides):
            shares = sorted(rates[-1] / rates[index] for rates in rounds)
            bare = statistics.median(rates[index] for rates in rounds)
            print(
                f"  {statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%}) "
                f"of the bare rate with {side}, {bare:,.0f}/s"
            )


if __name__ == "__main__":
    main()
