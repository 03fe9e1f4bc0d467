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
    is_near = np.zeros(len(seeds), np.bool_)
    for rows, columns in _likely_pairs(header, seeds, seeds[ids], 2 * header.settings["radius"]):
        is_near[rows[rows != ids[columns]]] = True
    return is_near


def near_any(
    header: Header, inputs: NDArray[Any], seeds: NDArray[Any], radii: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Return `[inputs]`: True for each input that has one of the seeds within its own radius."""
    is_within, radii = np.zeros(len(inputs), np.bool_), radii * (1 + _PRODUCT_ERROR)
    for rows, columns in _likely_pairs(header, inputs, seeds, radii.max()):
        for part in _blocks(len(rows), _BLOCK_VALUES // inputs[0].size):
            gaps = distances(header, inputs[rows[part]], seeds[columns[part]])
            is_within[rows[part][gaps <= radii[rows[part]]]] = True
    return is_within


def _likely_pairs(
    header: Header, ours: NDArray[Any], theirs: NDArray[Any], reach: float
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Yield, in blocks, the rows of `ours` and of `theirs` that may lie within `reach`.

    It goes by the L2 distance, which a matrix product gives, so in other norms it names too many.
    """
    size = ours[0].size
    reach = min(reach, 2 * size)
    squares = {"linf": reach**2 * size, "l0": reach}.get(header.settings["norm"], reach**2)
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
            near, columns = np.nonzero(sums - 2 * others @ centres.T <= squares)
            yield near + part.start, columns + some.start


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
