"""Loading plugins, installed or given as files, and looking up what they provide."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from fuzzcore.errors import PLUGIN_ERRORS, InputError, describe, existing_file, log, suggest
from fuzzcore.registry.hooks import PLUGIN_KINDS, PROJECT, PYTHON, Hooks
from fuzzcore.registry.mistakes import how_to_offer, require_known_hooks
from fuzzcore.target.calls import WatchedCall

#: The pattern of a valid name for anything that a plugin provides.
NAME = re.compile(r"\w[\w.-]{0,63}")
#: The methods that an object of each kind must have. The other kinds are factories.
_METHODS = {
    "preset": ["read_text"],
    "loader": ["accepts", "load"],
    "reader": ["accepts", "read"],
    "head": ["recognises", "describe", "decode"],
}
#: The built-in names of the first release, by kind. Any later built-in gives way to a plugin's
#: entry of the same name, since a plugin that took a free name must keep working.
_RESERVED_NAMES = {
    "mutator": (
        "sphere gradient patch splice crossover jitter box translate scale shear rotate reflect "
        "brightness contrast blur median erode dilate motion jpeg occlude noise pixels fog rain "
        "chain deepxplore transfer fgsm bim least-likely mi ni vmi rmi foolbox art"
    ),
    "oracle": ("label adjacency metamorphic differential nonfinite"),
    "tracker": ("nc kmnc nbc snac tknc nlc ss sv ds dv nearest margin"),
    "scheduler": ("promising uniform falling recent stack"),
    "preset": ("guided mul2 deeptest deephunter deepxplore tensorfuzz taefuzz"),
    "task": ("classification regression"),
}


def yields_to_plugins(kind: str, name: str) -> bool:
    """Return whether a built-in entry of this name would give way to a plugin's entry."""
    return name.lower() not in _RESERVED_NAMES.get(kind, "").split()


@dataclass(frozen=True)
class PluginEntry:
    """One thing that a plugin provides, such as a mutator or a preset."""

    #: One of `PLUGIN_KINDS`.
    kind: str
    name: str
    #: The name of the plugin's distribution, or of its file without the suffix.
    package: str
    #: What messages call the plugin: its distribution with the version, or its file's name.
    origin: str
    #: The factory, loader, reader, head or preset file that the plugin's hook returned.
    value: Any
    #: The module of an installed plugin. It is "" for a file or an object that the user named.
    module: str = ""

    @property
    def is_installed(self) -> bool:
        return bool(self.module)

    @property
    def full_name(self) -> str:
        """The name with its package, which tells two plugins' entries apart."""
        return f"{self.package}/{self.name}"

    @property
    def help_hint(self) -> str:
        """The hint that tells a user where the entry's options are described."""
        if self.package == PYTHON:
            return f"See the docstring of {self.name}."
        return f"See `fuzzcore plugins {self.name}`."


class MissingObject(InputError):
    """A stored campaign has a component that was passed in Python, and it was not passed again."""

    def __init__(self, kind: str, name: str) -> None:
        setting = "coverage" if kind == "tracker" else kind
        super().__init__(
            f"the campaign's {kind} '{name}' was passed in Python, and a corpus stores no code.",
            f"Make this call in Python, and pass the same class or object again, in {setting}= or "
            "in plugin=.",
        )


