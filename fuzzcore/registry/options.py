"""Components' options: reading them from a factory's signature, parsing them, and listing them.

A user names a component with a spec, `NAME:key=value,...`. The keys are the parameters of the
component's factory, and each value is parsed by that parameter's annotation.
"""

import inspect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fuzzcore.errors import InputError, suggest
from fuzzcore.registry.discovery import NAME, PluginEntry, Registry
from fuzzcore.registry.hooks import PLUGIN_KINDS, PYTHON
from fuzzcore.registry.mistakes import require_first_parameter
from fuzzcore.util.parsing import parse_count, parse_number
from fuzzcore.util.paths import without_folders

#: What `inspect` gives for a missing default or annotation.
_MISSING = inspect.Parameter.empty
#: The name of the option that stands for a factory's `**keywords`.
_ANY_OTHER = "NAME"
#: The type of an option without an annotation, by the type of its default.
_TYPE_BY_DEFAULT: dict[type, Any] = {bool: bool, int: int | float, float: float, str: str}
_TYPE_WORDS: dict[Any, str] = {
    bool: "true | false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "none",
    Any: "any value",
}


@dataclass(frozen=True)
class _Option:
    """A parameter of a factory that a user can set."""

    annotation: Any
    #: `_MISSING` if the option is required.
    default: Any
    #: The parameter's name in Python. It is None for `**keywords`.
    parameter: str | None = None

    def parse(self, text: str) -> Any:
        """Return the value that the text stands for, or raise `ValueError` with the reason."""
        words = _describe_type(self.annotation)
        try:
            adapter = TypeAdapter(self.annotation)
        except PydanticUserError:
            raise ValueError(f"its type, {words}, cannot be written as text") from None
        reason = f"it takes {words}"
        for candidate in _interpretations(text, is_untyped=self.annotation is Any):
            try:
                value = adapter.validate_python(candidate)
            except ValidationError as error:
                problem = error.errors()[0]
                # If the type was right and only a constraint failed, that is the better reason.
                if problem["type"].startswith(("greater", "less", "too_", "value_error")):
                    reason = problem["msg"].replace("Input", "it")
            else:
                if not (isinstance(value, float) and math.isnan(value)):
                    return value
        raise ValueError(reason)


@dataclass(frozen=True)
class ComponentSpec:
    """A parsed spec: a component's factory, with the options that the user has set."""

    entry: PluginEntry
    #: The component's name in results. It is the factory's name, unless `as=` gave another.
    name: str
    #: The keyword arguments for the factory.
    options: dict[str, Any]
    #: The spec as text. It names the package, so no plugin installed later can make it ambiguous.
    spec: str

    def with_defaults(self, texts: Mapping[str, str], force: bool = False) -> str:
        """Return the spec's text with the options in `texts` added.

        An option that the spec sets already keeps its value, unless `force` is true.
        """
        name, _, rest = self.spec.partition(":")
        present = _split_options(rest, self.entry.kind, name)
        merged = {**present, **texts} if force else {**texts, **present}
        return f"{name}:{','.join(f'{key}={text}' for key, text in merged.items())}".rstrip(":")


def parse_spec(
    registry: Registry, kind: str, spec: str, prefer: str | None = None
) -> ComponentSpec:
    """Look up the component that a spec names, and parse its options, or raise `InputError`.

    If several plugins use the name, the component of the package `prefer` is taken.
    """
    name, _, rest = (part.strip() for part in spec.partition(":"))
    entry = registry.find(kind, name, prefer)
    require_first_parameter(kind, entry.name, entry.value)
    texts = _split_options(rest, kind, name)
    alias = texts.pop("as", entry.name)
    if not NAME.fullmatch(alias):
        raise InputError(
            f"as={alias} is not a name.", "Use up to 64 letters, digits, '_', '-' and '.'."
        )
    full_spec = f"{entry.full_name}:{rest}" if rest else entry.full_name
    return ComponentSpec(entry, alias, _parse_options(entry, texts), full_spec)


def _options_of(entry: PluginEntry) -> dict[str, _Option]:
    """Return a factory's options by name. They are its parameters, apart from the first."""
    options = {}
    for parameter in list(inspect.signature(entry.value).parameters.values())[1:]:
        annotation = _type_of(parameter, entry.value)
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            # A user writes the parameter `lambda_` as "lambda".
            name = parameter.name.rstrip("_")
            options[name] = _Option(annotation, parameter.default, parameter.name)
        # `**keywords` takes options only if it is annotated. Otherwise it may only be passed on.
        elif parameter.kind == parameter.VAR_KEYWORD and parameter.annotation is not _MISSING:
            options[_ANY_OTHER] = _Option(annotation, None)
    return options


def _type_of(parameter: inspect.Parameter, factory: Any) -> Any:
    """Return a parameter's annotation or, if it has no usable one, the type of its default."""
    if isinstance(parameter.annotation, str):
        function = factory.__init__ if inspect.isclass(factory) else factory
        with suppress(Exception):  # The annotation may use a name that only type checkers import.
            return eval(parameter.annotation, getattr(function, "__globals__", {}))
    elif parameter.annotation is not _MISSING:
        return parameter.annotation
    return _TYPE_BY_DEFAULT.get(type(parameter.default), Any)


def _split_options(rest: str, kind: str, name: str) -> dict[str, str]:
    """Split `key=value,...` into each option's text. `kind` and `name` are for the error."""
    texts: dict[str, str] = {}
    for item in filter(str.strip, rest.split(",")):
        key, _, text = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if not key or not text or key in texts:
            problem = (
                f"sets '{key}' twice" if key in texts else f"has '{item}', which is no key=value"
            )
            raise InputError(
                f"the {kind} '{name}:{rest}' {problem}.",
                f"Write {name}:key=value,key=value, and a list as a:b.",
            )
        texts[key] = text
    return texts


