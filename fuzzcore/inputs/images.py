"""Images in any form, as `[channels, height, width]` tensors: uint8, or float32 in 0..1."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fuzzcore.errors import InputError, describe
from fuzzcore.inputs.reader import MOST_PIXELS, check_size

#: Pillow opens more, and hands some of those to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")

_LUMA = 0.299, 0.587, 0.114


@dataclass(frozen=True)
class Fit:
    """How images are brought to one size: resized, and then cut to their middle."""

    #: Height and width.
    size: tuple[int, int] | None = None
    #: In place of `size`: the shorter side.
    resize: int | None = None
    crop: tuple[int, int] | None = None
    method: Literal["bilinear", "bicubic"] = "bilinear"

    def __bool__(self) -> bool:
        return bool(self.size or self.resize or self.crop)

    @property
    def result(self) -> tuple[int, int] | None:
        return self.crop or self.size

    def __call__(self, image: Tensor, name: object) -> Tensor:
        height, width = image.shape[1:]
        if self.size:
            height, width = self.size
        elif self.resize:
            shorter = min(height, width)
            height, width = (side * self.resize // shorter for side in (height, width))
        if (height, width) != image.shape[1:]:
            check_size((1, len(image), height, width), 1, name)
            image = torch.nn.functional.interpolate(
                image[None], (height, width), mode=self.method, antialias=True
            )[0]
            image = image.clamp_(0, 1) if image.is_floating_point() else image
        if not self.crop:
            return image
        top, left = (height - self.crop[0]) // 2, (width - self.crop[1]) // 2
        if min(top, left) < 0:
            raise InputError(
                f"{name} is {height}x{width}, and smaller than the crop, "
                f"{self.crop[0]}x{self.crop[1]}.",
                "Pass a --resize that is at least the crop, or a smaller --crop.",
            )
        return image[:, top : top + self.crop[0], left : left + self.crop[1]]


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Ours takes its place: Pillow's is below what some cameras make."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd metadata
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def decode(path: os.PathLike[str] | str) -> Tensor:
    """Its first frame, turned upright. Only grey of more than 8 bits comes as floats."""
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        with _without_pillows_limit(), Image.open(path, formats=formats) as image:
            if image.width * image.height > MOST_PIXELS:
                raise InputError(
                    f"{path} has {image.height:,}x{image.width:,} pixels, "
                    f"and the limit is {MOST_PIXELS:,}.",
                    "Save a smaller copy of it, or leave it out.",
                )
            return from_pillow(ImageOps.exif_transpose(image), path)
    except InputError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own
        raise InputError(
            f"the image {path} is cut short, or cannot be decoded. {describe(error)}",
            f"Replace it, or leave it out. The formats are {', '.join(formats)}.",
        ) from error


def from_pillow(image: Image.Image, name: object) -> Tensor:
    if image.mode[0] in "IF":
        top = 1 if image.mode == "F" else 65535
        values = np.asarray(image).astype(np.float32)[None] / top
        if not (values.min() >= 0 and values.max() <= 1):
            raise InputError(
                f"the image {name} has values outside 0..{top}.", "Save it with 8 or 16 bits."
            )
        return torch.from_numpy(values)
    is_grey = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    levels = np.array(image.convert("L" if is_grey else "RGB"))
    return torch.from_numpy(levels).view(image.height, image.width, -1).permute(2, 0, 1)


def with_channels(image: Tensor, channels: int | None) -> Tensor:
    """Grey as colour or colour as grey, if that is what the model takes."""
    if (len(image), channels) == (1, 3):
        return image.expand(3, -1, -1)
    if (len(image), channels) != (3, 1):
        return image
    grey = (image * torch.tensor(_LUMA, device=image.device).view(3, 1, 1)).sum(0, keepdim=True)
    return grey.clamp_(0, 1) if image.is_floating_point() else grey.round_().byte()
