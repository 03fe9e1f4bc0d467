"""The base of the criteria that have a fixed set of things to cover."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fuzzcore


def spans(sizes: Mapping[str, int]) -> dict[str, slice]:
    """Return the slice of each part, when parts of these sizes are laid end to end."""
    ends = itertools.accumulate(sizes.values())
    return {name: slice(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}


def neurons_by_layer(setup: fuzzcore.Setup, times: int = 1) -> dict[str, int]:
    """Return each layer's number of neurons, multiplied by `times`, in the order of the layers."""
    return {layer.name: layer.neurons * times for layer in setup.layers}


class Bitmap(fuzzcore.Tracker):
    """A criterion with one bit for each thing to cover, such as a neuron or a section of its range.

    The first row that reaches a bit gets the gain for it. So gains do not depend on how the rows
    are split into batches.
    """

    def __init__(self, setup: fuzzcore.Setup, bits_by_layer: Mapping[str, int]) -> None:
        #: Each layer's part of `covered`.
        self.spans = spans(bits_by_layer)
        #: `[bits]` bool.
        self.covered = torch.zeros(
            sum(bits_by_layer.values()), device=setup.device, dtype=torch.bool
        )
        #: `[bits]`: how much each bit adds to the coverage. None means 1 for every bit.
        self.weights: Tensor | None = None
        #: The cached result of `coverage`, or None after a bit has changed.
        self._coverage: fuzzcore.Coverage | None = None

    def cover(self, rows: Tensor, bits: Tensor, row_count: int) -> Tensor:
        """Record that row `rows[i]` reached bit `bits[i]`. Pass only bits that are not yet covered.

        Returns the `[row_count]` gains. Each bit's weight goes to the first row that reached it.
        """
        gains = torch.zeros(row_count, dtype=torch.int64, device=bits.device)
        if not len(bits):
            return gains
        bits, inverse = bits.unique(return_inverse=True)
        first_rows = torch.full_like(bits, row_count).scatter_reduce_(0, inverse, rows, "amin")
        self.covered[bits], self._coverage = True, None
        weights = torch.ones_like(bits) if self.weights is None else self.weights[bits]
        return gains.index_add_(0, first_rows, weights)

    def cover_mask(self, reached: Tensor) -> Tensor:
        """Record the bits that each row reached, as `[rows, bits]` bool. Return `[rows]` gains."""
        rows, bits = (reached & ~self.covered).nonzero(as_tuple=True)
        return self.cover(rows, bits, len(reached))

    def layer_coverage(self, layer: str) -> fuzzcore.Coverage:
        """Return the coverage of the layer with this name."""
        bits = self.covered[self.spans[layer]]
        if self.weights is not None:
            weights = self.weights[self.spans[layer]]
            return fuzzcore.Coverage(int(weights[bits].sum()), int(weights.sum()))
        return fuzzcore.Coverage(int(bits.count_nonzero()), len(bits))

    def by_layer(self) -> dict[str, fuzzcore.Coverage]:
        return {layer: self.layer_coverage(layer) for layer in self.spans}

    def coverage(self) -> fuzzcore.Coverage:
        if self._coverage is None:
            covered, totals = zip(*self.by_layer().values(), strict=True)
            self._coverage = fuzzcore.Coverage(sum(covered), sum(totals))
        return self._coverage

    def state_dict(self) -> dict[str, Any]:
        bits = np.packbits(self.covered.cpu().numpy())
        return {"covered": torch.from_numpy(bits), "goals": len(self.covered)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.covered.zero_()
        Bitmap.merge(self, state)  # A subclass's `merge` checks state that is not loaded yet.

    def merge(self, state: dict[str, Any]) -> None:
        if state["goals"] != len(self.covered):
            raise fuzzcore.InputError(
                f"coverage of {state['goals']:,} goals does not fit {len(self.covered):,}.",
                "Use the same model, layers and options.",
            )
        bits = np.unpackbits(state["covered"].cpu().numpy(), count=len(self.covered))
        self.covered |= torch.from_numpy(bits).to(self.covered)
        self._coverage = None
