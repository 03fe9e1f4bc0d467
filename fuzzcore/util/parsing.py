"""Parsing values as users type them, and formatting numbers for messages.

A value may be text from a flag, or an object from TOML or Python. Each parser raises a `ValueError`
that says what to write.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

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


def score_text(score: float | None, is_error: bool, digits: int = 3) -> str:
    """Format a task's score: as a percentage if it is a share, and "none" for None."""
    if score is None:
        return "none"
    return f"{score:.{digits}g}" if is_error or not 0 <= score <= 1 else f"{score:.{digits - 2}%}"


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


def as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def as_criteria(value: object) -> list[object]:
    """Parse the specs of coverage criteria. "none" stands for an empty list."""
    specs = as_list(value)
    if "none" in specs and len(specs) > 1:
        raise ValueError("none cannot stand beside a criterion")
    return [spec for spec in specs if spec != "none"]


def as_globs(value: object) -> list[str]:
    """Parse a list whose items may each hold several patterns, with commas between them."""
    parts = (part.strip() for item in as_list(value) for part in str(item).split(","))
    return list(filter(None, parts))


def as_numbers(value: Any) -> list[float]:
    """Parse a number, an array, or text such as "0.5,0.4,0.4" or "0.5:0.4:0.4"."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    parts = re.split(r"\s*[,:]\s*|\s+", value.strip(" []()")) if isinstance(value, str) else value
    return [parse_number(part) for part in as_list(parts)]


def as_number_or_numbers(value: object) -> float | list[float]:
    """Parse a number, or several. A list of one number is that number."""
    numbers = as_numbers(value)
    return numbers if len(numbers) > 1 else parse_number(next(iter(numbers), None))


def as_divisors(value: object) -> list[float]:
    numbers = as_numbers(value)
    if min(numbers, default=0) <= 0:
        raise ValueError("every value must be above 0")
    return numbers


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("write a path")
    return Path(value).expanduser()


def as_size(value: object) -> int:
    if (size := parse_count(value)) < 1:
        raise ValueError("a size must be at least 1")
    return size


def as_sides(value: object) -> tuple[int, int]:
    """Parse a height and a width, or one size for both."""
    sides = re.split(r"\s*[x,:]\s*", value.strip().lower()) if isinstance(value, str) else value
    sizes = list(map(as_size, as_list(sides)))
    if len(sizes) not in (1, 2):
        raise ValueError("write one size, such as 224, or height and width, such as 240x320")
    return sizes[0], sizes[-1]


def in_lower_case(value: object) -> str:
    return str(value).strip().lower()


def as_label(value: object) -> str:
    """Return the name of the labels' column. A list of names is joined with commas."""
    return ",".join(map(str, as_list(value)))


def _as_switch(value: object) -> bool:
    if in_lower_case(value) not in ("true", "false"):
        raise ValueError("write true or false")
    return in_lower_case(value) == "true"


_MODEL_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "weights": as_path,
    "mean": as_numbers,
    "std": as_divisors,
    "bgr": _as_switch,
    "size": as_size,
    "output": str,
    "threshold": parse_number,
}


def as_models(value: object) -> list[dict[str, Any]]:
    """Parse models. Each is `MODEL,key=value,...`, a module, or a table with the key `model`."""
    return [_as_model(item) for item in as_list(value)]


def _as_model(value: object) -> dict[str, Any]:
    given = dict(value) if isinstance(value, Mapping) else {"model": value}
    if isinstance(value, str):
        given["model"], *options = re.split(r",\s*(?=\w+\s*=)", value)
        given |= {key.strip(): text.strip() for key, _, text in (o.partition("=") for o in options)}
    if "model" not in given or given.keys() - {"model", *_MODEL_OPTIONS}:
        raise ValueError(
            "write MODEL[,weights=FILE][,mean=a:b:c][,std=a:b:c][,bgr=true][,size=N]"
            "[,output=KEY][,threshold=T]"
        )
    return given | {key: _MODEL_OPTIONS[key](given[key]) for key in given.keys() - {"model"}}
