"""Aiming mutants at a class."""

from abc import ABC
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore

Aim = Annotated[int, Field(ge=0)] | Literal["own", "least", "random"] | None


def _check(setup: fuzzcore.Setup, aim: Aim) -> None:
    if aim is None:
        return
    classes, seeds = setup.classes, setup.seeds
    if aim == "own":
        if seeds.targets is None:
            raise ValueError(
                "target=own needs a class for each seed, and the seeds name none. "
                "Add a column 'target' to the labels file, or an array 'target' to the .npz."
            )
        targets = seeds.targets
    elif isinstance(aim, int):
        targets = torch.full_like(seeds.labels, min(aim, 2**62))
    else:
        return
    if targets.max() >= classes:
        raise ValueError(f"it aims at class {targets.max()}, and the last is {classes - 1}.")
    if (targets == seeds.labels).all():
        raise ValueError("every seed already has the class that it is aimed at. Aim at another.")


class Aimed(fuzzcore.Mutator, ABC):
    """A mutator with the option `target`. It notes the class that each mutant is to reach."""

    def __init__(self, setup: fuzzcore.Setup, aim: Aim) -> None:
        _check(setup, aim)
        self._setup, self.aim, self.note_size = setup, aim, int(aim is not None)

    def choose(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> tuple[Tensor, Tensor]:
        """The rows to work on, and for each the class to reach or, without an aim, to leave."""
        setup, labels = self._setup, parents.labels
        if self.aim is None:
            return torch.arange(len(parents), device=setup.device), labels
        if isinstance(self.aim, int):
            classes = torch.full_like(labels, self.aim)
        elif self.aim == "own" and setup.seeds.targets is not None:
            classes = setup.seeds.targets[parents.seed_ids]
        elif self.aim == "least":
            models = step.surrogates if self.uses_surrogates else [step.model]
            with torch.no_grad():
                classes = torch.stack([model(parents.seeds) for model in models]).mean(0).argmin(1)
        else:
            shifts = torch.randint(
                1, setup.classes, labels.shape, generator=step.rng, device=setup.device
            )
            classes = (labels + shifts) % setup.classes
        (rows,) = (classes != labels).nonzero(as_tuple=True)
        return rows, classes[rows]

    def mutants(self, inputs: Tensor, rows: Tensor, classes: Tensor) -> fuzzcore.Mutants:
        return fuzzcore.Mutants(
            inputs, rows, None if self.aim is None else classes[:, None].float()
        )

    def aims(self, notes: Tensor) -> Tensor | None:
        return None if self.aim is None else notes[:, 0].long()

    def describe(self, notes: Sequence[float]) -> str:
        return f"aimed at class {notes[0]:.0f}" if notes else ""
