"""Mirroring, which is the only built-in transformation that may change the right answer."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.patterns import per_image
from fuzzcore_plugins.mutators.transformations.warp import affine_matrices


class Reflect(fuzzcore.Transformation):
    """Mirror the image. That changes the meaning of text and digits, so no preset mirrors.

    low, high: 1 mirrors the image, and 0 does not.
    axis: horizontal swaps left and right, and vertical swaps top and bottom.
    negate: in regression, whether the outputs change their sign, or a list of those that do.
    swap: for classifiers, pairs of classes that become each other: 3:4, or 3:4:7:8.
    """

    possible = (0, 1)
    geometric = any_task = True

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
        self._is_horizontal = axis == "horizontal"
        self.limits = "reflect left to right" if self._is_horizontal else "reflect top to bottom"
        if negate is not None or swap is not None:
            setup.require_built_in_task(f"its option {'negate' if swap is None else 'swap'}=")
        other_tasks_option = swap if setup.task == "regression" else negate
        if other_tasks_option is not None:
            raise ValueError("negate= is for regression, and swap= for classifiers.")
        if setup.task == "regression":
            self._signs = self._output_signs(negate)
        elif setup.task == "classification":
            self._new_classes = self._swapped_classes(swap or [])

    def _output_signs(self, negate: str | list[int] | None) -> Tensor:
        """Return the `[outputs]` factors, 1 or -1, by which mirroring multiplies the right answer.

        Also check the option `negate`, and mention any negation in `limits`.
        """
        if negate is None:
            raise ValueError(
                "it cannot know what a mirror does to the answer. Write reflect:negate=true "
                "if the sign changes, as for a steering angle, and else reflect:negate=false."
            )
        outputs = list(range(self.setup.outputs))
        if isinstance(negate, str):
            negate = outputs if negate == "true" else []
        if not set(negate) <= set(outputs):
            raise ValueError(f"negate= takes outputs from 0 to {outputs[-1]}.")
        if negate:
            self.limits += ", which negates the answer"
        return torch.tensor([-1.0 if n in negate else 1.0 for n in outputs]).to(self.setup.device)

    def _swapped_classes(self, swap: list[int]) -> Tensor:
        """Return `[classes]`: the class that each class becomes in the mirror.

        Also check the option `swap`, and mention each pair in `limits`.
        """
        classes = list(range(self.setup.classes))
        if len(swap) % 2 or len(set(swap) & set(classes)) < len(swap):
            raise ValueError(f"swap= takes pairs of distinct classes from 0 to {classes[-1]}.")
        for first, second in zip(swap[::2], swap[1::2], strict=True):
            classes[first], classes[second] = second, first
            self.limits += f", which swaps classes {first} and {second}"
        return torch.tensor(classes, device=self.setup.device)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        mirrored = images.flip(3 if self._is_horizontal else 2)
        return mirrored.where(per_image(parameters[:, 0] > 0), images)

    def matrices(self, notes: Tensor) -> Tensor:
        _, height, width = self.setup.shape
        is_mirrored = notes[:, 0] > 0
        signs = torch.where(is_mirrored, -1, 1)
        if self._is_horizontal:
            return affine_matrices(notes.float(), (signs, 0, is_mirrored * width), (0, 1, 0))
        return affine_matrices(notes.float(), (1, 0, 0), (0, signs, is_mirrored * height))

    def critical(self, image: Tensor) -> Tensor:
        return self.every_amount()

    def expect(self, answers: Tensor, notes: Tensor) -> Tensor:
        if self.setup.task == "regression":
            return (answers * self._signs).where(notes[:, :1] > 0, answers)
        if self.setup.task == "classification":
            return self._new_classes[answers].where(notes[:, 0] > 0, answers)
        return answers  # Any other task moves its own labels, by `matrices`.

    def describe(self, notes: Sequence[float]) -> str:
        return self.limits.partition(",")[0] if notes[0] else "no reflection"
