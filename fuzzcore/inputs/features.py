"""The features of a table: reading `--features`, and describing which features can change.

Besides the radius, a search is limited by the features' bounds and by the features that cannot
change. The functions that describe these limits take the input space as it is stored in JSON, so
that a corpus can be described without torch.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fuzzcore.errors import InputError, log
from fuzzcore.inputs.text import as_number, read_text

Kind = Literal["real", "integer", "categorical"]

#: A change of whole numbers may exceed the radius by this share, to allow for rounding.
WHOLE_STEP_TOLERANCE = 1e-6

#: Other words that a features file may use for each kind of feature.
_KIND_SYNONYMS = {
    "float": "real",
    "continuous": "real",
    "number": "real",
    "int": "integer",
    "bin": "integer",
    "ordinal": "integer",
    "category": "categorical",
}
_NAMES_SHOWN, _BOUNDS_SHOWN = 30, 16
_EXAMPLE_HINT = (
    'Write {"age": {"type": "integer", "min": 17, "max": 90}, "sex": {"type": "categorical", '
    '"values": ["Female", "Male"], "frozen": true}}, in the order in which the model takes them.'
)
_Bound = Annotated[float, Field(ge=-1e38, le=1e38)]


@dataclass(frozen=True)
class Feature:
    """One column of a table, and the values that it may take.

    A kind or a bound that is None is taken from the seeds.

    Attributes:
        name: The column's name.
        kind: "real", "integer" or "categorical". The last two hold whole numbers only, unless
            `numbers` lists others. Any change of a category counts as a distance of 1.
        low: The least value, in the feature's own units.
        high: The greatest value.
        values: The names of the categories. The first has the number `low`, and the rest follow.
        frozen: Whether every mutant keeps its seed's value.
        numbers: The only values that the feature may take, in ascending order. It is empty if the
            kind and the bounds say which those are.
    """

    name: str
    kind: Kind | None = None
    low: float | None = None
    high: float | None = None
    values: Sequence[str] = ()
    frozen: bool = False
    numbers: Sequence[float] = ()

    def text(self, value: float) -> str:
        """Return a value as a user would write it: a category's name, or else the number.

        Args:
            value: A valid value of this feature, in its own units.
        """
        if self.values and self.kind != "real":
            return self.values[int(value - (self.low or 0))] or "missing"
        return np.format_float_positional(np.float32(value), trim="-")


def _standard_kind(kind: object) -> str:
    word = str(kind).strip().lower()
    return _KIND_SYNONYMS.get(word, word)


class _FeatureEntry(BaseModel):
    """One feature as a features file describes it."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    type: Annotated[Kind | None, BeforeValidator(_standard_kind)] = None
    min: _Bound | None = None
    max: _Bound | None = None
    values: list[str] = []
    frozen: bool = False
    #: These two keys are allowed as notes, and have no effect.
    bin_width: float | None = None
    description: str = ""


def read_features(source: object) -> list[Feature]:
    """Return the features in a JSON file, or in a mapping of the same form."""
    origin, entries = "features", source
    if isinstance(source, str | os.PathLike):
        origin = os.fspath(source)
        try:
            entries = json.loads(read_text(origin, "features file"), object_pairs_hook=_unique_keys)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin} is not valid JSON: {error}.", _EXAMPLE_HINT) from None
    if not (isinstance(entries, Mapping) and entries):
        raise InputError(f"{origin} names no features.", _EXAMPLE_HINT)
    features = []
    for name, entry in entries.items():
        try:
            features.append(_parse_feature(str(name), entry))
        except ValueError as error:
            reason = str(error)
            if isinstance(error, ValidationError):
                problem = error.errors()[0]
                reason = f"'{problem['loc'][0]}': {problem['msg'].lower()}"
            raise InputError(
                f"the feature '{name}' in {origin} is wrong: {reason}.", _EXAMPLE_HINT
            ) from None
    return features


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and raise if a key is repeated. `json` would silently keep the last."""
    if len(merged := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it has '{max(merged, key=keys.count)}' twice")
    return merged


def _parse_feature(name: str, entry: object) -> Feature:
    """Return the feature that one entry of a features file describes, or raise `ValueError`."""
    if not isinstance(entry, Mapping):
        raise ValueError("it is no table of type, min, max, values and frozen")
    entry = {str(key).lower(): value for key, value in entry.items()}
    parsed = _FeatureEntry.model_validate(entry)
    kind, low, high = parsed.type, parsed.min, parsed.max
    if parsed.values and all(isinstance(value, Real) for value in entry["values"]):
        own = numeric_feature(
            Feature(name, kind or "categorical", frozen=parsed.frozen), entry["values"]
        )
        given = [(low, own.low), (high, own.high)]
        if all(bound is None or np.float32(bound) == np.float32(end) for bound, end in given):
            return own
        log.info(
            f"the values of '{name}' reach the model numbered from {low or 0:g}, as its min and "
            "max ask. Leave those out to give the model the values themselves."
        )
    elif parsed.values and low is None and None not in map(as_number, parsed.values):
        log.info(
            f"the values of '{name}' are in quotes, so they are names, and reach the model "
            "numbered from 0. Without quotes, the model gets the values themselves."
        )
    if parsed.values:
        kind, low = kind or "categorical", low or 0
        high = low + len(parsed.values) - 1
        if parsed.max not in (None, high):
            raise ValueError(
                f"its {len(parsed.values)} values end at {high:g}, and max is {parsed.max:g}"
            )
    if low is not None and high is not None and low > high:
        raise ValueError("min is above max")
    return Feature(name, kind, low, high, parsed.values, parsed.frozen)


def numeric_feature(feature: Feature, values: Iterable[float]) -> Feature:
    """Return the feature, limited to these values. Raise `ValueError` if float32 loses any."""
    exact = sorted(set(map(float, values)))
    with np.errstate(over="ignore"):
        numbers = np.array(exact, np.float32).tolist()
    for value, number in zip(exact, numbers, strict=True):
        if not np.isfinite(number) or (value.is_integer() and number != value):
            raise ValueError(f"float32 cannot hold its value {value:.17g}")
    if len(set(numbers)) < len(numbers):
        raise ValueError("some of its values are equal in float32")
    low, high = numbers[0], numbers[-1]
    are_whole = all(number.is_integer() for number in numbers)
    if are_whole and high - low == len(numbers) - 1 and feature.kind != "real":
        return replace(feature, low=low, high=high, values=[f"{number:.0f}" for number in numbers])
    return replace(feature, low=low, high=high, numbers=numbers)


def features_file(stored: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the features of a stored space in the form that `--features` reads."""
    entries = {}
    for feature in (Feature(**each) for each in stored):
        entry: dict[str, Any] = {"type": feature.kind, "min": feature.low, "max": feature.high}
        entry["frozen"] = feature.frozen
        if feature.numbers:
            entry["values"] = [float(str(np.float32(number))) for number in feature.numbers]
        elif feature.values:
            entry["values"] = feature.values
        entries[feature.name] = entry
    return entries


