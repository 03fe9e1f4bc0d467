"""Where an image lies in the model's input, so that its labels can follow it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Placement(NamedTuple):
    """How one image was resized, and then cropped or padded. Each size is a height and a width."""

    #: The size of the image as it was saved, after any rotation by its EXIF data.
    source: tuple[int, int]
    #: The size to which it was resized.
    resized: tuple[int, int]
    #: The size of the model's input.
    shape: tuple[int, int]
    #: The row of the input at which the resized image begins. It is negative after a crop.
    top: int = 0
    #: The same for its first column.
    left: int = 0
    #: What messages call the image.
    name: str = ""

    @property
    def visible(self) -> tuple[int, int, int, int]:
        """The part of the input that shows the image, as x1, y1, x2, y2. The rest is padding."""
        right, bottom = self.left + self.resized[1], self.top + self.resized[0]
        return (
            max(0, self.left),
            max(0, self.top),
            min(self.shape[1], right),
            min(self.shape[0], bottom),
        )

    def boxes(self, corners: NDArray[Any]) -> NDArray[np.float64]:
        """Bring boxes from the saved image into the input. They are not clipped.

        Args:
            corners: `[boxes, 4]`: x1, y1, x2, y2 in the saved image's pixels.
        """
        scales = np.divide(self.resized, self.source)[::-1]
        return np.asarray(corners * np.tile(scales, 2) + 2 * (self.left, self.top), np.float64)

    def mask(self, mask: NDArray[Any], fill: int) -> NDArray[Any]:
        """Bring a mask from the saved image into the input. Each pixel takes the nearest value.

        Args:
            mask: `[height, width]`, of the size `source`.
            fill: The value for the padding. The mask's type must hold it.
        """
        x1, y1, x2, y2 = self.visible
        rows = (np.arange(y1, y2) - self.top + 0.5) * self.source[0] / self.resized[0]
        columns = (np.arange(x1, x2) - self.left + 0.5) * self.source[1] / self.resized[1]
        placed = np.full(self.shape, fill, mask.dtype)
        placed[y1:y2, x1:x2] = mask[np.ix_(rows.astype(int), columns.astype(int))]
        return placed
