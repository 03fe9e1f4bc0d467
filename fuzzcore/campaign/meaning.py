"""A component's options in one form, however they were typed, and with their defaults."""

import math
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

from fuzzcore.paths import without_folders
from fuzzcore.registry.options import REQUIRED, Choice, options_of
from fuzzcore.units import parse_number


def option_values(choice: Choice) -> dict[str, Any]:
    """As JSON. Left out are other objects, and defaults with a path, which differ by machine."""
    known = [option for option in options_of(choice.offer).values() if option.parameter]
    defaults = {
        option.parameter: option.default
        for option in known
        if option.default is not REQUIRED and without_folders(text := str(option.default)) == text
    }
    values = {}
    for name, value in (defaults | choice.options).items():
        with suppress(TypeError):
            values[str(name).rstrip("_")] = _plain(value)
    return values


def _plain(value: object) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | PurePath):
        return _plain_text(str(value))
    if isinstance(value, list | tuple | set | frozenset):
        items: Iterable[Any] = map(_plain, value)
        return list(items) if isinstance(value, list | tuple) else sorted(items, key=str)
    raise TypeError


def _plain_text(text: str) -> Any:
    """Text may stand for numbers that the component parses itself, or for a file."""
    with suppress(ValueError):
        return [parse_number(part) for part in text.split(":")]
    return without_folders(text)
