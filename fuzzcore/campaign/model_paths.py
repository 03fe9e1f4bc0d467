"""Where each of this user's campaigns has its code. A corpus itself never chooses code to run."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.flag_groups import OTHERS
from fuzzcore.campaign.loading import (
    ExtraModels,
    fingerprint_of,
    load_extra_models,
    load_model,
    recognised,
)
from fuzzcore.campaign.settings import DEFINING, KINDS, RunOptions, Settings, checked, resolve_paths
from fuzzcore.corpus.schema.header import Fingerprint, Header, digest
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.model import Model, weights_digest
from fuzzcore.util.files import atomic_write, state_folder
from fuzzcore.util.paths import missing_in, usable_spec


def remember(header: Header, settings: RunOptions) -> None:
    """Objects that were passed in Python cannot be remembered; their owner passes them again."""
    names = "model", "weights", "device", *(() if settings.cluster else ("threads", "workers"))
    values = {name: getattr(settings, name) for name in names}
    values = {name: value for name, value in values.items() if _is_plain(value)}
    values["plugin"] = list(filter(_is_plain, settings.plugin))
    values["bfloat16"] = settings.bfloat16
    for flag in OTHERS:
        if all(_is_plain(other["model"]) for other in getattr(settings, flag)):
            values[flag] = getattr(settings, flag)
    _note(header, resolve_paths(values, Path.cwd()))


def inherit(header: Header, sources: Sequence[Header]) -> None:
    """For a merged campaign: the model of any of its sources, and the plugins of all."""
    if known := list(filter(None, map(recall, [header, *sources]))):
        plugins = dict.fromkeys(file for values in known for file in values.get("plugin", ()))
        _note(header, known[0] | {"plugin": list(plugins)})


def recall(header: Header) -> dict[str, Any]:
    return {key: value for key, value in _read(_path(header)).items() if key != "bfloat16"}


def used_bfloat16(header: Header) -> bool:
    """Whether the last run searched in bfloat16. Only a resumed search needs to know."""
    return bool(_read(_path(header)).get("bfloat16"))


def every_model() -> set[str]:
    """Of all of this user's campaigns."""
    return {str(_read(path).get("model")) for path in _folder().glob("*.json")}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text()))
    except (OSError, ValueError):
        return {}


def _note(header: Header, values: dict[str, Any]) -> None:
    try:
        with atomic_write(_path(header)) as file:
            file.write(json.dumps(values, default=os.fspath).encode())
    except RunError as error:
        log.warning(f"{error.cause}\nTo resume this campaign, name its model and plugins again.")


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | os.PathLike)


def _folder() -> Path:
    return state_folder() / "campaigns"


def _path(header: Header) -> Path:
    # Hashed: the id comes from a corpus, which must not be able to name a file.
    return _folder() / f"{digest(header.id, header.model_id)}.json"


#: For each folder that is searched for an ONNX file, with those up to two levels below it.
_MOST_FILES_TO_LOOK_AT = 20_000


@dataclass(frozen=True)
class Code:
    registry: Registry
    choices: ComponentSpecs
    model: Model
    others: ExtraModels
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
    header: Header, settings: Settings, listeners: Sequence[object], model: Model | None = None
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
    registry = Registry([*settings.plugin, *listeners])
    choices = ComponentSpecs.of(registry, settings, {})
    model = model or load_model(registry, settings.model, settings.weights)
    others = recognised(load_extra_models(registry, settings, model), header.others)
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
    hint = f"{error.hint}\nSay where its files are now: {shlex.join(words)}"
    return InputError(error.cause, hint.strip())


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
