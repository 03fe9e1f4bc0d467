"""The oracle of the MuL_2 paper, which excuses a wrong class near a seed of another class.

Such a sample may really belong to that other class, so the model's answer need not be wrong.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.label import Label

#: The endings of the claim's sentence, which say where a sample is excused.
_AS_NEAR = "as near to a seed of another class"
_WITHIN = {
    "different": "within the radius of a seed of another class",
    "same": "within the radius of another seed of its class",
    "all": "within the radius of another seed",
}
#: Distances that are really equal may differ by this much in float32.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-6, 2e-7

#: The most values in a temporary tensor. Seeds are compared in blocks that keep to this.
_BLOCK_VALUES = 2**22
#: The assumed number of samples in a batch. A pooled image has about this many values too.
_USUAL_ROWS = 1024
_BLOCKS_CACHED = 4
#: Images with more values than this are pooled before they are compared.
_LARGE_IMAGE = 2**14
#: The error of a squared distance from a float32 matrix product, relative to the squared lengths.
_PRODUCT_ERROR = 1e-4


class Adjacency(Label):
    """Like `label`, but excuse a sample that is at least as near to a seed of another class.

    The radius does not limit transformations, so for those it is the same as `label`.

    within: `radius` excuses every sample within the radius of such a seed, as MuL_2 does.
    reject: also drop samples before the model runs, if they lie within the radius of a second seed
      of a different class, of the same class, or of any. `none` finds the most in a given time.
    """

    replaces, compares_seeds = ("label",), True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        within: Literal["distance", "radius"] = "distance",
        reject: Literal["none", "different", "same", "all"] = "none",
    ) -> None:
        super().__init__(setup)
        self._by_radius = within == "radius"
        self._other_classes = Neighbours(setup, "different")
        self._rejected = None if reject == "none" else Neighbours(setup, reject)
        self._rejects_other_classes = reject in ("different", "all")
        if "ball" in setup.regions:  # The claim names every sample that is excused or dropped.
            excused = _WITHIN["different"] if self._by_radius else _AS_NEAR
            if reject == "same":
                excused = _WITHIN["all"] if self._by_radius else f"{excused}, or {_WITHIN[reject]}"
            elif reject != "none":
                excused = _WITHIN[reject]
            self.claim = f"{Label.claim}, unless it is {excused}"

    def screen(self, samples: fuzzcore.Samples) -> Tensor | None:
        if self._rejected is None or samples.region != "ball":
            return None
        return ~self._rejected.near(samples.inputs, samples.seed_ids)

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        verdict = super().judge(trial)
        rows = verdict.failed.nonzero().squeeze(1)
        # If `screen` has dropped every sample near another class, none is left to excuse.
        are_screened = self._rejects_other_classes and not trial.tight
        if are_screened or trial.region != "ball" or not len(rows):
            return verdict
        assert verdict.abstained is not None
        abstained, radii = verdict.abstained.clone(), None
        if trial.tight or not self._by_radius:
            radii = trial.distances[rows] * (1 + _RELATIVE_ERROR) + _ABSOLUTE_ERROR
        abstained[rows] |= self._other_classes.near(trial.inputs[rows], trial.seed_ids[rows], radii)
        return replace(verdict, abstained=abstained)


class Neighbours:
    """Finds the samples that also lie in the ball of a second seed.

    `classes` says which seeds count: those of a different class, of the same class, or all.

    It first estimates all L2 distances between *points*, which are flattened inputs in 0..1. That
    is a fast matrix product, and settles most pairs in any norm. Only the remaining pairs are
    measured exactly, in the campaign's norm.
    """

    def __init__(self, setup: fuzzcore.Setup, classes: Literal["different", "same", "all"]) -> None:
        self._setup, self._classes = setup, classes
        self._radius = radius = min(setup.radius, setup.space.size)
        root = math.sqrt(setup.space.size)
        # The ball holds every point within the L2 distance `inner`, and none beyond `outer`.
        self._inner, self._outer = {
            "l2": (radius, radius),
            "linf": (radius, radius * root),
            "l1": (radius / root, radius),
            "l0": (0.0, math.sqrt(radius)),
        }[setup.norm]
        #: Large images are pooled over squares of this side.
        self._pool = 1
        if setup.space.kind == "image" and setup.space.size > _LARGE_IMAGE:
            self._pool = min(math.isqrt(setup.space.size // _USUAL_ROWS), *setup.shape[1:])
        # Pooling, and treating categories as numbers, make inputs look nearer than they are. A
        # small estimate then does not prove that a sample is in a ball.
        if self._pool > 1 or setup.space.categorical is not None:
            self._inner = 0.0
        #: `[seeds]` bool: whether a seed's ball may overlap another, and whether that is known yet.
        self._overlaps = torch.zeros(len(setup.seeds), dtype=torch.bool, device=setup.device)
        self._is_known = torch.zeros_like(self._overlaps)
        #: The results of `_seed_points`, by the start of the block.
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}

    def near(self, inputs: Tensor, seed_ids: Tensor, radii: Tensor | None = None) -> Tensor:
        """Return `[rows]` bool: which inputs lie in the ball of a seed other than their own.

        Each input must lie in the ball of its own seed, which `seed_ids` names. `radii` may give
        each row a smaller radius than the campaign's.
        """
        is_near = torch.zeros_like(seed_ids, dtype=torch.bool)
        rows = self._may_overlap(seed_ids).nonzero().squeeze(1)
        if len(rows):
            radii = None if radii is None else radii[rows]
            is_near[rows] = self._search(inputs[rows], seed_ids[rows], radii)
        return is_near

    def _may_overlap(self, seed_ids: Tensor) -> Tensor:
        """Return `[rows]` bool: which seeds may have a neighbour within twice the radius.

        The answer for each seed is cached.
        """
        new = seed_ids[~self._is_known[seed_ids]]
        if len(new):
            new = new.unique()
            for _, squares, error in self._estimates(self._setup.seeds.inputs(new), new):
                self._overlaps[new] |= squares.amin(1) <= (2 * self._outer) ** 2 + error
            self._is_known[new] = True
        return self._overlaps[seed_ids]

    def _search(self, inputs: Tensor, seed_ids: Tensor, radii: Tensor | None) -> Tensor:
        """Do the work of `near`, for the rows whose balls may overlap another."""
        is_near, ball = torch.zeros_like(seed_ids, dtype=torch.bool), self._setup.ball
        shares = inputs.new_ones(len(inputs)) if radii is None else radii / self._radius
        # In L0, the greatest L2 distance in a ball grows only as the square root of the radius.
        outer_squares = self._outer**2 * shares ** (1 if self._setup.norm == "l0" else 2)
        for start, squares, error in self._estimates(inputs, seed_ids):
            least, limits = squares.amin(1), outer_squares + error
            is_near |= least < (self._inner * shares) ** 2 - error
            # Measure exactly those pairs of a row and a seed that the estimates leave open.
            undecided = (~is_near & (least <= limits)).nonzero().squeeze(1)
            all_pairs = (squares[undecided] <= limits[undecided, None]).nonzero()
            for pairs in all_pairs.split(max(1, _BLOCK_VALUES // self._setup.space.size)):
                pairs = pairs[~is_near[undecided[pairs[:, 0]]]]
                if not len(pairs):
                    continue
                rows, seeds = undecided[pairs[:, 0]], self._setup.seeds.inputs(start + pairs[:, 1])
                is_inside = ball.contains(inputs[rows], seeds)
                if radii is not None:
                    is_inside &= ball.distances(inputs[rows], seeds) <= radii[rows]
                is_near[rows[is_inside]] = True
        return is_near

    def _estimates(self, inputs: Tensor, seed_ids: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Estimate the squared L2 distances from the inputs to one block of seeds after another.

        Yields the id of the block's first seed, the `[rows, block]` estimates, and each row's
        greatest rounding error. Seeds that do not count as neighbours are infinitely far.
        """
        seed_count, points = len(self._setup.seeds), self._points(inputs)
        lengths = points.square().sum(1)
        size = max(1, _BLOCK_VALUES // max(points.shape[1], _USUAL_ROWS))
        for start in range(0, seed_count, size):
            block = slice(start, min(start + size, seed_count))
            seed_points, seed_lengths = self._cache.get(start) or self._seed_points(block)
            squares = torch.addmm(seed_lengths, points, seed_points.T, alpha=-2)
            squares.add_(lengths[:, None]).masked_fill_(self._ignored(seed_ids, block), torch.inf)
            yield start, squares, _PRODUCT_ERROR * (lengths + seed_lengths.max())

    def _seed_points(self, block: slice) -> tuple[Tensor, Tensor]:
        """Return the points of a block of seeds, and their squared lengths.

        The first blocks are cached, since making them costs more than comparing a few rows.
        """
        seeds, rows = self._setup.seeds, max(1, _BLOCK_VALUES // self._setup.space.size)
        # Fill the result a few seeds at a time, because the seeds are much larger before pooling.
        points = self._points(seeds.inputs(slice(1))).repeat(block.stop - block.start, 1)
        for start, part in zip(
            range(block.start, block.stop, rows), points.split(rows), strict=True
        ):
            part.copy_(self._points(seeds.inputs(slice(start, start + len(part)))))
        result = points, points.square().sum(1)
        if len(self._cache) < _BLOCKS_CACHED:
            self._cache[block.start] = result
        return result

    def _points(self, inputs: Tensor) -> Tensor:
        """Return `[rows, values]` points. No two are further apart in L2 than their inputs."""
        scaled = self._setup.space.to_unit(inputs)
        if self._pool > 1:
            scaled = torch.nn.functional.avg_pool2d(scaled, self._pool, divisor_override=self._pool)
        return scaled.flatten(1)

    def _ignored(self, seed_ids: Tensor, block: slice) -> Tensor:
        """Return `[rows, block]` bool: the seeds that do not count as a row's neighbours."""
        labels, dropped = self._setup.seeds.labels, self._setup.seeds.dropped
        ignored = labels[seed_ids, None] == labels[block]
        if self._classes != "different":
            ids = torch.arange(block.start, block.stop, device=seed_ids.device)
            is_self = seed_ids[:, None] == ids
            ignored = is_self if self._classes == "all" else is_self | ~ignored
        return ignored if dropped is None else ignored | dropped[block]
