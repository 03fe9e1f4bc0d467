"""Drawing a seed, its mutant and their difference in a terminal.

A character is about twice as high as it is wide. With colours and Unicode it shows two pixels, as
the two colours of a half block. Otherwise it shows the two together, as one colour or one symbol.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from fuzzcore.corpus.overlays.scene import Layer, Scene
from fuzzcore.corpus.overlays.styles import AREAS, LINES, YELLOW, Colour

_Values = NDArray[np.float64]

#: From dark to bright, on a terminal with a dark background.
_SHADES = " .:-=+*#%@"
#: Without colours, these stand for yellow and for magenta.
_HIGHLIGHTS = "OX"
#: Sizes of a picture, in pixels. A smaller image is enlarged, and a taller one is reduced.
_SMALL_SIDE, _LEAST_SCREEN_HEIGHT, _MOST_HEIGHT = 24, 40, 96
#: Pictures stand side by side if each keeps at least this share of its width.
_LEAST_SHARE = 0.75
#: The least share of full contrast that differs from grey even among 256 colours.
_FAINTEST = 0.3
_PLOT_LINES, _MOST_PLOT_WIDTH, _MOST_CHANNELS = 4, 120, 3


def draw_images(
    seed: _Values, mutant: _Values, console: Console, scene: Scene | None = None
) -> Iterator[Text]:
    """Yield the lines of three pictures and their legend. Both inputs are `[channels, h, w]`.

    Of a `scene`, there is room only for what stands out.
    """
    has_colours = console.color_system in ("256", "truecolor") and not console.no_color
    has_halves = has_colours and not console.options.ascii_only
    across, height, width = _layout(seed.shape[1], seed.shape[2], console)
    rows = height if has_halves else (height + 1) // 2
    low, high = min(0, seed.min(), mutant.min()), max(1, seed.max(), mutant.max())
    images = [(_averaged(image, rows, width) - low) / (high - low) for image in (seed, mutant)]
    change = _extremes(mutant - seed, rows, width)
    if len(change) != 3 or not has_colours:
        images = [image.mean(0, keepdims=True) for image in images]
        change = _farther_from_0(change.min(0, keepdims=True), change.max(0, keepdims=True))
    largest = np.abs(change).max() or high - low
    layers = (scene.seed, scene.mutant) if scene else (Layer(), Layer())
    highlights = [list(_highlights(each, seed.shape[1:], rows, width)) for each in layers]
    if has_colours:
        for index, on_image in enumerate(highlights):
            for each in on_image:
                colour = np.reshape(each.colour, (3, 1, 1)) / 255
                images[index] = np.where(each.cells, colour, images[index])
        contrast = np.sign(change) * np.maximum(np.abs(change) / largest, _FAINTEST)
        pictures = [_in_colours(image, has_halves) for image in (*images, 0.5 + contrast / 2)]
        times = (high - low) / largest
        legend = f"The difference is amplified {times:,.{0 if times >= 10 else 1}f} times."
        legend += " Grey is no change."
    else:
        levels = [np.rint(image[0] * (len(_SHADES) - 1)).astype(int) for image in images]
        for level, on_image in zip(levels, highlights, strict=True):
            for each in on_image:
                level[each.cells] = len(_SHADES) + (each.colour != YELLOW)
        pictures = [_in_symbols(each, _SHADES + _HIGHLIGHTS) for each in levels]
        pictures.append(_in_symbols(np.sign(change[0]).astype(int) + 1, "-.+"))
        legend = "In the difference, + is brighter, - is darker and . is no change."
    titled = [
        [Text(title, "bold"), *picture]
        for title, picture in zip(("seed", "mutant", "difference"), pictures, strict=True)
    ]
    yield from _side_by_side(titled, across, console.width)
    # The seed and the mutant share a colour, and the mutant's meaning says more.
    for rgb, meaning in {e.colour: e.meaning for each in highlights for e in each}.items():
        symbol = _HIGHLIGHTS[rgb != YELLOW]
        key = Text("  ", Style(bgcolor=Color.from_rgb(*rgb))) if has_colours else symbol
        yield Text.assemble(key, (f" {meaning}", "dim"))
    yield Text(legend, "dim")
    if height < seed.shape[1] or width < seed.shape[2]:
        size = f"{seed.shape[2]}x{seed.shape[1]}"
        yield Text(f"Reduced from {size}. The difference keeps each area's largest change.", "dim")


class _Highlight(NamedTuple):
    #: `[rows, columns]`: where the picture is painted over.
    cells: NDArray[np.bool_]
    colour: Colour
    meaning: str


def _highlights(layer: Layer, size: Sequence[int], rows: int, columns: int) -> Iterator[_Highlight]:
    """Yield a layer's wrong areas, and a frame for each box that stands out."""
    for name, area in layer.areas.items():
        # A thin line along every edge would hide the larger patches, so a cell needs a fair share.
        share = _averaged(area.astype(float), rows, columns)
        yield _Highlight(share >= share.max() / 3, AREAS[name].colour, AREAS[name].meaning)
    for mark in reversed(layer.marks):
        if not mark.stands_out or (mark.role == "subject" and layer.areas):
            continue
        x1, y1, x2, y2 = np.multiply(mark.corners, [columns / size[1], rows / size[0]] * 2)
        # A frame lies outside its box where there is room, and two frames must not coincide.
        gap = 1 + (mark.role == "expected" and any(each.role == "wrong" for each in layer.marks))
        top, bottom = max(int(y1) - gap, 0), min(math.ceil(y2) - 1 + gap, rows - 1)
        left, right = max(int(x1) - gap, 0), min(math.ceil(x2) - 1 + gap, columns - 1)
        frame = np.zeros((rows, columns), bool)
        frame[[top, bottom], left : right + 1] = frame[top : bottom + 1, [left, right]] = True
        yield _Highlight(frame, LINES[mark.role].colour, LINES[mark.role].meaning)


