"""Finding the models and plugins of a stored campaign.

A corpus holds no paths, and never chooses code to run, since it may come from anyone. The paths
that this user has named are kept in the user's own state folder instead.
"""

import json
import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.loading import LoadedModels, load_models, with_stored_options, with_weights
from fuzzcore.campaign.stored_plugins import stored_registry
from fuzzcore.corpus.schema.header import Fingerprint, Header, digest
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.registry.discovery import MissingObject, Registry
from fuzzcore.registry.objects import has_only_objects
from fuzzcore.settings.declarations import KINDS, Settings, Trait, flag_name, settings_with
from fuzzcore.settings.parsing import parse_settings, resolve_paths
from fuzzcore.target.model import Model
from fuzzcore.util.files import read_state, state_folder, write_state
from fuzzcore.util.paths import missing_files, restore_spec

#: For each folder that is searched for an ONNX file, and for each of the two levels below it.
_MOST_FILES_TO_LOOK_AT = 20_000


def save_paths(header: Header, settings: Settings) -> None:
    """Save the paths of a campaign's code, and its other REMEMBERED settings, for this user.

    Objects that were passed in Python cannot be remembered. Their owner passes them again.
    """
    values = {name: getattr(settings, name) for name in settings_with(Trait.REMEMBERED)}
    values["plugin"] = list(filter(_can_be_saved, settings.plugin))
    values = {name: value for name, value in values.items() if _can_be_saved(value)}
    _write(header, resolve_paths(_for_this_machine(values, settings.cluster), Path.cwd()))


def inherit_paths(header: Header, sources: Sequence[Header]) -> None:
    """Save for a merged campaign the first saved paths that exist, with all sources' plugins."""
    if known := list(filter(None, map(_load_paths, [header, *sources]))):
        plugins = dict.fromkeys(file for values in known for file in values.get("plugin", ()))
        _write(header, known[0] | {"plugin": list(plugins)})


def used_bfloat16(header: Header) -> bool:
    """Return whether this user's last run of the campaign had --bfloat16, which `resume` keeps."""
    return bool(_read(_file_for(header)).get("bfloat16"))


def settings_for(header: Header, given: Mapping[str, Any], places: Sequence[Path]) -> Settings:
    """Return a stored campaign's settings, with the paths that the user gives now or gave before.

    An ONNX file is data and no code, so a missing one is looked for by its fingerprint: in the
    current folder, beside `places`, and among the models of the user's other campaigns. A saved
    plugin file that is gone is left out, since it may be installed now, or not needed.
    """
    saved = parse_settings(_for_this_machine(_load_paths(header), given.get("cluster")))
    if "plugin" in saved:
        saved["plugin"] = [file for file in saved["plugin"] if Path(file).exists()]
    is_another_model = "model" in given and given.get("new_model")
    if is_another_model or isinstance(given.get("model"), torch.nn.Module):
        saved.pop("weights", None)
    named = {key: value for key, value in saved.items() if not _is_gone(value)} | dict(given)
    if has_only_objects(given.get("plugin")):  # The user has named no other plugin files.
        named["plugin"] = [*saved.get("plugin", ()), *given["plugin"]]
    if "model" not in named and (file := _find_onnx(header.fingerprint, places)):
        named["model"] = file
    for flag, others in header.extra_models.items():
        if not named.get(flag):
            files = [_find_onnx(other.fingerprint, places) for other in others]
            named[flag] = [{"model": file} for file in files] if all(files) else []
    return Settings(**stored_settings(header, places) | saved | named)


def stored_settings(header: Header, places: Sequence[Path] = ()) -> dict[str, Any]:
    """Return the settings in a header, with real paths in the options of its components."""
    stored: dict[str, Any] = {key: header.settings.get(key) for key in settings_with(Trait.STORED)}
    candidates = partial(_candidate_files, places)
    for key in KINDS:
        stored[key] = stored[key] and [restore_spec(spec, candidates) for spec in stored[key]]
    return parse_settings(stored)


def load_stored_models(
    header: Header,
    settings: Settings,
    listeners: Sequence[object] = (),
    target: Model | None = None,
    command: Sequence[object] = (),
) -> LoadedModels:
    """Load the plugins and the models of a stored campaign.

    Args:
        header: The corpus's header.
        settings: The result of `settings_for`.
        listeners: More plugins, which only listen.
        target: The model of the settings, if it is loaded already.
        command: The command's first words. An error then shows how to name the missing files.
    """
    gone = _gone_plugins(header, settings) if command else []
    try:
        if settings.model is None:
            raise InputError(
                f"the corpus does not say where its model, {header.model}, is: "
                "it was made by another user, on another machine, or from an object in Python."
            )
        specs = {key: getattr(settings, key) for key in KINDS}
        specs["task"] = [restore_spec(header.task.spec)]
        for key, of_key in specs.items():
            for name in chain.from_iterable(map(missing_files, of_key)):
                raise InputError(
                    f"an option of --{key} names {name}, "
                    "and the corpus does not say where that is.",
                    f"Put a copy of {name} in the current folder, "
                    "or repeat the `run` with --resume.",
                )
        registry = stored_registry(header, [*settings.plugin, *listeners])
        registry.find("task", header.task.spec.partition(":")[0])  # This raises if it is missing.
        components = ComponentSpecs.of(registry, settings, {})
        models = load_models(registry, settings, components, target, header)
        if command:
            _note_moves(registry, gone)
        return with_stored_options(models, header.extra_models)
    except InputError as error:
        if not command or isinstance(error, MissingObject):
            raise
        lines = [error.hint, *(f"The plugin {name} does not exist any more." for name in gone)]
        lines.append(f"Say where its files are now: {_full_command(header, command)}")
        raise InputError(error.cause, "\n".join(lines).strip()) from error


