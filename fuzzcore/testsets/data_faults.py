"""DeepMutation's five source-level operators on the training data."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fuzzcore.inputs.space import Space

#: The standard deviation of the noise, as a share of each value's range.
_NOISE = 0.1

#: `[rows, *shape]` inputs in the seeds' units, and their `[rows]` classes.
Data = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class DataFault:
    """Puts one random fault into the training data. Its tensors are never changed in place."""

    inputs: Tensor
    labels: Tensor
    space: Space
    classes: int
    #: The share of all rows that the fault changes. It changes at least one.
    share: float
    #: Whether the rows all come from one random class.
    is_local: bool
    rng: torch.Generator

    def repeat(self) -> Data:
        """Append a second copy of some rows."""
        return self._take(torch.cat([torch.arange(len(self.labels)), self._some_rows()]))

    def mislabel(self) -> Data:
        """Give some rows a random wrong class."""
        rows, labels = self._some_rows(), self.labels.clone()
        shifts = torch.randint(1, self.classes, rows.shape, generator=self.rng)
        labels[rows] = (labels[rows] + shifts.to(labels)) % self.classes
        return self.inputs, labels

    def remove(self) -> Data:
        """Leave some rows out, but never all of them."""
        is_kept = torch.ones(len(self.labels), dtype=torch.bool)
        is_kept[self._some_rows()[: len(is_kept) - 1]] = False
        return self._take(is_kept)

    def shuffle(self) -> Data:
        """Put all rows, or all those of one class, in another order."""
        rows, order = self._shuffled_rows(), torch.arange(len(self.labels))
        order[rows.sort().values] = rows
        return self._take(order)

    def add_noise(self) -> Data:
        """Add Gaussian noise to some inputs, which stay valid."""
        rows, inputs = self._some_rows(), self.inputs.clone()
        clean = inputs[rows]
        noise = _NOISE * torch.randn(clean.shape, generator=self.rng).to(clean)
        inputs[rows] = self.space.snap(self.space.hold(clean + self.space.unscale(noise), clean))
        return inputs, self.labels

    def _take(self, rows: Tensor) -> Data:
        return self.inputs[rows], self.labels[rows]

    def _shuffled_rows(self) -> Tensor:
        """Return the rows that the fault may change, in a random order."""
        rows = torch.randperm(len(self.labels), generator=self.rng)
        labels = self.labels.cpu()[rows]
        return rows[labels == labels[0]] if self.is_local else rows

    def _some_rows(self) -> Tensor:
        return self._shuffled_rows()[: max(1, round(self.share * len(self.labels)))]


DATA_OPERATORS: dict[str, Callable[[DataFault], Data]] = {
    "data_repetition": DataFault.repeat,
    "label_error": DataFault.mislabel,
    "data_missing": DataFault.remove,
    "data_shuffle": DataFault.shuffle,
    "data_noise": DataFault.add_noise,
}
