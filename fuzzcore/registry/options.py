"""`NAME:key=value,...`, checked against the signature of the factory that it names.

What the plugins offer, as plain data for `fuzzcore plugins`.
"""

import contextlib
import inspect
import itertools
import math
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fuzzcore.errors import InputError, suggest
from fuzzcore.registry.discovery import NAME, PluginEntry, Registry
from fuzzcore.registry.hooks import KINDS
from fuzzcore.util.parsing import parse_count, parse_number
from fuzzcore.util.paths import without_folders

REQUIRED = inspect.Parameter.empty
#: The option that stands for a factory's `**keywords`.
_ANY_OTHER = "NAME"


@dataclass(frozen=True)
class Option:
    name: str
    annotation: Any
    default: Any
    parameter: str | None = None

    @property
    def values(self) -> str:
        """What it takes, for people."""
        return _words(self.annotation)

    @property
    def default_text(self) -> str | None:
        """The default as it would be typed, or None if the option is required."""
        return None if self.default is REQUIRED else _as_typed(self.default)

    def parse(self, text: str) -> Any:
        """Raises ValueError with the reason."""
        try:
            adapter = TypeAdapter(self.annotation)
        except PydanticUserError:
            raise ValueError(f"its type, {self.values}, cannot be written as text") from None
        reason = f"it takes {self.values}"
        for reading in _readings(text, numbers_first=self.annotation is Any):
            try:
                value = adapter.validate_python(reading)
            except ValidationError as error:
                problem = error.errors()[0]
                if problem["type"].startswith(("greater", "less", "too_", "value_error")):
                    reason = problem["msg"].replace("Input", "it")
            else:
                if not (isinstance(value, float) and math.isnan(value)):
                    return value
        raise ValueError(reason)


@dataclass(frozen=True)
class ComponentSpec:
    """A component as a campaign names it."""

    offer: PluginEntry
    #: Its name in results: that of the offer, or what `as=` gave.
    name: str
    options: dict[str, Any]
    #: The same choice in words that no plugin installed later can make ambiguous.
    spec: str

    def with_defaults(self, texts: Mapping[str, str], force: bool = False) -> str:
        """Its spec with these options too. Those that it sets stay, unless `force`."""
        name, _, rest = self.spec.partition(":")
        own = _split(rest, self.offer.kind, name)
        merged = {**own, **texts} if force else {**texts, **own}
        return f"{name}:{','.join(f'{key}={text}' for key, text in merged.items())}".rstrip(":")


def choose(registry: Registry, kind: str, spec: str, prefer: str | None = None) -> ComponentSpec:
    name, _, rest = (part.strip() for part in spec.partition(":"))
    offer = registry.find(kind, name, prefer)
    texts = _split(rest, kind, name)
    instance = texts.pop("as", offer.name)
    if not NAME.fullmatch(instance):
        raise InputError(
            f"as={instance} is not a name.", "Use up to 64 letters, digits, '_', '-' and '.'."
        )
    options = _parse_all(offer, texts)
    return ComponentSpec(offer, instance, options, offer.full_name + (f":{rest}" if rest else ""))


def options_of(offer: PluginEntry) -> dict[str, Option]:
    """The factory's parameters after `setup`. Without an annotation, the default tells the type."""
    factory = offer.value
    function = factory.__init__ if inspect.isclass(factory) else factory
    scope = getattr(function, "__globals__", {})
    options = {}
    for parameter in list(inspect.signature(factory).parameters.values())[1:]:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            annotation = parameter.annotation
            if isinstance(annotation, str):
                annotation = REQUIRED
                with contextlib.suppress(Exception):  # a name that only type checkers import
                    annotation = eval(parameter.annotation, scope)
            if annotation is REQUIRED:
                annotation = _GUESSES.get(type(parameter.default), Any)
            if parameter.kind == parameter.VAR_KEYWORD:
                if parameter.annotation is not REQUIRED:  # else it may only be passing them on
                    options[_ANY_OTHER] = Option(_ANY_OTHER, annotation, None)
            else:  # `lambda_` is typed as lambda
                name = parameter.name.rstrip("_")
                options[name] = Option(name, annotation, parameter.default, parameter.name)
    return options


_GUESSES: dict[type, Any] = {bool: bool, int: int | float, float: float, str: str}


