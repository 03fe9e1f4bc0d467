"""Pictures of a seed, a mutant and their difference, for a web page or a notebook."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

#: Images with no side longer than the first number of pixels are embedded without loss. Others
#: become JPEGs, with no side longer than the second.
EXACT_SIDE, _LONGEST_SIDE = 64, 256


def pictures_of(seed: NDArray[Any], mutant: NDArray[Any]) -> tuple[list[str], float]:
    """Draw two `[channels, height, width]` images in 0..1, and their difference.

    Returns:
        Data URLs of the seed, the mutant and the difference, which is mid-grey for no change. And
        how many times the difference is magnified.
    """
    change, magnification = mutant - seed, 1.0
    if change.any():
        # Scaling by a quantile keeps a few large changes from hiding all the small ones.
        magnification = 1 / float(np.quantile(np.abs(change[change != 0]), 0.99))
    image_format = "png" if max(seed.shape[1:]) <= EXACT_SIDE else "jpeg"
    images = seed, mutant, 0.5 + 0.5 * magnification * change
    return [_data_url(image, image_format) for image in images], magnification


def _data_url(values: NDArray[Any], image_format: str) -> str:
    """Encode `[channels, height, width]` values in 0..1. Channels other than RGB are averaged."""
    pixels = values.transpose(1, 2, 0) if len(values) == 3 else values.mean(0)
    image = Image.fromarray(np.rint(255 * np.nan_to_num(pixels).clip(0, 1)).astype(np.uint8))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    image.save(file, image_format, quality=85)
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"
