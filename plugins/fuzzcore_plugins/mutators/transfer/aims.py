"""What each mutant is to achieve, and the loss that says so."""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

import fuzzcore

Aim = Annotated[int, Field(ge=0)] | Literal["own", "least", "random"] | None
#: From logits, and the parent of each of their rows, to the sum that is to rise.
Loss = Callable[[Tensor, Tensor], Tensor]

#: Beyond this spread of logits, the gradient of a float32 cross-entropy would round to zero.
_WIDEST_LEAD = 60.0


def check_aim(setup: fuzzcore.Setup, aim: Aim) -> None:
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


def classes_for(
    setup: fuzzcore.Setup, aim: Aim, parents: fuzzcore.Parents, step: fuzzcore.Step
) -> Tensor:
    """`[rows]`: the class to reach or, without an aim, the one to leave."""
    labels = parents.labels
    if aim == "own" and setup.seeds.targets is not None:
        return setup.seeds.targets[parents.seed_ids]
    if aim == "least":
        with torch.no_grad():
            models = step.surrogates or [step.model]
            return torch.stack([model(parents.seeds) for model in models]).mean(0).argmin(1)
    if aim == "random":
        shifts = torch.randint(
            1, setup.classes, labels.shape, generator=step.rng, device=setup.device
        )
        return (labels + shifts) % setup.classes
    return torch.full_like(labels, aim) if isinstance(aim, int) else labels


def class_loss(classes: Tensor, towards: bool, temperature: float) -> Loss:
    def loss(logits: Tensor, parents: Tensor) -> Tensor:
        top = logits.detach().topk(2, dim=1).values
        softening = ((top[:, :1] - top[:, 1:]) / _WIDEST_LEAD).clamp_(min=temperature)
        total = cross_entropy(logits / softening, classes[parents], reduction="sum")
        return -total if towards else total

    return loss


def drift_loss(setup: fuzzcore.Setup, parents: fuzzcore.Parents) -> Loss:
    """In regression, a seed's rounds take turns to drive each output up and down."""
    goals = (parents.seed_ids + parents.rounds) % (2 * setup.outputs)
    outputs, signs = goals[:, None] // 2, 2 * (goals[:, None] % 2) - 1
    return lambda values, rows: (values.gather(1, outputs[rows]) * signs[rows]).sum()