def complete_features(features: Sequence[Feature], x: NDArray[np.float32]) -> list[Feature]:
    """Return the features with every missing kind and bound taken from the seeds `x`.

    Raise `InputError` if a row of `x`, which is `[seeds, features]`, does not fit the features.
    """
    if x.shape[1] != len(features):
        raise InputError(
            f"--features describes {len(features)} features, and each seed has {x.shape[1]}.",
            "Describe every feature that the model takes, and not the label.",
        )
    return [
        _complete_feature(feature, column) for feature, column in zip(features, x.T, strict=True)
    ]


def _complete_feature(feature: Feature, column: NDArray[np.float32]) -> Feature:
    if feature.numbers:
        return _require_listed(feature, column)
    is_whole = column == column.round()
    kind = feature.kind or ("integer" if is_whole.all() else "real")
    low = float(column.min() if feature.low is None else np.float32(feature.low))
    high = float(column.max() if feature.high is None else np.float32(feature.high))
    if kind != "real":
        low, high = float(np.ceil(low)), float(np.floor(high))
    is_valid = (column >= low) & (column <= high) & (is_whole | (kind == "real"))
    if not is_valid.all():
        row = is_valid.argmin()
        numbers = "numbers" if kind == "real" else "whole numbers"
        raise InputError(
            f"'{feature.name}' is {column[row]:g} in row {row} of the seeds, but may hold only "
            f"{numbers} from {low:g} to {high:g}. {(~is_valid).sum():,} rows are like that.",
            "If the seeds are scaled already, give them in their own units (or, for an NNet file, "
            "add :normalised to its name). Otherwise fix that feature in --features.",
        )
    return Feature(feature.name, kind, low, high, feature.values, feature.frozen)


def _require_listed(feature: Feature, column: NDArray[np.float32]) -> Feature:
    """Return a feature that has `numbers`, with its bounds. Raise if a seed has another value."""
    numbers = np.unique(np.array(feature.numbers, np.float32))
    is_valid = np.isin(column, numbers)
    listed = numbers.tolist()
    feature = replace(
        feature, kind=feature.kind or "categorical", low=listed[0], high=listed[-1], numbers=listed
    )
    if not is_valid.all():
        row = is_valid.argmin()
        raise InputError(
            f"'{feature.name}' is {column[row]:g} in row {row} of the seeds, but may hold only "
            f"{_listed(feature)}. {(~is_valid).sum():,} rows are like that.",
            "List all of that feature's `values` in --features.",
        )
    return feature


class FixedFeatures(NamedTuple):
    """The features that no mutant changes, grouped by the reason."""

    #: The user froze these features, or gave them equal bounds.
    frozen: list[Feature]
    #: These features took their bounds from the seeds, in which they have only one value.
    constant: list[Feature]
    #: The smallest change of these features is larger than the radius.
    unreachable: list[Feature]


