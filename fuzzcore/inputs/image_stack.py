"""Bringing image files, Pillow images and arrays into one array of one size."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fuzzcore.errors import InputError, log
from fuzzcore.inputs import arrays, images
from fuzzcore.inputs.letterbox import mark_edges, padded
from fuzzcore.inputs.placement import Placement
from fuzzcore.inputs.reader import Array, check_size
from fuzzcore.inputs.space import EIGHT_BIT
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.result import Progress

#: The most pixels, in all, of nearly blank files that are kept at their own size.
_MAX_BLANK_PIXELS = 2**28


class Stack(NamedTuple):
    """Images of one size."""

    #: `[rows, channels, height, width]`. It is uint8, unless every image has finer values.
    images: Array
    #: Where each image lies, or None where the fit does not say.
    placements: list[Placement | None]
    #: Whether any image was padded.
    is_padded: bool


class _Fitted(NamedTuple):
    image: Tensor
    name: str
    placement: Placement | None


def load_images(
    items: Sequence[Any] | Array,
    rows: list[int],
    fit: images.Fit,
    shape: tuple[int | None, ...],
    progress: Progress,
    least: tuple[int, int] = (1, 1),
) -> Stack:
    """Decode and fit the chosen items.

    If `fit` is empty, the images are stretched to the model's `shape`. If it pads them and has no
    size of its own, they get at least the height and width `least`.
    """
    fitted: Iterable[_Fitted] = _fitted(items, rows, fit, shape, progress)
    size = fit.result
    if fit.pads and not size:
        fitted = list(fitted)
        heights, widths = zip(least, *(each.image.shape[1:] for each in fitted), strict=True)
        size = max(heights), max(widths)
    stack, first_name, placements, parts = torch.empty(0), "", [], []
    for number, (image, name, placement) in enumerate(fitted):
        if fit.pads and size:
            top, left = fit.corner(image.shape[1:], size)
            parts.append((left, top, left + image.shape[2], top + image.shape[1]))
            image = padded(image, size, top, left)
            if placement:
                top, left = placement.top + top, placement.left + left
                placement = placement._replace(shape=size, top=top, left=left)
        placements.append(placement)
        if number == 0:
            check_size((len(rows), *image.shape), image.element_size(), "SEEDS")
            is_own_size = placement is not None and placement.source == placement.resized
            if is_own_size and not fit.result and isinstance(items[rows[0]], str | os.PathLike):
                files = [each for row in rows if isinstance(each := items[row], str | os.PathLike)]
                images.check_expansion(len(rows) * image[0].numel(), files, _MAX_BLANK_PIXELS)
            stack, first_name = image.new_empty((len(rows), *image.shape)), name
        can_mix = len(image) == stack.shape[1] or stack.shape[1] in (1, 3)
        if image.shape[1:] != stack.shape[2:] or not can_mix:
            raise InputError(
                f"the images differ in size: {first_name} is {shape_text(tuple(stack.shape[1:]))}, "
                f"and {name} is {shape_text(tuple(image.shape))}.",
                "Pass the model's size: --size 224 stretches them, "
                "and --resize 256 --crop 224 keeps their shape.",
            )
        if len(image) > stack.shape[1]:  # The first colour image turns the grey ones to colour.
            check_size((len(rows), *image.shape), stack.element_size(), "SEEDS")
            stack = stack.repeat(1, len(image), 1, 1)
        if stack.dtype != image.dtype:
            stack, image = _to_levels(stack), _to_levels(image)
        stack[number] = image
    is_padded = any(part != (0, 0, stack.shape[3], stack.shape[2]) for part in parts)
    for image, part in zip(stack, parts, strict=True) if is_padded else ():
        mark_edges(image, part)
    return Stack(stack.numpy(), placements, is_padded)


def _fitted(
    items: Sequence[Any] | Array,
    rows: list[int],
    fit: images.Fit,
    shape: tuple[int | None, ...],
    progress: Progress,
) -> Iterator[_Fitted]:
    """Yield each chosen item once it is decoded and fitted, and has the model's channels."""
    channels, height, width = shape if len(shape) == 3 else (None, None, None)
    for number, row in enumerate(rows):
        progress("Reading images", number, len(rows))
        item = items[row]
        name = os.fspath(item) if isinstance(item, str | os.PathLike) else f"row {row}"
        image = _load_image(item, row, fit.drops_alpha)
        source = image.shape[1], image.shape[2]
        if not fit and height and width and source != (height, width):
            fit = images.Fit(size=(height, width))
            log.info(
                f"images are stretched to the model's {height}x{width}. See --resize and --crop."
            )
        fitted, placement = fit(image, name), fit.place(source)
        if placement is None and fitted.equal(image):
            placement = Placement(source, source, source)
        placement = placement and placement._replace(name=name)
        yield _Fitted(images.with_channels(fitted, channels), name, placement)


def _load_image(item: object, row: int, drops_alpha: bool) -> Tensor:
    """Return a Pillow image, a path or an array as `[channels, height, width]`."""
    if isinstance(item, Image.Image):
        image = images.from_pillow(item, f"in row {row}", drops_alpha)
    elif isinstance(item, str | os.PathLike):
        image = images.decode(item, drops_alpha)
    else:
        array = arrays.as_images(arrays.check_array(arrays.to_numpy(item)[None], row))[0]
        image = torch.from_numpy(np.array(array))
    if image.is_floating_point() and arrays.is_on_grid(image.numpy()):
        return _to_levels(image)
    return image


def _to_levels(image: Tensor) -> Tensor:
    """Return floats in 0..1 as uint8 levels. Rows of a stack that are not yet set may hold NaN."""
    if not image.is_floating_point():
        return image
    return image.nan_to_num().mul_(EIGHT_BIT).round_().clamp_(0, EIGHT_BIT).byte()
