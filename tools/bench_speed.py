"""A whole campaign's speed, as a share of a loop that only calls the model.

A machine's own speed drifts, so the two sides alternate at every commit, about once a second.
"""

import argparse
import copy
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fuzzcore
import networks
from fuzzcore.hardening.export import as_onnx
from fuzzcore.target.allocator import keep_freed_memory
from reference import CASES, data_folder

BATCHES = (4, 16, 64, 128, 256, 512, 1024)
LAYOUTS = (torch.contiguous_format, torch.channels_last)
PRESETS = ("mul2", "guided", "deephunter", "deeptest", "tensorfuzz", "deepxplore", "taefuzz")
CAMPAIGNS: dict[str, dict[str, Any]] = {name: {"preset": name} for name in PRESETS} | {
    "mul2 with nc": {"preset": "mul2", "coverage": "nc"},
    "guided, black-box": {"black_box": True},
    "mul2, bfloat16": {"preset": "mul2", "bfloat16": True},
    "guided, bfloat16": {"bfloat16": True},
}
MODELS = ("lenet5", "resnet20", "resnet18")
_PHOTOS = 16


def forward_rate(module: nn.Module, inputs: Tensor, seconds: float) -> float:
    with torch.inference_mode():
        module(inputs).sum().item()
        rows, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            scores = module(inputs)
            rows += len(inputs)
        scores.sum().item()  # waits for a GPU
    return rows / (time.perf_counter() - started)


def best_bare_loop(
    module: nn.Module, shape: tuple[int, ...], device: str = "cpu"
) -> Callable[[float], float]:
    """The loop at its fastest batch size and memory layout, as a function of its duration."""
    loops = []
    for layout in LAYOUTS:
        own = copy.deepcopy(module).to(device=device, memory_format=layout)  # type: ignore[call-overload]
        for batch in (size for size in BATCHES if size <= max(16, 2**20 // math.prod(shape))):
            inputs = torch.rand(batch, *shape, device=device).clone(memory_format=layout)
            loops.append(partial(forward_rate, own, inputs))
    finalists = sorted(loops, key=lambda loop: -loop(0.15))[:3]
    return max(finalists, key=lambda loop: loop(0.7))


@dataclass(eq=False)
class Alternation:
    """A plugin that pauses the campaign after each commit, to give the bare loop a turn."""

    bare_loop: Callable[[float], float]
    bare_rates: list[float] = field(default_factory=list)
    paused: float = 0.0

    first: fuzzcore.Summary | None = None

    @fuzzcore.hookimpl
    def fuzzcore_progress(self, summary: fuzzcore.Summary) -> None:
        self.first = self.first or summary
        if summary.seconds and not summary.stopped:  # the others are outside the campaign's clock
            started = time.perf_counter()
            self.bare_rates.append(self.bare_loop(0.3))
            self.paused += time.perf_counter() - started


def side_by_side(bare_loop: Callable[[float], float], **settings: Any) -> float:
    """A new campaign's rows through any model, as a share of the bare loop's meanwhile."""
    turns = Alternation(bare_loop, [bare_loop(0.3)])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        summary = fuzzcore.run(corpus=Path(folder, "c"), plugin=turns, rng=1, **settings)
    assert turns.first
    rows = (summary.queries - turns.first.queries) * (1 + len(summary.against))
    rate = (rows + summary.surrogate_queries) / (summary.seconds - turns.paused)
    return rate / statistics.mean(turns.bare_rates)


def _subject(
    name: str, folder: Path
) -> tuple[nn.Module, tuple[int, ...], dict[str, Any], dict[str, Any]]:
    """The stock network, its input's shape, its campaigns' settings, and a second model."""
    if name != "resnet18":
        case, image = CASES[name], CASES[name].first_seeds(1)[0][0]
        shape = (image.shape[2] if image.ndim == 3 else 1, *image.shape[:2])
        own = {"model": case.model, **case.normalisation}
        return case.module(), shape, own | {"seeds": case.first_seeds(1000 // shape[0])}, own
    module, path = networks.trained_resnet18(), folder / "resnet18.onnx"
    path.write_bytes(as_onnx(module, torch.rand(2, 3, 224, 224)))
    own = {"model": path, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    photos = {"seeds": data_folder() / "imagenet/labels.csv", "size": 224, "max_seeds": _PHOTOS}
    return module, (3, 224, 224), own | photos, own


def _shares(
    name: str, campaigns: list[str], rounds: int, seconds: float, device: str
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        module, shape, settings, second = _subject(name, Path(folder))
        bare_loop = best_bare_loop(module, shape, device)
        print(f"{name}: the bare loop runs {bare_loop(1):,.0f} rows a second", flush=True)
        runs = {campaign: CAMPAIGNS[campaign] for campaign in campaigns}
        if "mul2" in runs:
            runs["mul2, as a module"] = runs["mul2"] | {"model": module}
        needs: dict[Any, dict[str, Any]] = {
            "deepxplore": {"against": second},
            "taefuzz": {"surrogate": second},
        }
        shares = {}
        for campaign, own in runs.items():
            own = settings | {"time": seconds, "device": device} | needs.get(campaign, {}) | own
            shares[campaign] = statistics.median(
                side_by_side(bare_loop, **own) for _ in range(rounds)
            )
        return shares


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join([*CASES, "resnet18"]))
    parser.add_argument("--campaigns", nargs="+", default=list(CAMPAIGNS), choices=CAMPAIGNS)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=8, help="of a round, both sides")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    keep_freed_memory()  # the command does, so the bare loop gets the same advantage
    table = [
        _shares(name, options.campaigns, options.rounds, options.seconds, options.device)
        for name in options.models
    ]
    print(f"| Campaign | {' | '.join(options.models)} |")
    for campaign in table[0]:
        print(f"| {campaign} | {' | '.join(f'{shares[campaign]:.0%}' for shares in table)} |")


if __name__ == "__main__":
    main()
