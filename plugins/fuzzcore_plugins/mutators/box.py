"""The corners of an L-infinity ball."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore


class Box(fuzzcore.Mutator):
    """Move every value up or down by the radius, at random. Findings of `verify` bear its limits.

    radius: its own, which may reach beyond the campaign's ball.
    """

    unguided = additive = True

    def __init__(self, setup: fuzzcore.Setup, *, radius: Annotated[float, Field(gt=0)]) -> None:
        self._own = setup.ball.resized("linf", radius)
        self.limits = f"a change within {self._own}"
        self._fits = setup.ball.holds_box(radius)

    @property
    def region(self) -> Literal["ball", "transform"]:
        return "ball" if self._fits else "transform"

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor:
        lower, upper = self._own.box(seeds := parents.seeds)
        rises = torch.rand(seeds.shape, generator=step.rng, device=seeds.device) < 0.5
        return self._own.confine(upper.where(rises, lower), seeds)[0]
