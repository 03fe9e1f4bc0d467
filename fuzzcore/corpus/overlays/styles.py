"""How each part of an overlay looks, and what a legend calls it.

Yellow and magenta are kept for what a finding is about. They differ in brightness, and their lines
and areas differ in pattern, so no reader has to tell hues apart.
"""

from typing import NamedTuple

Colour = tuple[int, int, int]
YELLOW, MAGENTA, SKY, WHITE = (255, 225, 0), (255, 60, 190), (110, 200, 255), (255, 255, 255)
#: The tints of a mask's classes. The first is the subject's.
TINTS = (0, 114, 255), (0, 190, 140), (240, 120, 20), (130, 90, 220), (0, 220, 240), (150, 90, 40)


class LineStyle(NamedTuple):
    """The look of a box. Lengths are in screen pixels, when its picture has the usual size."""

    meaning: str
    colour: Colour
    width: float
    dashes: str = ""


LINES = {
    "subject": LineStyle("what the finding is about", YELLOW, 3),
    "expected": LineStyle("where it should be", YELLOW, 3, "7 4"),
    "wrong": LineStyle("the wrong answer", MAGENTA, 3),
    "found": LineStyle("other answers", SKY, 1.2),
    "tested": LineStyle("other labels", WHITE, 1.2),
    "untested": LineStyle("not tested", WHITE, 1.2, "1.2 3"),
    "difficult": LineStyle("difficult", WHITE, 1.2, "7 3 1.2 3"),
    "crowd": LineStyle("crowd", WHITE, 1.2, "12 6"),
}


class AreaStyle(NamedTuple):
    """The look of a part of a mask."""

    meaning: str
    colour: Colour
    is_striped: bool


AREAS = {
    "class": AreaStyle("the finding's class", TINTS[0], False),
    "lost": AreaStyle("area lost", YELLOW, True),
    "gained": AreaStyle("area gained", MAGENTA, False),
    "ignored": AreaStyle("no class", (150, 150, 150), True),
}


def css(colour: Colour) -> str:
    """Return a colour as #RRGGBB."""
    return "#{:02x}{:02x}{:02x}".format(*colour)
