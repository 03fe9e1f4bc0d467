"""What the criteria with a fixed set of goals share."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fuzzcore


def spans(sizes: Mapping[str, int]) -> dict[str, slice]:
    """Where each part lies when they are laid end to end."""
    ends = itertools.accumulate(sizes.values())
    return {name: slice(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}


def neuron_spans(setup: fuzzcore.Setup) -> dict[str, slice]:
    """Each layer's columns in a trial's readings."""
    return spans({layer.name: layer.neurons for layer in setup.layers})


class Bitmap(fuzzcore.Tracker):
    """One bit for each goal. The first row to reach a goal gains it, wherever a batch ends."""

    def __init__(self, setup: fuzzcore.Setup, goals_by_layer: Mapping[str, int]) -> None:
        self.spans = spans(goals_by_layer)
        self.covered = torch.zeros(
            sum(goals_by_layer.values()), dtype=torch.bool, device=setup.device
        )
        #: How many goals each bit stands for, if not 1.
        self.weights: Tensor | None = None
        self._coverage: fuzzcore.Coverage | None = None

    def claim(self, rows: Tensor, goals: Tensor, count: int) -> Tensor:
        """Cover these goals, each reached by its row. Returns the gain of each of `count` rows."""
        gains = torch.zeros(count, dtype=torch.int64, device=goals.device)
        (new,) = (~self.covered[goals]).nonzero(as_tuple=True)
        if not len(new):
            return gains
        goals, places = goals[new].unique(return_inverse=True)
        first = torch.full_like(goals, count).scatter_reduce_(0, places, rows[new], "amin")
        self.covered[goals], self._coverage = True, None
        weights = torch.ones_like(first) if self.weights is None else self.weights[goals]
        return gains.index_add_(0, first, weights)

    def claim_all(self, reached: Tensor) -> Tensor:
        """The same for `[rows, goals]` bool."""
        rows, goals = (reached & ~self.covered).nonzero(as_tuple=True)
        return self.claim(rows, goals, len(reached))

    def count(self, layer: str) -> fuzzcore.Coverage:
        bits = self.covered[self.spans[layer]]
        if self.weights is not None:
            weights = self.weights[self.spans[layer]]
            return fuzzcore.Coverage(int(weights[bits].sum()), int(weights.sum()))
        return fuzzcore.Coverage(int(bits.count_nonzero()), len(bits))

    def by_layer(self) -> dict[str, fuzzcore.Coverage]:
        return {layer: self.count(layer) for layer in self.spans}

    def coverage(self) -> fuzzcore.Coverage:
        if self._coverage is None:
            self._coverage = fuzzcore.Coverage(
                *map(sum, zip(*self.by_layer().values(), strict=True))
            )
        return self._coverage

    def state_dict(self) -> dict[str, Any]:
        bits = np.packbits(self.covered.cpu().numpy())
        return {"covered": torch.from_numpy(bits), "goals": len(self.covered)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.covered.zero_()
        Bitmap.merge(self, state)

    def merge(self, state: dict[str, Any]) -> None:
        if state["goals"] != len(self.covered):
            raise fuzzcore.InputError(
                f"coverage of {state['goals']:,} goals does not fit {len(self.covered):,}.",
                "Use the same model, layers and options.",
            )
        bits = np.unpackbits(state["covered"].cpu().numpy(), count=len(self.covered))
        self.covered |= torch.from_numpy(bits).to(self.covered)
        self._coverage = None