def _gone_plugins(header: Header, settings: Settings) -> list[str]:
    """Return the names of the saved plugin files that are gone, unless they are named elsewhere."""
    named = {Path(file).name for file in settings.plugin if isinstance(file, str | os.PathLike)}
    saved = map(Path, _load_paths(header).get("plugin", ()))
    return [file.name for file in saved if not (file.exists() or file.name in named)]


def _note_moves(registry: Registry, gone: Sequence[str]) -> None:
    """Say which components come from another plugin now, and which other plugin files are gone."""
    for kind, name in registry.moved:
        with suppress(InputError):  # The user has named other components in its place.
            log.info(f"the {kind} '{name}' now comes from {registry.find(kind, name).origin}.")
    moved = {name.partition("/")[0] for _, name in registry.moved}
    for file in gone:
        if Path(file).stem not in moved:
            log.info(f"the plugin {file} does not exist any more, and is left out.")


def load_for_judging(
    header: Header,
    given: Mapping[str, Any],
    command: Sequence[object],
    corpus: Path,
    mutator_names: Collection[str] = (),
) -> tuple[Settings, LoadedModels]:
    """Load what a command needs that does not search: the models, the oracles and these mutators.

    The plugins of the other components, the surrogates and the generator may be missing.
    """
    needed = [header.specs_by_name("mutator")[name] for name in mutator_names] or None
    unused: dict[str, list[Any]] = {"surrogate": [], "generator": []}
    without_search = replace(
        header,
        settings=header.settings | {"mutator": needed, "coverage": [], "scheduler": None},
        extra_models=header.extra_models | unused,
    )
    settings = settings_for(without_search, {**given, **unused}, [corpus])
    models = load_stored_models(without_search, settings, command=command)
    if not mutator_names:  # The settings then name the default mutator, which is not needed.
        models.specs.by_kind["mutator"].clear()
    return settings, models


def _full_command(header: Header, command: Sequence[object]) -> str:
    """Return the command with every file that the campaign needs, as if they lay in this folder."""
    words = ["fuzzcore", *map(str, command), "--model", header.model]
    if header.weights:
        words += ["--weights", header.weights]
    for flag, others in header.extra_models.items():
        for other in others:
            words += [flag_name(flag), with_weights(other)]
    for name in header.plugins:
        words += ["--plugin", name]
    return shlex.join(words)


def _load_paths(header: Header) -> dict[str, Any]:
    """Return what `save_paths` saved, or {}. Leave out --bfloat16, which is only for a search."""
    return {key: value for key, value in _read(_file_for(header)).items() if key != "bfloat16"}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_state(path)))
    except (OSError, ValueError):
        return {}


def _write(header: Header, values: dict[str, Any]) -> None:
    try:
        write_state(_file_for(header), json.dumps(values, default=os.fspath).encode())
    except RunError as error:
        log.warning(f"{error.cause}\nTo resume this campaign, name its model and plugins again.")


def _file_for(header: Header) -> Path:
    # The name is a hash, since the id comes from a corpus, which must not be able to name a file.
    return state_folder() / "campaigns" / f"{digest(header.id, header.model_id)}.json"


def _for_this_machine(values: dict[str, Any], cluster: str | None) -> dict[str, Any]:
    """Return `values`, without `workers` and `threads` if those are meant for a `cluster`."""
    dropped = ("workers", "threads") if cluster else ()
    return {key: value for key, value in values.items() if key not in dropped}


def _can_be_saved(value: object) -> bool:
    """Return whether a setting can be saved as JSON: text, a number, a path, or a list of them."""
    if isinstance(value, list):
        return all(
            _can_be_saved(item["model"] if isinstance(item, dict) else item) for item in value
        )
    return isinstance(value, str | int | float | os.PathLike)


def _is_onnx(source: object) -> bool:
    # A name with a colon, other than a drive's, is excluded because another loader may accept it.
    return isinstance(source, str) and source.lower().endswith(".onnx") and ":" not in source[2:]


def _is_gone(saved: Any) -> bool:
    """Return whether a saved setting names an ONNX file that is no longer there."""
    if isinstance(saved, list):
        return any(isinstance(each, dict) and _is_gone(each["model"]) for each in saved)
    return _is_onnx(saved) and not Path(saved).exists()


def _find_onnx(fingerprint: Fingerprint | None, places: Sequence[Path]) -> str | None:
    """Return the path of the nearest ONNX file with this fingerprint, or None."""
    if fingerprint is None:
        return None
    for file in _candidate_files(places):
        with suppress(OSError):
            is_likely = _is_onnx(str(file)) and file.stat().st_size == fingerprint.size
            if is_likely and Fingerprint.of(file) == fingerprint:
                return str(file)
    return None


def _candidate_files(places: Sequence[Path]) -> Iterator[Path]:
    """Yield the paths in the current folder and beside `places`, down to two levels below.

    The shallowest come first, and the models of the user's saved campaigns come last.
    """
    folders = dict.fromkeys([Path.cwd(), *(place.resolve().parent for place in places)])
    for depth in range(3):
        for folder in folders:
            with suppress(OSError):
                yield from islice(folder.glob("*/" * depth + "*"), _MOST_FILES_TO_LOOK_AT)
    for saved in (state_folder() / "campaigns").glob("*.json"):
        yield Path(str(_read(saved).get("model")))
