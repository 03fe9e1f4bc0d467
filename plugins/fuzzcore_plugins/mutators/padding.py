"""Keeping a mutator's work out of the padding, where the engine would undo it."""

import torch
from torch import Tensor

import fuzzcore


def content_masks(space: fuzzcore.Space, seeds: Tensor) -> Tensor:
    """Return `[rows, channels, height, width]` bool: the values of images that are not padding."""
    x1, y1, x2, y2 = space.content(seeds)[:, :, None, None, None].unbind(1)
    y, x = (torch.arange(size, device=seeds.device) for size in space.shape[1:])
    return (((x1 <= x) & (x < x2)) & ((y1 <= y[:, None]) & (y[:, None] < y2))).expand_as(seeds)
