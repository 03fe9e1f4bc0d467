"""Components that are passed in Python as classes or objects, and not named by a spec.

Each becomes an entry of one plugin, and the spec `python/NAME` takes its place in the settings. The
rest of fuzzcore sees only specs and plugins, so a corpus stores the name and never the object.
"""

import copy
import inspect
import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from fuzzcore.contracts.components import Mutator, Oracle, Scheduler, Tracker
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.corpus.reader import Corpus
from fuzzcore.errors import InputError, describe
from fuzzcore.registry.hooks import PYTHON, hookimpl
from fuzzcore.util.parsing import as_list

#: The base class of the components that each setting takes.
_CONTRACTS: dict[str, type] = {
    "mutator": Mutator,
    "oracle": Oracle,
    "coverage": Tracker,
    "scheduler": Scheduler,
    "task": Task,
}
#: This leaves room for a number after the name, within the limit for names.
_MOST_NAME_LENGTH = 60

_Factories = dict[str, Callable[..., Any]]


class PythonComponents:
    """The plugin that offers the classes and objects of one call."""

    def __init__(self) -> None:
        self.__name__ = PYTHON
        #: The factories by the setting that takes them, and then by name.
        self.factories: dict[str, _Factories] = {key: {} for key in _CONTRACTS}

    def add(self, key: str, value: object) -> str:
        """Offer a component for the setting `key`, and return its name."""
        _require_component(key, value)
        source = _source_of(value)
        stem = getattr(source, "__name__", key)
        stem = re.sub(r"\W", "", stem)[:_MOST_NAME_LENGTH] or key
        name = _unused_name(stem, self.factories[key])
        self.factories[key][name] = _factory_for(value)
        return name

    @hookimpl
    def fuzzcore_mutators(self) -> _Factories:
        return self.factories["mutator"]

    @hookimpl
    def fuzzcore_oracles(self) -> _Factories:
        return self.factories["oracle"]

    @hookimpl
    def fuzzcore_trackers(self) -> _Factories:
        return self.factories["coverage"]

    @hookimpl
    def fuzzcore_schedulers(self) -> _Factories:
        return self.factories["scheduler"]

    @hookimpl
    def fuzzcore_tasks(self) -> _Factories:
        return self.factories["task"]


