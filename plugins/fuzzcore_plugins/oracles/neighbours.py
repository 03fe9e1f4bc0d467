"""Which samples also lie in the ball of another seed."""

import math
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

import fuzzcore

_BLOCK_VALUES = 2**22
_USUAL_ROWS = 1024
_BLOCKS_KEPT = 4
_LARGE_IMAGE = 2**14
# The error of a squared distance from a float32 matrix product, relative to the squared lengths.
_PRODUCT_ERROR = 1e-4


class Neighbours:
    """Finds pairs by L2 distance, a matrix product; the ball itself decides those in doubt."""

    def __init__(self, setup: fuzzcore.Setup, classes: Literal["different", "same", "all"]) -> None:
        self._setup, self._classes = setup, classes
        radius, root = min(setup.radius, setup.space.size), math.sqrt(setup.space.size)
        self._radius = radius
        # The ball holds every point within `inner` in L2, and none beyond `outer`.
        self._inner, self._outer = {
            "l2": (radius, radius),
            "linf": (radius, radius * root),
            "l1": (radius / root, radius),
            "l0": (0.0, math.sqrt(radius)),
        }[setup.norm]
        #: Large images are first compared by their sums over squares of this side.
        self._pool = 1
        if len(setup.shape) == 3 and setup.space.size > _LARGE_IMAGE:
            self._pool = min(math.isqrt(setup.space.size // _USUAL_ROWS), *setup.shape[1:])
        # Those sums, and the numbers of categories, make points look nearer than they are.
        if self._pool > 1 or setup.space.categorical is not None:
            self._inner = 0.0
        self._known = torch.zeros(len(setup.seeds), dtype=torch.bool, device=setup.device)
        self._crowded = torch.zeros_like(self._known)
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def near(self, inputs: Tensor, seed_ids: Tensor, radii: Tensor | None = None) -> Tensor:
        """`[rows]` bool, for inputs that lie in the balls of `seed_ids`. `radii` narrow all."""
        near = torch.zeros_like(seed_ids, dtype=torch.bool)
        rows = self._is_crowded(seed_ids).nonzero().squeeze(1)
        if len(rows):
            near[rows] = self._search(
                inputs[rows], seed_ids[rows], None if radii is None else radii[rows]
            )
        return near

    def _is_crowded(self, seed_ids: Tensor) -> Tensor:
        """Balls overlap only if their seeds are within two radii. Worked out on first need."""
        new = seed_ids[~self._known[seed_ids]]
        if len(new):
            new = new.unique()
            for _, squares, error in self._squares(self._setup.seeds.inputs(new), new):
                self._crowded[new] |= squares.amin(1) <= (2 * self._outer) ** 2 + error
            self._known[new] = True
        return self._crowded[seed_ids]

    def _search(self, inputs: Tensor, seed_ids: Tensor, radii: Tensor | None) -> Tensor:
        near, ball = torch.zeros_like(seed_ids, dtype=torch.bool), self._setup.ball
        shares = inputs.new_ones(len(inputs)) if radii is None else radii / self._radius
        # In L0, a ball's reach in L2 goes with the root of its radius.
        outer = self._outer**2 * shares ** (1 if self._setup.norm == "l0" else 2)
        for start, squares, error in self._squares(inputs, seed_ids):
            least = squares.amin(1)
            near |= least < (self._inner * shares) ** 2 - error
            doubtful = (~near & (least <= outer + error)).nonzero().squeeze(1)
            pairs = (squares[doubtful] <= (outer + error)[doubtful, None]).nonzero()
            for part in pairs.split(max(1, _BLOCK_VALUES // self._setup.space.size)):
                part = part[~near[doubtful[part[:, 0]]]]
                if not len(part):
                    continue
                rows, centres = doubtful[part[:, 0]], self._setup.seeds.inputs(start + part[:, 1])
                inside = ball.contains(inputs[rows], centres)
                if radii is not None:
                    inside &= ball.distances(inputs[rows], centres) <= radii[rows]
                near[rows[inside]] = True
        return near

    def _squares(self, inputs: Tensor, seed_ids: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Per block of seeds: its start, squared distances to it, and each row's possible error.

        Seeds that do not count as neighbours are infinitely far.
        """
        seeds, points = self._setup.seeds, self._points(inputs)
        lengths = points.square().sum(1)
        size = max(1, _BLOCK_VALUES // max(points.shape[1], _USUAL_ROWS))
        for start in range(0, len(seeds), size):
            block = slice(start, min(start + size, len(seeds)))
            centres, centre_lengths = self._kept.get(start) or self._centres(block)
            squares = torch.addmm(centre_lengths, points, centres.T, alpha=-2)
            squares.add_(lengths[:, None]).masked_fill_(self._ignored(seed_ids, block), torch.inf)
            yield start, squares, _PRODUCT_ERROR * (lengths + centre_lengths.max())

    def _centres(self, block: slice) -> tuple[Tensor, Tensor]:
        """With their squared lengths. Making them costs more than a product with a few rows."""
        seeds, rows = self._setup.seeds, max(1, _BLOCK_VALUES // self._setup.space.size)
        centres = self._points(seeds.inputs(slice(1))).repeat(block.stop - block.start, 1)
        for start in range(0, len(centres), rows):
            part, first = centres[start : start + rows], block.start + start
            part.copy_(self._points(seeds.inputs(slice(first, first + len(part)))))
        made = centres, centres.square().sum(1)
        if len(self._kept) < _BLOCKS_KEPT:
            self._kept[block.start] = made
        return made

    def _points(self, inputs: Tensor) -> Tensor:
        """No two are further apart than their inputs."""
        units = self._setup.space.to_unit(inputs)
        if self._pool > 1:
            units = torch.nn.functional.avg_pool2d(units, self._pool, divisor_override=self._pool)
        return units.flatten(1)

    def _ignored(self, seed_ids: Tensor, block: slice) -> Tensor:
        labels = self._setup.seeds.labels
        same_class = labels[seed_ids, None] == labels[block]
        if self._classes == "different":
            return same_class
        own = seed_ids[:, None] == torch.arange(block.start, block.stop, device=seed_ids.device)
        return own if self._classes == "all" else own | ~same_class
