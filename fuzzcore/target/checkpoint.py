"""Finding a model's weights among all that a training checkpoint holds.

A *place* is the dotted path to a set of weights: the keys of the containers around it, and then the
prefix of its own keys. In `{"net": {"module.fc.weight": ...}}`, the place is `net.module`.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuzzcore.errors import InputError
from fuzzcore.inputs.features import join_first
from fuzzcore.inputs.limits import check_expansion
from fuzzcore.target.weights_file import SAVE_HINT, Placeholder, read_file

#: If several sets of weights fit, the one under the first of these keys is taken.
USUAL_KEYS = ("state_dict", "model_state_dict", "model")
#: The places of weights that help to train a model, and are seldom the model itself.
_AUXILIARY = re.compile(r"teacher|(?<![a-z])(ema|swa|target|shadow)(?![a-z])", re.IGNORECASE)
#: `torch.compile` puts this into the keys of whichever part of a model it wraps.
_COMPILED = "_orig_mod."
#: Old checkpoints lack this buffer of a batch norm, and torch fills it in.
_OPTIONAL = "num_batches_tracked"
_MAX_DEPTH = 8
#: How the user names the place of weights that have no prefix, and no container around them.
_TOP = "."


class _Entry(NamedTuple):
    """One item of a dict in a checkpoint."""

    #: The keys that lead to the dict, each followed by a dot.
    container: str
    key: str
    value: Any

    @property
    def path(self) -> str:
        return self.container + self.key


@dataclass(frozen=True)
class Weights:
    """The entries at one place in a checkpoint."""

    place: str
    #: The values by the module's own keys, with any tensors there for which the module has no key.
    state: dict[str, Any]
    #: The tensors that share a dict with these weights but lie outside the place, by their keys.
    left_out: dict[str, Tensor]
    #: The places of different weights that fit the module too.
    others: Sequence[str] = ()


def split_place(weights: Path) -> tuple[Path, str | None]:
    """Return the file and the place in `FILE:PLACE`. The place is None for a file alone."""
    name, _, place = weights.name.rpartition(":")
    if name and not weights.exists():
        return weights.with_name(name), place
    return weights, None


class Checkpoint:
    """The contents of the file that `--weights FILE` or `--weights FILE:PLACE` names."""

    def __init__(self, weights: Path) -> None:
        self.path, self.named_place = split_place(weights)
        contents = read_file(self.path)
        self._entries = list(_entries(contents))
        tensors = [entry.value for entry in self._entries if isinstance(entry.value, Tensor)]
        if not tensors:
            parts = [contents, *(entry.value for entry in self._entries)]
            is_pickled = any(isinstance(part, Placeholder) for part in parts)
            kind = "pickled object" if is_pickled else type(contents).__name__
            raise InputError(
                f"{self.path} holds a {kind}, not a state dict of plain tensors.", SAVE_HINT
            )
        # A view may repeat one stored value any number of times.
        check_expansion(sum(each.numel() * each.itemsize for each in tensors), self.path, SAVE_HINT)
        self._start = f"{self.named_place}." if self.named_place not in (None, "", _TOP) else ""
        if not any(entry.path.startswith(self._start) for entry in self._entries):
            keys = list(dict.fromkeys(entry.path.partition(".")[0] for entry in self._entries))
            raise InputError(
                f"{self.path} has nothing under '{self.named_place}'.",
                f"It has: {join_first(keys, 12)}.",
            )

    def likeliest(self) -> dict[str, Any]:
        """Return the dict that is likeliest to hold the weights, before the model is known."""
        dicts: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for entry in self._entries:
            if isinstance(entry.value, Tensor) and entry.path.startswith(self._start):
                dicts[entry.container][entry.key] = entry.value
        usual = [f"{key}." for key in USUAL_KEYS if f"{key}." in dicts]
        return dicts[usual[0]] if usual else max(dicts.values(), key=len, default={})

    def weights_for(self, module: nn.Module, has_final_sizes: bool = True) -> Weights:
        """Return the weights that fit the module best. Raise `InputError` if several sets do.

        Without `has_final_sizes`, the module is yet to take its sizes from the weights.
        """
        own = module.state_dict()
        found = self._best_matches(own)
        if not found:
            return Weights(self._start.removesuffix("."), self.likeliest(), {})
        fitting = [each for each in found if _fits(each.state, own, has_final_sizes)]
        if not fitting:
            return found[0]
        chosen = self._choose(fitting)
        # Another copy of the network is not a part of the wrapper around this one.
        copies = {id(value) for each in fitting for value in each.state.values()}
        if not self.named_place:
            self._require_main(chosen, copies, own)
        left_out = {key: each for key, each in chosen.left_out.items() if id(each) not in copies}
        return replace(chosen, left_out=left_out)

    def beside(self, weights: Weights) -> dict[str, Any]:
        """Return all values by their paths, but for these weights and other copies of them."""
        values = {entry.path: entry.value for entry in self._entries}
        # A pickled object, such as a scaler or a script's arguments, has its attributes as a dict.
        objects = {id(_attributes(value)): path for path, value in values.items()}
        for path in objects.values():
            items = _attributes(values[path]).items()
            values |= {f"{path}.{key}": each for key, each in items if isinstance(key, str)}
        return {path: value for path, value in values.items() if not _ends_in(path, weights.state)}

    def _require_main(self, chosen: Weights, fitting: set[int], own: Mapping[str, Any]) -> None:
        """Raise if the `chosen` weights fit, but the checkpoint's main weights are others.

        `fitting` has the ids of the tensors in all sets of weights that fit.
        """
        is_usual = any(self._is_under(chosen, key) for key in USUAL_KEYS)
        is_auxiliary = _AUXILIARY.search(chosen.place)
        for entry in self._entries:
            is_module = "_parameters" in _attributes(entry.value)
            if not (is_module or isinstance(entry.value, Tensor)) or id(entry.value) in fitting:
                continue
            top = (entry.path if is_module else entry.container).partition(".")[0]
            is_main = not is_usual and top in USUAL_KEYS
            if is_main or (is_auxiliary and (is_module or _ends_in(entry.path, own))):
                place = chosen.place or _TOP
                raise InputError(
                    f"the weights under '{place}' in {self.path} fit the model, but its main "
                    f"weights, such as '{entry.path}', do not.",
                    "Name the model that the main weights were saved from, and save them as a "
                    f"state dict. To test the others, pass --weights {self.path}:{place}",
                )

    def _best_matches(self, own: Mapping[str, Any]) -> list[Weights]:
        """Return the weights at each place that has the most of a module's `own` keys."""
        # `DataParallel` around a part of a model puts "module" into the middle of that part's keys.
        names = {key.replace(_COMPILED, "").replace(".module.", "."): key for key in own}
        names |= {key.replace(_COMPILED, ""): key for key in own}
        longest = 2 * max((key.count(".") + 1 for key in own), default=0)
        matches: defaultdict[str, dict[str, _Entry]] = defaultdict(dict)
        for entry in self._entries:
            parts = entry.path.split(".")
            for start in range(max(0, len(parts) - longest), len(parts)):
                ending = ".".join(parts[start:])
                if key := names.get(ending) or names.get(ending.replace(".module.", ".")):
                    matches[entry.path.removesuffix(ending)][key] = entry
        counts = {
            prefix: sum(not key.endswith(_OPTIONAL) for key in entries)
            for prefix, entries in matches.items()
            if prefix.startswith(self._start)
        }
        most = max(counts.values(), default=0)
        best = sorted((prefix for prefix in counts if counts[prefix] == most), key=len)
        if self.named_place and self._start in best:
            return [self._weights_at(self._start, matches[self._start])]
        return [self._weights_at(prefix, matches[prefix]) for prefix in best]

    def _weights_at(self, prefix: str, matched: Mapping[str, _Entry]) -> Weights:
        """Return the `matched` entries, with the other tensors of the dicts that they are in."""
        state, left_out = {key: entry.value for key, entry in matched.items()}, {}
        containers = {entry.container for entry in matched.values()}
        paths = {entry.path for entry in matched.values()}
        for entry in self._entries:
            is_beside = entry.container in containers and entry.path not in paths
            if is_beside and isinstance(entry.value, Tensor):
                if entry.path.startswith(prefix):
                    state[entry.path.removeprefix(prefix)] = entry.value
                else:
                    left_out[entry.key] = entry.value
        return Weights(prefix.removesuffix("."), state, left_out)

    def _choose(self, fitting: list[Weights]) -> Weights:
        """Return the one set of weights that is meant, among some that all fit the module."""
        usual = ([each for each in fitting if self._is_under(each, key)] for key in USUAL_KEYS)
        chosen, *alternatives = next(filter(None, usual), fitting)
        others = [each.place or _TOP for each in fitting if not _are_equal(each, chosen)]
        if not all(_are_equal(each, chosen) for each in alternatives):
            places = ", ".join(f"'{place}'" for place in [chosen.place or _TOP, *others[:7]])
            raise InputError(
                f"{self.path} has several sets of weights that fit the model, under {places}.",
                f"Name the one to test, as in --weights {self.path}:{others[0]}",
            )
        return replace(chosen, others=others)

    def _is_under(self, weights: Weights, key: str) -> bool:
        """Return whether the weights are in the dict that the checkpoint has under `key`."""
        has_dict = any(entry.container == f"{key}." for entry in self._entries)
        return has_dict and weights.place.partition(".")[0] == key


