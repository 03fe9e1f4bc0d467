"""A scene as SVG that lies over its pictures. It needs no style sheet, so it suits a notebook."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray
from rich.cells import cell_len, set_cell_size

from fuzzcore.corpus.overlays.masks import deepest_point, painted, resized, tints_of
from fuzzcore.corpus.overlays.scene import Layer, Mark, Rectangle, Scene
from fuzzcore.corpus.overlays.styles import AREAS, LINES, WHITE, Colour, LineStyle, css
from fuzzcore.errors import escape_controls
from fuzzcore.inputs.classes import short_name
from fuzzcore.inputs.pictures import data_url

#: The usual width of a picture on a screen. The SVG has that many units across, so lines and
#: captions look the same for any size of input. A very tall picture has fewer.
WIDTH, _MOST_HEIGHT = 440, 760
_LOUD_FONT, _QUIET_FONT, _CHARACTER_WIDTH, _MOST_CHARACTERS = 14, 11, 0.6, 32
#: A box that stands out gets a ring if its sides are shorter than `_TINY`.
_TINY, _RING = 18, 26
_MOST_NAMED_CLASSES = 12

_SVG = Markup(
    '<svg class="overlay" viewBox="0 0 {} {}" preserveAspectRatio="none" fill="none" '
    'font-family="ui-monospace,monospace" text-anchor="start" style="position:absolute;left:0;'
    'top:0;width:100%;height:100%;text-anchor:start">{}</svg>'
)
_SWATCH = Markup(
    '<span style="display:inline-block;margin-right:1em"><svg viewBox="0 0 34 16" fill="none" '
    'style="display:inline;width:34px;height:16px;vertical-align:-3px">'
    '<rect width="34" height="16" rx="3" fill="#444"/>{}</svg> {}</span> '
)


def overlays_of(scene: Scene) -> tuple[Markup, Markup]:
    """Return the SVG for the seed and for the mutant. Each fills its positioned parent."""
    tints = tints_of(scene)
    return _overlay(scene, scene.seed, tints), _overlay(scene, scene.mutant, tints)


def parts_of(scene: Scene) -> set[str]:
    """Return the names of the lines and areas that a scene has, for `legend`."""
    parts: set[str] = set(scene.mutant.areas)
    for layer in (scene.seed, scene.mutant):
        parts.update(mark.role for mark in layer.marks)
        if layer.mask is not None and layer.mask.min() < 0:
            parts.add("ignored")
        if layer.mask is not None and scene.subject is not None:
            parts.add("class")
    return parts


def legend(parts: set[str]) -> Markup:
    """Return HTML that explains these lines and areas."""
    items = [
        _SWATCH.format(_stroked(Markup('line x1="3" y1="8" x2="31" y2="8"'), style), style.meaning)
        for name, style in LINES.items()
        if name in parts
    ]
    line = Markup('<line x1="3" y1="8" x2="31" y2="8" stroke="{}" stroke-width="10" {}/>')
    for name, area in AREAS.items():
        if name in parts:
            stripes = Markup('stroke-dasharray="3 3"' if area.is_striped else "")
            items.append(_SWATCH.format(line.format(css(area.colour), stripes), area.meaning))
    return Markup().join(items)


def _overlay(scene: Scene, layer: Layer, tints: dict[int, Colour | None]) -> Markup:
    scale = min(WIDTH / scene.size[1], _MOST_HEIGHT / scene.size[0])
    height, width = scene.size[0] * scale, scene.size[1] * scale
    size = max(1, int(height)), max(1, int(width))
    captions, parts = _Captions(size), []
    marks = list(_framed(layer, scale, width, height))
    for area in layer.areas.values():
        captions.is_taken |= resized(area, size)
    for mark in marks:
        if mark.stands_out:
            captions.take(_with_room(mark))
    texts = [captions.of_box(mark) for mark in marks]
    if layer.mask is not None:
        image = Markup('<image width="100%" height="100%" preserveAspectRatio="none" href="{}"/>')
        parts.append(image.format(data_url(painted(layer, tints, size), "png")))
        mask = resized(layer.mask, size)
        for label in list(tints)[:_MOST_NAMED_CLASSES]:
            texts.append(captions.of_region(short_name(scene.class_names, label), mask == label))
    parts += map(_box, reversed(marks))  # What stands out is first, and must be drawn last.
    return _SVG.format(f"{width:.2f}", f"{height:.2f}", Markup().join([*parts, *texts]))


def _stroked(shape: Markup, style: LineStyle) -> Markup:
    """Draw a shape on a wider black line, so that it shows on any photo."""
    return Markup(
        '<{0} stroke="#000" stroke-opacity="{1}" stroke-width="{2:g}"/>'
        '<{0} stroke="{3}" stroke-width="{4}" stroke-dasharray="{5}"/>'
    ).format(
        shape,
        1 if style.width > 2 else 0.45,
        style.width + (2.4 if style.width > 2 else 1.4),
        css(style.colour),
        style.width,
        style.dashes or "none",
    )


def _framed(layer: Layer, scale: float, width: float, height: float) -> Iterator[Mark]:
    """Yield a layer's boxes in the SVG's units, each where the middle of its line will be.

    A thick line lies outside its object, unless it would then leave the picture.
    """
    has_wrong = any(mark.role == "wrong" for mark in layer.marks)
    for mark in layer.marks:
        half = LINES[mark.role].width / 2
        # The wrong answer may be in the right place, and both lines must show.
        gap = half * (4 if mark.role == "expected" and has_wrong else mark.stands_out)
        corners = np.multiply(mark.corners, scale) + np.multiply([-1, -1, 1, 1], gap)
        x1, y1, x2, y2 = corners.clip(half, [width - half, height - half] * 2).tolist()
        yield mark._replace(corners=(x1, y1, x2, y2))


def _ring(mark: Mark) -> tuple[float, float] | None:
    """Return the middle of the ring around a box that is too small to stand out without one."""
    x1, y1, x2, y2 = mark.corners
    is_tiny = mark.stands_out and max(x2 - x1, y2 - y1) < _TINY
    return ((x1 + x2) / 2, (y1 + y2) / 2) if is_tiny else None


def _box(mark: Mark) -> Markup:
    style, (x1, y1, x2, y2) = LINES[mark.role], mark.corners
    rectangle = Markup('rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"')
    shapes = [rectangle.format(x1, y1, x2 - x1, y2 - y1)]
    if middle := _ring(mark):
        shapes.append(Markup('circle cx="{:.1f}" cy="{:.1f}" r="{}"').format(*middle, _RING))
    return Markup('<g data-role="{}" pointer-events="stroke"><title>{}</title>{}</g>').format(
        mark.role, escape_controls(mark.caption), Markup().join(_stroked(s, style) for s in shapes)
    )


def _with_room(mark: Mark) -> Rectangle:
    """Return a box with the room that its line and its ring take."""
    middle = _ring(mark)
    x1, y1, x2, y2 = (*middle, *middle) if middle else mark.corners
    room = LINES[mark.role].width * mark.stands_out + (_RING if middle else 0)
    return x1 - room, y1 - room, x2 + room, y2 + room


class _Captions:
    """Places captions within a picture, off the subject and off each other.

    A caption that fits nowhere is left out. Its box still has it as a tooltip.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        self.is_taken = np.zeros(size, bool)

    def take(self, corners: Rectangle) -> None:
        self.is_taken[self._cells(corners)] = True

    def of_box(self, mark: Mark) -> Markup:
        """Return a box's caption, at the first free place on its edge."""
        font = _LOUD_FONT if mark.stands_out else _QUIET_FONT
        text, width, height = _measured(mark.caption, font)
        x1, y1, x2, y2 = _with_room(mark)
        if not mark.stands_out and width > 2.5 * (x2 - x1):
            return Markup()  # It would not be clear which box such a caption belongs to.
        places = [(x1, y1 - height - 1), (x1, y2 + 1)]
        if mark.stands_out:
            places += [(x, y) for x in (x2 + 1, x1 - width - 1) for y in (y1, y2 - height)]
            # Another box that stands out, or its caption, may be in the way.
            for gap in range(4, 3 * height, 4):
                places += [(x1, y1 - height - gap), (x1, y2 + gap), (x2 + gap, y1)]
                places.append((x1 - width - gap, y1))
        elif x2 - x1 > width and y2 - y1 > 3 * height:  # Inside, it would hide a small object.
            places.insert(1, (x1, y1))
        return self._place(text, font, LINES[mark.role].colour, places)

    def of_region(self, name: str, region: NDArray[np.bool_]) -> Markup:
        """Return a quiet caption in the middle of a class's pixels, or beside a small region."""
        if not region.any():
            return Markup()
        text, width, height = _measured(name, _QUIET_FONT)
        x, y, depth = deepest_point(region)
        if depth < 1.5 * height:
            self.is_taken |= region
        steps = sorted(range(-3 * height, 3 * height, 2), key=abs)
        places = ((x - width / 2, y - height / 2 + step) for step in steps)
        return self._place(text, _QUIET_FONT, WHITE, places)

    def _place(
        self, text: str, font: int, colour: Colour, places: Iterable[tuple[float, float]]
    ) -> Markup:
        _, width, height = _measured(text, font)
        for x, y in self._free(places, width, height) if text else ():
            self.take((x, y, x + width, y + height))
            is_loud = font == _LOUD_FONT
            return Markup(
                '<g class="caption"><rect x="{:.1f}" y="{:.1f}" width="{}" height="{}" fill="{}"/>'
                '<text x="{:.1f}" y="{:.1f}" font-size="{}" textLength="{}" '
                'lengthAdjust="spacingAndGlyphs" style="fill:{};font-weight:{}">{}</text></g>'
            ).format(
                *(x, y, width, height, css(colour) if is_loud else "#000000a0"),
                *(x + 2, y + font - 1, font, width - 4),
                *(("#000", 700) if is_loud else (css(colour), 400)),
                text,
            )
        return Markup()

    def _free(
        self, places: Iterable[tuple[float, float]], width: int, height: int
    ) -> Iterator[tuple[float, float]]:
        """Move each top left corner so that its caption is in the picture. Yield the free ones."""
        most_y, most_x = self.is_taken.shape[0] - height, self.is_taken.shape[1] - width
        for left, top in places if min(most_x, most_y) >= 0 else ():
            x, y = min(max(left, 0), most_x), min(max(top, 0), most_y)
            if not self.is_taken[self._cells((x, y, x + width, y + height))].any():
                yield x, y

    @staticmethod
    def _cells(corners: Rectangle) -> tuple[slice, slice]:
        x1, y1, x2, y2 = (max(0, value) for value in corners)
        return slice(int(y1), math.ceil(y2)), slice(int(x1), math.ceil(x2))


def _measured(caption: str, font: int) -> tuple[str, int, int]:
    """Return a caption as it is shown, with its width and height. A long one loses its middle."""
    text = escape_controls(caption)
    if cell_len(text) > _MOST_CHARACTERS:
        end = text.rpartition(" ")[2][-11:] if " " in text else ""
        text = f"{set_cell_size(text, _MOST_CHARACTERS - 2 - cell_len(end))}… {end}".strip()
    return text, math.ceil(cell_len(text) * font * _CHARACTER_WIDTH) + 4, font + 3
