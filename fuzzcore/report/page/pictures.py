"""Inputs as pictures inside the page."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

#: Larger inputs are compressed, and scaled down to the second.
_EXACT_SIDE, _LONGEST_SIDE = 64, 256


def is_exact(shape: tuple[int, ...]) -> bool:
    return max(shape[-2:]) <= _EXACT_SIDE


def picture(values: NDArray[Any]) -> str:
    """A data URL for values in 0..1. Of channels that are no colours, the mean shows."""
    values = values.reshape(-1, *values.shape[-2:])
    values = values.transpose(1, 2, 0) if len(values) == 3 else values.mean(0)
    image = Image.fromarray(np.rint(255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8))
    file, kind = io.BytesIO(), "png" if is_exact(image.size) else "jpeg"
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def difference(mutant: NDArray[Any], seed: NDArray[Any]) -> tuple[str, float]:
    """Around mid-grey, and by how much it is magnified. A few large changes hide no others."""
    change = mutant - seed
    sizes = np.abs(change[change != 0])
    factor = 1 / float(np.quantile(sizes, 0.99)) if len(sizes) else 1.0
    return picture(0.5 + 0.5 * factor * change), factor
