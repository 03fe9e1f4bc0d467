"""Bringing images to one size without stretching them: they are scaled, and then padded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fuzzcore.inputs.frame import PADDING_LEVEL, Frame
from fuzzcore.inputs.images import Fit
from fuzzcore.inputs.placement import Placement
from fuzzcore.inputs.space import EIGHT_BIT

#: Where nothing gives a size, larger images are scaled down to this. Detectors seldom take more.
_LONGEST_SIDE = 1333


@dataclass(frozen=True)
class Letterbox(Fit):
    """A `Fit` that scales an image to lie within `size`. fuzzcore pads the rest with grey.

    It resamples with OpenCV's bilinear method, as the YOLO families do. Without a `size`, images
    keep their own scale, and are padded to the height and width of the largest.

    Attributes:
        is_centred: Whether the image lies in the middle, and not at the top left.
        enlarges: Whether an image that is smaller than `size` is scaled up.
    """

    is_centred: bool = True
    enlarges: bool = True
    pads = True

    def __bool__(self) -> bool:
        return True

    def __call__(self, image: Tensor, name: object) -> Tensor:
        height, width = self._resized(*image.shape[1:])
        if (height, width) == image.shape[1:]:
            return image
        import cv2  # It is slow to import.

        planes = [cv2.resize(plane, (width, height)) for plane in image.contiguous().numpy()]
        return torch.from_numpy(np.stack(planes))

    def place(self, source: tuple[int, int]) -> Placement:
        resized = self._resized(*source)
        return Placement(source, resized, resized)

    def frame(self, shape: tuple[int, int]) -> Frame:
        return Frame(*shape)

    def corner(self, image: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
        if not self.is_centred:
            return 0, 0
        return (shape[0] - image[0]) // 2, (shape[1] - image[1]) // 2

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        most = self.size or (_LONGEST_SIDE, _LONGEST_SIDE)
        scale = min(most[0] / height, most[1] / width)
        if scale > 1 and not (self.size and self.enlarges):
            return height, width
        # YOLOX, which pads at the bottom and the right, rounds down. The others round to nearest.
        whole = round if self.is_centred else int
        return max(1, whole(height * scale)), max(1, whole(width * scale))


def padded(image: Tensor, shape: Sequence[int], top: int, left: int) -> Tensor:
    """Return a `[channels, height, width]` image on a grey ground of this height and width."""
    level = PADDING_LEVEL / EIGHT_BIT if image.is_floating_point() else PADDING_LEVEL
    ground = image.new_full((len(image), *shape), level)
    ground[:, top : top + image.shape[1], left : left + image.shape[2]] = image
    return ground


def mark_edges(image: Tensor, visible: Sequence[int]) -> None:
    """Make sure that padding can be told from an image whose own edge has the same grey.

    A seed's padding is known by the level of its first channel. So if one of the image's edges has
    just that level, the first and the last value of the image are raised by one level, in place.
    """
    x1, y1, x2, y2 = visible
    level = 1 / EIGHT_BIT if image.is_floating_point() else 1
    own = image[0, y1:y2, x1:x2]
    edges = own[0], own[-1], own[:, 0], own[:, -1]
    if any((edge == PADDING_LEVEL * level).all() for edge in edges):
        for corner in (own[0, 0], own[-1, -1]):
            corner += level * (corner == PADDING_LEVEL * level)
