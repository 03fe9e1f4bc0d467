"""Where a model's input lies in the image file that its preprocessing takes it from."""

from typing import NamedTuple, Self

#: The grey with which images are padded, as in the YOLO families.
PADDING_LEVEL = 114


class Frame(NamedTuple):
    """An image that preprocessing does not resize, and the corner at which the crop begins.

    An image of this size, with an input at that corner, reaches the model as exactly that input.
    `export` writes findings in this way.
    """

    #: The height of the whole image, in pixels.
    height: int
    #: Its width.
    width: int
    #: The number of rows above the input.
    top: int = 0
    #: The number of columns to the left of the input.
    left: int = 0

    @classmethod
    def around(cls, crop: tuple[int, int], height: int, width: int) -> Self:
        """Return the frame of this size whose middle is cropped. Halves round as in torchvision.

        Args:
            crop: The height and width of the part that is kept.
            height: The height of the whole image.
            width: Its width.
        """
        return cls(height, width, round((height - crop[0]) / 2), round((width - crop[1]) / 2))

    @classmethod
    def of(cls, shape: tuple[int, int], size: tuple[int, int] | None, resize: int | None) -> Self:
        """Return the frame for inputs that were stretched or resized, and then cropped.

        Args:
            shape: The height and width of an input.
            size: The height and width to which images are stretched, if they are.
            resize: The length to which their shorter side is scaled, if it is.
        """
        return cls.around(shape, *(size or (max(side, resize or 0) for side in shape)))

    def holds(self, shape: tuple[int, int]) -> bool:
        """Return whether an input of this height and width lies within the frame.

        It does not if preprocessing pads every image, so that no file can set the whole input.
        """
        return 0 <= self.top <= self.height - shape[0] and 0 <= self.left <= self.width - shape[1]
