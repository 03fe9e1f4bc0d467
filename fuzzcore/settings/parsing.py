"""Parsing the settings that a user gives as flags, in a TOML file, or as keywords in Python."""

import os
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from fuzzcore.errors import InputError, existing_file, suggest
from fuzzcore.inputs.text import read_text
from fuzzcore.settings.declarations import (
    SETTINGS,
    Settings,
    Trait,
    flag_name,
    settings_of,
    settings_with,
)

_TABLES = (".csv", ".tsv", ".txt", ".npz")


def parse_settings(given: Mapping[str, Any], file: object = None) -> dict[str, Any]:
    """Return the given values, parsed. A value of None counts as not given.

    An unknown key or a bad value raises `InputError`. The message names the flag or, if the values
    come from a `file`, the key and the file.
    """
    place = f" in {file}" if file else ""
    for key in given:
        if key not in SETTINGS:
            raise InputError(f"there is no setting '{key}'{place}.", suggest(key, SETTINGS))
    parsed = {key: value for key, value in given.items() if value is not None}
    for key, value in parsed.items():
        try:
            parsed[key] = _validator(key).validate_python(value)
        except ValidationError as error:
            name = f"'{key}'{place}" if file else flag_name(key)
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            reason = re.sub(r"^(Input|Value|List)", "it", reason.partition(" after validation")[0])
            hint = f"{reason[0].upper()}{reason[1:]}."
            raise InputError(f"{name} cannot be {value!r}.", hint) from None
    return parsed


@cache
def _validator(name: str) -> TypeAdapter[Any]:
    """Return a validator that parses a setting's value, and then checks its type and its bounds."""
    declared, field_type = SETTINGS[name], Settings.__annotations__[name]
    # pydantic inspects a validator's signature, which a type such as `str` does not have.
    parse = BeforeValidator(lambda value: declared.parse(value) if declared.parse else value)
    checked: Any = Annotated[field_type, parse, Field(**declared.bounds)]
    return TypeAdapter(checked)


def parse_for_command(command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Parse the settings of a command, and refuse those that it does not take."""
    keys = settings_of(command)
    for key in given.keys() - keys:
        raise InputError(f"{command} has no setting '{key}'.", suggest(key, keys))
    return parse_settings(given)


def parse_for_resume(
    given: Mapping[str, Any], may_change: bool = False, norm: str | None = None
) -> dict[str, Any]:
    """Parse the settings for a stored campaign, and refuse those that cannot change.

    The CHANGEABLE ones are refused too, unless the command `may_change` the campaign. `norm` is
    the campaign's.
    """
    changeable = settings_with(Trait.CHANGEABLE)
    keys = settings_with(Trait.RESUMABLE) + (changeable if may_change else [])
    for key in given:
        if key not in SETTINGS:
            raise InputError(f"there is no setting '{key}'.", suggest(key, keys))
        if key in changeable and key not in keys:
            raise InputError(f"this command cannot change '{key}'.", "Change it with `resume`.")
        if key not in keys:
            raise InputError(
                f"'{key}' cannot change once a campaign has begun.", "Start a new one with `run`."
            )
    if norm not in (None, "linf") and _is_in_grey_levels(given.get("radius")):
        raise InputError(
            f"a radius of {given['radius']} is ambiguous: the campaign's norm is {norm}, "
            "but such a fraction usually means linf.",
            f"Write it as a decimal for that much in {norm}. Another norm needs a new campaign.",
        )
    return parse_settings(given)


def _is_in_grey_levels(radius: object) -> bool:
    return bool(re.search(r"/\s*255\b", str(radius)))


def parse_for_run(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Parse the settings of `run`. If MODEL names a TOML file, the flags override its keys."""
    flags = {key: value for key, value in flags.items() if value is not None or key not in SETTINGS}
    model = flags.get("model")
    written: dict[str, Any] = {}
    parsed: dict[str, Any] = {}
    if isinstance(model, str | os.PathLike) and str(model).lower().endswith(".toml"):
        path = existing_file(Path(flags.pop("model")).expanduser(), "campaign file")
        written = read_toml(path)
        parsed = resolve_paths(parse_settings(written, path), path.parent)
    parsed |= parse_settings(flags)
    radius = str((written | flags).get("radius"))
    if _is_in_grey_levels(radius) and not parsed.keys() & {"norm", "preset"}:
        raise InputError(
            f"a radius of {radius} is ambiguous: the default norm is l2, "
            "but such a fraction usually means linf.",
            "Add --norm linf for that change in every value, or --norm l2 for that much in all.",
        )
    return parsed


def read_toml(file: Traversable) -> dict[str, Any]:
    """Return a TOML file's values, with its keys in lower case and with "_" in place of "-"."""
    text = read_text(file, "file") if isinstance(file, Path) else file.read_text(encoding="utf-8")
    try:
        written = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not valid TOML: {error}.",
            'Write one `key = value` a line, with text in straight quotes: radius = "4/255". '
            "Put Windows paths in 'single quotes'.",
        ) from None
    values = {key.lower().replace("-", "_"): value for key, value in written.items()}
    if len(values) < len(written):
        raise InputError(f"{file} has one setting twice, in two spellings.", "Remove one of them.")
    return values


def resolve_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the settings with each relative path taken as relative to `folder`."""
    resolved = dict(values)
    for key in values.keys() & settings_with(Trait.PATH):
        resolved[key] = _resolve(values[key], folder)
    for key in values.keys() & settings_with(Trait.MAYBE_PATH):
        if isinstance(values[key], str | os.PathLike):
            path = _resolve(values[key], folder)
            # A table's column of labels may have the name of a folder, unless it has a slash.
            is_table = Path(str(values.get("seeds", ""))).suffix.lower() in _TABLES
            may_be_folder = key == "label" and ("/" in str(values[key]) or not is_table)
            is_there = os.path.exists if may_be_folder else os.path.isfile
            resolved[key] = path if is_there(path) else values[key]
    return resolved


def _resolve(value: object, folder: Path) -> Any:
    """Return one value with its paths resolved. Objects, and names such as hf:org/name, stay."""
    if isinstance(value, list):
        return [_resolve(item, folder) for item in value]
    if isinstance(value, dict):
        return resolve_paths(value, folder)
    if isinstance(value, os.PathLike):
        return folder / Path(value).expanduser()
    if not isinstance(value, str):
        return value
    if "\\" in value and not os.path.exists(folder / value):  # noqa: PTH110 (from Windows)
        value = value.replace("\\", "/")
    file, colon, name = value.rpartition(":")
    if file.endswith((".py", ".nnet")):
        return f"{_resolve(Path(file), folder)}{colon}{name}"
    scheme, _, place = value.partition(":")
    if scheme in ("hf", "timm") and (folder / place / "config.json").is_file():
        return f"{scheme}:{(folder / place).absolute()}"
    is_scheme = colon and not (folder / value).exists()
    return value if is_scheme else str(_resolve(Path(value), folder))
