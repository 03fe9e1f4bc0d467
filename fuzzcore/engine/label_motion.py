"""What a mutator does to labels that have a place in the image, such as moving or hiding them."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.contracts.task import Task


class LabelMotion(NamedTuple):
    """The results of a mutator's `matrices`, `displacement` and `covers`. Each may be None."""

    #: `[rows, steps, 2, 3]`.
    matrices: Tensor | None = None
    #: `[rows]`.
    displacements: Tensor | None = None
    #: `[rows, count, 5]`.
    covers: Tensor | None = None

    def __bool__(self) -> bool:
        return any(part is not None for part in self)

    def applied_to(self, labels: Tensor, task: Task) -> Tensor:
        """Return the labels of the mutants, given those of their seeds."""
        if self.matrices is not None:
            labels = reduce(task.move, self.matrices.unbind(1), labels)
        if self.displacements is not None:
            labels = task.loosen(labels, self.displacements)
        return labels if self.covers is None else task.cover(labels, self.covers)

    def within(self, content: Tensor, shape: tuple[int, ...]) -> "LabelMotion":
        """Return the motion for padded images, whose padding covers whatever moves into it.

        `content` is `[rows, 4]`, from `Space.content`.
        """
        if self.matrices is None:
            return self
        whole = content.new_tensor([0, 0, shape[2], shape[1], -1], dtype=torch.float32)
        strips = whole.repeat(len(content), 4, 1)
        for side in range(4):  # The left strip ends where the content begins, and so on.
            strips[:, side, (side + 2) % 4] = content[:, side]
        covers = strips if self.covers is None else torch.cat([self.covers, strips], 1)
        return self._replace(covers=covers)


def moves_labels(task: Task) -> bool:
    """Return whether a task's labels have places in the image, which transformations move."""
    return type(task).move is not Task.move


def centring_shifts(content: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `[rows, 2]`: the shifts in x and y that bring padded images to the middle."""
    return (content.new_tensor([shape[2], shape[1]]) - content[:, :2] - content[:, 2:]) // 2


def rolled(images: Tensor, shifts: Tensor | None) -> Tensor:
    """Return images that are shifted by `[rows, 2]` whole pixels. What leaves comes in opposite."""
    if shifts is None or not shifts.any():
        return images
    pairs = zip(images, shifts.tolist(), strict=True)
    return torch.stack([image.roll((x, y), (2, 1)) for image, (x, y) in pairs])


def around(matrices: Tensor, shifts: Tensor) -> Tensor:
    """Return `[rows, steps, 2, 3]` matrices that shift first, and shift back at the end."""
    linear, offsets = matrices.split([2, 1], 3)
    shift = shifts.to(matrices)[:, None, :, None]
    return torch.cat([linear, offsets + linear @ shift - shift], 3)
