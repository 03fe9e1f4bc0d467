"""Turning and mirroring a padded image about its own middle, wherever its padding lies."""

from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.inputs.space import Space

#: An axis is mirrored if a matrix multiplies it by less than this.
_MIRRORED = -0.99


class Centring(NamedTuple):
    """Shifts padded images to the middle of the input before a move, and back afterwards.

    fuzzcore does this for a `geometric` transformation. A mutator that calls the `apply` of
    another, as `chain` does, must do it itself.
    """

    #: `[rows, 2]`: the way in x and y from each image's middle to that of the input.
    offsets: Tensor

    @classmethod
    def of(cls, space: Space, seeds: Tensor) -> "Centring":
        """Return the centring of `[rows, channels, height, width]` seeds."""
        content = space.content(seeds)
        return cls((content.new_tensor(space.shape[:0:-1]) - content[:, :2] - content[:, 2:]) / 2)

    def centre(self, images: Tensor) -> Tensor:
        """Return a copy of the images, in which each lies in the middle."""
        return _rolled(images, self.offsets.floor())

    def restore(self, images: Tensor, matrices: Tensor | None) -> Tensor:
        """Return the images in their old places, given the `Mutator.matrices` that moved them."""
        return _rolled(images, self._way_back(matrices))

    def restore_covers(self, covers: Tensor, matrices: Tensor | None) -> Tensor:
        """Return the `Mutator.covers` of centred images as they lie after `restore`."""
        shifts = self._way_back(matrices)[:, None]
        return torch.cat([covers[..., :4] + shifts.repeat(1, 1, 2), covers[..., 4:]], 2)

    def around(self, matrices: Tensor) -> Tensor:
        """Return the `Mutator.matrices` of `centre`, a move by these matrices, and `restore`."""
        steps = _as_steps(matrices).clone()
        shifts = self.offsets.floor().to(steps)[:, None, :, None]
        steps[..., 2:] += steps[..., :2] @ shifts - shifts
        steps[:, -1, :, 2] += self.offsets.floor() + self._way_back(matrices)
        return steps.view(matrices.shape)

    def _way_back(self, matrices: Tensor | None) -> Tensor:
        """An image may lie half a pixel before the middle. Its mirror image then lies behind it."""
        if matrices is None:
            return -self.offsets.floor()
        is_mirrored = _as_steps(matrices).diagonal(0, 2, 3).prod(1) < _MIRRORED
        return -self.offsets.ceil().where(is_mirrored, self.offsets.floor())


def _as_steps(matrices: Tensor) -> Tensor:
    return matrices if matrices.ndim == 4 else matrices[:, None]


def _rolled(images: Tensor, shifts: Tensor) -> Tensor:
    """Shift images by `[rows, 2]` whole pixels. What leaves on one side comes in on the other."""
    if not shifts.any():
        return images.clone()
    pairs = zip(images, shifts.long().tolist(), strict=True)
    return torch.stack([image.roll((x, y), (2, 1)) for image, (x, y) in pairs])
