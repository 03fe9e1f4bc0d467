"""The forms in which a transformation's range is typed."""

import math
from typing import Annotated

from pydantic import BeforeValidator


def _percent(value: object) -> object:
    is_percent = isinstance(value, str) and value.endswith("%")
    return float(str(value)[:-1]) / 100 if is_percent else value


def _length(value: object) -> object:
    if isinstance(share := _percent(value), float) and share is not value and abs(share) >= 1:
        raise ValueError("a share of the side must be below 100%")
    return share.removesuffix("px") if isinstance(share, str) else share


#: A number, which may be a percentage.
Amount = Annotated[float, BeforeValidator(_percent)]
#: Whole pixels or, below 1 or as a percentage, a share of the image's side.
Length = Annotated[float, BeforeValidator(_length)]


def pixels(length: float, side: int) -> int:
    """A share is rounded towards 0, so that it is never exceeded."""
    if abs(length) < 1:
        return math.trunc(length * side * (1 + 1e-9))
    if abs(length) > side or length != round(length):
        raise ValueError(
            f"{length:g} is no length here. "
            f"Write up to {side} whole pixels, or a share of the side, such as 10%."
        )
    return round(length)


def sizes(low: float | None, high: float, shape: tuple[int, ...], least: int) -> tuple[int, int]:
    """A range in pixels. On a small image a share still gives `least`, the first with an effect."""
    side = min(shape[1:])
    first, last = (
        max(least, pixels(end, side)) if 0 < end < 1 else pixels(end, side)
        for end in (high if low is None else low, high)
    )
    return min(least, last) if low is None else first, last
