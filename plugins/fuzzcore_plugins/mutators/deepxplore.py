"""DeepXplore's gradient ascent on disagreement and coverage, under one of its three constraints."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d

import fuzzcore
from fuzzcore_plugins.mutators.padding import content_masks
from fuzzcore_plugins.mutators.transformations.amounts import Length, to_pixels
from fuzzcore_plugins.mutators.transformations.damage import place_squares, square_masks
from fuzzcore_plugins.mutators.transformations.patterns import per_image

#: The sides of the authors' squares on MNIST, as shares of the image's side.
_DEFAULT_SIDES = {"light": 1 / 28, "occlude": 10 / 28, "blackout": 6 / 28}
#: A row's ascent stops once the models choose different classes, and each model's top score leads
#: its second by at least this much.
_CLEAR_MARGIN = 0.005
_IMAGE_DIMS = (1, 2, 3)


class DeepXplore(fuzzcore.Mutator):
    """Push one model away from the others, and raise an uncovered neuron of each. Needs --against.

    constraint: light adds the same number to all values. occlude changes one square freely.
      blackout darkens small squares.
    steps: the most gradient steps for one mutant. Each step is a query.
    stride: the size of a step, on the 0..1 scale.
    most: the greatest change of brightness, for light.
    side: the squares' side, in pixels or as a share of the image's shorter side. By default it is
      10/28 for occlude, and 6/28 for blackout.
    disagreement, coverage: the weights of the two terms of the objective.
    threshold: the scaled value above which a neuron counts as covered. For the target, a tracker
      that lists uncovered neurons, such as nc, decides instead if the campaign has one.
    """

    from_seeds = True
    region = "transform"
    #: The number of steps taken, and then the change of brightness or the square's left and top.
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
        setup.require_built_in_task()
        setup.require_images()
        setup.require_against()
        setup.require_gradients()
        for model in setup.against:
            model.require_gradients()
        #: For each model, the target first, `[neurons]` bool: the neurons covered in any ascent.
        self._covered = [
            torch.zeros(sum(layer.neurons for layer in layers), device=setup.device).bool()
            for layers in (setup.layers, *(model.layers for model in setup.against))
        ]
        self._setup, self._constraint, self.queries = setup, constraint, steps
        self._disagreement, self._coverage, self._threshold = disagreement, coverage, threshold
        self._side = to_pixels(side or _DEFAULT_SIDES[constraint], min(setup.shape[1:]), least=1)
        # On a grid, both the limit and the step are whole numbers of levels.
        levels = setup.space.levels
        self._most = int(most * levels + 1e-6) / levels if levels else most
        self._stride = max(1, round(stride * levels)) / levels if levels else stride
        self.limits = {
            "light": f"brightness within {most:g}",
            "occlude": f"any change within a square of {self._side} px",
            "blackout": f"up to {steps} squares of {self._side} px darkened by {self._stride:.3g}",
        }[constraint]

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        seeds, space = parents.seeds, self._setup.space
        outputs, weights, neurons = self._draw_objectives(parents, step.rng)
        uniform = torch.rand((len(seeds), 2), generator=step.rng, device=seeds.device)
        corners = place_squares(seeds.new_full((len(seeds),), self._side), seeds.shape[1:], uniform)
        changes, steps_taken = torch.zeros_like(seeds), seeds.new_zeros(len(seeds))
        rows = torch.arange(len(seeds), device=seeds.device)  # The rows that have not stopped.
        for _ in range(self.queries):
            before = changes[rows]
            images = space.snap(space.hold(seeds[rows] + before, seeds[rows]))
            objective = partial(self._objective, outputs[rows], weights[rows], neurons[rows])
            answers, gradients = step.joint_gradient(images, objective, ("values", "scaled_values"))
            if space.is_padded:
                gradients = gradients * content_masks(space, seeds[rows])
            for covered, answer in zip(self._covered, answers, strict=True):
                covered |= (answer.readings["scaled_values"] > self._threshold).any(0)
            if self._constraint == "light":
                after = self._light_step(before, gradients, images)
            elif self._constraint == "occlude":
                after = self._occlude_step(before, gradients, seeds[rows], corners[rows])
            else:
                after = self._blackout_step(before, gradients, images, step.rng)
            goes_on = ~self._disagree(answers) & (after != before).flatten(1).any(1)
            rows = rows[goes_on]
            if not len(rows):
                break
            changes[rows] = after[goes_on]
            steps_taken[rows] += 1
        notes = torch.cat([steps_taken[:, None], corners], 1)
        if self._constraint == "light":
            notes[:, 1] = changes[:, 0, 0, 0]
        return fuzzcore.Mutants(seeds + changes, notes=notes)

    def _draw_objectives(
        self, parents: fuzzcore.Parents, rng: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Choose what each row's ascent maximises.

        Returns:
            `[rows]`: the output to move, which for a classifier is the seed's class.
            `[rows, models]`: each model's weight on that output. One model has the opposite sign.
            `[rows, models]`: the neuron to raise in each model.
        """

        def draw(end: int) -> Tensor:
            return torch.randint(end, (len(parents),), generator=rng, device=rng.device)

        is_pushed_away = torch.nn.functional.one_hot(draw(len(self._covered)), len(self._covered))
        weights = 1 - is_pushed_away * (1.0 + self._disagreement)
        uncovered = [~covered for covered in self._covered]
        if (from_tracker := self._setup.uncovered()) is not None:
            uncovered[0] = from_tracker
        # If all of a model's neurons are covered, any of them may be drawn.
        candidates = (each if each.any() else ~each for each in uncovered)
        neurons = [
            torch.multinomial(c.float(), len(parents), True, generator=rng) for c in candidates
        ]
        if self._setup.task == "classification":
            return parents.labels, weights, torch.stack(neurons, 1)
        signs = 2 * draw(2)[:, None] - 1
        return draw(self._setup.outputs), weights * signs, torch.stack(neurons, 1)

    def _objective(
        self,
        outputs: Tensor,
        weights: Tensor,
        neurons: Tensor,
        answers: Sequence[fuzzcore.Answer],
        rows: slice,
    ) -> Tensor:
        """Return DeepXplore's joint objective for `rows`, given each model's answer for them."""
        logits = torch.cat([answer.logits.gather(1, outputs[rows, None]) for answer in answers], 1)
        values = [
            answer.readings["values"].gather(1, neurons[rows, model, None])
            for model, answer in enumerate(answers)
        ]
        return (weights[rows] * logits + self._coverage * torch.cat(values, 1)).sum(1)

    def _disagree(self, answers: Sequence[fuzzcore.Answer]) -> Tensor:
        """Return `[rows]` bool: where classifiers clearly disagree. In regression, no row does."""
        scores = torch.stack([answer.scores for answer in answers], 1)
        if self._setup.task == "regression":  # Only the oracle knows how far apart is far enough.
            return torch.zeros_like(scores[:, 0, 0], dtype=torch.bool)
        top, classes = scores.topk(2, dim=2)
        is_clear = (top[:, :, 0] - top[:, :, 1] >= _CLEAR_MARGIN).all(1)
        return is_clear & (classes[:, :, 0] != classes[:, :1, 0]).any(1)

    def _light_step(self, changes: Tensor, gradients: Tensor, images: Tensor) -> Tensor:
        """Return the changes, one stride brighter or darker: whichever the gradient favours."""
        brighter = (gradients * (images < 1)).sum(_IMAGE_DIMS, keepdim=True)
        darker = -(gradients * (images > 0)).sum(_IMAGE_DIMS, keepdim=True)
        signs = (brighter - darker).sign_()
        # A row that would turn back has passed the maximum. It stays where it is, and so stops.
        moves = (self._stride * signs).where(signs * changes >= 0, 0)
        return (changes + moves).clamp_(-self._most, self._most)

    def _occlude_step(
        self, changes: Tensor, gradients: Tensor, seeds: Tensor, corners: Tensor
    ) -> Tensor:
        """Return the changes after a step along the normalised gradient, in each row's square."""
        sizes = gradients.square().mean(_IMAGE_DIMS, keepdim=True).sqrt().clamp(min=1e-30)
        moves = self._stride * gradients / sizes * self._square_masks(corners)
        return (changes + moves).clamp_(-seeds, 1 - seeds)

    def _blackout_step(
        self, changes: Tensor, gradients: Tensor, images: Tensor, rng: torch.Generator
    ) -> Tensor:
        """Return the changes, with one more random square of each image darkened by one stride.

        The square must have a negative mean gradient, and steeper squares are likelier. An image
        without such a square stays as it is.
        """
        gradients = (gradients * (images > 0)).sum(1, keepdim=True)
        gains = avg_pool2d(avg_pool2d(-gradients, (self._side, 1), 1), (1, self._side), 1).relu_()
        uniform = torch.rand(gains.shape, generator=rng, device=rng.device)
        best, positions = (gains * uniform).flatten(1).max(1)
        corners = torch.stack([positions % gains.shape[3], positions // gains.shape[3]], 1)
        return changes - self._stride * (self._square_masks(corners) & per_image(best > 0))

    def _square_masks(self, corners: Tensor) -> Tensor:
        sides = corners.new_full((len(corners),), self._side)
        return square_masks(sides, corners, self._setup.shape)

    def describe(self, notes: Sequence[float]) -> str:
        if self._constraint == "occlude":
            return f"repaint {self._side} px at x={notes[1]:g} y={notes[2]:g}"
        if self._constraint == "blackout":
            return f"darken squares of {self._side} px in {notes[0]:g} steps"
        if levels := self._setup.space.levels:
            return f"brightness {round(notes[1] * levels):+}/{levels}"
        return f"brightness {notes[1]:+g}"

    def state_dict(self) -> dict[str, Any]:
        return {"covered": torch.cat(self._covered)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._covered = list(state["covered"].split([len(part) for part in self._covered]))
