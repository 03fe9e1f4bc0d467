"""Parsing numbers as users type them, and formatting numbers for messages.

Each parser raises a `ValueError` that lists the forms which it takes.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from fuzzcore.errors import InputError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME_WORDS = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hour": "h", "day": "d"}


def parse_number(value: object) -> float:
    """Parse a finite number, which may be written as a fraction."""
    numerator, slash, denominator = str(value).partition("/")
    with suppress(ValueError, ZeroDivisionError):
        number = float(numerator) / float(denominator) if slash else float(numerator)
        if math.isfinite(number):
            return number
    raise ValueError("write a number, such as 0.5 or 4/255")


def parse_count(value: object) -> int:
    """Parse a whole number, such as 200000, 200_000 or 2e5."""
    text = str(value).strip()
    with suppress(ValueError):
        if re.fullmatch(r"[+-]?\d+", text):
            return int(text)  # A float would round a large number.
        if (number := parse_number(text)).is_integer():
            return int(number)
    raise ValueError("write a whole number, such as 200000 or 2e5")


def parse_seconds(value: object) -> float:
    """Parse a duration, such as 90, 90s, 10m, 2h or 1d, into seconds."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    text = str(value).strip().lower()
    unit = text[-1:] if text[-1:] in _SECONDS else ""
    try:
        return parse_number(text.removesuffix(unit)) * _SECONDS[unit]
    except ValueError:
        raise ValueError("write a time, such as 90, 90s, 10m, 2h or 1d") from None


def parse_rate(value: object) -> float:
    """Parse a rate, such as 10, 10/s, 600/m or 1000/h, into a number per second."""
    count, _, unit = str(value).strip().lower().rpartition("/")
    unit = _TIME_WORDS.get(unit, unit)
    try:
        if count and unit in _SECONDS:
            return parse_number(count) / _SECONDS[unit]
        return parse_number(value)
    except ValueError:
        raise ValueError("write a rate, such as 10/s, 600/m or 1000/h") from None


def parse_share(value: object) -> float:
    """Parse a share of a whole, such as 0.05 or 5%, into a number in 0..1."""
    text = str(value).strip()
    with suppress(ValueError):
        share = parse_number(text[:-1]) / 100 if text.endswith("%") else parse_number(text)
        if 0 <= share <= 1:
            return share
    raise ValueError("write a share between 0 and 1, such as 0.05, or a percentage, such as 5%")


def round_up_budget(number: float) -> int:
    """Round a suggested budget up to a multiple of 10 with at most two significant digits."""
    step = 10 ** max(1, len(str(math.ceil(number))) - 2)
    return int(max(1, math.ceil(number / step)) * step)


def shape_text(shape: tuple[int | None, ...]) -> str:
    """Format a shape for a message, as in 1x28x28. A free dimension shows as '?'."""
    return "x".join("?" if size is None else str(size) for size in shape) or "a single number"


def positive_count(
    flag: str,
    value: object,
    parse: Callable[[object], int] = parse_count,
    hint: str = "Write a whole number from 1.",
    most: float = float("inf"),
) -> int:
    """Return the number that `parse` makes of a flag's value. Raise unless it is 1 to `most`."""
    with suppress(ValueError):
        if 0 < (count := parse(value)) <= most:
            return count
    raise InputError(f"--{flag} cannot be {value!r}.", hint)
