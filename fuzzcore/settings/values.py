"""Parsers for the values of settings, as text from a flag, or as objects from TOML or Python.

Each raises a `ValueError` that says what to write. `util/parsing.py` has those for plain numbers.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fuzzcore.util.parsing import parse_count, parse_number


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


_MODEL_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "weights": as_path,
    "mean": as_numbers,
    "std": as_divisors,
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
            "write MODEL[,weights=FILE][,mean=a:b:c][,std=a:b:c][,size=N]"
            "[,output=KEY][,threshold=T]"
        )
    return given | {key: _MODEL_OPTIONS[key](given[key]) for key in given.keys() - {"model"}}
