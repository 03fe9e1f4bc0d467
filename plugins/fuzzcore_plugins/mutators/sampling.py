"""Mutators that draw random changes, and neither learn nor follow a gradient.

`Sphere` is the sampler of the MuL_2 paper, `Box` draws corners of an L-infinity ball, and `Jitter`
is TensorFuzz's Gaussian noise.
"""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.padding import content_masks

_ORDERS = {"l2": 2.0, "l1": 1.0, "linf": torch.inf}
_QUANTILES = 2**16
_JUST_OVER_HALF = 0.5 + 2**-24


def random_int16(rows: int, size: int, rng: torch.Generator) -> Tensor:
    """Return `[rows, size]` uniform int16 values, four from each 64-bit draw.

    That is much faster than `randn`, which can take a quarter of a small network's time. No draw is
    shared between rows, so the values do not depend on how the rows are split into batches.
    """
    bits = torch.empty((rows, math.ceil(size / 4)), dtype=torch.int64, device=rng.device)
    return bits.random_(-(2**63), None, generator=rng).view(torch.int16)[:, :size]


def _noise_quantiles(norm: str, device: torch.device) -> Tensor:
    """Return evenly spaced quantiles of noise: Gaussian for L2, Laplace for L1, or else uniform.

    The density of a vector of such noise depends only on the vector's norm. So scaling the vector
    to the radius gives a uniform point on that norm's sphere.
    """
    uniform = (2 * torch.arange(_QUANTILES, device=device) + 1) / _QUANTILES - 1
    if norm == "l2":
        return uniform.erfinv()  # Gaussian
    if norm == "l1":
        return torch.log1p(-uniform.abs()).copysign(uniform)  # Laplace
    return uniform


class Sphere(fuzzcore.Mutator):
    """Draw random points at the full radius from the seed.

    solid: draw from the whole ball, and not only from its surface.
    bounds: clip a sample that leaves the bounds (MuL_2's variant CA), or reject it (its variant C).
    """

    unguided = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        solid: bool = False,
        bounds: Literal["clip", "reject"] = "clip",
    ) -> None:
        self._setup, self._solid, self._reject = setup, solid, bounds == "reject"
        self._quantiles = _noise_quantiles(setup.norm, setup.device)

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor | fuzzcore.Mutants:
        space, seeds = self._setup.space, parents.seeds
        draw = self._sparse_changes if self._setup.norm == "l0" else self._dense_changes
        changes = draw(space.to_unit(seeds).flatten(1), parents.radii[:, None], step.rng)
        mutants = seeds.add_(space.unscale(changes.view(seeds.shape)))
        if not self._reject:
            return mutants
        scaled = space.to_unit(mutants).flatten(1)
        rows = ((scaled.amin(1) >= 0) & (scaled.amax(1) <= 1)).nonzero().squeeze(1)
        return fuzzcore.Mutants(mutants[rows], rows)

    def _dense_changes(self, seeds: Tensor, radii: Tensor, rng: torch.Generator) -> Tensor:
        """Return changes in random directions for `[rows, values]` seeds in 0..1, except in L0."""
        indices = random_int16(len(seeds), seeds.shape[1], rng).view(torch.uint16).long()
        noise = self._quantiles.expand(len(seeds), -1).gather(1, indices)
        # Turn the noise inwards where the seed lies on a bound. `inwards` is 1 on the lower bound,
        # -1 on the upper, and 0 between them. This takes a fifth of the time of `torch.where`.
        inwards = torch.rsub(seeds, _JUST_OVER_HALF, alpha=2 * _JUST_OVER_HALF).round_()
        noise.copysign_(torch.add(noise, inwards, alpha=1e6, out=inwards))
        self._leave_out_padding(noise, seeds)
        lengths = torch.linalg.vector_norm(noise, _ORDERS[self._setup.norm], dim=1, keepdim=True)
        return noise.mul_(self._distances(seeds, radii, rng) / lengths)

    def _sparse_changes(self, seeds: Tensor, radii: Tensor, rng: torch.Generator) -> Tensor:
        """Return changes for L0: up to `radii` randomly chosen values each get a random value."""
        priorities, values = (torch.empty_like(seeds).uniform_(generator=rng) for _ in range(2))
        self._leave_out_padding(priorities, seeds)
        most = min(int(self._setup.radius), seeds.shape[1])
        columns = priorities.topk(most, dim=1).indices
        counts = self._distances(seeds, radii.ceil(), rng)
        is_used = torch.arange(most, device=seeds.device) < counts
        mask = torch.zeros_like(seeds).scatter_(1, columns, is_used.float().expand(columns.shape))
        return values.sub_(seeds).mul_(mask)

    def _leave_out_padding(self, values: Tensor, seeds: Tensor) -> None:
        """Set flat values to 0 in the padding, so that the whole radius goes into the image."""
        if (space := self._setup.space).is_padded:
            values *= content_masks(space, seeds.view(-1, *space.shape)).flatten(1)

    def _distances(self, seeds: Tensor, radii: Tensor, rng: torch.Generator) -> Tensor:
        """Return `[rows, 1]`: how far each mutant is to lie from its seed."""
        # Beyond this radius every value is clipped anyway, and float32 would overflow.
        radii = radii.clamp(max=1e12)
        if not self._solid:
            return radii
        # A ball's volume grows as its radius to the power of the number of values.
        volumes = torch.rand((len(seeds), 1), generator=rng, device=seeds.device)
        return radii * volumes.pow_(1 / seeds.shape[1])


class Box(fuzzcore.Mutator):
    """Move every value up or down by a radius, at random.

    `verify` stores its counterexamples as findings of this mutator.

    radius: the L-infinity radius of the change. It may reach beyond the campaign's ball.
    """

    unguided = additive = any_task = True

    def __init__(self, setup: fuzzcore.Setup, *, radius: Annotated[float, Field(gt=0)]) -> None:
        self._box = setup.ball.resized("linf", radius)
        self.limits = f"a change within {self._box}"
        self._is_inside_ball = setup.ball.holds_box(radius)

    @property
    def region(self) -> Literal["ball", "transform"]:
        return "ball" if self._is_inside_ball else "transform"

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor:
        seeds = parents.seeds
        lower, upper = self._box.box(seeds)
        rises = torch.rand(seeds.shape, generator=step.rng, device=seeds.device) < 0.5
        return self._box.confine(upper.where(rises, lower), seeds)[0]


class Jitter(fuzzcore.Mutator):
    """Add Gaussian noise to a queue entry. Mutants of mutants make a random walk in the ball.

    sigma: the noise's standard deviation, as a share of each value's range.
    """

    def __init__(
        self, setup: fuzzcore.Setup, *, sigma: Annotated[float, Field(gt=0, le=10)] = 0.1
    ) -> None:
        self._space, self._sigma = setup.space, sigma

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor:
        noise = torch.empty_like(parents.inputs).normal_(0, self._sigma, generator=step.rng)
        return parents.inputs.add_(self._space.unscale(noise))
