"""What transformations tell a task whose labels have a place in the image, beside matrices."""

import torch
from torch import Tensor

import fuzzcore


def edge_shifts(setup: fuzzcore.Setup, pixels: Tensor) -> Tensor | None:
    """Return the `displacement` of a transformation that shifts edges, but no object as a whole.

    It is None for a task without `loosen`, which would otherwise be refused the transformation.
    """
    return None if type(setup.task_plugin).loosen is fuzzcore.Task.loosen else pixels.float()


def square_covers(corners: Tensor, sides: Tensor) -> Tensor:
    """Return the `covers` of one square in each image, from `[rows, 2]` lefts and tops."""
    no_class = torch.full_like(corners[:, :1], -1)
    return torch.cat([corners, corners + sides[:, None], no_class], 1)[:, None].float()


def moved_covers(covers: Tensor, matrices: Tensor) -> Tensor:
    """Return the upright boxes around `[rows, count, 5]` covers that `[rows, 2, 3]` have moved."""
    linear, offsets = matrices[:, :, :2].mT, matrices[:, None, :, 2]
    middles = (covers[..., :2] + covers[..., 2:4]) / 2 @ linear + offsets
    halves = (covers[..., 2:4] - covers[..., :2]) / 2 @ linear.abs()
    return _with_corners(covers, middles - halves, middles + halves)


def grown_covers(covers: Tensor, pixels: Tensor) -> Tensor:
    """Return `[rows, count, 5]` covers that reach `[rows]` pixels further on each side."""
    reach = pixels[:, None, None]
    return _with_corners(covers, covers[..., :2] - reach, covers[..., 2:4] + reach)


def _with_corners(covers: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Give covers new corners. Those without area are padding, and stay as they are."""
    has_area = (covers[..., 2:4] > covers[..., :2]).all(2, keepdim=True)
    return torch.cat([starts, ends, covers[..., 4:]], 2).where(has_area, covers)
