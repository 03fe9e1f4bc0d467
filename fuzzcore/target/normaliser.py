"""Recognising a normaliser of the inputs among all that a checkpoint holds beside the weights."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.target.weights_file import numbers_in

#: The part of a normaliser that each of these words in a key names.
_PARTS = {
    **dict.fromkeys(("mean", "means", "mu"), "mean"),
    **dict.fromkeys(("std", "stds", "stdev", "stddev", "sd", "sds", "sigma"), "std"),
    **dict.fromkeys(("center", "centre", "shift", "offset", "m"), "centre"),
    **dict.fromkeys(("scale", "scales", "s"), "scale"),
    **dict.fromkeys(("var", "variance"), "var"),
    **{word: word for word in ("min", "max", "weight", "bias")},
}
#: These words say that a key is about the inputs.
_OF_INPUTS = re.compile(
    r"x|in|inputs?|data(set)?|pixels?|img|images?|rgb|channels?|feat(ure)?s?|obs|norm.*|scaler"
    r"|standard.*|prep.*|transforms?"
)
#: These words leave open what a key is about.
_NEUTRAL = re.compile(
    r"train|stats|args|cfg|config|h?params|hyper|parameters|meta.*|state|dict|model|module"
)
#: A key that has one of these words is not about the inputs.
_NOT_OF_INPUTS = re.compile(
    r"loss(es)?|metrics?|acc.*|scores?|rewards?|targets?|labels?|out(puts?)?|y|optim.*|history"
)
#: What torch's batch norm adds to a variance.
_EPSILON = 1e-5

_Values = NDArray[np.float64]


class Normaliser(NamedTuple):
    """A normaliser's keys in a checkpoint, and its values by the flags that take them."""

    keys: list[str]
    flags: dict[str, list[float]]


def normalisers(beside: Mapping[str, Any], place: str, size: int | None) -> Iterator[Normaliser]:
    """Yield the normalisers among the values that lie `beside` the weights at `place`.

    `beside` has the values by their dotted paths. `size` is the number of the model's features or
    channels, if that is known.
    """
    groups: defaultdict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for path in beside:
        owner, _, key = path.rpartition(".")
        # The containers that also hold the weights say nothing about this value.
        owners = [part for part in owner.split(".") if part not in place.split(".")]
        words = _words(key)
        if word := next((word for word in reversed(words) if word in _PARTS), None):
            words.remove(word)
            others = [each for each in words if each != "running"]
            groups[(owner, *_words(".".join(owners)), *others)][_PARTS[word]] = path
    for (owner, *words), paths in groups.items():
        if any(map(_NOT_OF_INPUTS.fullmatch, words)):
            continue
        found = {part: numbers_in(beside[path]) for part, path in paths.items()}
        parts = {part: values for part, values in found.items() if values is not None}
        flags = _flags(parts)
        count = max(map(len, flags.values()), default=0)
        is_named = all(_OF_INPUTS.fullmatch(word) or _NEUTRAL.fullmatch(word) for word in words)
        mean_key = paths.get("mean", "").rpartition(".")[2]
        is_layer = mean_key == "mean" and isinstance(beside[paths["mean"]], Tensor)
        if mean_key == "running_mean":
            # Any network has batch norms. Only one that lies next to the model can come before it.
            is_next = f"{place}.".startswith(owner[: owner.rfind(".") + 1])
            is_applied = is_next and (count == size if size else is_named)
        elif len(flags) == 2 and (is_layer or (count > 1 and size in (None, count))):
            is_applied = True
        elif count == 1:  # A single number, such as a sigma or a margin m, is usually a setting.
            is_applied = is_named and ("mean" in mean_key or any(map(_OF_INPUTS.fullmatch, words)))
        else:
            is_applied = is_named
        if flags and is_applied:
            keys = [paths[part] for part in parts]
            yield Normaliser(keys, {flag: values.tolist() for flag, values in flags.items()})


def _words(key: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)]


def _flags(parts: Mapping[str, _Values]) -> dict[str, _Values]:
    """Return the --mean and the --std that do what these parts of a normaliser do."""
    mean, std = parts.get("mean", parts.get("centre")), parts.get("std", parts.get("scale"))
    if len({len(values) for values in parts.values()} - {1}) > 1:
        return {part: parts[part] for part in ("mean", "std") if part in parts}
    with np.errstate(all="ignore"):
        if mean is None and parts.keys() >= {"min", "max"}:
            mean, std = parts["min"], parts["max"] - parts["min"]
        elif mean is not None and std is None and "var" in parts:
            std = np.sqrt(parts["var"] + _EPSILON) / parts.get("weight", 1)
            mean = mean - std * parts.get("bias", 0)
    if mean is not None and std is not None:
        return {"mean": mean, "std": std}
    # A scale or an offset alone may be anything, such as the scale of a mixed-precision loss.
    return {part: parts[part] for part in ("mean", "std") if part in parts}
