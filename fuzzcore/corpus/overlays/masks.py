"""Painting a mask's classes and its wrong areas, as a translucent picture."""

from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fuzzcore.corpus.overlays.scene import Layer, Scene
from fuzzcore.corpus.overlays.styles import AREAS, TINTS, WHITE, Colour

_TINT_OPACITY, _AREA_OPACITY, _GAP_OPACITY, _STRIPE = 95, 160, 70, 3


def tints_of(scene: Scene) -> dict[int, Colour | None]:
    """Return the tint of each class in a scene's masks: the subject's, then the largest first.

    The largest other class is usually the background. It gets None, so that the photo stays clear.
    """
    masks = [
        each.mask[each.mask >= 0] for each in (scene.seed, scene.mutant) if each.mask is not None
    ]
    counts = np.bincount(np.concatenate([np.zeros(0, int), *masks]))
    classes = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    tints: dict[int, Colour | None] = {each: TINTS[0] for each in classes if each == scene.subject}
    others = [each for each in classes if each != scene.subject]
    return tints | dict.fromkeys(others[:1]) | dict(zip(others[1:], cycle(TINTS[1:]), strict=False))


def resized(values: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Resize `[height, width]` values by taking the nearest. A true value is never lost."""
    for axis, count in enumerate(size):
        length = values.shape[axis]
        if values.dtype == bool and count < length:
            values = np.logical_or.reduceat(values, np.arange(count) * length // count, axis)
        else:
            values = values.take((2 * np.arange(count) + 1) * length // (2 * count), axis)
    return values


def painted(layer: Layer, tints: dict[int, Colour | None], size: tuple[int, int]) -> Image.Image:
    """Return a layer's mask as a picture of this height and width, with a palette."""
    assert layer.mask is not None
    mask = resized(layer.mask, size)
    palette = {(0, 0, 0, 0): 0}

    def index(colour: Colour, opacity: int) -> int:
        return palette.setdefault((*colour, opacity), len(palette))

    # A table with one more row, so that -1 finds a row that stays clear.
    table = np.zeros(max(tints, default=0) + 2, np.uint8)
    for label, tint in tints.items():
        table[label] = index(tint, _TINT_OPACITY) if tint else 0
    indices = table[mask.clip(-1)]
    is_stripe = np.add.outer(*map(np.arange, size)) // _STRIPE % 2 == 0
    indices[(mask < 0) & is_stripe] = index(AREAS["ignored"].colour, _TINT_OPACITY)
    indices[_edges(mask)] = index(WHITE, _AREA_OPACITY)
    for name, full in layer.areas.items():
        style, area = AREAS[name], resized(full, size)
        indices[_edges(area)] = index((0, 0, 0), 255)
        indices[area] = index(style.colour, _AREA_OPACITY)
        if style.is_striped:
            indices[area & ~is_stripe] = index((0, 0, 0), _GAP_OPACITY)
        # The area's own edge is solid, so that even a sliver shows.
        indices[area & _edges(area)] = index(style.colour, 255)
    picture = Image.fromarray(indices)
    picture.putpalette([value for colour in palette for value in colour], "RGBA")
    return picture


def deepest_point(region: NDArray[np.bool_]) -> tuple[int, int, float]:
    """Return the x and y of the pixel that is farthest from a region's edge, and that distance."""
    import cv2  # Importing it would slow `show`, which does not need it.

    depths = cv2.distanceTransform(np.pad(region, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    y, x = np.unravel_index(depths.argmax(), depths.shape)
    return int(x), int(y), float(depths.max())


def _edges(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the pixels that differ from a neighbour."""
    padded = np.pad(values, 1, "edge")
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return np.asarray(np.any([values != each for each in neighbours], 0))
