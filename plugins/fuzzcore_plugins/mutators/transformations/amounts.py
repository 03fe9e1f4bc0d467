"""The forms in which a user can write a transformation's range, such as 0.1, 10% or 3px."""

import math
from typing import Annotated

from pydantic import BeforeValidator


def _parse_amount(value: object) -> object:
    """Turn a percentage into a share. Anything else is left to pydantic."""
    if isinstance(value, str) and value.endswith("%"):
        return float(value[:-1]) / 100
    return value


def _parse_length(value: object) -> object:
    """Turn a percentage into a share, or drop the unit px. Anything else is left to pydantic."""
    if not isinstance(value, str):
        return value
    # A share of 1 or more would be mistaken for a number of pixels.
    if value.endswith("%") and abs(float(value[:-1])) >= 100:
        raise ValueError("a share of the side must be below 100%")
    return _parse_amount(value) if value.endswith("%") else value.removesuffix("px")


#: A number, which may be written as a percentage.
Amount = Annotated[float, BeforeValidator(_parse_amount)]
#: A whole number of pixels or, if below 1 or a percentage, a share of the image's shorter side.
Length = Annotated[float, BeforeValidator(_parse_length)]


def to_pixels(length: float, side: int, least: int = 0) -> int:
    """Convert a `Length` to pixels, keeping its sign. `side` is the image's shorter side.

    A share is rounded towards 0, so that it is not exceeded. But it gives at least `least` pixels,
    so that it still has an effect on a small image. A number of pixels that is not whole, or that
    exceeds `side`, raises ValueError.
    """
    if 0 < abs(length) < 1:
        pixels = max(least, math.trunc(abs(length) * side * (1 + 1e-9)))
        return pixels if length > 0 else -pixels
    if abs(length) > side or length != round(length):
        raise ValueError(
            f"{length:g} is no length here. "
            f"Write up to {side} whole pixels, or a share of the side, such as 10%."
        )
    return round(length)


def size_range(
    low: float | None, high: float, shape: tuple[int, ...], least: int
) -> tuple[int, int]:
    """Convert the range of a kernel's or a square's size to pixels, for images of this shape.

    `least` is the smallest size that has an effect, and a share gives at least that many pixels.
    If `low` is None, the range starts at `least`, or at `high` if that is smaller.
    """
    ends = (high if low is None else low, high)
    first, last = (to_pixels(end, min(shape[1:]), least if end > 0 else 0) for end in ends)
    return (min(least, last) if low is None else first), last
