"""Random patterns that a single number names, so that a row's parameters say all that was done."""

import math

import torch
from torch import Tensor

_PATTERNS = 2**18


class Patterns:
    """Windows on one fixed stretch of noise: uniform in 0..1, or standard normal."""

    def __init__(self, shape: tuple[int, ...], device: torch.device, normal: bool = False) -> None:
        size, rng = math.prod(shape), torch.Generator().manual_seed(len(shape))
        noise = (torch.randn if normal else torch.rand)(
            _PATTERNS + size, generator=rng, device="cpu"
        )
        self._windows, self._shape = noise.to(device).unfold(0, size, 1), shape

    def __call__(self, names: Tensor) -> Tensor:
        """A new `[rows, *shape]` for `[rows]` numbers in 0..1."""
        return self._windows.index_select(0, (names * _PATTERNS).long()).view(-1, *self._shape)


def per_image(values: Tensor) -> Tensor:
    """`[rows]`, ready to broadcast over a batch of images."""
    return values[:, None, None, None]
