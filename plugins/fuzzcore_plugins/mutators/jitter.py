"""TensorFuzz's mutation, which is Gaussian noise."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore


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
