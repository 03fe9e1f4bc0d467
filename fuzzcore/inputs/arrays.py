"""From arrays as users save them to seeds in fuzzcore's units. What is unclear is refused."""

import math
from typing import Any

import numpy as np
import torch

from fuzzcore.errors import InputError, log
from fuzzcore.inputs.reading import Array
from fuzzcore.inputs.space import EIGHT_BIT
from fuzzcore.units import shape_text

_BLOCK_VALUES = 2**22


def from_python(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        is_coarse = values.is_floating_point() and values.dtype != torch.float64
        return np.asarray((values.float() if is_coarse else values).numpy())
    return np.asarray(values)


def checked(x: Array, first_row: int = 0) -> Array:
    """Whole numbers, or finite floats. Those are float32, except in rows of values."""
    if x.dtype.kind not in "buif":
        raise InputError(
            f"the seeds hold {x.dtype} values.", "Save x as uint8 pixels or as floating point."
        )
    if not 2 <= x.ndim <= 4 or x.size == 0:
        raise InputError(
            f"the seeds have the shape {shape_text(x.shape)}.",
            "Save x with one seed per row: NxHxW or NxHxWxC or NxCxHxW images, or NxF features.",
        )
    if x.dtype.kind in "bf":
        with np.errstate(over="ignore"):
            is_wide = x.ndim == 2 and x.dtype.itemsize > 4
            x = x.astype(np.float64 if is_wide else np.float32, copy=False)
        if not (np.isfinite(x.min()) and np.isfinite(x.max())):
            row = next(row for row, values in enumerate(x) if not np.isfinite(values).all())
            raise InputError(
                f"row {first_row + row} of the seeds holds NaN or infinity.",
                "Remove such rows, or fill in their values.",
            )
    return x


def as_images(x: Array) -> Array:
    """Channels first, as uint8 or as float32 in 0..1."""
    if x.ndim == 2:
        raise InputError("the seeds are rows of values, and no images.", "Save them as NxHxWxC.")
    if x.ndim == 3:
        x = x[:, None]
    elif x.shape[1] not in (1, 3) and x.shape[3] <= 4 and (x.shape[3] in (1, 3) or x.shape[1] > 4):
        x = x.transpose(0, 3, 1, 2)
    if x.dtype == np.uint8:
        return x
    low, high = x.min(), x.max()
    if low >= 0 and high <= (1 if x.dtype.kind == "f" else EIGHT_BIT):
        return x if x.dtype.kind == "f" else x.astype(np.uint8)
    if x.dtype.kind == "u" and x.dtype.itemsize == 2:
        return np.divide(x, 2**16 - 1, dtype=np.float32)
    if low >= 0 and high <= EIGHT_BIT and high > 16:
        cure = (
            "They look like 8-bit pixels: save them as uint8, or divide by 255. "
            "If the model takes 0..255, also pass --std 1/255."
        )
    else:
        cure = (
            "They look normalised already. Save them as they were before that (in a Dataset, "
            "leave Normalize out), and give the model's own normalisation as --mean and --std."
        )
    raise InputError(
        f"the seeds are {x.dtype} images with values from {low:g} to {high:g}, "
        "but images must be 8-bit, or floating point in 0..1.",
        cure,
    )


def on_the_grid(x: Array) -> bool:
    """Whether floats are 8-bit data that was divided by 255."""
    if x.ndim == 2 and ((x > 0) & (x < 0.5 / EIGHT_BIT)).any():
        return False  # these may be features in a small unit, which must not become 0
    parts = (part * EIGHT_BIT for part in np.array_split(x, 1 + x.size // _BLOCK_VALUES))
    return all(np.abs(part - part.round()).max(initial=0) <= 1e-3 for part in parts)


def in_levels(x: Array) -> Array:
    levels, block = np.empty(x.shape, np.uint8), max(1, _BLOCK_VALUES // x[0].size)
    for start in range(0, len(x), block):
        levels[start : start + block] = (x[start : start + block] * EIGHT_BIT).round()
    return levels


def unflattened(x: Array, wanted: tuple[int | None, ...] | None) -> Array:
    """Rows of pixels as the images that the model takes, if they have as many values."""
    if not wanted or len(wanted) != 3 or not wanted[0]:
        return x
    channels, side = wanted[0], math.isqrt(x.shape[1] // wanted[0])
    height, width = wanted[1] or side, wanted[2] or side
    if channels * height * width != x.shape[1] or min(height, width) < 2:
        return x
    planes = x.reshape(-1, channels, height, width)
    if channels == 1:
        return planes
    # In the wrong order, neighbouring values are much less alike.
    pixels = x.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    is_planar = _roughness(planes) < _roughness(pixels)
    order = "one channel after the other" if is_planar else "one pixel after the other"
    log.info(f"each row is read as a {height}x{width} image, {order}.")
    return planes if is_planar else pixels


def _roughness(images: Array) -> float:
    some = images[:100].astype(np.float32)
    return float(sum(np.abs(np.diff(some, axis=axis)).mean() for axis in (2, 3)))
