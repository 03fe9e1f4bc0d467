"""Base classes for transformations whose amount may be any real number."""

import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.patterns import per_image

#: A default that follows from a number of pixels is rounded up to one of this many shares.
_STEPS = 200


class Corruption(fuzzcore.Transformation):
    """A transformation that stays within 0..1, and is exact at its neutral amount.

    Subclasses implement `render`, which may miss both by rounding errors.
    """

    any_task = True

    @abstractmethod
    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Return a new tensor with the changed images. The parameters have the images' dtype."""

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        changed = self.render(images, parameters.to(images.dtype)).clamp_(0, 1)
        is_neutral = parameters[:, 0] == self.neutral
        return images.where(per_image(is_neutral), changed) if is_neutral.any() else changed


class SizedCorruption(Corruption):
    """A corruption whose amount is a share of the image's shorter side."""

    possible: tuple[float, float] = (0, 0.25)
    #: The default `high`: a share, and the fewest pixels that still test a small image.
    usual: tuple[float, float]

    def __init__(
        self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount | None = None
    ) -> None:
        if high is None:
            share, pixels = self.usual
            least = math.ceil(_STEPS * pixels / min(setup.shape[-2:])) / _STEPS
            high = min(max(share, least), self.possible[1])
        super().__init__(setup, low, high)

    def words(self, amount: float) -> str:
        return f"{100 * amount:.6g}%"


def by_amount(
    images: Tensor, parameters: Tensor, change: Callable[[Tensor, float], Tensor]
) -> Tensor:
    """Call `change(images, amount)` once for each amount, with all the rows that have it."""
    amounts, groups, counts = parameters[:, 0].unique(return_inverse=True, return_counts=True)
    if len(amounts) == 1:  # This saves two copies of the batch.
        return change(images, amounts.item())
    result = torch.empty_like(images)
    for amount, rows in zip(amounts.tolist(), groups.argsort().split(counts.tolist()), strict=True):
        result.index_copy_(0, rows, change(images.index_select(0, rows), amount))
    return result