def _layout(height: int, width: int, console: Console) -> tuple[int, int, int]:
    """Return how many pictures stand side by side, and the height and width of each in pixels."""
    screen_height = min(_MOST_HEIGHT, max(_LEAST_SCREEN_HEIGHT, 2 * (console.height - 4)))
    scale = min(max(1, _SMALL_SIDE // max(height, width)), screen_height / height)
    for across in (3, 2, 1):
        room = (console.width - (across - 1)) // across
        if room >= _LEAST_SHARE * scale * width:
            break
    scale = min(scale, room / width)
    return across, max(1, round(scale * height)), max(1, round(scale * width))


def _pooled(combine: np.ufunc, values: _Values, rows: int, columns: int) -> _Values:
    """Resize the last two axes by combining the values of each area, or by repeating values."""
    for axis, size in ((-2, rows), (-1, columns)):
        values = combine.reduceat(values, np.arange(size) * values.shape[axis] // size, axis)
    return values


def _averaged(values: _Values, rows: int, columns: int) -> _Values:
    counts = _pooled(np.add, np.ones(values.shape[-2:]), rows, columns)
    return _pooled(np.add, values, rows, columns) / counts


def _extremes(change: _Values, rows: int, columns: int) -> _Values:
    """Resize a change so that each area keeps its largest value. A mean would lose one pixel."""
    least, most = (_pooled(each, change, rows, columns) for each in (np.minimum, np.maximum))
    return _farther_from_0(least, most)


def _farther_from_0(least: _Values, most: _Values) -> _Values:
    return np.where(-least > most, least, most)


def _in_colours(image: _Values, has_halves: bool) -> list[Text]:
    """Return the lines of a grey or RGB `[channels, height, width]` image in 0..1."""
    pixels = np.rint(255 * np.broadcast_to(image, (3, *image.shape[1:]))).transpose(1, 2, 0)
    colours = [[Color.from_rgb(*pixel) for pixel in row] for row in pixels.tolist()]
    if not has_halves:
        return [Text.assemble(*((" ", Style(bgcolor=each)) for each in row)) for row in colours]
    # An odd last row leaves the lower halves in the terminal's own background.
    lower: list[Any] = [*colours[1::2], [None] * len(colours[0])]
    return [
        Text.assemble(*(("▀", Style(color=a, bgcolor=b)) for a, b in zip(*rows, strict=True)))
        for rows in zip(colours[::2], lower, strict=False)
    ]


def _in_symbols(levels: NDArray[np.int64], symbols: str) -> list[Text]:
    return [Text("".join(symbols[level] for level in row)) for row in levels.tolist()]


def _side_by_side(blocks: list[list[Text]], across: int, most_width: int) -> Iterator[Text]:
    """Yield the lines of blocks of equal height, with `across` blocks beside each other."""
    width = max(len(line) for line in blocks[0])
    step = width + (2 if across * (width + 2) - 2 <= most_width else 1)
    for start in range(0, len(blocks), across):
        for *first, last in zip(*blocks[start : start + across], strict=True):
            padded = (line + " " * (step - len(line)) for line in first)
            yield Text.assemble(*padded, last)


def draw_signals(seed: _Values, mutant: _Values, console: Console) -> Iterator[Text]:
    """Yield the lines of three plots along the last axis, for each of the most changed channels."""
    length = seed.shape[-1]
    seeds, mutants = seed.reshape(-1, length), mutant.reshape(-1, length)
    amounts = np.abs(mutants - seeds).sum(1)
    count = min(_MOST_CHANNELS, max(1, int(np.count_nonzero(amounts))))
    symbols = " '.|" if console.options.ascii_only else " ▀▄█"
    width = min(console.width, _MOST_PLOT_WIDTH)
    if length < width:  # Each value then gets equally many columns.
        width -= width % length
    for channel in sorted(np.argsort(-amounts, kind="stable")[:count].tolist()):
        before, after = seeds[channel], mutants[channel]
        of_channel = f" in channel {channel}" if len(seeds) > 1 else ""
        low, high = min(before.min(), after.min()), max(before.max(), after.max())
        for title, values in (("seed", before), ("mutant", after)):
            yield Text.assemble((title + of_channel, "bold"), (f", {low:.4g} to {high:.4g}", "dim"))
            yield from _in_symbols(_plot(*_ranges(values, width), low, high), symbols)
        least, most = _ranges(after - before, width)
        largest = np.abs(after - before).max()
        scale = f", {-largest:.4g} to {largest:.4g}"
        if largest and high > low:
            scale += f", amplified {(high - low) / (2 * largest):,.1f} times"
        yield Text.assemble(("difference" + of_channel, "bold"), (scale, "dim"))
        # Bars start at 0, and only where there is a change, so that even the least one shows.
        bars = _plot(np.minimum(least, 0), np.maximum(most, 0), -largest, largest)
        yield from _in_symbols(np.where((least != 0) | (most != 0), bars, 0), symbols)
    if count < len(seeds):
        yield Text(f"The {count} most changed of {len(seeds):,} channels.", "dim")


def _ranges(values: _Values, width: int) -> tuple[_Values, _Values]:
    """Return the least and the greatest value in each of `width` slices, so no spike is lost."""
    least, most = (_pooled(each, values[None], 1, width)[0] for each in (np.minimum, np.maximum))
    return least, most


def _plot(least: _Values, most: _Values, low: float, high: float) -> NDArray[np.int64]:
    """Return `[lines, width]` cells of bars. 1 is an upper half, 2 a lower half and 3 both."""
    halves = 2 * _PLOT_LINES
    top, bottom = (
        np.rint((high - ends) / (high - low or 1) * (halves - 1)) for ends in (most, least)
    )
    rows = np.arange(halves)[:, None]
    is_filled = (top <= rows) & (rows <= bottom)
    return np.asarray(is_filled[::2] + 2 * is_filled[1::2])