class Registry:
    """Everything that the installed plugins and the `extra` ones provide.

    `extra` holds files, or objects that implement hooks, and is loaded last. A plugin that fails to
    load gives only a warning, since the campaign may not need it.
    """

    def __init__(self, extra: Iterable[object] = ()) -> None:
        self._entries: list[PluginEntry] = []
        #: The plugins that are notified of progress, each with its origin.
        self._listeners: list[tuple[str, pluggy.PluginManager]] = []
        #: What went wrong, by the origin of each plugin that could not be loaded.
        self.broken: dict[str, str] = {}
        #: The entries that may stand for a stored component, by its kind and its old full name.
        self.moved: dict[tuple[str, str], list[PluginEntry]] = {}
        self._broken_packages: set[str] = set()
        # pluggy's own loader would give up at the first broken entry point.
        installed = [(point.dist, point) for point in entry_points(group=PROJECT) if point.dist]
        installed.sort(key=lambda pair: (pair[0].name != PROJECT, pair[0].name, pair[1].name))
        for dist, point in installed:
            self._add(dist.name, f"{dist.name} {dist.version}", point.load, point.module)
        files: set[Path] = set()
        for plugin in extra:
            if isinstance(plugin, str | os.PathLike):
                path = existing_file(Path(plugin), "plugin")
                if path.resolve() not in files:
                    files.add(path.resolve())
                    self._add(path.stem, path.name, partial(import_file, path))
            else:
                name = getattr(plugin, "__name__", type(plugin).__name__)
                self._add(name, name, partial(lambda loaded: loaded, plugin))

    def entries(self, kind: str) -> list[PluginEntry]:
        """Return all entries of one kind, in the order in which their plugins were loaded."""
        return [entry for entry in self._entries if entry.kind == kind]

    def find(self, kind: str, name: str, prefer: str | None = None) -> PluginEntry:
        """Return the entry that is called `name`, or raise `InputError`.

        The name may be written `package/name`. Case matters only if it tells entries apart. If
        several plugins use the name, the entry of the package `prefer` is taken. Otherwise a plugin
        that the user named hides an installed one, which may be its copy, but not a built-in one.
        Only a built-in one that `yields_to_plugins` is hidden, and then by any plugin.
        """
        candidates = self.entries(kind)
        if prefer != PROJECT and yields_to_plugins(kind, name):
            others = [entry for entry in candidates if entry.package != PROJECT]
            if any(name.lower() == entry.name.lower() for entry in others):
                candidates = others
        if name.startswith(f"{PYTHON}/") and all(name != each.full_name for each in candidates):
            raise MissingObject(kind, name.partition("/")[2])
        matches = [entry for entry in candidates if name in (entry.name, entry.full_name)]
        matches = matches or [entry for entry in candidates if name.lower() == entry.name.lower()]
        matches = self.moved.get((kind, name), matches)
        matches = [entry for entry in matches if entry.package == prefer] or matches
        # An object gets its name without the user's choice, so it must not hide a plugin's entry.
        matches = [entry for entry in matches if entry.package != PYTHON] or matches
        if not all(entry.is_installed for entry in matches):
            matches = [e for e in matches if e.package == PROJECT or not e.is_installed]
        if len(matches) > 1:
            choices = " or ".join(dict.fromkeys(entry.full_name for entry in matches))
            if (kind, name) in self.moved:
                raise InputError(
                    f"the {kind} '{name}' is gone, and may now be {choices}.",
                    "Name only the right plugin's file with --plugin, or uninstall the others.",
                )
            raise InputError(
                f"{len(matches)} plugins offer a {kind} called '{name}'.",
                f"Write {choices}. Plugin files need different names.",
            )
        if not matches:
            known = [entry.full_name if "/" in name else entry.name for entry in candidates]
            hints = [f"It may be in {origin}, which failed to load." for origin in self.broken]
            hints += [
                f"{entry.origin} offers '{name}' in fuzzcore_{entry.kind}s."
                for entry in self._entries
                if entry.name == name
            ]
            raise InputError(
                f"there is no {kind} called '{name}'.",
                " ".join([suggest(name, known), *hints, "A file of your own needs --plugin."]),
            )
        return matches[0]

    def allow_move(self, kind: str, full_name: str, old_files: Collection[str]) -> None:
        """Let `find` take another plugin's entry of the same name for a stored component.

        That happens if no entry has its full name any more. An installed entry also gives way to a
        file that is not among `old_files`, the names of those that the campaign began with. A
        built-in entry never stands for a plugin's, or the reverse. Nor does anything stand for the
        entry of a plugin that is still there, but has failed to load.
        """
        package, _, name = full_name.rpartition("/")
        if package in {"", PROJECT, *self._broken_packages}:
            return
        entries = [e for e in self.entries(kind) if e.name == name and e.package != PROJECT]
        exact = [entry for entry in entries if entry.package == package]
        files = [e for e in entries if e.origin.endswith(".py") and e.origin not in old_files]
        if files and all(entry.is_installed for entry in exact):
            self.moved[kind, full_name] = files
        elif not exact:
            # A file that becomes a package usually keeps its name as that of a module.
            alike = [e for e in entries if package in e.module.split(".")]
            are_installed = all(entry.is_installed for entry in entries)
            self.moved[kind, full_name] = alike if alike and are_installed else entries

    def listens_to(self, hook: str) -> bool:
        """Return whether any plugin implements the hook."""
        return any(getattr(manager.hook, hook).get_hookimpls() for _, manager in self._listeners)

    def notify(self, hook: str, **arguments: object) -> None:
        """Call a hook in all plugins.

        If a plugin raises, warn and never notify that plugin again, so that a broken dashboard
        cannot end a long campaign.
        """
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

    def _add(self, package: str, origin: str, load: Callable[[], object], module: str = "") -> None:
        """Load one plugin and add its entries. If that fails, warn and note it in `broken`."""
        # Each plugin has its own manager, so that every result and every error has a known author.
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(Hooks)
        # The built-in plugins are not watched for hangs. They import torch, which is slow on some
        # file systems but does not hang.
        watched = WatchedCall(f"the plugin {origin}", is_loading=True)
        with nullcontext() if package == PROJECT else watched:
            try:
                plugin = load()
                manager.register(plugin, origin)
                require_known_hooks(manager, plugin)
                if not manager.get_hookcallers(plugin):
                    raise ValueError(
                        f"it has no function marked with @fuzzcore.hookimpl. {how_to_offer(plugin)}"
                    )
                self._entries += [
                    PluginEntry(kind, name, package, origin, value, module)
                    for kind in PLUGIN_KINDS
                    for result in getattr(manager.hook, f"fuzzcore_{kind}s")()
                    for name, value in _validated(kind, result).items()
                ]
                self._listeners.append((origin, manager))
            except PLUGIN_ERRORS as error:
                self.broken[origin] = describe(error)
                self._broken_packages.add(package)
                log.warning(
                    f"the plugin {origin} failed to load. {describe(error)}", exc_info=error
                )


