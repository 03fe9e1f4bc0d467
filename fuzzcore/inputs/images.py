"""Decoding and resizing images.

An image here is a `[channels, height, width]` tensor: uint8, or float32 in 0..1.
"""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fuzzcore.errors import InputError, describe
from fuzzcore.inputs.frame import Frame
from fuzzcore.inputs.placement import Placement
from fuzzcore.inputs.reader import check_size

#: The formats that are opened. Pillow knows more, but starts other programs to decode some.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
#: The most pixels in an image file before it is resized, and the most on one side.
_MAX_PIXELS, _MAX_SIDE = 2**28, 2**20
#: Photos and scans have fewer pixels than this for each byte of their files. A file with more is
#: nearly blank, and is read only up to a smaller size.
_PIXELS_PER_BYTE, _MAX_BLANK_PIXELS = 100, 2**26
#: The weights of red, green and blue in grey, from ITU-R BT.601.
_LUMA = 0.299, 0.587, 0.114
#: Held while Pillow's settings are changed. Two threads would restore each other's changes.
_PILLOW_SETTINGS_LOCK = threading.Lock()


@dataclass(frozen=True)
class Fit:
    """How images are brought to one size: first resized, and then cropped to their middle.

    A loader sets `Model.fit` to the size that its model expects. A `Fit` that neither resizes nor
    crops is false. For any other geometry, override `__call__`, `frame` and `place` in a subclass.

    Attributes:
        size: The height and width to stretch each image to.
        resize: The length to scale the shorter side to, keeping the proportions. It is ignored if
            `size` is set.
        crop: The height and width of the middle part to keep.
        method: How to resample. Both methods antialias.
    """

    size: tuple[int, int] | None = None
    resize: int | None = None
    crop: tuple[int, int] | None = None
    method: Literal["bilinear", "bicubic"] = "bilinear"
    #: Whether an image's alpha channel is dropped, as libraries do. If not, it is laid on white.
    drops_alpha: ClassVar[bool] = False
    #: Whether fitted images may differ in size. fuzzcore then pads them with grey, which it never
    #: changes. Without a `result` they are padded to the largest, and a model with such a fit must
    #: cut the padding off, since an export does so too.
    pads: ClassVar[bool] = False

    def __bool__(self) -> bool:
        return bool(self.size or self.resize or self.crop)

    @property
    def result(self) -> tuple[int, int] | None:
        """The height and width of every fitted image, or None if that depends on the image."""
        return self.crop or self.size

    def __call__(self, image: Tensor, name: object) -> Tensor:
        """Resize and crop one image.

        Args:
            image: `[channels, height, width]`, as uint8 or as floats in 0..1.
            name: What messages call the image, such as its path.

        Returns:
            `[channels, new height, new width]`, of the same type. It may be a view of `image`.

        Raises:
            InputError: The resized image would be too large, or is smaller than the crop.
        """
        height, width = self._resized(*image.shape[1:])
        if (height, width) != image.shape[1:]:
            check_size((1, len(image), height, width), 1, name)
            image = torch.nn.functional.interpolate(
                image[None], (height, width), mode=self.method, antialias=True
            )[0]
            if image.is_floating_point():
                image.clamp_(0, 1)  # Bicubic resampling overshoots.
        if not self.crop:
            return image
        frame = Frame.around(self.crop, height, width)
        if not frame.holds(self.crop):
            raise InputError(
                f"{name} is {height}x{width}, and smaller than the crop, "
                f"{self.crop[0]}x{self.crop[1]}.",
                "Pass a --resize that is at least the crop, or a smaller --crop.",
            )
        return image[:, frame.top :, frame.left :][:, : self.crop[0], : self.crop[1]]

    def frame(self, shape: tuple[int, int]) -> Frame:
        """Return where to put an input in a larger image, so that fitting that image gives it back.

        Args:
            shape: The height and width of an input, after fitting.
        """
        return Frame.of(shape, self.size, self.resize)

    def place(self, source: tuple[int, int]) -> Placement | None:
        """Return where an image lies once it is fitted, so that boxes and masks can follow it.

        Args:
            source: The image's height and width.

        Returns:
            The placement before any padding. It is None if that is not known, as in a subclass that
            overrides only `__call__`. Labels with a place in the image are then refused.
        """
        if type(self).__call__ is not Fit.__call__:
            return None
        resized = self._resized(*source)
        frame = Frame.around(self.crop or resized, *resized)
        return Placement(source, resized, self.crop or resized, -frame.top, -frame.left)

    def corner(self, image: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
        """Return the top and the left of a fitted image in its padding. By default both are 0.

        Args:
            image: The height and width of the fitted image.
            shape: The height and width to which it is padded.
        """
        return 0, 0

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if self.size or not self.resize:
            return self.size or (height, width)
        shorter = min(height, width)
        return height * self.resize // shorter, width * self.resize // shorter


@contextmanager
def _pillow_settings() -> Iterator[None]:
    """Turn off Pillow's pixel limit and its warnings about odd metadata, and restore both after.

    Pillow's limit refuses the photos of a 200-megapixel camera, and cannot be set for one call. The
    caller must check the size against `_MAX_PIXELS` instead.
    """
    with _PILLOW_SETTINGS_LOCK, warnings.catch_warnings(action="ignore"):
        host_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = host_limit


def decode(path: os.PathLike[str] | str, drops_alpha: bool = False) -> Tensor:
    """Return an image file's first frame, rotated as its EXIF data says, or raise `InputError`."""
    try:
        with _pillow_settings(), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > _MAX_PIXELS or max(image.size) > _MAX_SIDE:
                raise InputError(
                    f"{path} has {image.height:,}x{image.width:,} pixels, "
                    f"and the limit is {_MAX_PIXELS:,}, with {_MAX_SIDE:,} on a side.",
                    "Save a smaller copy of it, or leave it out.",
                )
            check_expansion(image.width * image.height, [path], _MAX_BLANK_PIXELS)
            ImageOps.exif_transpose(image, in_place=True)
            return from_pillow(image, path, drops_alpha)
    except InputError:
        raise
    except Exception as error:  # Each of Pillow's decoders raises its own kind of error.
        raise InputError(
            f"the image {path} is cut short, or cannot be decoded. {describe(error)}",
            f"Replace it, or leave it out. The formats are {', '.join(_FORMATS)}.",
        ) from error


def check_expansion(pixels: int, paths: Sequence[os.PathLike[str] | str], most: int) -> None:
    """Raise if these image files have more than `most` pixels in all, although they are small."""
    if pixels <= most:
        return
    size = sum(map(os.path.getsize, paths))
    if pixels > _PIXELS_PER_BYTE * size:
        files = (
            f"{paths[0]} and {len(paths) - 1:,} more expand" if paths[1:] else f"{paths[0]} expands"
        )
        raise InputError(
            f"{files} from {size:,} bytes to {pixels:,} pixels. "
            f"Beyond {most:,} pixels, the limit is {_PIXELS_PER_BYTE} for each byte.",
            "Pass --size or --max-seeds." if paths[1:] else "Save a smaller copy, or leave it out.",
        )


def from_pillow(image: Image.Image, name: object, drops_alpha: bool = False) -> Tensor:
    """Return a Pillow image as grey or RGB, with transparent parts on white unless `drops_alpha`.

    The result is uint8, except that grey with more than 8 bits becomes float32.
    """
    if image.mode.startswith(("I", "F")):  # These modes are grey with more than 8 bits.
        maximum = 1 if image.mode == "F" else 65535
        values = np.asarray(image).astype(np.float32)[None] / maximum
        if not (values.min() >= 0 and values.max() <= 1):
            raise InputError(
                f"the image {name} has values outside 0..{maximum}.", "Save it with 8 or 16 bits."
            )
        return torch.from_numpy(values)
    is_grey = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data and not drops_alpha:
        # Pillow converts grey with premultiplied alpha ("La") only to "LA".
        image = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    mode = "L" if is_grey else "RGB"
    levels = np.array(image if image.mode == mode else image.convert(mode))  # `convert` copies.
    return torch.from_numpy(levels).view(image.height, image.width, -1).permute(2, 0, 1)


def with_channels(image: Tensor, channels: int | None) -> Tensor:
    """Return a grey image as RGB if `channels` is 3, or an RGB one as grey if it is 1.

    In any other case, return the image unchanged.
    """
    if (len(image), channels) == (1, 3):
        return image.expand(3, -1, -1)
    if (len(image), channels) != (3, 1):
        return image
    grey = (image * torch.tensor(_LUMA, device=image.device).view(3, 1, 1)).sum(0, keepdim=True)
    return grey.clamp_(0, 1) if image.is_floating_point() else grey.round_().byte()
