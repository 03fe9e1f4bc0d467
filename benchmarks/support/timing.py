"""Bare loops, which only call a model, and a plugin that alternates them with a campaign."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import fuzzcore

#: Runs a model on one batch, and returns any tensor that depends on all of that work.
Step = Callable[[nn.Module, Tensor], Tensor]
#: Runs for so many seconds, and returns its rows a second.
Loop = Callable[[float], float]

_BATCH_SIZES = (4, 16, 64, 128, 256, 512, 1024)


@contextmanager
def timing_calls(owner: Any, method: str) -> Iterator[list[float]]:
    """Yield a list that gets the seconds of each call of a method or a function."""
    seconds, original = list[float](), getattr(owner, method)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        result = original(*arguments, **keywords)
        seconds.append(time.perf_counter() - started)
        return result

    with patch.object(owner, method, timed):
        yield seconds


def _rows_per_second(step: Step, module: nn.Module, inputs: Tensor, seconds: float) -> float:
    step(module, inputs).sum().item()  # warms up
    rows, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        result = step(module, inputs)
        rows += len(inputs)
    result.sum().item()  # waits for a GPU
    return rows / (time.perf_counter() - started)


def fastest_loop(
    step: Step,
    module: nn.Module,
    shape: Sequence[int],
    batch_sizes: Sequence[int],
    device: str = "cpu",
) -> Loop:
    """Return a loop of `step` at its fastest batch size and memory layout, with frozen weights."""
    loops = []
    for layout in (torch.contiguous_format, torch.channels_last):
        frozen = copy.deepcopy(module).eval().requires_grad_(False)
        frozen.to(device=device, memory_format=layout)  # type: ignore[call-overload]
        for size in batch_sizes:
            inputs = torch.rand(size, *shape, device=device).clone(memory_format=layout)
            loops.append(partial(_rows_per_second, step, frozen, inputs))
    finalists = sorted(loops, key=lambda loop: loop(0.15), reverse=True)[:3]
    return max(finalists, key=lambda loop: loop(0.7))


@torch.inference_mode()
def _forward(module: nn.Module, inputs: Tensor) -> Tensor:
    scores: Tensor = module(inputs)
    return scores


def forward_loop(module: nn.Module, shape: Sequence[int], device: str = "cpu") -> Loop:
    """Return the fastest loop of forward passes over inputs of `shape`."""
    largest = max(16, 2**20 // math.prod(shape))
    sizes = [size for size in _BATCH_SIZES if size <= largest]
    return fastest_loop(_forward, module, shape, sizes, device)


class Alternation:
    """A plugin that pauses a campaign after each commit, to run each of `loops` for `seconds`.

    A machine's own speed drifts. Commits are about a second apart, so both sides drift alike.
    """

    def __init__(self, loops: Sequence[Loop], seconds: float) -> None:
        self._loops, self._seconds = loops, seconds
        self._rates = [[loop(seconds)] for loop in loops]
        #: The time for which the campaign was paused. Its own `seconds` include that time.
        self.paused = 0.0
        #: The queries that the campaign made before its clock started.
        self.startup_queries: int | None = None

    @fuzzcore.hookimpl
    def fuzzcore_progress(self, summary: fuzzcore.Summary) -> None:
        if self.startup_queries is None:
            self.startup_queries = summary.queries
        # The first and the last commit lie outside the campaign's clock.
        if summary.seconds and not summary.stopped:
            started = time.perf_counter()
            for loop, rates in zip(self._loops, self._rates, strict=True):
                rates.append(loop(self._seconds))
            self.paused += time.perf_counter() - started

    def mean_rates(self) -> list[float]:
        """Return the mean rows a second of each loop."""
        return [statistics.mean(rates) for rates in self._rates]
