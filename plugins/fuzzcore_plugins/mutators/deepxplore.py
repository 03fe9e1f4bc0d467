"""DeepXplore's gradient ascent on disagreement and coverage, under one of its three constraints."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Length, sizes
from fuzzcore_plugins.mutators.transformations.damage import place_squares, square_masks
from fuzzcore_plugins.mutators.transformations.patterns import per_image

#: The authors' squares on MNIST, as shares of the side.
_SIDES = {"light": 1 / 28, "occlude": 10 / 28, "blackout": 6 / 28}
#: A row stops once every model's class leads by this much, and the classes differ.
_LEAD = 0.005
_IMAGE = (1, 2, 3)


class _Aims(NamedTuple):
    """For each row."""

    #: The seed's class or, in regression, an output.
    columns: Tensor
    #: `[rows, models]`: what each model's score in that column counts for.
    weights: Tensor
    #: `[rows, models]`: the neuron to raise.
    neurons: Tensor

    def take(self, rows: Tensor | slice) -> "_Aims":
        return _Aims(*(column[rows] for column in self))


class DeepXplore(fuzzcore.Mutator):
    """Push one model away from the others, and raise an uncovered neuron of each. Needs --against.

    constraint: light moves all values alike; occlude changes one square at will; blackout darkens
      small squares.
    steps: the most for one mutant. Each is a query.
    stride: a step's size, in 0..1.
    most: how far light may move the values.
    side: of the squares, in pixels or as a share; by default 10/28, and 6/28 for blackout.
    disagreement, coverage: the weights of the two aims.
    threshold: above which a scaled neuron is covered, where no tracker says so.
    """

    from_seeds = True
    region = "transform"
    #: The steps taken, and the light's shift or the square's corner.
    note_size = 3

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        constraint: Literal["light", "occlude", "blackout"] = "light",
        steps: Annotated[int, Field(ge=1)] = 50,
        stride: Annotated[float, Field(gt=0, le=1)] = 10 / 255,
        most: Annotated[float, Field(gt=0, le=1)] = 0.5,
        side: Annotated[Length, Field(gt=0)] | None = None,
        disagreement: Annotated[float, Field(ge=0)] = 1.0,
        coverage: Annotated[float, Field(ge=0)] = 0.1,
        threshold: Annotated[float, Field(ge=0, lt=1)] = 0.2,
    ) -> None:
        setup.require_images()
        setup.require_against()
        setup.require_gradients()
        for model in setup.against:
            model.require_gradients()
        self._covered = [
            torch.zeros(sum(layer.neurons for layer in layers), device=setup.device).bool()
            for layers in (setup.layers, *(model.layers for model in setup.against))
        ]
        self._setup, self._constraint, self.queries = setup, constraint, steps
        self._threshold = threshold
        self._disagreement, self._coverage = disagreement, coverage
        self._side = sizes(None, side or _SIDES[constraint], setup.shape, least=1)[1]
        levels = setup.space.levels
        self._most = int(most * levels + 1e-6) / levels if levels else most
        self._stride = max(1, round(stride * levels)) / levels if levels else stride
        self.limits = {
            "light": f"brightness within {most:g}",
            "occlude": f"any change within a square of {self._side} px",
            "blackout": f"up to {steps} squares of {self._side} px darkened by {self._stride:.3g}",
        }[constraint]

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        seeds, aims = parents.seeds, self._aims(parents, step.rng)
        chances = torch.rand((len(seeds), 2), generator=step.rng, device=seeds.device)
        corners = place_squares(seeds.new_full((len(seeds),), self._side), seeds.shape[1:], chances)
        changes, taken = torch.zeros_like(seeds), seeds.new_zeros(len(seeds))
        rows = torch.arange(len(seeds), device=seeds.device)
        for _ in range(self.queries):
            images = self._setup.space.snap(seeds[rows] + changes[rows])
            objective = partial(self._objective, aims.take(rows))
            answers, slopes = step.joint_gradient(images, objective, ("values", "scaled_values"))
            for covered, answer in zip(self._covered, answers, strict=True):
                covered |= (answer.readings["scaled_values"] > self._threshold).any(0)
            before = changes[rows]
            if self._constraint == "light":
                after = self._lit(before, slopes, images)
            elif self._constraint == "occlude":
                after = self._repainted(before, slopes, seeds[rows], corners[rows])
            else:
                after = self._darkened(before, slopes, images, step.rng)
            goes_on = ~self._disagree(answers) & (after != before).flatten(1).any(1)
            if not len(rows := rows[goes_on]):
                break
            changes[rows] = after[goes_on]
            taken[rows] += 1
        if self._constraint == "light":
            corners[:, 0] = changes[:, 0, 0, 0]
        return fuzzcore.Mutants(seeds + changes, notes=torch.cat([taken[:, None], corners], 1))

    def _aims(self, parents: fuzzcore.Parents, rng: torch.Generator) -> _Aims:
        def draw(end: int) -> Tensor:
            return torch.randint(end, (len(parents),), generator=rng, device=rng.device)

        odd_one = torch.nn.functional.one_hot(draw(len(self._covered)), len(self._covered))
        weights = 1 - odd_one * (1.0 + self._disagreement)
        uncovered = [~covered for covered in self._covered]
        if (named := self._setup.uncovered()) is not None:
            uncovered[0] = named
        # Where all are covered, any neuron will do.
        chances = (neurons.float() + ~neurons.any() for neurons in uncovered)
        neurons = [torch.multinomial(c, len(parents), True, generator=rng) for c in chances]
        if self._setup.task == "classification":
            return _Aims(parents.labels, weights, torch.stack(neurons, 1))
        signs = 2 * draw(2)[:, None] - 1
        return _Aims(draw(self._setup.outputs), weights * signs, torch.stack(neurons, 1))

    def _objective(self, aims: _Aims, answers: Sequence[fuzzcore.Answer], rows: slice) -> Tensor:
        columns, weights, neurons = aims.take(rows)
        scores = torch.cat([answer.logits.gather(1, columns[:, None]) for answer in answers], 1)
        values = [
            answer.readings["values"].gather(1, neuron[:, None])
            for answer, neuron in zip(answers, neurons.unbind(1), strict=True)
        ]
        return (weights * scores + self._coverage * torch.cat(values, 1)).sum(1)

    def _disagree(self, answers: Sequence[fuzzcore.Answer]) -> Tensor:
        scores = torch.stack([answer.scores for answer in answers], 1)
        if self._setup.task == "regression":  # only the oracle knows how far is far enough
            return torch.zeros_like(scores[:, 0, 0], dtype=torch.bool)
        top, classes = scores.topk(2, dim=2)
        is_clear = (top[:, :, 0] - top[:, :, 1] >= _LEAD).all(1)
        return is_clear & (classes[:, :, 0] != classes[:, :1, 0]).any(1)

    def _lit(self, changes: Tensor, slopes: Tensor, images: Tensor) -> Tensor:
        """A full step the way that the mean gradient points. To turn back is to have arrived."""
        up = (slopes * (images < 1)).sum(_IMAGE, keepdim=True)
        down = -(slopes * (images > 0)).sum(_IMAGE, keepdim=True)
        moves = (up - down).sign_()
        moves = self._stride * moves * (moves * changes >= 0)
        return (changes + moves).clamp_(-self._most, self._most)

    def _repainted(self, changes: Tensor, slopes: Tensor, seeds: Tensor, corners: Tensor) -> Tensor:
        sizes = slopes.square().mean(_IMAGE, keepdim=True).sqrt().clamp(min=1e-30)
        moves = self._stride * slopes / sizes * self._squares(corners)
        return (changes + moves).clamp_(-seeds, 1 - seeds)

    def _darkened(
        self, changes: Tensor, slopes: Tensor, images: Tensor, rng: torch.Generator
    ) -> Tensor:
        """One of the squares whose mean gradient is negative, the steeper the likelier."""
        slopes = (slopes * (images > 0)).sum(1, keepdim=True)
        merits = avg_pool2d(avg_pool2d(-slopes, (self._side, 1), 1), (1, self._side), 1).relu_()
        lots = torch.rand(merits.shape, generator=rng, device=rng.device)
        best, places = (merits * lots).flatten(1).max(1)
        corners = torch.stack([places % merits.shape[3], places // merits.shape[3]], 1)
        return changes - self._stride * (self._squares(corners) & per_image(best > 0))

    def _squares(self, corners: Tensor) -> Tensor:
        return square_masks(
            corners.new_full((len(corners),), self._side), corners, self._setup.shape
        )

    def describe(self, notes: Sequence[float]) -> str:
        steps, first, second = notes
        if self._constraint == "occlude":
            return f"repaint {self._side} px at x={first:g} y={second:g}"
        if self._constraint == "blackout":
            return f"darken squares of {self._side} px in {steps:g} steps"
        levels = self._setup.space.levels
        return (
            f"brightness {round(first * levels):+}/{levels}" if levels else f"brightness {first:+g}"
        )

    def state_dict(self) -> dict[str, Any]:
        return {"covered": torch.cat(self._covered)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._covered = list(state["covered"].split([len(part) for part in self._covered]))
