"""Reading masks from image files, with the values that the files hold."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

import fuzzcore
from fuzzcore_plugins.readers.labels.boxes import Labels
from fuzzcore_plugins.readers.labels.matching import Images

_FORMATS = ("PNG", "BMP", "GIF", "TIFF", "PPM", "JPEG", "WEBP", "AVIF")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
_HINT = "Save each mask as a grey or palette PNG, in which a pixel's value is its class."
_ORIENTATION = ExifTags.Base.Orientation
#: The EXIF orientations that swap the height and the width.
_TURNED = (5, 6, 7, 8)


def read(paths: Mapping[int, Path], images: Images) -> Labels:
    """Return a mask for each image that has a file. Only those of chosen seeds are decoded."""
    first = next(iter(paths.values()))
    with _opened(first) as mask:
        palette = mask.getpalette() if mask.mode == "P" else None
    masks = {n: MaskFile(path, images.files[n], palette, first) for n, path in paths.items()}
    return Labels(masks, {"format": "masks"} | ({"palette": palette} if palette else {}))


@dataclass(frozen=True)
class MaskFile:
    """A mask that NumPy decodes, as `[height, width]` whole numbers, when it is asked for."""

    path: Path
    image: str
    #: The palette of the first mask, and that mask's file.
    palette: list[int] | None
    first: Path

    def __str__(self) -> str:
        return str(self.path)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        with _opened(self.path) as mask:
            if mask.format in _LOSSY_FORMATS or "jpeg" in str(mask.info.get("compression")):
                raise fuzzcore.InputError(
                    f"the mask {self.path} is a {mask.format} file, whose compression may change "
                    "the values at each edge.",
                    _HINT,
                )
            upright = self._upright(mask)
            values = _one_channel(np.array(upright), self.path)
            if upright.mode == "P":
                self._require_same_palette(upright.getpalette() or [], values)
        return np.asarray(values, dtype)

    def _upright(self, mask: Image.Image) -> Image.Image:
        """Turn the mask as its own EXIF data says, or else as its image's, if its size shows so."""
        if mask.getexif().get(_ORIENTATION, 1) == 1 and mask.width != mask.height:
            with _opened(self.image) as image:
                orientation = image.getexif().get(_ORIENTATION)
                # Pillow gives the size of a TIFF file as it is once it has been turned.
                stored = image.size[::-1] if image.format == "TIFF" else image.size
            if orientation in _TURNED and stored == mask.size:
                mask.getexif()[_ORIENTATION] = orientation
        ImageOps.exif_transpose(mask, in_place=True)
        return mask

    def _require_same_palette(self, palette: list[int], values: NDArray[Any]) -> None:
        """Raise if an index has another colour than in the first mask, as after an optimiser."""
        for index in np.flatnonzero(np.bincount(values.ravel())).tolist():
            own, first = (each[3 * index : 3 * index + 3] for each in (palette, self.palette or []))
            if own and first and own != first:
                raise fuzzcore.InputError(
                    f"the value {index} has one colour in {self.first} and another in {self.path}, "
                    "so it may not be one class.",
                    "Save all masks with the same palette, or as grey PNGs of class numbers.",
                )


@contextmanager
def _opened(path: Path | str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (fuzzcore.InputError, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's decoders raises its own kind of error.
        raise fuzzcore.InputError(
            f"{path} is cut short, or cannot be decoded: {str(error).rstrip('.')}.",
            "Replace it, or leave it out.",
        ) from error


def _one_channel(values: NDArray[Any], path: Path) -> NDArray[Any]:
    """Return a decoded mask as `[height, width]` whole numbers, or raise if it has no such form."""
    problem = None
    if values.ndim == 3:
        has_alpha = values.shape[2] in (2, 4)
        colours = values[..., :-1] if has_alpha else values
        if (colours != colours[..., :1]).any():
            problem = "colours, which do not say what their classes are"
        elif has_alpha and colours[..., 0][values[..., -1] < values[..., -1].max()].any():
            problem = "transparent parts that have a class"
        elif has_alpha and np.ptp(values[..., -1]) and not colours.any():
            problem = "its shapes in the alpha channel"
        values = values[..., 0]
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        problem = "values that are not whole numbers"
    if problem:
        raise fuzzcore.InputError(f"the mask {path} has {problem}.", _HINT)
    return values.astype(np.uint8 if values.dtype.itemsize == 1 else np.int32, copy=False)
