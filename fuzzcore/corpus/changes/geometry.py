"""Distances between stored inputs, and the bounds of a table. `inputs/ball.py` needs torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.header import Header
from fuzzcore.inputs.features import inferred_parts, without_inferred

Space = Mapping[str, Any]

#: The most values in a temporary array.
_BLOCK_VALUES = 2**22
#: The error of a squared distance from a float32 matrix product, relative to the squared lengths.
_PRODUCT_ERROR = 1e-4


def distances(header: Header, inputs: NDArray[Any], seeds: NDArray[Any]) -> NDArray[np.float64]:
    """Return the distance of each input from the seed in the same row. Both are in stored form."""
    space, norm = header.space, header.settings["norm"]
    change = (inputs.astype(np.float64) - seeds).reshape(len(inputs), -1) / _spans(space)
    if features := space.get("features"):
        is_category = [feature["kind"] == "categorical" for feature in features]
        change = np.where(is_category, np.sign(change), change)
    order = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}[norm]
    return np.asarray(np.linalg.norm(change, order, axis=1))


def neighbours(header: Header, seeds: NDArray[Any], ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return `[seeds]`: True for each seed whose ball may overlap that of another seed in `ids`."""
    gaps = least_gaps(header, seeds, ids, np.arange(len(seeds)))
    return np.asarray(gaps <= min(2 * header.settings["radius"], np.finfo(np.float32).max))


def least_gaps(
    header: Header, seeds: NDArray[Any], ids: NDArray[np.int64], groups: NDArray[Any]
) -> NDArray[np.float32]:
    """Return `[seeds]`: a lower bound on the distance to the seeds `ids` of the other `groups`."""
    gaps = np.full(len(seeds), np.inf, np.float32)
    for rows, columns, bounds in _lower_bounds(header, seeds, seeds[ids]):
        bounds[groups[rows, None] == groups[ids[columns]]] = np.inf
        gaps[rows] = np.minimum(gaps[rows], bounds.min(1))
    return gaps


def near_any(
    header: Header, inputs: NDArray[Any], seeds: NDArray[Any], radii: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Return `[inputs]`: True for each input that has one of the seeds within its own radius."""
    is_within, radii = np.zeros(len(inputs), np.bool_), radii * (1 + _PRODUCT_ERROR)
    for some, others, bounds in _lower_bounds(header, inputs, seeds):
        pairs = np.argwhere(bounds <= radii[some, None]) + np.array([some.start, others.start])
        for part in _blocks(len(pairs), _BLOCK_VALUES // inputs[0].size):
            rows, columns = pairs[part].T
            is_within[rows[distances(header, inputs[rows], seeds[columns]) <= radii[rows]]] = True
    return is_within


def _lower_bounds(
    header: Header, ours: NDArray[Any], theirs: NDArray[Any]
) -> Iterator[tuple[slice, slice, NDArray[np.float32]]]:
    """Yield blocks of `ours` and of `theirs`, with a lower bound on the distance of each pair.

    The bounds follow from the L2 distance, which a matrix product gives.
    """
    size, norm = ours[0].size, header.settings["norm"]
    origin = [feature["low"] for feature in header.space.get("features", ())] or 0
    rows = _BLOCK_VALUES // max(size, 2048)

    def points(stored: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        flat = stored.reshape(len(stored), size).astype(np.float32)
        scaled = (flat - np.array(origin, np.float32)) / np.float32(_spans(header.space))
        return scaled, np.square(scaled).sum(1)

    for some in _blocks(len(theirs), rows):
        centres, own_lengths = points(theirs[some])
        for part in _blocks(len(ours), rows):
            others, lengths = points(ours[part])
            sums = (lengths[:, None] + own_lengths) * (1 - _PRODUCT_ERROR)
            squares = (sums - 2 * others @ centres.T).clip(min=0) / (size if norm == "linf" else 1)
            yield part, some, squares if norm == "l0" else np.sqrt(squares)


def _blocks(count: int, size: int) -> Iterator[slice]:
    size = max(1, size)
    return (slice(start, start + size) for start in range(0, count, size))


def united_space(one: Space, other: Space) -> Space | None:
    """Return the space that a campaign on the seeds of both would have, or None if there is none.

    The two may differ only in the kinds and the bounds that they took from their seeds.
    """
    if one["kind"] != "features" or other["kind"] != "features" or one["shape"] != other["shape"]:
        return one if without_inferred(one) == without_inferred(other) else None
    features = [united_feature(one, other, column) for column in range(len(one["features"]))]
    return None if None in features else {**one, "features": features}


def united_feature(one: Space, other: Space, column: int) -> dict[str, Any] | None:
    """Return the feature that holds a column's values in both tables, or None if there is none."""
    ours, theirs = one["features"][column], other["features"][column]
    united: dict[str, Any] = ours | {"low": min(ours["low"], theirs["low"])}
    united["high"] = max(ours["high"], theirs["high"])
    if (ours["kind"], theirs["kind"]) == ("integer", "real"):
        united["kind"] = "real"
    for space, feature in ((one, ours), (other, theirs)):
        changed = {key for key in united | feature if _differ(united.get(key), feature.get(key))}
        may_change = inferred_parts(space, column)
        if feature["kind"] != "integer":
            may_change.discard("kind")
        if changed - may_change:
            return None
    return united


def _differ(one: object, other: object) -> bool:
    """Return whether two values of a feature differ. A list that was stored was a tuple before."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return list(one) != list(other)
    return one != other


def _spans(space: Space) -> Any:
    """Return what a difference between stored values is divided by, for all or for each."""
    if features := space.get("features"):
        spans = np.array([np.float32(each["high"]) - np.float32(each["low"]) for each in features])
        return np.where(spans > 0, spans, 1)
    return space["levels"] or 1