def _split(rest: str, kind: str, name: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, text = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if not (key and equals and text) or key in texts:
            problem = (
                f"sets '{key}' twice" if key in texts else f"has '{item}', which is no key=value"
            )
            raise InputError(
                f"the {kind} '{name}:{rest}' {problem}.",
                f"Write {name}:key=value,key=value, and a list as a:b.",
            )
        texts[key] = text
    return texts


def _parse_all(offer: PluginEntry, texts: dict[str, str]) -> dict[str, Any]:
    known, who = options_of(offer), f"the {offer.kind} '{offer.name}'"
    see = f"See `fuzzcore plugins {offer.name}`."
    values = {}
    for key, text in texts.items():
        if not (option := known.get(key) or known.get(_ANY_OTHER)):
            hint = suggest(key, known) if known else "It takes no options."
            raise InputError(f"{who} has no option '{key}'.", hint)
        try:
            values[option.parameter or key] = option.parse(text)
        except ValueError as error:
            raise InputError(f"{who} cannot take {key}={text}: {error}.", see) from None
    for option in known.values():
        if option.default is REQUIRED and option.name not in texts:
            raise InputError(
                f"{who} needs the option '{option.name}' ({option.values}).",
                f"Write {offer.name}:{option.name}=VALUE.",
            )
    return values


def _readings(text: str, *, numbers_first: bool) -> Iterator[object]:
    """What the text may stand for. The annotation picks the first that fits."""
    parts = text.split(":")
    if numbers_first:
        yield [_number(part) for part in parts] if len(parts) > 1 else _number(text)
    yield from (text, _number(text), parts, [_number(part) for part in parts])
    if text.lower() == "none":
        yield None


def _number(text: str) -> object:
    for parse in (parse_count, parse_number):
        with contextlib.suppress(ValueError):
            return parse(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _words(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _words(arguments[0])
    if origin is Literal:
        return " | ".join(map(_as_typed, arguments))
    if inspect.isclass(origin) and issubclass(origin, typing.Sequence):
        return "a list, written a:b"
    if arguments:
        return " or ".join(map(_words, arguments))
    plain = {bool: "true | false", int: "a whole number", float: "a number", str: "text"}
    plain |= {type(None): "none", Any: "any value"}
    return plain.get(annotation, getattr(annotation, "__name__", str(annotation)))


def _as_typed(value: object) -> str:
    if isinstance(value, list | tuple):
        return ":".join(map(_as_typed, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def option_values(choice: ComponentSpec) -> dict[str, Any]:
    """As JSON. Left out are other objects, and defaults with a path, which differ by machine."""
    known = [option for option in options_of(choice.offer).values() if option.parameter]
    defaults = {
        option.parameter: option.default
        for option in known
        if option.default is not REQUIRED and without_folders(text := str(option.default)) == text
    }
    values = {}
    for name, value in (defaults | choice.options).items():
        with suppress(TypeError):
            values[str(name).rstrip("_")] = _plain(value)
    return values


def _plain(value: object) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | PurePath):
        return _plain_text(str(value))
    if isinstance(value, list | tuple | set | frozenset):
        items: Iterable[Any] = map(_plain, value)
        return list(items) if isinstance(value, list | tuple) else sorted(items, key=str)
    raise TypeError


def _plain_text(text: str) -> Any:
    """Text may stand for numbers that the component parses itself, or for a file."""
    with suppress(ValueError):
        return [parse_number(part) for part in text.split(":")]
    return without_folders(text)


def catalogue(registry: Registry, name: str | None = None) -> dict[str, Any]:
    """Everything by kind or, given a name, only what is called so."""
    offers = [offer for kind in KINDS for offer in registry.offers(kind)]
    chosen = [offer for offer in offers if name in (None, offer.name, offer.full_name)]
    if name is not None and not chosen:
        raise InputError(
            f"no plugin offers anything called '{name}'.",
            suggest(name, (offer.name for offer in offers)),
        )
    by_kind = {f"{kind}s": [_entry(o) for o in chosen if o.kind == kind] for kind in KINDS}
    broken = [{"origin": origin, "error": error} for origin, error in registry.broken.items()]
    return by_kind | {"broken": broken}


def _entry(offer: PluginEntry) -> dict[str, Any]:
    entry = {"name": offer.name, "package": offer.package, "origin": offer.origin}
    if offer.kind == "preset":
        lines = offer.value.read_text(encoding="utf-8-sig").splitlines()
        comment = list(itertools.takewhile(lambda line: line.startswith("#"), lines))
        description = "\n".join(line.lstrip("# ") for line in comment)
        settings = "\n".join(lines[len(comment) :]).strip()
        return entry | {"description": description, "settings": settings}
    entry["description"] = inspect.cleandoc(offer.value.__doc__ or "")
    if offer.kind in ("loader", "reader"):
        return entry | {"form": getattr(offer.value, "form", offer.name)}
    options = [
        {"name": option.name, "values": option.values, "default": option.default_text}
        for option in options_of(offer).values()
    ]
    return entry | {"options": options}
