"""`--features`: what each column of a table may be."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fuzzcore.errors import InputError, log
from fuzzcore.inputs.text import read_text

Kind = Literal["real", "integer", "categorical"]

_KINDS = {"float": "real", "continuous": "real", "number": "real", "int": "integer"}
_KINDS |= {"bin": "integer", "ordinal": "integer", "category": "categorical"}
_FORM = (
    'Write {"age": {"type": "integer", "min": 17, "max": 90}, "sex": {"type": "categorical", '
    '"values": ["Female", "Male"], "frozen": true}}, in the order in which the model takes them.'
)
_Bound = Annotated[float, Field(ge=-1e38, le=1e38)]


@dataclass(frozen=True)
class Feature:
    """One column. What is None is taken from the seeds."""

    name: str
    kind: Kind | None = None
    low: float | None = None
    high: float | None = None
    #: The names of its categories, the first of which has the number `low`.
    values: Sequence[str] = ()
    frozen: bool = False

    def text(self, value: float) -> str:
        if self.values and self.kind != "real":
            return self.values[int(value - (self.low or 0))]
        return np.format_float_positional(np.float32(value), trim="-")


class _Written(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    type: Annotated[
        Kind | None,
        BeforeValidator(lambda kind: _KINDS.get(word := str(kind).strip().lower(), word)),
    ] = None
    min: _Bound | None = None
    max: _Bound | None = None
    values: list[str] = []
    frozen: bool = False
    #: For people only.
    bin_width: float | None = None
    description: str = ""


def read_features(source: object) -> list[Feature]:
    """From a JSON file, or from what such a file holds."""
    place, written = "features", source
    if isinstance(source, str | os.PathLike):
        place = os.fspath(source)
        try:
            written = json.loads(read_text(place, "features file"), object_pairs_hook=_once_each)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place} is not valid JSON: {error}.", _FORM) from None
    if not (isinstance(written, Mapping) and written):
        raise InputError(f"{place} names no features.", _FORM)
    features = []
    for name, facts in written.items():
        try:
            features.append(_feature(str(name), facts))
        except ValueError as error:
            reason = str(error)
            if isinstance(error, ValidationError):
                problem = error.errors()[0]
                reason = f"'{problem['loc'][0]}': {problem['msg'].lower()}"
            raise InputError(
                f"the feature '{name}' in {place} is wrong: {reason}.", _FORM
            ) from None
    return features


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(merged := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it has '{max(merged, key=keys.count)}' twice")
    return merged


def _feature(name: str, facts: object) -> Feature:
    if not isinstance(facts, Mapping):
        raise ValueError("it is no table of type, min, max, values and frozen")
    said = _Written.model_validate({str(key).lower(): value for key, value in facts.items()})
    kind, low, high = said.type or ("categorical" if said.values else None), said.min, said.max
    if said.values:
        low = low or 0
        if high not in (None, last := low + len(said.values) - 1):
            raise ValueError(f"its {len(said.values)} values end at {last:g}, and max is {high:g}")
        high = last
    if low is not None and high is not None and low > high:
        raise ValueError("min is above max")
    return Feature(name, kind, low, high, said.values, said.frozen)


def completed(features: Sequence[Feature], x: NDArray[np.float32]) -> list[Feature]:
    """With every bound and kind filled in. Raises InputError for a row that breaks them."""
    if x.shape[1] != len(features):
        raise InputError(
            f"--features describes {len(features)} features, and each seed has {x.shape[1]}.",
            "Describe every feature that the model takes, and not the label.",
        )
    return [_completed(feature, column) for feature, column in zip(features, x.T, strict=True)]


def _completed(feature: Feature, column: NDArray[np.float32]) -> Feature:
    is_whole = column == column.round()
    kind = feature.kind or ("integer" if is_whole.all() else "real")
    low = float(column.min() if feature.low is None else np.float32(feature.low))
    high = float(column.max() if feature.high is None else np.float32(feature.high))
    if kind != "real":
        low, high = float(np.ceil(low)), float(np.floor(high))
    is_valid = (column >= low) & (column <= high) & (is_whole | (kind == "real"))
    if not is_valid.all():
        row, numbers = is_valid.argmin(), "numbers" if kind == "real" else "whole numbers"
        raise InputError(
            f"'{feature.name}' is {column[row]:g} in row {row} of the seeds, but may hold only "
            f"{numbers} from {low:g} to {high:g}. {(~is_valid).sum():,} rows are like that.",
            "If the seeds are scaled already, give them in their own units (or, for an NNet file, "
            "add :normalised to its name). Otherwise mend that feature in --features.",
        )
    return Feature(feature.name, kind, low, high, feature.values, feature.frozen)


#: A change of whole numbers may exceed the radius by this share, which is only rounding.
WHOLE_STEP_TOLERANCE = 1e-6
_NAMES_SHOWN, _BOUNDS_SHOWN = 30, 16


class Fixed(NamedTuple):
    """The features that no mutant changes, by the reason."""

    #: The user froze them, or gave them bounds of no width.
    frozen: list[Feature]
    #: Their bounds came from the seeds, which all have one value.
    constant: list[Feature]
    #: Their smallest change is larger than the radius.
    unreachable: list[Feature]


def without_origins(space: Mapping[str, Any]) -> dict[str, Any]:
    """The facts that say which inputs exist, without those on where the bounds came from."""
    return {key: value for key, value in space.items() if key != "inferred"}


def fixed_features(space: Mapping[str, Any], norm: str, radius: float | None) -> Fixed:
    """`radius` is None where nothing keeps to a ball."""
    fixed, inferred = Fixed([], [], []), set(space.get("inferred", ()))
    for column, feature in enumerate(_features(space)):
        if feature.frozen:
            fixed.frozen.append(feature)
        elif feature.low == feature.high:
            (fixed.constant if column in inferred else fixed.frozen).append(feature)
        elif radius is not None and _least_step(feature, norm) > radius * (
            1 + WHOLE_STEP_TOLERANCE
        ):
            fixed.unreachable.append(feature)
    return fixed


def domain_words(space: Mapping[str, Any], norm: str, radius: float | None) -> str:
    """The sentences that follow a claim, each after a blank. Images need none."""
    if space["kind"] != "features":
        return " Bounds: every value 0 to 1." if len(space["shape"]) == 1 else ""
    fixed, inferred = fixed_features(space, norm, radius), set(space.get("inferred", ()))
    bounds: dict[bool, list[str]] = {True: [], False: []}
    for column, feature in enumerate(_features(space)):
        if not feature.frozen and feature.low != feature.high:
            whole = " (whole)" if feature.kind == "integer" else ""
            ends = f"{_number(feature.low)} to {_number(feature.high)}"
            bounds[column in inferred].append(f"{feature.name} {ends}{whole}")
    lists = {
        "These features are frozen": _names(fixed.frozen),
        "These features are constant among the seeds, and so frozen": _names(fixed.constant),
        "These features are frozen in a ball this small": _names(fixed.unreachable),
        "Features keep to bounds from the seeds' range": _listed(bounds[True], _BOUNDS_SHOWN),
        "Features keep to their bounds": _listed(bounds[False], _BOUNDS_SHOWN),
    }
    return "".join(f" {title}: {items}." for title, items in lists.items() if items)


def warn_of_fixed_features(space: Mapping[str, Any], norm: str, radius: float | None) -> None:
    """Name the features that cannot change, although the user did not freeze them."""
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


def _features(space: Mapping[str, Any]) -> list[Feature]:
    return [Feature(**feature) for feature in space.get("features", ())]


def _least_step(feature: Feature, norm: str) -> float:
    """The distance of the smallest change of a feature whose bounds differ."""
    if feature.kind == "categorical" or norm == "l0":
        return 1
    return 0 if feature.kind == "real" else 1 / ((feature.high or 0) - (feature.low or 0))


def _number(bound: float | None) -> str:
    """With all the digits that float32 needs, since a rounded bound could exclude a finding."""
    value = np.float32(bound)
    is_short = value == 0 or 1e-6 < abs(value) < 1e15
    return np.format_float_positional(value, trim="-") if is_short else str(value)


def _names(features: Sequence[Feature]) -> str:
    return _listed([feature.name for feature in features], _NAMES_SHOWN)


def _listed(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f", and {len(items) - most:,} more" * (len(items) > most))