def with_specs(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return unparsed settings with a spec in place of each object, and their plugin in `plugin`.

    A component that is itself in `plugin` is only offered, like those of any other plugin.
    """
    plugin, result, seen = PythonComponents(), dict(settings), set[int]()
    for key in _CONTRACTS:
        items = as_list(settings.get(key))
        if not any(map(_is_object, items)):
            continue
        if key == "task" and len(items) > 1:
            raise InputError(f"a campaign has one task, and task= has {len(items)}.", "Pass one.")
        taken = {_name_in_results(item) for item in items if isinstance(item, str)}
        for place, item in enumerate(items):
            if _is_object(item):
                seen.add(id(item))
                name = plugin.add(key, item)
                alias = _unused_name(name, taken)
                taken.add(alias)
                items[place] = f"{PYTHON}/{name}" + (f":as={alias}" if alias != name else "")
        result[key] = items[0] if key == "task" else items
    others = []
    for item in [] if settings.get("plugin") is None else as_list(settings["plugin"]):
        has_hooks = any(name.startswith("fuzzcore_") for name in dir(item))
        if has_hooks or not (its_key := _setting_for(item)):
            others.append(item)
        elif id(item) not in seen:
            plugin.add(its_key, item)
    if any(plugin.factories.values()):
        result["plugin"] = [*others, plugin]
    return result


def with_stored_specs(
    settings: Mapping[str, Any], corpus: str | os.PathLike[str], changeable: Collection[str] = ()
) -> dict[str, Any]:
    """Like `with_specs`, for a command on a stored campaign, which needs its objects again.

    In a setting that is `changeable`, an object becomes the spec "+NAME", and text stays as it is.
    Any other setting with objects may only repeat the campaign's components, and is then removed.
    """
    result = with_specs(settings)
    for key in _CONTRACTS:
        items = as_list(settings.get(key))
        if not any(map(_is_object, items)):
            continue
        header = Corpus(corpus).header
        stored = [header.task.spec] if key == "task" else header.settings[key]
        own = {spec.partition(":")[0]: spec for spec in stored}
        specs = as_list(result.pop(key))
        if key in changeable:
            result[key] = [
                f"+{own.get(str(spec), spec)}" if _is_object(item) else item
                for item, spec in zip(items, specs, strict=True)
            ]
            continue
        for item, spec in zip(items, map(str, specs), strict=True):
            if _is_object(item):
                is_own = spec.partition(":")[0] in own
            else:
                is_own = any(spec in (each, each.partition("/")[2]) for each in stored)
            if not is_own:
                names = ", ".join(map(_name_in_results, stored)) or "none"
                raise InputError(
                    f"{key}= names '{_name_in_results(spec)}', which is no part of this campaign.",
                    f"Pass only what it began with: {names}.",
                )
    return result


def has_only_objects(plugins: object) -> bool:
    """Return whether a `plugin` setting holds nothing but the plugin that `with_specs` adds."""
    return [type(plugin) for plugin in as_list(plugins)] == [PythonComponents]


class _CopyFactory:
    """Makes copies of a component that the user has made already.

    A run changes its components, and makes some of them several times. With copies, the user's
    object stays as it was, and each run starts from the same state.
    """

    def __init__(self, component: Any) -> None:
        self.__doc__ = type(component).__doc__
        self.any_task = getattr(component, "any_task", False)
        self.__signature__ = _signature_with_values(component)
        # A setup that the object holds is for another campaign, and holds that campaign's model.
        self._setup_marker = object()
        setups = (value for value in vars(component).values() if isinstance(value, Setup))
        try:
            self._original = copy.deepcopy(
                component, dict.fromkeys(map(id, setups), self._setup_marker)
            )
        except Exception as error:
            name = type(component).__name__
            raise InputError(
                f"the {name} object cannot be copied, and each run needs its own. "
                + describe(error),
                f"Pass the class {name}, or functools.partial({name}, option=value).",
            ) from error

    def __call__(self, setup: object) -> Any:
        """Return a copy. A task is given its options in place of a setup, and gets both later."""
        if not isinstance(setup, Setup):
            return copy.deepcopy(self._original)
        component = copy.deepcopy(self._original, {id(self._setup_marker): setup})
        if isinstance(component, Transformation):
            setup.require_images()
        if getattr(component, "setup", None) is None:
            vars(component)["setup"] = setup
        return component


def _signature_with_values(component: object) -> inspect.Signature:
    """Return a factory's signature, whose defaults are the options that an object was made with.

    The corpus records them, so that it notices other values later. An option is known only if the
    object has an attribute of the same name, with or without a leading underscore.
    """
    parameters = [inspect.Parameter("setup", inspect.Parameter.POSITIONAL_ONLY)]
    values = {name.lstrip("_"): value for name, value in vars(component).items()}
    with suppress(ValueError):  # A class that is written in C may have no signature.
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=values[name])
            for name in inspect.signature(type(component)).parameters
            if name != "setup" and isinstance(values.get(name), int | float | str | tuple)
        ]
    return inspect.Signature(parameters)


def _factory_for(value: Any) -> Callable[..., Any]:
    """Return a factory that has the docstring and the `any_task` of the component's class."""
    if isinstance(value, tuple(_CONTRACTS.values())):
        return _CopyFactory(value)
    if not isinstance(value, partial):
        factory: Callable[..., Any] = value
        return factory
    source = _source_of(value)
    try:
        if value.args:
            raise TypeError("it has a positional argument")
        inspect.signature(value.func).bind_partial(None, **value.keywords)
    except TypeError as error:
        raise InputError(
            f"the partial of {getattr(source, '__name__', source)} cannot be called: {error}.",
            "Give it only the component's options, as keywords. The campaign passes `setup`.",
        ) from None
    described = partial(value.func, **value.keywords)
    vars(described).update(__doc__=source.__doc__, any_task=getattr(source, "any_task", False))
    return described


def _is_object(value: object) -> bool:
    """Return whether a setting's item is meant as a component. The parser refuses other values."""
    return callable(value) or _setting_for(value) is not None


def _source_of(value: object) -> Any:
    """Return the class or the function behind a class, a function, a partial or an object."""
    while isinstance(value, partial):
        value = value.func
    return value if inspect.isclass(value) or inspect.isroutine(value) else type(value)


def _setting_for(value: object) -> str | None:
    """Return the setting that takes this class, partial or object, or None if that is not known."""
    source = _source_of(value)
    classes = source.__mro__ if inspect.isclass(source) else ()
    return next((key for key, contract in _CONTRACTS.items() if contract in classes), None)


def _require_component(key: str, value: object) -> None:
    """Raise `InputError` unless the setting takes the value. A function is checked once called."""
    source, contract = _source_of(value), _CONTRACTS[key]
    if not inspect.isclass(source) or issubclass(source, contract):
        return
    other = _setting_for(value)
    raise InputError(
        f"{key}= takes a fuzzcore.{contract.__name__}, and {source.__name__} is not one.",
        f"Pass it as {other}=." if other else f"Write a subclass of fuzzcore.{contract.__name__}.",
    )


def _name_in_results(spec: str) -> str:
    """Return the name that a spec's component has in a campaign's totals."""
    alias = re.search(r"[:,]\s*as\s*=([^,]*)", spec)
    return (alias[1] if alias else spec.partition(":")[0].rpartition("/")[2]).strip()


def _unused_name(name: str, taken: Collection[str]) -> str:
    """Return the name or, if that is taken, the first free one of NAME-2, NAME-3 and so on."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)
