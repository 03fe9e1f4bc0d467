"""What limits a search besides its radius: the features' bounds, and those that cannot change.

Every function takes `Space.facts()`, so that a corpus can be described without torch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuzzcore.errors import log
from fuzzcore.inputs.features import Feature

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
