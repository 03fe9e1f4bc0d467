"""What a mutator does to labels that have a place in the image, such as moving or hiding them."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.contracts.task import Task
from fuzzcore.inputs.seeds import expand
from fuzzcore.inputs.space import Space
from fuzzcore.target.outputs import Answer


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

    def within(self, content: Tensor, task: Task, is_stepwise: bool) -> "LabelMotion":
        """Return the motion for padded images, whose padding hides whatever moves into it.

        Args:
            content: `[rows, 4]`, from `Space.content`.
            task: The task. If it has no `cover`, the padding is told to it by further moves.
            is_stepwise: Whether the padding was restored after each move, and not only at the end.
        """
        if (matrices := self.matrices) is None:
            return self
        shape, covers, has_cover = task.setup.shape, self.covers, type(task).cover is not Task.cover
        is_move = _moves_anything(matrices)
        is_last = is_move.cumsum(1) == is_move.sum(1, keepdim=True)
        is_cut = is_move & torch.where(is_last, not has_cover, is_stepwise)
        if is_cut.any():
            matrices = _cut(matrices, is_cut, content, shape)
        if has_cover:
            strips = _padding_strips(content, shape)
            covers = strips if covers is None else torch.cat([covers, strips], 1)
        return LabelMotion(matrices, self.displacements, covers)


def _padding_covers(content: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `[rows, 4, 5]`: the strips around each image's `content`, as covers."""
    whole = content.new_tensor([0, 0, shape[2], shape[1], -1], dtype=torch.float32)
    strips = whole.repeat(len(content), 4, 1)
    for side in range(4):  # The left strip ends where the content begins, and so on.
        strips[:, side, (side + 2) % 4] = content[:, side]
    return strips


def references_of(
    task: Task, answer: Answer, labels: Tensor | None, compact: Tensor, space: Space
) -> Tensor:
    """Return the task's `reference` for seeds. What the model sees in padding is no label."""
    references = task.reference(answer, labels)
    if labels is not None or not space.is_padded:
        return references
    content = torch.cat([space.content(expand(seed)) for seed in compact.split(1)])
    return task.cover(references, _padding_covers(content, space.shape))


def moves_labels(task: Task) -> bool:
    """Return whether a task's labels have places in the image, which transformations move."""
    return type(task).move is not Task.move


def loosens_labels(task: Task) -> bool:
    """Return whether a task can allow for a distortion that no matrix describes."""
    return type(task).loosen is not Task.loosen


def _cut(matrices: Tensor, is_cut: Tensor, content: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `[rows, 3 * steps, 2, 3]` moves, in which the steps of `is_cut` lose the padded part.

    A task forgets what leaves the frame. So after such a step, the image is shifted to the frame's
    top left corner, then to its bottom right corner, and then back to its place.
    """
    moves = torch.eye(2, 3).to(matrices).repeat(*is_cut.shape, 3, 1, 1)
    moves[:, :, 0] = matrices
    before, after = content[:, :2], content.new_tensor(shape[:0:-1]) - content[:, 2:]
    shifts = torch.stack([-before, before + after, -after], 1)
    moves[..., 2] += shifts[:, None] * is_cut[..., None, None]
    moves = moves.flatten(1, 2)
    return moves[:, _moves_anything(moves).any(0)]


def _moves_anything(matrices: Tensor) -> Tensor:
    return (matrices != torch.eye(2, 3).to(matrices)).flatten(2).any(2)


def _padding_strips(content: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `[rows, 4, 5]`: the covers on the four sides of each image's content."""
    whole = content.new_tensor([0, 0, shape[2], shape[1], -1], dtype=torch.float32)
    strips = whole.repeat(len(content), 4, 1)
    for side in range(4):  # The left strip ends where the content begins, and so on.
        strips[:, side, (side + 2) % 4] = content[:, side]
    return strips
