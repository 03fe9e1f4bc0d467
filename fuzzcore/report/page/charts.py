"""The geometry of line charts. The page draws them as SVG, which follows its theme and width."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The plot's edges, in a picture of 420 by 240.
LEFT, RIGHT, TOP, BOTTOM = 52, 402, 12, 196
_MOST_POINTS = 400


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    #: Each tick's place, and its text.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    #: By name, the points of a polyline.
    lines: dict[str, str]


def short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def chart(
    title: str,
    x_name: str,
    series: Mapping[str, tuple[NDArray[Any], NDArray[Any]]],
    y_text: Callable[[float], str] = short,
) -> Chart:
    """Both axes start at 0. Points that are not finite are left out."""
    points = {name: np.stack(xy, 1).astype(float) for name, xy in series.items()}
    points = {name: own[np.isfinite(own).all(1)] for name, own in points.items()}
    ends = np.concatenate([np.zeros((1, 2)), *points.values()]).max(0)
    x_ticks, y_ticks = map(_ticks, ends)

    def place(x: float, y: float) -> tuple[float, float]:
        across = LEFT + (RIGHT - LEFT) * x / x_ticks[-1]
        return round(across, 1), round(BOTTOM - (BOTTOM - TOP) * y / y_ticks[-1], 1)

    def line(own: NDArray[Any]) -> str:
        rows = np.linspace(0, len(own) - 1, min(len(own), _MOST_POINTS)).round().astype(int)
        return " ".join("{},{}".format(*place(x, y)) for x, y in own[rows].tolist())

    return Chart(
        title,
        x_name,
        [(place(x, 0)[0], short(x)) for x in x_ticks],
        [(place(0, y)[1], y_text(y)) for y in y_ticks],
        {name: line(own) for name, own in points.items()},
    )


def _ticks(end: float) -> list[float]:
    end = end if end > 1e-30 else 1.0
    power = 10.0 ** math.floor(math.log10(end / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= end * 0.999)
    return [step * number for number in range(1 + math.ceil(end / step * 0.999))]
