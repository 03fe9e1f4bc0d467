"""Numbers as users type them. Each parser raises ValueError with the forms that it takes."""

import math
import re
from datetime import timedelta

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME_WORDS = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hour": "h", "day": "d"}


def parse_number(value: object) -> float:
    """A finite number, which may be written as a fraction."""
    try:
        top, slash, bottom = str(value).partition("/")
        number = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("write a number, such as 0.5 or 4/255")
    return number


def parse_count(value: object) -> int:
    """A whole number: 200000, 200_000 or 2e5."""
    text = str(value).strip()
    try:
        if re.fullmatch(r"[+-]?\d+", text):
            return int(text)  # exact, however large
        if (number := parse_number(text)).is_integer():
            return int(number)
    except ValueError:
        pass
    raise ValueError("write a whole number, such as 200000 or 2e5")


def parse_seconds(value: object) -> float:
    """A time: 90, 90s, 10m, 2h or 1d."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    text = str(value).strip().lower()
    unit = text[-1:] if text[-1:] in _SECONDS else ""
    try:
        return parse_number(text.removesuffix(unit)) * _SECONDS[unit]
    except ValueError:
        raise ValueError("write a time, such as 90, 90s, 10m, 2h or 1d") from None


def parse_rate(value: object) -> float:
    """So many a second: 10, 10/s, 600/m or 1000/h."""
    count, _, unit = str(value).strip().lower().rpartition("/")
    try:
        if count and (unit := _TIME_WORDS.get(unit, unit)) in _SECONDS:
            return parse_number(count) / _SECONDS[unit]
        return parse_number(value)
    except ValueError:
        raise ValueError("write a rate, such as 10/s, 600/m or 1000/h") from None


def parse_share(value: object) -> float:
    """A share of a whole: 0.05 or 5%."""
    text = str(value).strip()
    try:
        share = parse_number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise ValueError("write a share between 0 and 1, such as 0.05, or a percentage, such as 5%")
    return share


def rounded_up(number: float) -> int:
    """A budget to suggest: at least 10, with no more than two digits before the zeros."""
    grain = 10 ** max(1, len(str(math.ceil(number))) - 2)
    return int(max(1, math.ceil(number / grain)) * grain)


def shape_text(shape: tuple[int | None, ...]) -> str:
    """A shape for messages: 1x28x28. A free dimension shows as '?'."""
    return "x".join("?" if size is None else str(size) for size in shape) or "a single number"