def _entries(contents: object) -> Iterator[_Entry]:
    """Yield the items of all dicts in a checkpoint, the outermost first."""
    # A pickle can refer to one container any number of times, so each is opened only once.
    waiting, seen = deque([("", contents, 0)]), set()
    while waiting:
        container, value, depth = waiting.popleft()
        if id(value) in seen or depth > _MAX_DEPTH:
            continue
        seen.add(id(value))
        items: list[tuple[str, Any]] = []
        if isinstance(value, Mapping):
            keys = [key for key in value if isinstance(key, str | int)]
            items = [(str(key).replace(_COMPILED, ""), value[key]) for key in keys]
            yield from (_Entry(container, key, item) for key, item in items)
        elif isinstance(value, list | tuple):
            items = [(str(number), item) for number, item in enumerate(value)]
        for key, item in sorted(items, key=lambda pair: pair[0] not in USUAL_KEYS):
            if isinstance(item, Mapping | list | tuple):
                waiting.append((f"{container}{key}.", item, depth + 1))


def _attributes(value: object) -> dict[Any, Any]:
    """Return the attributes of a pickled object. Any other value has none."""
    return value.state if isinstance(value, Placeholder) and isinstance(value.state, dict) else {}


def _ends_in(path: str, keys: Mapping[str, Any]) -> bool:
    """Return whether a dotted path is one of these keys, with or without a prefix."""
    parts = path.split(".")
    return any(".".join(parts[start:]) in keys for start in range(len(parts)))


def _fits(state: Mapping[str, Any], own: Mapping[str, Any], compares_shapes: bool) -> bool:
    """Return whether a module with the state dict `own` has a place for all values of `state`."""
    if not state.keys() <= own.keys():
        return False
    return not compares_shapes or all(
        isinstance(value, Tensor) and value.shape == own[key].shape
        for key, value in state.items()
        if isinstance(own[key], Tensor) and not nn.parameter.is_lazy(own[key])
    )


def _are_equal(one: Weights, other: Weights) -> bool:
    """Return whether two places hold the same tensors, as a model and its best copy may."""
    pairs = [(value, other.state.get(key)) for key, value in one.state.items()]
    return one is other or all(
        isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)
        for first, second in pairs
    )