def without_inferred(space: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored space without its record of which bounds came from the seeds."""
    return {key: value for key, value in space.items() if key not in ("inferred", "given")}


def inferred_parts(space: Mapping[str, Any], column: int) -> set[str]:
    """Return which of "kind", "low" and "high" a stored space took from the seeds for a feature."""
    if column not in space.get("inferred", ()):
        return set()
    return {"kind", "low", "high"}.difference(space.get("given", {}).get(str(column), ()))


def declared_features(space: Mapping[str, Any]) -> list[Feature]:
    """Return the features of a stored space without what it took from the seeds."""
    return [
        Feature(**feature | dict.fromkeys(inferred_parts(space, column)))
        for column, feature in enumerate(space.get("features", ()))
    ]


def fixed_features(space: Mapping[str, Any], norm: str, radius: float | None) -> FixedFeatures:
    """Return the features that cannot change, grouped by the reason.

    `space` is the input space as a corpus stores it. `radius` is None if no mutator is limited to a
    ball.
    """
    fixed, inferred = FixedFeatures([], [], []), set(space.get("inferred", ()))
    largest_step = np.inf if radius is None else radius * (1 + WHOLE_STEP_TOLERANCE)
    for column, feature in enumerate(_stored_features(space)):
        is_constant = feature.low == feature.high
        if feature.frozen or (is_constant and column not in inferred):
            fixed.frozen.append(feature)
        elif is_constant:
            fixed.constant.append(feature)
        elif _least_step(feature, norm) > largest_step:
            fixed.unreachable.append(feature)
    return fixed


def describe_bounds(space: Mapping[str, Any], norm: str, radius: float | None) -> str:
    """Return sentences that state the features' bounds and the fixed features, to end a claim.

    Each sentence begins with a space. For images the result is empty.
    """
    if space["kind"] != "features":
        return "" if space["input"] == "image" else " Bounds: every value 0 to 1."
    fixed, inferred = fixed_features(space, norm, radius), set(space.get("inferred", ()))
    from_seeds: list[str] = []
    from_user: list[str] = []
    for column, feature in enumerate(_stored_features(space)):
        if not feature.frozen and feature.low != feature.high:
            whole = " (whole)" if feature.kind == "integer" else ""
            ends = f"{_bound_text(feature.low)} to {_bound_text(feature.high)}"
            bounds = from_seeds if column in inferred else from_user
            allowed = f"({_listed(feature)})" if feature.numbers else ends + whole
            bounds.append(f"{feature.name} {allowed}")
    lists = {
        "These features are frozen": _names(fixed.frozen),
        "These features are constant among the seeds, and so frozen": _names(fixed.constant),
        "These features are frozen in a ball this small": _names(fixed.unreachable),
        "Features keep to bounds from the seeds' range": join_first(from_seeds, _BOUNDS_SHOWN),
        "Features keep to their bounds": join_first(from_user, _BOUNDS_SHOWN),
    }
    return "".join(f" {title}: {items}." for title, items in lists.items() if items)


def warn_of_fixed_features(space: Mapping[str, Any], norm: str, radius: float | None) -> None:
    """Warn about the features that cannot change, although the user did not freeze them."""
    fixed = fixed_features(space, norm, radius)
    if fixed.constant:
        log.warning(
            "features that are constant among the seeds are frozen, and so are not tested: "
            f"{_names(fixed.constant)}.\n"
            'To test them, give each a "min" and a "max" with --features, or add seeds in which '
            'they differ. If they never change, mark them "frozen" there.'
        )
    if fixed.unreachable:
        needed = max(_least_step(feature, norm) for feature in fixed.unreachable)
        log.warning(
            "categories and whole numbers whose smallest change exceeds the radius are frozen in "
            f"the ball, and so are not tested there: {_names(fixed.unreachable)}.\n"
            f"To test them, pass a --radius of at least {needed:.7g}, or search with --norm l0. "
            'If they never change, mark them "frozen" with --features.'
        )


def _stored_features(space: Mapping[str, Any]) -> list[Feature]:
    return [Feature(**feature) for feature in space.get("features", ())]


def _least_step(feature: Feature, norm: str) -> float:
    """Return the least distance by which a feature can change, or 0 if it is continuous.

    The feature's bounds must differ.
    """
    if feature.kind == "categorical" or norm == "l0":
        return 1
    if feature.numbers:
        return float(np.diff(feature.numbers).min() / np.ptp(feature.numbers))
    return 0 if feature.kind == "real" else 1 / ((feature.high or 0) - (feature.low or 0))


def _bound_text(bound: float | None) -> str:
    """Format a bound with all its float32 digits. A rounded bound could exclude a finding."""
    value = np.float32(bound)
    is_short = value == 0 or 1e-6 < abs(value) < 1e15
    return np.format_float_positional(value, trim="-") if is_short else str(value)


def _listed(feature: Feature) -> str:
    return join_first(list(map(_bound_text, feature.numbers)), _BOUNDS_SHOWN)


def _names(features: Sequence[Feature]) -> str:
    return join_first([feature.name for feature in features], _NAMES_SHOWN)


def join_first(items: Sequence[str], count: int) -> str:
    """Join the first `count` items with commas, and say how many more there are."""
    more = f", and {len(items) - count:,} more" if len(items) > count else ""
    return ", ".join(items[:count]) + more
