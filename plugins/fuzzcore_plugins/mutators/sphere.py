"""MuL_2's sampler."""

from typing import Literal

import torch
from torch import Tensor

import fuzzcore

_ORDERS = {"l2": 2.0, "l1": 1.0, "linf": torch.inf}
_QUANTILES = 2**16
_JUST_OVER_HALF = 0.5 + 2**-24


def _quantiles(norm: str, device: torch.device) -> Tensor:
    """Of noise whose density depends only on its norm, and so is uniform on that norm's sphere."""
    even = (2 * torch.arange(_QUANTILES, device=device) + 1) / _QUANTILES - 1
    if norm == "l2":
        return even.erfinv()  # Gaussian
    if norm == "l1":
        return torch.log1p(-even.abs()).copysign(even)  # Laplace
    return even


class Sphere(fuzzcore.Mutator):
    """Random points at the full radius from the seed.

    solid: draw from the whole ball, not only from its surface.
    bounds: clip a sample that leaves the bounds (MuL_2's CA), or reject it (its C).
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
        self._quantiles = _quantiles(setup.norm, setup.device)

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor | fuzzcore.Mutants:
        space, seeds = self._setup.space, parents.seeds
        draw = self._new_values if self._setup.norm == "l0" else self._direction
        change = draw(space.to_unit(seeds).flatten(1), parents.radii[:, None], step.rng)
        mutants = seeds.add_(space.unscale(change.view(seeds.shape)))
        if not self._reject:
            return mutants
        unit = space.to_unit(mutants).flatten(1)
        rows = ((unit.amin(1) >= 0) & (unit.amax(1) <= 1)).nonzero().squeeze(1)
        return fuzzcore.Mutants(mutants[rows], rows)

    def _direction(self, seeds: Tensor, radii: Tensor, rng: torch.Generator) -> Tensor:
        noise = self._noise(len(seeds), seeds.shape[1], rng)
        # Turn inwards where the seed lies on a bound. This is `where` in a fifth of the time:
        # the rounding gives +1 on the lower bound, -1 on the upper, and 0 between them.
        inwards = torch.rsub(seeds, _JUST_OVER_HALF, alpha=2 * _JUST_OVER_HALF).round_()
        noise.copysign_(torch.add(noise, inwards, alpha=1e6, out=inwards))
        length = torch.linalg.vector_norm(noise, _ORDERS[self._setup.norm], dim=1, keepdim=True)
        return noise.mul_(self._radii(seeds, radii, rng) / length)

    def _noise(self, rows: int, size: int, rng: torch.Generator) -> Tensor:
        """Four values from each 64-bit draw: `randn` takes a quarter of a small network's time."""
        bits = torch.empty((rows, -(size // -4)), dtype=torch.int64, device=rng.device)
        places = bits.random_(-(2**63), None, generator=rng).view(torch.uint16)[:, :size]
        return self._quantiles.expand(rows, -1).gather(1, places.long())

    def _new_values(self, seeds: Tensor, radii: Tensor, rng: torch.Generator) -> Tensor:
        """For L0: a random choice of values, each drawn anew between its bounds."""
        order, values = (torch.empty_like(seeds).uniform_(generator=rng) for _ in range(2))
        most = min(int(self._setup.radius), seeds.shape[1])
        places = order.topk(most, dim=1).indices
        chosen = torch.arange(most, device=seeds.device) < self._radii(seeds, radii.ceil(), rng)
        mask = torch.zeros_like(seeds).scatter_(1, places, chosen.float().expand(places.shape))
        return values.sub_(seeds).mul_(mask)

    def _radii(self, seeds: Tensor, radii: Tensor, rng: torch.Generator) -> Tensor:
        # Beyond this every value is clipped anyway, and float32 would overflow.
        radii = radii.clamp(max=1e12)
        if not self._solid:
            return radii
        share = torch.rand((len(seeds), 1), generator=rng, device=seeds.device)
        return radii * share.pow_(1 / seeds.shape[1])
