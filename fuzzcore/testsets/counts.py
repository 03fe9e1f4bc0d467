"""Parsing the flags that take a positive count: --top, --mutants and --steps."""

from collections.abc import Callable
from contextlib import suppress

from fuzzcore.errors import InputError
from fuzzcore.util.parsing import parse_count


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
