"""Finding and loading the code of a stored campaign. The corpus itself never chooses any."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fuzzcore.campaign.components import Choices
from fuzzcore.campaign.memory import every_model, recall
from fuzzcore.campaign.others import Others, load_others, recognised
from fuzzcore.campaign.settings import DEFINING, KINDS, Settings, checked
from fuzzcore.campaign.sources import fingerprint_of, load_model
from fuzzcore.corpus.schema import Fingerprint, Header
from fuzzcore.errors import InputError
from fuzzcore.paths import missing_in, usable_spec
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.model import Model, weights_digest

#: For each folder that is searched for an ONNX file, with those up to two levels below it.
_MOST_FILES_TO_LOOK_AT = 20_000


@dataclass(frozen=True)
class Code:
    registry: Registry
    choices: Choices
    model: Model
    others: Others
    #: Of the model's file, if that alone decides what it is.
    fingerprint: Fingerprint | None

    def has_weights_of(self, header: Header) -> bool:
        """An equal file will do: a later release may arrange the same weights otherwise."""
        is_same_file = self.fingerprint is not None and self.fingerprint == header.fingerprint
        return is_same_file or weights_digest(self.model) == header.weights_digest


def settings_for(header: Header, given: Mapping[str, Any], places: Sequence[Path]) -> Settings:
    """Code is what the user names or has named. An ONNX file is data, and is looked for."""
    remembered = recall(header)
    is_another = "model" in given and given.get("new_model")
    if is_another or isinstance(given.get("model"), torch.nn.Module):
        remembered.pop("weights", None)
    if "cluster" in given:
        remembered = {k: v for k, v in remembered.items() if k not in ("workers", "threads")}
    named = {key: value for key, value in remembered.items() if not _is_gone(value)} | dict(given)
    if "model" not in named and (file := _onnx_file(header.fingerprint, places)):
        named["model"] = file
    for flag, others in header.others.items():
        if not named.get(flag):
            files = [_onnx_file(other.fingerprint, places) for other in others]
            named[flag] = [{"model": file} for file in files if all(files)]
    return Settings(**stored_settings(header, places) | remembered | named)


def stored_settings(header: Header, places: Sequence[Path] = ()) -> dict[str, Any]:
    """With the paths that its components' options name. Files are also looked for near `places`."""
    stored: dict[str, Any] = {key: header.settings.get(key) for key in (*DEFINING, *KINDS)}
    candidates = partial(_candidates, places)
    for key in KINDS:
        stored[key] = stored[key] and [usable_spec(spec, candidates) for spec in stored[key]]
    return checked(Settings, stored)


def load_code(
    header: Header, settings: Settings, watchers: Sequence[object], model: Model | None = None
) -> Code:
    """`model` is that of the settings, if it is loaded already."""
    if settings.model is None:
        raise InputError(
            f"the corpus does not say where its model, {header.model}, is: "
            "it was made by another user, on another machine, or from an object in Python."
        )
    for key in KINDS:
        for name in (name for spec in getattr(settings, key) for name in missing_in(spec)):
            raise InputError(
                f"an option of --{key} names {name}, and the corpus does not say where that is.",
                f"Put a copy of {name} in the current folder, or repeat the `run` with --resume.",
            )
    registry = Registry([*settings.plugin, *watchers])
    choices = Choices.of(registry, settings, {})
    model = model or load_model(registry, settings.model, settings.weights)
    others = recognised(load_others(registry, settings, model), header.others)
    return Code(registry, choices, model, others, fingerprint_of(model, settings.weights))


def asking_for_code(error: InputError, header: Header, command: Sequence[object]) -> InputError:
    """The same error, with the `command` as it must be where the files lie in this folder."""
    words = ["fuzzcore", *map(str, command), "--model", header.model]
    words += ["--weights", header.weights] if header.weights else []
    for flag, others in header.others.items():
        for other in others:
            words += [
                f"--{flag}",
                other.name + (f",weights={other.weights}" if other.weights else ""),
            ]
    words += [word for name in header.plugins for word in ("--plugin", name)]
    cure = f"{error.cure}\nSay where its files are now: {shlex.join(words)}"
    return InputError(error.cause, cure.strip())


def _is_onnx(source: object) -> bool:
    # With a colon, another loader might take the name for its own.
    return isinstance(source, str) and source.lower().endswith(".onnx") and ":" not in source[2:]


def _is_gone(remembered: Any) -> bool:
    if isinstance(remembered, list):
        return any(isinstance(each, dict) and _is_gone(each["model"]) for each in remembered)
    return _is_onnx(remembered) and not Path(remembered).exists()


def _onnx_file(wanted: Fingerprint | None, places: Sequence[Path]) -> str | None:
    for file in _candidates(places) if wanted else ():
        with suppress(OSError):
            is_likely = wanted and _is_onnx(str(file)) and file.stat().st_size == wanted.size
            if is_likely and Fingerprint.of(file) == wanted:
                return str(file)
    return None


def _candidates(places: Sequence[Path]) -> Iterator[Path]:
    folders = dict.fromkeys([Path.cwd(), *(place.resolve().parent for place in places)])
    for depth in range(3):
        for folder in folders:
            with suppress(OSError):
                yield from islice(folder.glob("*/" * depth + "*"), _MOST_FILES_TO_LOOK_AT)
    yield from map(Path, every_model())
