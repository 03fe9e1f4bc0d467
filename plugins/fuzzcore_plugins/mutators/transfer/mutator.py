"""The mutator `transfer`. Each published method is a choice of its options."""

from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.padding import content_masks
from fuzzcore_plugins.mutators.targeted import TargetedMutator, TargetOption
from fuzzcore_plugins.mutators.transfer import gradients
from fuzzcore_plugins.mutators.transfer.steps import (
    Direction,
    ManyRadii,
    Move,
    PatchWise,
    VarianceTuned,
    epsilon,
    noise,
)

Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, le=1e6)]
Factor = Annotated[float, Field(gt=0, le=1e6)]

#: The published values for TMI's blur and Patch++'s step are for 299 pixels. On an image with a
#: side shorter than this they make patterns that are too coarse, so smaller values are used.
_LARGE_SIDE = 100
#: A gradient takes about as long as this many forward passes.
_GRADIENT_COST = 2


class Transfer(TargetedMutator):
    """Step along the gradients of --surrogate, from each seed in turn.

    steps: the number of steps. By default it is 10, or 20 with a target.
    momentum: the factor by which earlier gradients decay at each step.
    nesterov: take each gradient at the point to which the momentum leads, as NI-FGSM does.
    around: also use the gradients at random neighbours, as VMI (variance) or RMI (radii) does.
    neighbours, radii: the number of neighbours within each radius, and RMI's number of radii.
    beta, theta, rho: neighbours lie within beta times rho, where rho is the campaign's radius
        (epsilon) or one step (alpha). RMI's radii go up to theta times that distance.
    dmi: the probability that the image is resized at random before its gradient is taken.
    tmi: the width of a Gaussian blur of the gradient.
    smi: the number of copies of the image to take gradients on, each half as bright as the last.
    ct: use dmi=0.7, tmi=7 and smi=5. For images under 100 pixels, tmi is 3.
    npc: keep each value between the least and the greatest of the seed's 3 by 3 pixels around it.
    ensemble: with several surrogates, average either their logits or their normalised gradients.
    target: the class to reach: a number, own for each seed's own target class, least for the
        least likely class, or random.
    patch: step as Patch++ does, without momentum. It is the default for RMI with a target.
    amplification: how many times longer Patch++'s steps are. By default 10, or 3 under 100 pixels.
    projection: the share of a Patch++ step that spreads to the surrounding pixels.
    temperature: the number by which Patch++ divides the logits.
    """

    uses_surrogates = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        steps: Count | None = None,
        momentum: Annotated[float, Field(ge=0, le=2)] = 1.0,
        nesterov: bool = False,
        around: Literal["none", "variance", "radii"] = "none",
        neighbours: Count = 10,
        radii: Count = 6,
        beta: Amount = 1.8,
        theta: Amount = 3.0,
        rho: Literal["epsilon", "alpha"] = "epsilon",
        dmi: Annotated[float, Field(ge=0, le=1)] | None = None,
        tmi: Count | None = None,
        smi: Annotated[Count, Field(le=16)] | None = None,
        ct: bool = False,
        npc: bool = False,
        ensemble: gradients.Ensemble = "logits",
        target: TargetOption = None,
        patch: bool | None = None,
        amplification: Factor | None = None,
        projection: Amount = 0.8,
        temperature: Factor = 1.5,
    ) -> None:
        setup.require_surrogates()
        super().__init__(setup, target)
        is_image = setup.space.kind == "image"
        is_large = is_image and min(setup.shape[1:]) >= _LARGE_SIDE
        amplification = amplification or (10.0 if is_large else 3.0)
        if ct:
            dmi = 0.7 if dmi is None else dmi
            tmi, smi = tmi or (7 if is_large else 3), smi or 5
        dmi, tmi, smi = dmi or 0, tmi or 1, smi or 1
        if patch is None:
            patch = around == "radii" and target is not None and is_image and setup.norm == "linf"
        if dmi or tmi > 1 or npc or patch:
            setup.require_images()
        if patch and setup.norm != "linf":
            raise ValueError("Patch++ is for L-infinity. Pass --norm linf, or set patch=false.")
        if tmi % 2 == 0:
            raise ValueError(f"a blur of width tmi={tmi} has no middle. Give an odd number.")
        self._nesterov, self._blur_width = nesterov, tmi
        self._steps = steps = steps or (10 if target is None else 20)
        self._gradients = gradients.SurrogateGradients(setup, dmi, smi, ensemble)
        self._temperature = temperature if patch else 1.0
        self._make_move = (
            partial(PatchWise, stride=amplification / steps, spill=projection, npc=npc)
            if patch
            else partial(Move, stride=1 / steps, momentum=momentum, npc=npc)
        )

        # For each method: its class, the gradients that a seed needs for one step, and the rows of
        # a surrogate's batch that are set aside for each seed.
        direction, gradients_per_step, rows_per_seed = {
            "none": (Direction, 1, 1),
            "variance": (VarianceTuned, 1 + neighbours, 4),
            "radii": (ManyRadii, radii * neighbours, radii * neighbours),
        }[around]
        distance = beta * epsilon(setup) / (steps if rho == "alpha" else 1)
        factors = torch.linspace(0, theta, radii + 1)[1:] if around == "radii" else torch.ones(1)
        batch_size = min(surrogate.batch_size for surrogate in setup.surrogates)
        self._make_direction = partial(
            direction,
            batch_size=batch_size,
            radii=(distance * factors).to(setup.device),
            neighbours=neighbours,
        )
        self._gradients_per_mutant = steps * gradients_per_step * smi
        self.least_rows = max(1, batch_size // rows_per_seed)

    @property
    def cost(self) -> float:
        row_cost = sum(surrogate.cost for surrogate in self.setup.surrogates)
        return 1 + self._gradients_per_mutant * _GRADIENT_COST * row_cost

    def perturb(
        self, parents: fuzzcore.Parents, rows: Tensor, classes: Tensor, step: fuzzcore.Step
    ) -> Tensor:
        seeds = parents.seeds[rows]
        if self.setup.task == "regression":
            loss = gradients.regression_loss(self.setup.outputs, parents)
        else:
            loss = gradients.class_loss(classes, self.target is not None, self._temperature)
        mutants, has_gradient = self._ascend(seeds, parents.rounds[rows] > 0, loss, step)
        if not has_gradient.all():
            self._gradients.warn_once("zero")
            mutants[~has_gradient] = seeds[~has_gradient]  # The engine drops an unchanged seed.
        return mutants

    def _ascend(
        self, seeds: Tensor, is_repeat: Tensor, loss: gradients.Loss, step: fuzzcore.Step
    ) -> tuple[Tensor, Tensor]:
        """Take all steps. Return the mutants, and `[rows]` bool: whether any step had a gradient.

        `is_repeat` marks the seeds that were attacked in an earlier round. These start from a
        random point near the seed.
        """
        space = self.setup.space
        starts = space.to_unit(seeds)
        # The steps are taken on the 0..1 scale. Inputs that have their own units need an offset on
        # the way back.
        offsets = None if starts is seeds else seeds - space.unscale(starts)

        def gradients_at(points: Tensor, seed_rows: Tensor) -> Tensor:
            inputs = points if offsets is None else offsets[seed_rows] + space.unscale(points)
            slopes = space.unscale(self._gradients.at(inputs, seed_rows, loss, step))
            return slopes * content_masks(space, seeds[seed_rows]) if space.is_padded else slopes

        direction = self._make_direction(gradients_at, rng=step.rng)
        move, changes = self._make_move(self.setup, starts), torch.zeros_like(seeds)
        if is_repeat.any():
            # Start at a random point. From the seed itself, the attack would end as it did before.
            jumps = move.epsilon * noise(int(is_repeat.sum()), space.shape, step.rng)
            changes = move.project(changes.index_put_((is_repeat,), jumps))
        has_gradient = torch.zeros_like(is_repeat)
        for number in range(1, self._steps + 1):
            points = starts + changes + move.lookahead() if self._nesterov else starts + changes
            uphill = direction.at(points, is_last_step=number == self._steps)
            has_gradient |= uphill.flatten(1).abs().amax(1) > 0
            if self._blur_width > 1:
                uphill = gradients.gaussian_blur(uphill, self._blur_width)
            changes = move.step(changes, uphill)
        return seeds + space.unscale(move.for_grid(changes)), has_gradient


def _method(summary: str, **settings: Any) -> partial[Transfer]:
    """Return a factory for `Transfer` with `settings` as defaults. Users are shown `summary`."""
    method = partial(Transfer, **settings)
    method.__doc__ = f"{summary}\n\nIt is `transfer` with other defaults, and has the same options."
    return method


METHODS = {
    "fgsm": _method("FGSM: one step of the whole radius, on a surrogate.", steps=1, momentum=0),
    "bim": _method("BIM: small steps on a surrogate, without momentum.", momentum=0),
    "least-likely": _method(
        "BIM towards the surrogate's least likely class.", steps=10, momentum=0, target="least"
    ),
    "mi": _method("MI-FGSM: steps on a surrogate, with momentum."),
    "ni": _method("NI-FGSM: MI-FGSM with Nesterov's momentum, which looks ahead.", nesterov=True),
    "vmi": _method(
        "VMI-FGSM: MI-FGSM, corrected by the gradients at random neighbours.",
        around="variance",
        neighbours=20,
        beta=1.5,
    ),
    "rmi": _method(
        "TAEFuzz's RMI: MI-FGSM on the normalised gradients of neighbours at many radii.",
        around="radii",
        ensemble="gradients",
    ),
}
