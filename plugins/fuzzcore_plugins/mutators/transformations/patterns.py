"""Noise patterns that one number selects, so that a mutant can be made again from its notes."""

import math

import torch
from torch import Tensor

_PATTERN_COUNT = 2**18


class Patterns:
    """A fixed set of noise patterns of one shape: uniform in 0..1, or standard normal.

    The patterns are overlapping windows on one long run of noise, so they take little memory.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device, normal: bool = False) -> None:
        # The noise is drawn on the CPU with a fixed seed, so it is the same in every campaign.
        size, rng = math.prod(shape), torch.Generator().manual_seed(len(shape))
        draw = torch.randn if normal else torch.rand
        noise = draw(_PATTERN_COUNT + size, generator=rng, device="cpu")
        self._windows, self._shape = noise.to(device).unfold(0, size, 1), shape

    def select(self, keys: Tensor) -> Tensor:
        """Return a `[rows, *shape]` copy of the patterns for `[rows]` numbers in 0..1."""
        return self._windows.index_select(0, (keys * _PATTERN_COUNT).long()).view(-1, *self._shape)


def per_image(values: Tensor) -> Tensor:
    """View `[rows]` values as `[rows, 1, 1, 1]`, which broadcasts over a batch of images."""
    return values[:, None, None, None]
