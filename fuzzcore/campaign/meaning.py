"""A component's options in one form, however they were typed, and with their defaults."""

import math
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from pathlib import PurePath, PureWindowsPath
from typing import Any

from fuzzcore.registry.options import REQUIRED, Choice, options_of
from fuzzcore.units import parse_number


def option_values(choice: Choice) -> dict[str, Any]:
    """JSON that names no folder. A default that is some other object is left out."""
    known = [option for option in options_of(choice.offer).values() if option.parameter]
    defaults = {o.parameter: o.default for o in known if o.default is not REQUIRED}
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
    return PureWindowsPath(text).name if "/" in text or "\\" in text else text
