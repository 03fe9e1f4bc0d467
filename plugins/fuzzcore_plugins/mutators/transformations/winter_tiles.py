"""Draws the masks of snow and frost, as tiles that repeat without a seam.

Each is `[1 + STAGES, side, side]` uint8 opacities, from clear to the strongest. No pixel gets
clearer from one stage to the next. All lengths are in pixels of the tile, which spans two images.
"""

import math
from functools import cache

import numpy as np

from fuzzcore_plugins.mutators.transformations.textures import LARGEST_SIDE, Array, smooth_noise
from fuzzcore_plugins.mutators.transformations.warp import opencv

STAGES = 4
_SIDE = 2 * LARGEST_SIDE
#: Shapes may reach this far over the tile's edge, and then come in on the other side.
_MARGIN = 160
#: OpenCV takes coordinates as whole numbers, with this many bits after the binary point.
_BITS = 4

#: From far to near: the flakes that each stage adds, their radius, their blur and their opacity.
_FLAKES = ((1100, 0.7, 0.6, 0.7), (260, 1.7, 0.9, 0.95), (42, 3.6, 1.5, 0.95), (7, 7.0, 3.0, 0.8))
#: The mean direction in which flakes fall, and its deviation, in radians.
_WIND, _GUSTS = 1.2, 0.25
#: The opacity of the haze that each stage of snow adds.
_SNOW_HAZE = 0.09

#: The number of ice feathers, and the least and the greatest length of their stems.
_FEATHERS, _SHORTEST, _LONGEST = 150, 35, 125
#: A stem has this many joints. Each has a barb on both sides, at this angle in radians.
_JOINTS, _BARB_ANGLE = 18, 0.85


@cache
def snow_tile() -> Array:
    """Draw snow. Each stage adds flakes and haze."""
    cv2, rng = opencv(), np.random.default_rng(0)
    clear: list[Array] = [np.ones((_SIDE, _SIDE), np.float32)]
    gusts = 1 + 0.25 * smooth_noise(_SIDE, 0.05, rng)
    for _ in range(STAGES):
        stage = clear[-1] * (1 - _SNOW_HAZE * gusts)
        for count, radius, blur, opacity in _FLAKES:
            starts = _random_places(count, rng)
            # A flake is a short thick line, because it falls during the exposure.
            falls = rng.uniform(0.3, 3.5, count) * np.exp(1j * rng.normal(_WIND, _GUSTS, count))
            lines = np.stack([starts, starts + radius * falls], 1)
            flakes = _draw_lines(lines, round(2 * radius))
            stage *= 1 - opacity * cv2.GaussianBlur(flakes, (0, 0), blur)
        clear.append(stage)
    return _opacities(clear)


@cache
def frost_tile() -> Array:
    """Draw frost. With each stage the rime spreads, and the feathers grow and thicken."""
    cv2, rng = opencv(), np.random.default_rng(0)
    cold = 0.85 * smooth_noise(_SIDE, 0.045, rng) + 0.4 * smooth_noise(_SIDE, 0.01, rng)
    grains = smooth_noise(_SIDE, 0.001, rng)
    lines, ages = _feathers(rng)
    clear = [np.ones((_SIDE, _SIDE), np.float32)]
    for amount in np.linspace(0, 1, 1 + STAGES)[1:].tolist():
        cover = (0.3 * cold + 0.08 * grains + 0.2 + 0.55 * amount).clip(0, 1)
        ice = _draw_lines(lines[ages < 0.25 + amount], 1)
        ice = 0.75 * ice + 0.7 * cv2.GaussianBlur(ice, (0, 0), 3)
        ice = (ice * (0.55 + 0.6 * cover + 0.12 * grains)).clip(0, 1)
        clear.append((1 - 0.85 * amount * cover) * (1 - 0.9 * amount**0.6 * ice))
    return _opacities(clear)


def _feathers(rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the `[lines, 2]` ends of the lines of ice feathers, and when each appears, in 0..1.

    A point is a complex number, so that a product turns it.
    """
    shape, along = (_FEATHERS, 1), np.linspace(0, 1, _JOINTS)
    lengths = rng.uniform(_SHORTEST, _LONGEST, shape)
    angles = rng.uniform(0, 2 * math.pi, shape) + rng.normal(0, 0.7, shape) * along
    steps = lengths / _JOINTS * np.exp(1j * angles)
    joints = _random_places(_FEATHERS, rng)[:, None] + steps.cumsum(1)
    lines = [np.stack([joints - steps, joints], 2)]
    outline = 0.25 * _JOINTS * np.sin(math.pi * (0.15 + 0.82 * along))
    for turn in (-_BARB_ANGLE, _BARB_ANGLE):
        turns = np.exp(1j * rng.normal(turn, 0.1, steps.shape))
        barbs = steps * turns * outline * rng.uniform(0.3, 1, steps.shape)
        lines.append(np.stack([joints, joints + barbs], 2))
    ages = 0.6 * rng.uniform(0, 1, shape) + 0.4 * along
    return np.reshape(lines, (-1, 2)), np.tile(ages.ravel(), len(lines))


def _random_places(count: int, rng: np.random.Generator) -> Array:
    """Return `[count]` points of the tile, as complex numbers."""
    return rng.uniform(0, _SIDE, count) + 1j * rng.uniform(0, _SIDE, count)


def _draw_lines(lines: Array, thickness: int) -> Array:
    """Return a tile in 0..1 with white lines, whose `[lines, 2]` ends are complex numbers."""
    cv2 = opencv()
    canvas = np.zeros((2 * _SIDE, 2 * _SIDE), np.uint8)
    ends = (np.stack([lines.real, lines.imag], 2) + _MARGIN) * 2**_BITS
    cv2.polylines(canvas, ends.astype(np.int32), False, 255, thickness, cv2.LINE_AA, _BITS)
    return np.asarray(canvas.reshape(2, _SIDE, 2, _SIDE).max((0, 2)), np.float32) / 255


def _opacities(clear: list[Array]) -> Array:
    """Turn each stage's shares of the scene that stay visible into uint8 opacities."""
    return np.asarray((255 * (1 - np.minimum.accumulate(clear))).round(), np.uint8)
