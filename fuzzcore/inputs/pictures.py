"""Pictures of a seed, a mutant and their difference, for a web page or a notebook."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

#: Images with no side longer than the first number of pixels are embedded without loss. Others
#: become JPEGs, with no side longer than the second.
EXACT_SIDE, _LONGEST_SIDE = 64, 256
#: The longest side of a large picture, and of a close-up.
_LARGE_SIDE, _CLOSE_UP_SIDE = 640, 256
#: A close-up is this many times as wide as its subject, and spans these shares of the image.
_CLOSE_UP_WIDTH, _LEAST_CLOSE_UP, _MOST_CLOSE_UP = 1.6, 0.1, 0.4


def pictures_of(
    seed: NDArray[Any], mutant: NDArray[Any], is_large: bool = False
) -> tuple[list[str], float]:
    """Draw two `[channels, height, width]` images in 0..1, and their difference.

    Args:
        seed: The first image.
        mutant: The second.
        is_large: Whether the two need enough detail to show small objects.

    Returns:
        Data URLs of the seed, the mutant and the difference, which is mid-grey for no change. And
        how many times the difference is magnified.
    """
    change, magnification = mutant - seed, 1.0
    if change.any():
        # Scaling by a quantile keeps a few large changes from hiding all the small ones.
        magnification = 1 / float(np.quantile(np.abs(change[change != 0]), 0.99))
    # WebP takes longer to write than JPEG, but needs far fewer bytes.
    image_format = "png" if max(seed.shape[1:]) <= EXACT_SIDE else "webp" if is_large else "jpeg"
    side = _LARGE_SIDE if is_large else _LONGEST_SIDE
    urls = [_encoded(image, image_format, side) for image in (seed, mutant)]
    difference = _encoded(0.5 + 0.5 * magnification * change, image_format, _LONGEST_SIDE)
    return [*urls, difference], magnification


def close_up_of(image: NDArray[Any], corners: Sequence[float]) -> str:
    """Return the data URL of a square around x1, y1, x2, y2, or "" if that would enlarge little."""
    x1, y1, x2, y2 = corners
    _, height, width = image.shape
    longest = max(height, width)
    side = round(max(1, _LEAST_CLOSE_UP * longest, _CLOSE_UP_WIDTH * max(x2 - x1, y2 - y1)))
    if side > min(height, width, _MOST_CLOSE_UP * longest):
        return ""
    left = min(max(round((x1 + x2 - side) / 2), 0), width - side)
    top = min(max(round((y1 + y2 - side) / 2), 0), height - side)
    square = image[:, top : top + side, left : left + side]
    return _encoded(square, "png" if side <= EXACT_SIDE else "webp", _CLOSE_UP_SIDE)


def _encoded(values: NDArray[Any], image_format: str, longest_side: int) -> str:
    """Encode `[channels, height, width]` values in 0..1. Channels other than RGB are averaged."""
    pixels = values.transpose(1, 2, 0) if len(values) == 3 else values.mean(0)
    image = Image.fromarray(np.rint(255 * np.nan_to_num(pixels).clip(0, 1)).astype(np.uint8))
    image.thumbnail((longest_side, longest_side))
    return data_url(image, image_format)


def data_url(image: Image.Image, image_format: str) -> str:
    """Encode a picture as "png", "jpeg" or "webp"."""
    file = io.BytesIO()
    image.save(file, image_format, quality=75 if image_format == "webp" else 85)
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"
