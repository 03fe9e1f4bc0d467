"""Importing a Python file that the user names by its path."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from fuzzcore.errors import PLUGIN_ERRORS, InputError, describe, existing_file, log, suggest
from fuzzcore.registry.hooks import KINDS, PROJECT, Hooks
from fuzzcore.target.calls import WatchedCall


def import_file(path: Path) -> ModuleType:
    """Run `path` as a module. Like a script, it can import the files beside it."""
    path = path.resolve()
    # Not the bare stem: a user's `random.py` must not take the place of another module.
    module = ModuleType(f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    folder = str(path.parent)
    sys.path.insert(0, folder)
    try:
        # From the source each time: cached bytecode misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        # For imports inside its functions, but no longer ahead of installed packages.
        if folder in sys.path:
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
    return module


NAME = re.compile(r"\w[\w.-]{0,63}")


@dataclass(frozen=True)
class PluginEntry:
    """One thing that a plugin offers."""

    kind: str
    name: str
    #: The distribution, or the file without its suffix.
    package: str
    #: For people: the distribution with its version, or the file's name.
    origin: str
    value: Any

    @property
    def full_name(self) -> str:
        return f"{self.package}/{self.name}"


class Registry:
    """The installed plugins, and `extra` ones: files, or objects that implement hooks."""

    def __init__(self, extra: Iterable[object] = ()) -> None:
        self._offers: list[PluginEntry] = []
        self._listeners: list[tuple[str, pluggy.PluginManager]] = []
        #: What went wrong, by the origin of each plugin that could not be loaded.
        self.broken: dict[str, str] = {}
        # pluggy's own loader gives up at the first broken entry point.
        installed = [(point.dist, point) for point in entry_points(group=PROJECT) if point.dist]
        installed.sort(key=lambda pair: (pair[0].name != PROJECT, pair[0].name, pair[1].name))
        for dist, point in installed:
            self._add(dist.name, f"{dist.name} {dist.version}", point.load)
        files: set[Path] = set()
        for plugin in extra:
            if not isinstance(plugin, str | os.PathLike):
                name = getattr(plugin, "__name__", type(plugin).__name__)
                self._add(name, name, partial(lambda given: given, plugin))
            elif (path := existing_file(Path(plugin), "plugin")).resolve() not in files:
                files.add(path.resolve())
                self._add(path.stem, path.name, partial(import_file, path))

    def offers(self, kind: str) -> list[PluginEntry]:
        return [offer for offer in self._offers if offer.kind == kind]

    def find(self, kind: str, name: str, prefer: str | None = None) -> PluginEntry:
        """The offer called `name` or `package/name`. In a clash, the package `prefer` wins."""
        offers = self.offers(kind)
        matches = [offer for offer in offers if name in (offer.name, offer.full_name)]
        matches = matches or [offer for offer in offers if name.lower() == offer.name.lower()]
        matches = [offer for offer in matches if offer.package == prefer] or matches
        if len(matches) > 1:
            choices = " or ".join(dict.fromkeys(offer.full_name for offer in matches))
            raise InputError(
                f"{len(matches)} plugins offer a {kind} called '{name}'.",
                f"Write {choices}. Plugin files need different names.",
            )
        if not matches:
            known = [offer.full_name if "/" in name else offer.name for offer in offers]
            cures = [suggest(name, known)]
            cures += [f"It may be in {origin}, which failed to load." for origin in self.broken]
            raise InputError(f"there is no {kind} called '{name}'.", " ".join(cures))
        return matches[0]

    def listens_to(self, hook: str) -> bool:
        return any(getattr(manager.hook, hook).get_hookimpls() for _, manager in self._listeners)

    def notify(self, hook: str, **arguments: object) -> None:
        """A listener that raises is dropped: a day's campaign should outlive a broken dashboard."""
        for origin, manager in list(self._listeners):
            with WatchedCall(f"the plugin {origin}"):
                try:
                    getattr(manager.hook, hook)(**arguments)
                except PLUGIN_ERRORS as error:
                    self._listeners.remove((origin, manager))
                    log.warning(
                        f"{hook} of the plugin {origin} raised {describe(error)}\n"
                        "The campaign goes on, and will not notify it again.",
                        exc_info=error,
                    )

    def _add(self, package: str, origin: str, load: Callable[[], object]) -> None:
        # Our own plugins import torch, which is slow on some file systems but does not hang.
        watched = WatchedCall(f"the plugin {origin}", is_loading=True)
        with nullcontext() if package == PROJECT else watched:
            self._register(package, origin, load)

    def _register(self, package: str, origin: str, load: Callable[[], object]) -> None:
        # A manager each, so that every result and every fault has a known author.
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(Hooks)
        try:
            plugin = load()
            manager.register(plugin, origin)
            manager.check_pending()
            if not manager.get_hookcallers(plugin):
                raise ValueError("it has no function marked with @fuzzcore.hookimpl")
            offers = [
                PluginEntry(kind, name, package, origin, value)
                for kind in KINDS
                for result in getattr(manager.hook, f"fuzzcore_{kind}s")()
                for name, value in _checked(kind, result).items()
            ]
        except PLUGIN_ERRORS as error:
            self.broken[origin] = describe(error)
            log.warning(f"the plugin {origin} failed to load. {describe(error)}", exc_info=error)
        else:
            self._offers += offers
            self._listeners.append((origin, manager))


def _checked(kind: str, result: object) -> Mapping[str, Any]:
    if not isinstance(result, Mapping):
        raise TypeError(f"fuzzcore_{kind}s must return a dict by name, not {type(result).__name__}")
    needs = {"preset": ["read_text"], "loader": ["accepts", "load"], "reader": ["accepts", "read"]}
    for name, value in result.items():
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise ValueError(f"the name {name!r} must be letters, digits, '_', '-' and '.' only")
        if not all(hasattr(value, method) for method in needs.get(kind, ["__call__"])):
            raise TypeError(f"the {kind} '{name}' cannot be a {type(value).__name__}")
    return result
