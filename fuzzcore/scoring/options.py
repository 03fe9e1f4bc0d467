"""The flags that only `conditions` has, and reading the seeds with the columns of --by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fuzzcore.campaign.seeds import LoadedSeeds, SeedLoader
from fuzzcore.corpus.scores.slices import BY_CLASS
from fuzzcore.errors import InputError
from fuzzcore.settings.declarations import flag_name
from fuzzcore.util.parsing import as_list, parse_count, parse_number, parse_share

_MOST_LEVELS = 1000

#: The columns to slice by: their names in SEEDS, or each name with a value for each row.
Columns = Sequence[Any] | Mapping[str, Any]


@dataclass(frozen=True)
class ConditionOptions:
    """The flags of `conditions` that are no settings of a campaign."""

    levels: int | None
    by: Columns
    fail_below: float | None
    fail_above: float | None

    @classmethod
    def parse(cls, levels: object, by: Any, fail_below: object, fail_above: object) -> Self:
        """Return the options as the user wrote them, or raise `InputError`."""
        given = {"levels": levels, "fail_below": fail_below, "fail_above": fail_above}
        parsers = {"levels": _as_levels, "fail_below": parse_share, "fail_above": _as_error}
        parsed: dict[str, Any] = {}
        for key, value in given.items():
            try:
                parsed[key] = None if value is None else parsers[key](value)
            except ValueError as error:
                hint = f"{str(error)[0].upper()}{str(error)[1:]}."
                raise InputError(f"{flag_name(key)} cannot be {value!r}.", hint) from None
        if hasattr(by, "keys"):  # A DataFrame is no Mapping.
            return cls(by={str(name): by[name] for name in by.keys()}, **parsed)  # noqa: SIM118
        return cls(by=[] if by is None else as_list(by), **parsed)


def _as_levels(value: object) -> int:
    if not 1 <= (levels := parse_count(value)) <= _MOST_LEVELS:
        raise ValueError(f"write a number from 1 to {_MOST_LEVELS:,}")
    return levels


def _as_error(value: object) -> float:
    text = str(value).strip()
    error = parse_number(text[:-1]) / 100 if text.endswith("%") else parse_number(value)
    if error < 0:
        raise ValueError("write the largest error that may pass, such as 0.02")
    return error


class SeedsWithGroups:
    """Reads SEEDS with the columns `by`, when it is called with a loader, and keeps the result."""

    seeds: LoadedSeeds

    def __init__(self, by: Columns) -> None:
        self._by = by

    def __call__(self, loader: SeedLoader) -> LoadedSeeds:
        try:
            self.seeds = loader.seeds(self._by)
        except InputError:
            # `--by class` needs no column if the task has classes.
            if isinstance(self._by, Mapping) or BY_CLASS not in self._by:
                raise
            self.seeds = loader.seeds([name for name in self._by if name != BY_CLASS])
            if not self.seeds.task.has_classes:
                raise
        return self.seeds
