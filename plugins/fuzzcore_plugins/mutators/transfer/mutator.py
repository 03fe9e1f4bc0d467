"""The one iterative-gradient mutator. Each published method is a choice of its options."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.aims import Aim, Aimed
from fuzzcore_plugins.mutators.transfer import directions, moves
from fuzzcore_plugins.mutators.transfer.losses import Loss, class_loss, drift_loss
from fuzzcore_plugins.mutators.transfer.slopes import Ensemble, Slopes
from fuzzcore_plugins.mutators.transfer.views import smoothed

Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, le=1e6)]
Factor = Annotated[float, Field(gt=0, le=1e6)]

#: DMI's chance and SMI's copies in CT.
_CT_CHANCE, _CT_COPIES = 0.7, 5
#: TMI's width in CT, and Patch++'s amplification. The published ones are for 299 pixels, and make
#: patches too coarse for a small image.
_IF_LARGE, _IF_SMALL, _LEAST_LARGE_SIDE = (7, 10.0), (3, 3.0), 100
#: A gradient takes about as long as this many forward passes.
_PASS_COST = 2


class Transfer(Aimed):
    """Steps along the gradients of --surrogate, from each seed in turn.

    steps: by default 10, or 20 with a target.
    momentum, nesterov: the decay of earlier gradients, and whether to look ahead by them.
    around: take neighbours' gradients too, as in VMI (variance) or RMI (radii).
    neighbours, radii: how many on each radius, and RMI's number of radii.
    beta, theta, rho: neighbours lie within beta times rho, which is the radius (epsilon) or one
        step (alpha). RMI's radii go up to theta times that.
    dmi, tmi, smi: the chance of a random resize, the width of a blur of the gradient, and the
        number of ever darker copies.
    ct: all three, at 0.7, 7 and 5. Under 100 pixels, the blur is 3.
    npc: hold each value between the least and greatest of the seed's 3 by 3 around it.
    ensemble: with several surrogates, average their logits or their normalised gradients.
    target: a class to reach; each seed's own, from SEEDS; its least likely; or a random one.
    patch: step as Patch++ does, in place of momentum. By default, where RMI has a target.
    amplification, projection, temperature: Patch++'s step (10, or 3 under 100 pixels), its share
        that spills, and the divisor of the logits.
    """

    in_rounds = uses_surrogates = True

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
        ensemble: Ensemble = "logits",
        target: Aim = None,
        patch: bool | None = None,
        amplification: Factor | None = None,
        projection: Amount = 0.8,
        temperature: Factor = 1.5,
    ) -> None:
        setup.require_surrogates()
        super().__init__(setup, target)
        width, usual_gain = _IF_LARGE if min(setup.shape[-2:]) >= _LEAST_LARGE_SIDE else _IF_SMALL
        usual = (_CT_CHANCE, width, _CT_COPIES) if ct else (0, 1, 1)
        amplification = amplification or usual_gain
        dmi, tmi, smi = usual[0] if dmi is None else dmi, tmi or usual[1], smi or usual[2]
        if patch is None:
            patch = around == "radii" and target is not None and _suits_patches(setup)
        if dmi or tmi > 1 or npc or patch:
            setup.require_images()
        if patch and setup.norm != "linf":
            raise ValueError("Patch++ is for L-infinity. Pass --norm linf, or set patch=false.")
        if tmi % 2 == 0:
            raise ValueError(f"a blur of width tmi={tmi} has no middle. Give an odd number.")
        self._nesterov, self._blur, self._npc = nesterov, tmi, npc
        self._steps = steps or (10 if target is None else 20)
        self._slopes = Slopes(setup, dmi, smi, ensemble)
        self._temperature = temperature if patch else 1.0
        self._move = (
            partial(moves.PatchWise, setup, stride=amplification / self._steps, spill=projection)
            if patch
            else partial(moves.Move, setup, stride=1 / self._steps, momentum=momentum)
        )

        reach = beta * moves.epsilon(setup) / (self._steps if rho == "alpha" else 1)
        self._direction: Callable[[directions.Probe], directions.Direction] = directions.Direction
        at_once = per_step = 1
        if around != "none":
            is_rmi = around == "radii"
            shares = torch.linspace(0, theta, radii + 1)[1:] if is_rmi else torch.ones(1)
            kind = directions.ManyRadii if is_rmi else directions.VarianceTuned
            reaches = (reach * shares).to(setup.device)
            self._direction = partial(kind, reaches=reaches, neighbours=neighbours)
            at_once, per_step = (radii * neighbours,) * 2 if is_rmi else (4, 1 + neighbours)
        self._passes = self._steps * per_step * smi
        self.least_rows = max(1, self._slopes.batch_size // at_once)

    @property
    def cost(self) -> float:
        return 1 + self._passes * _PASS_COST * sum(model.cost for model in self._setup.surrogates)

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        rows, classes = self.choose(parents, step)
        if not len(rows):
            return self.mutants(parents.seeds[rows], rows, classes)
        if self._setup.task == "regression":
            loss = drift_loss(self._setup, parents)
        else:
            loss = class_loss(classes, self.aim is not None, self._temperature)
        mutants, moved = self._climb(parents.seeds[rows], parents.rounds[rows] > 0, loss, step)
        if not moved.all():
            self._slopes.warn("zero")
            mutants[~moved] = parents.seeds[rows[~moved]]
        return self.mutants(mutants, rows, classes)

    def _climb(
        self, seeds: Tensor, is_repeat: Tensor, loss: Loss, step: fuzzcore.Step
    ) -> tuple[Tensor, Tensor]:
        """The last iterates, and whether each ever had a gradient."""
        space = self._setup.space
        starts = space.to_unit(seeds)
        origin = None if starts is seeds else seeds - space.unscale(starts)

        def slopes(points: Tensor, parents: Tensor) -> Tensor:
            inputs = points if origin is None else origin[parents] + space.unscale(points)
            return space.unscale(self._slopes.at(inputs, parents, loss, step))

        direction = self._direction(directions.Probe(slopes, self._slopes.batch_size, step.rng))
        move, changes = self._move(starts, npc=self._npc), torch.zeros_like(seeds)
        if is_repeat.any():  # from the seed itself, it would end where it did before
            scatter = move.epsilon * directions.noise(int(is_repeat.sum()), space.shape, step.rng)
            changes = move.allowed(changes.index_put_((is_repeat,), scatter))
        has_slope = torch.zeros_like(is_repeat)
        for left in reversed(range(self._steps)):
            points = starts + changes + move.lookahead() if self._nesterov else starts + changes
            uphill = direction.at(points, is_last=not left)
            has_slope |= uphill.flatten(1).abs().amax(1) > 0
            changes = move.next(changes, smoothed(uphill, self._blur) if self._blur > 1 else uphill)
        return seeds + space.unscale(move.for_grid(changes)), has_slope


def _suits_patches(setup: fuzzcore.Setup) -> bool:
    return setup.norm == "linf" and len(setup.shape) == 3
