"""What the black-box steps share: a change within a window, and learning which windows pay."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.ascent import keep_best
from fuzzcore_plugins.mutators.bandit import Bandit
from fuzzcore_plugins.mutators.windows import SIZES, Shape, Windows

#: A step's length, as a share of the radius.
_STRENGTHS = (0.1, 0.2, 0.4, 0.8, 1.6)
#: In L-infinity the best inputs are corners, so nearly all of a window should reach the radius.
_TO_THE_CORNER = 400
#: Early in a search large steps pay, and later small ones. Each stage is a doubling of the effort,
#: and the last is for bringing findings closer.
_STAGES = 10
_ANYWHERE, _ON_EDGES, _ON_CHANGES = _PLACES = range(3)
_CANDIDATES = 8


class Site(NamedTuple):
    """Where a batch of steps is to be made."""

    parents: fuzzcore.Parents
    #: `[rows, channels, height, width]`, in 0..1.
    inputs: Tensor
    seeds: Tensor
    #: `[rows]`: each window's centre, counted along the lines of the image.
    centres: Tensor


class LocalStep(fuzzcore.Mutator):
    shapes: tuple[Shape, ...]

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self.setup = setup
        # A row of features is an image of one line.
        height, width = (1, *setup.shape)[-2:]
        self._grid = (math.prod(setup.shape[:-2]), height, width)
        self._windows = Windows(self.shapes, height, width, setup.device)
        self._strengths = torch.tensor(_STRENGTHS, device=setup.device)
        options = (len(self.shapes) * SIZES, len(_STRENGTHS), len(_PLACES))
        self._bandit = Bandit(_STAGES, options, setup.device)

    @abstractmethod
    def filling(self, site: Site, rng: torch.Generator) -> Tensor:
        """What each window is multiplied by. Only its direction counts."""

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor:
        space, rng = self.setup.space, step.rng
        stages = (1 + parents.efforts / 2).log2_().long().clamp_(max=_STAGES - 2)
        stages.masked_fill_(parents.radii < self.setup.radius, _STAGES - 1)
        windows, strengths, places = self._bandit.draw(stages, rng)
        inputs, seeds = self.as_grid(parents.inputs), self.as_grid(parents.seeds)
        site = Site(parents, inputs, seeds, self._centres(inputs, seeds, places, rng))
        change = (self._windows.at(windows, site.centres, rng) * self.filling(site, rng)).flatten(1)
        change *= self._scales(change, self._strengths[strengths], parents.radii)[:, None]
        mutants = parents.inputs.add_(space.unscale(change.view(parents.inputs.shape)))
        return self._thinned(mutants, parents, change, rng) if self.setup.norm == "l0" else mutants

    def as_grid(self, inputs: Tensor) -> Tensor:
        return self.setup.space.to_unit(inputs).view(-1, *self._grid)

    def _centres(
        self, inputs: Tensor, seeds: Tensor, places: Tensor, rng: torch.Generator
    ) -> Tensor:
        """The best of a few random points, by each row's rule."""
        (_, height, width), values = self._grid, self.setup.space.size
        points = torch.randint(values, (len(inputs), _CANDIDATES), generator=rng, device=rng.device)
        inputs, seeds = inputs.flatten(1), seeds.flatten(1)
        start = seeds.gather(1, points)
        before = seeds.gather(1, (points - (width + 1)).clamp_(min=0))
        after = seeds.gather(1, (points + (width + 1)).clamp_(max=values - 1))
        edges = before.sub_(start).abs_().add_(after.sub_(start).abs_())
        changes = inputs.gather(1, points).sub_(start).abs_()
        merits = edges * (places == _ON_EDGES)[:, None] + changes * (places == _ON_CHANGES)[:, None]
        return points.gather(1, merits.argmax(1, keepdim=True)).squeeze(1) % (height * width)

    def _scales(self, change: Tensor, strengths: Tensor, radii: Tensor) -> Tensor:
        norm = self.setup.norm
        if norm in ("l2", "l1"):
            sizes = change.norm(dim=1) if norm == "l2" else change.abs().sum(1)
            lengths = strengths * radii
        else:
            sizes = change.abs().amax(1)
            lengths = strengths * (2 if norm == "l0" else _TO_THE_CORNER * radii)
        return lengths.clamp_(max=1e6).div_(sizes.clamp_(min=1e-6))

    def _thinned(
        self, mutants: Tensor, parents: fuzzcore.Parents, change: Tensor, rng: torch.Generator
    ) -> Tensor:
        """For L0: new values displace old ones at random. The engine would keep the largest."""
        total = (self.setup.space.snap(mutants) - parents.seeds).flatten(1)
        novelty = change.abs_().div_(change.amax(1, keepdim=True).clamp_(min=1e-6))
        merits = torch.rand(total.shape, generator=rng, device=rng.device).add_(novelty, alpha=2)
        kept = keep_best(total, merits.mul_(total != 0), parents.radii[:, None])
        return parents.seeds + kept.view(mutants.shape)

    def learn(self, gains: Tensor) -> None:
        self._bandit.learn(gains)

    def state_dict(self) -> dict[str, Any]:
        return {"bandit": self._bandit.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bandit.state = state["bandit"]