def _parse_options(entry: PluginEntry, texts: dict[str, str]) -> dict[str, Any]:
    """Return the keyword arguments for a factory, given each option's text."""
    known, component = _options_of(entry), f"the {entry.kind} '{entry.name}'"
    values = {}
    for key, text in texts.items():
        if not (option := known.get(key) or known.get(_ANY_OTHER)):
            hint = suggest(key, known) if known else "It takes no options."
            raise InputError(f"{component} has no option '{key}'.", hint)
        try:
            values[option.parameter or key] = option.parse(text)
        except ValueError as error:
            raise InputError(
                f"{component} cannot take {key}={text}: {error}.", entry.help_hint
            ) from None
    for name, option in known.items():
        if option.default is _MISSING and name not in texts:
            raise InputError(
                f"{component} needs the option '{name}' ({_describe_type(option.annotation)}).",
                f"Pass functools.partial({entry.name}, {option.parameter}=VALUE)."
                if entry.package == PYTHON
                else f"Write {entry.name}:{name}=VALUE.",
            )
    return values


def _interpretations(text: str, *, is_untyped: bool) -> Iterator[object]:
    """Yield each value that an option's text may stand for, in the order in which to try them."""
    parts = text.split(":")
    if is_untyped:  # Everything fits, so numbers must come before text.
        yield [_scalar(part) for part in parts] if len(parts) > 1 else _scalar(text)
    yield from (text, _scalar(text), parts, [_scalar(part) for part in parts])
    if text.lower() == "none":
        yield None


def _scalar(text: str) -> object:
    """Return the number or the boolean that the text stands for, or else the text."""
    for parse in (parse_count, parse_number):
        with suppress(ValueError):
            return parse(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _describe_type(annotation: Any) -> str:
    """Return the values that an annotation allows, in words for a user."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _describe_type(arguments[0])
    if origin is Literal:
        return " | ".join(map(_as_spec_text, arguments))
    if inspect.isclass(origin) and issubclass(origin, Sequence):
        return "a list, written a:b"
    if arguments:
        return " or ".join(map(_describe_type, arguments))
    return _TYPE_WORDS.get(annotation, getattr(annotation, "__name__", str(annotation)))


def _as_spec_text(value: object) -> str:
    """Return a value as a user would type it in a spec."""
    if isinstance(value, list | tuple):
        return ":".join(map(_as_spec_text, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def option_values(spec: ComponentSpec) -> dict[str, Any]:
    """Return a component's options as JSON, defaults included, for a corpus to store.

    Objects that have no JSON form are left out. So are defaults that hold a path, since paths
    differ between machines.
    """
    defaults = {
        option.parameter: option.default
        for option in _options_of(spec.entry).values()
        if option.parameter
        and option.default is not _MISSING
        and without_folders(str(option.default)) == str(option.default)
    }
    values = {}
    for name, value in (defaults | spec.options).items():
        with suppress(TypeError):
            values[name.rstrip("_")] = _to_json(value)
    return values


def _to_json(value: object) -> Any:
    """Return an option's value as JSON, or raise `TypeError`."""
    if isinstance(value, Enum):
        return _to_json(value.value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | PurePath):
        # Text that holds only numbers is stored as a list of them, since the component may parse it
        # itself. Other text may name a file, so its folders are removed.
        with suppress(ValueError):
            return [parse_number(part) for part in str(value).split(":")]
        return without_folders(str(value))
    if isinstance(value, list | tuple | set | frozenset):
        items = [_to_json(item) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    raise TypeError


def catalogue(registry: Registry, name: str | None = None) -> dict[str, Any]:
    """Return the JSON of `fuzzcore plugins`: all entries by kind, or only those called `name`."""
    everything = [entry for kind in PLUGIN_KINDS for entry in registry.entries(kind)]
    chosen = [entry for entry in everything if name in (None, entry.name, entry.full_name)]
    if name is not None and not chosen:
        raise InputError(
            f"no plugin offers anything called '{name}'.",
            suggest(name, (entry.name for entry in everything)),
        )
    by_kind = {
        f"{kind}s": [_describe_entry(entry) for entry in chosen if entry.kind == kind]
        for kind in PLUGIN_KINDS
    }
    broken = [{"origin": origin, "error": error} for origin, error in registry.broken.items()]
    return by_kind | {"broken": broken}


def _describe_entry(entry: PluginEntry) -> dict[str, Any]:
    """Return the JSON that `fuzzcore plugins` shows for one entry.

    The description is the docstring or, for a preset, the comment at the top of its file.
    """
    fields = {"name": entry.name, "package": entry.package, "origin": entry.origin}
    if entry.kind == "preset":
        lines = entry.value.read_text(encoding="utf-8-sig").splitlines()
        comment = list(itertools.takewhile(lambda line: line.startswith("#"), lines))
        return fields | {
            "description": "\n".join(line.lstrip("# ") for line in comment),
            "settings": "\n".join(lines[len(comment) :]).strip(),
        }
    fields["description"] = inspect.cleandoc(entry.value.__doc__ or "")
    if entry.kind == "head":
        return fields
    if entry.kind in ("loader", "reader"):
        return fields | {"form": getattr(entry.value, "form", entry.name)}
    options = [
        {
            "name": name,
            "values": _describe_type(option.annotation),
            "default": None if option.default is _MISSING else _as_spec_text(option.default),
        }
        for name, option in _options_of(entry).items()
    ]
    return fields | {"options": options}
