"""The chosen images of a sequence, as one array."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fuzzcore.errors import InputError, log
from fuzzcore.inputs import arrays, images
from fuzzcore.inputs.limits import check_size
from fuzzcore.inputs.reading import Array
from fuzzcore.inputs.space import EIGHT_BIT
from fuzzcore.units import shape_text

#: Told what is being done, and how many of how many are done.
Progress = Callable[[str, int, int], None]


def silently(task: str, done: int, total: int) -> None:
    """The `Progress` that nobody watches."""


def gather(
    items: Sequence[Any] | Array,
    rows: Sequence[int],
    fit: images.Fit,
    shape: tuple[int | None, ...],
    progress: Progress,
) -> Array:
    """`[rows, channels, height, width]`: uint8, unless every image is finer than that.

    `shape` is what the model takes. Without a `fit`, images are stretched to that.
    """
    stack, first, (channels, height, width) = torch.empty(0), "", shape
    for place, row in enumerate(rows):
        progress("Reading images", place, len(rows))
        item = items[row]
        name = os.fspath(item) if isinstance(item, str | os.PathLike) else f"row {row}"
        image = _image(item, row)
        if not fit and height and width and image.shape[1:] != (height, width):
            fit = images.Fit(size=(height, width))
            log.info(
                f"images are stretched to the model's {height}x{width}. See --resize and --crop."
            )
        image = images.with_channels(fit(image, name), channels)
        if not place:
            check_size((len(rows), *image.shape), image.element_size(), "SEEDS")
            stack, first = image.new_empty((len(rows), *image.shape)), name
        if image.shape[1:] != stack.shape[2:] or {len(image), stack.shape[1]} - {1, 3, len(image)}:
            raise InputError(
                f"the images differ in size: {first} is {shape_text(tuple(stack.shape[1:]))}, "
                f"and {name} is {shape_text(tuple(image.shape))}.",
                "Pass the model's size: --size 224 stretches them, "
                "and --resize 256 --crop 224 keeps their shape.",
            )
        if len(image) > stack.shape[1]:  # the first in colour
            check_size((len(rows), *image.shape), stack.element_size(), "SEEDS")
            stack = stack.repeat(1, len(image), 1, 1)
        if stack.dtype != image.dtype:
            stack, image = _in_levels(stack), _in_levels(image)
        stack[place] = image
    return stack.numpy()


def _image(item: object, row: int) -> Tensor:
    if isinstance(item, Image.Image):
        image = images.from_pillow(item, f"in row {row}")
    elif isinstance(item, str | os.PathLike):
        image = images.decode(item)
    else:
        array = arrays.as_images(arrays.checked(arrays.from_python(item)[None], row))[0]
        image = torch.from_numpy(np.array(array))
    if image.is_floating_point() and arrays.on_the_grid(image.numpy()):
        return _in_levels(image)
    return image


def _in_levels(image: Tensor) -> Tensor:
    if not image.is_floating_point():
        return image
    return image.nan_to_num().mul_(EIGHT_BIT).round_().clamp_(0, EIGHT_BIT).byte()
