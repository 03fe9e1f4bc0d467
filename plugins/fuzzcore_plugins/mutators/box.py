"""Random corners of an L-infinity ball."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore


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
