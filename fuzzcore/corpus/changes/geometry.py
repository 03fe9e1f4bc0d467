"""Distances between stored inputs, and the bounds of a table. `inputs/ball.py` needs torch."""

import math
from collections.abc import Mapping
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
    """Return `[seeds]`: True for each seed whose ball may overlap that of another seed in `ids`.

    It goes by the L2 distance, which a matrix product gives, so in other norms it names too many.
    """
    size, reach = seeds[0].size, 2 * min(header.settings["radius"], seeds[0].size)
    squares = {"linf": reach**2 * size, "l0": reach}.get(header.settings["norm"], reach**2)
    origin = [feature["low"] for feature in header.space.get("features", ())] or 0
    rows, is_near = max(1, _BLOCK_VALUES // max(size, 2048)), np.zeros(len(seeds), np.bool_)

    def points(part: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any]]:
        flat = seeds[part].reshape(len(part), size).astype(np.float32)
        scaled = (flat - np.array(origin, np.float32)) / np.float32(_spans(header.space))
        return scaled, np.square(scaled).sum(1)

    for some in np.array_split(ids, math.ceil(len(ids) / rows) or 1):
        centres, own_lengths = points(some)
        for part in np.array_split(np.arange(len(seeds)), math.ceil(len(seeds) / rows)):
            others, lengths = points(part)
            sums = (lengths[:, None] + own_lengths) * (1 - _PRODUCT_ERROR)
            is_close = (sums - 2 * others @ centres.T <= squares) & (part[:, None] != some)
            is_near[part] |= is_close.any(1)
    return is_near


def united_space(one: Space, other: Space) -> Space | None:
    """Return the space that a campaign on the seeds of both would have, or None if there is none.

    The two may differ only in the kinds and the bounds that they took from their seeds.
    """
    if one["kind"] != "features" or other["kind"] != "features" or one["shape"] != other["shape"]:
        return one if without_inferred(one) == without_inferred(other) else None
    features = []
    for column, (ours, theirs) in enumerate(zip(one["features"], other["features"], strict=True)):
        united = ours | {"low": min(ours["low"], theirs["low"])}
        united["high"] = max(ours["high"], theirs["high"])
        if (ours["kind"], theirs["kind"]) == ("integer", "real"):
            united["kind"] = "real"
        for space, feature in ((one, ours), (other, theirs)):
            changed = {
                key for key in united | feature if _differ(united.get(key), feature.get(key))
            }
            may_change = inferred_parts(space, column)
            if feature["kind"] != "integer":
                may_change.discard("kind")
            if changed - may_change:
                return None
        features.append(united)
    return {**one, "features": features}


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