def _validated(kind: str, result: object) -> Mapping[str, Any]:
    """Return what a hook returned, or raise unless it maps valid names to objects of that kind."""
    if not isinstance(result, Mapping):
        raise TypeError(
            f"fuzzcore_{kind}s must return a dict by name, not {type(result).__name__}. "
            f'Write `return {{"name": My{kind.title()}}}`.'
        )
    for name, value in result.items():
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise ValueError(f"the name {name!r} must be letters, digits, '_', '-' and '.' only")
        if not all(hasattr(value, method) for method in _METHODS.get(kind, ["__call__"])):
            cure = "" if kind in _METHODS else ". Offer the class itself, and do not call it."
            raise TypeError(f"the {kind} '{name}' cannot be a {type(value).__name__}{cure}")
    return result


def import_file(path: Path) -> ModuleType:
    """Run a Python file as a new module. Each call runs the file again.

    Like a script, the file can import the files beside it. Its folder stays at the end of
    `sys.path`, so that imports within its functions work too.

    Args:
        path: The file.

    Returns:
        The module. Its name is the file's stem with a digest of the path, so that a user's
        `random.py` cannot replace another module of that name.

    Raises:
        OSError: The file cannot be read. `existing_file` gives a friendlier error beforehand.
        Exception: Whatever the file's own code raises is passed on.
    """
    path = path.resolve()
    module = ModuleType(f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    folder = str(path.parent)
    sys.path.insert(0, folder)
    try:
        # The source is compiled each time. Cached bytecode misses an edit within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        # The folder moves to the end, so that its files do not hide installed packages later.
        if folder in sys.path:
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
    return module
