"""Mirroring, the one built-in transformation that may change the right answer."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

import fuzzcore


class Reflect(fuzzcore.Transformation):
    """Mirror the image. That is wrong for text and digits, so no preset does it.

    low, high: 1 mirrors, and 0 does not.
    axis: horizontal swaps left and right; vertical, top and bottom.
    negate: in regression, whether the outputs change their sign, or a list of those that do.
    swap: for classifiers, pairs of classes that become each other: 3:4, or 3:4:7:8.
    """

    possible = (0, 1)
    geometric = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        low: int = 1,
        high: int = 1,
        axis: Literal["horizontal", "vertical"] = "horizontal",
        negate: Literal["true", "false"] | list[int] | None = None,
        swap: list[int] | None = None,
    ) -> None:
        super().__init__(setup, low, high, grain=1)
        self._dimension = 3 if axis == "horizontal" else 2
        self.limits = "reflect left to right" if axis == "horizontal" else "reflect top to bottom"
        if (swap if setup.task == "regression" else negate) is not None:
            raise ValueError("negate= is for regression, and swap= for classifiers.")
        self._changes = self._signs(negate) if setup.task == "regression" else self._swaps(swap)

    def _signs(self, negate: str | list[int] | None) -> Tensor:
        if negate is None:
            raise ValueError(
                "it cannot know what a mirror does to the answer. Write reflect:negate=true "
                "if the sign changes, as for a steering angle, and else reflect:negate=false."
            )
        every = range(self.setup.outputs)
        negated = negate if isinstance(negate, list) else every if negate == "true" else []
        if not set(negated) <= set(every):
            raise ValueError(f"negate= takes outputs from 0 to {every[-1]}.")
        self.limits += ", which negates the answer" if negated else ""
        return torch.tensor(
            [-1.0 if n in negated else 1.0 for n in every], device=self.setup.device
        )

    def _swaps(self, swap: list[int] | None) -> Tensor:
        classes, swap = list(range(self.setup.classes)), swap or []
        if len(swap) % 2 or len(set(swap) & set(classes)) < len(swap):
            raise ValueError(f"swap= takes pairs of distinct classes from 0 to {classes[-1]}.")
        for first, second in zip(swap[::2], swap[1::2], strict=True):
            classes[first], classes[second] = second, first
            self.limits += f", which swaps classes {first} and {second}"
        return torch.tensor(classes, device=self.setup.device)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images.flip(self._dimension).where(parameters[:, 0, None, None, None] > 0, images)

    def critical(self, image: Tensor) -> Tensor:
        return self.every_amount()

    def expect(self, answers: Tensor, notes: Tensor) -> Tensor:
        if answers.is_floating_point():
            return (answers * self._changes).where(notes[:, :1] > 0, answers)
        return self._changes[answers].where(notes[:, 0] > 0, answers)

    def describe(self, notes: Sequence[float]) -> str:
        return self.limits.partition(",")[0] if notes[0] else "no reflection"
