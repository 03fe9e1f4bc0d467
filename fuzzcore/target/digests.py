"""Finding the Python code that a model is made of, so that an edit to any of it is noticed."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

#: Their code is not the model's, and an upgrade of them is no edit.
_PLATFORM = {"torch", "numpy", "fuzzcore", "fuzzcore_plugins"}
_INSTALLED = {"site-packages", "dist-packages"}
#: A larger container holds data, and no code.
_MOST_ITEMS = 2000


def code_digests(module: nn.Module, file: Path | None) -> list[bytes]:
    """Sorted digests of the model's code, other than `file`. They hold no paths.

    The user's own files are followed through their imports. Of an installed package, only the
    files count that define a layer, or that the user's files import.
    """
    code = _Code()
    code.visit(module)
    if file and file.suffix == ".py":
        code.add_file(file.resolve())
    code.files.pop(file.resolve() if file else Path(), None)
    return sorted({*code.files.values(), *code.typed})


class _Code:
    def __init__(self) -> None:
        self.files: dict[Path, bytes] = {}
        #: Of functions that have no file, such as those of a notebook.
        self.typed: set[bytes] = set()

    def visit(self, root: object) -> None:
        seen, waiting = dict[int, object](), [root]
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen[id(value)] = value
                waiting += self._parts_of(value)

    def add_file(self, first: Path) -> None:
        waiting = [first]
        while waiting:
            if (path := waiting.pop()) not in self.files and path.is_file():
                source = path.read_bytes()
                self.files[path] = hashlib.sha256(source).digest()
                if path.suffix == ".py" and not _is_installed(path):
                    waiting += _imported_by(path, source)

    def _parts_of(self, value: Any) -> list[Any]:
        """The objects that may hold more of the model's code."""
        kind = type(value)
        if issubclass(kind, dict | list | tuple):
            items = value.values() if issubclass(kind, dict) else value
            return list(items) if len(value) <= _MOST_ITEMS else []
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind is partial:
            return [value.func, value.args, value.keywords]
        if kind is FunctionType:
            return self._parts_of_function(value)
        if issubclass(kind, ModuleType):
            self._add_own(value)
            return []
        if issubclass(kind, type):
            return self._parts_of_class(value)
        if kind in (staticmethod, classmethod, property):
            return [value.fget if kind is property else value.__func__]
        if issubclass(kind, nn.Module) or not _is_platform(kind.__module__):
            with suppress(AttributeError):
                return [kind, *object.__getattribute__(value, "__dict__").values()]
        return []

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        parts: list[Any] = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                parts.append(cell.cell_contents)
        names, codes = function.__globals__, list(_nested(function.__code__))
        path = _path_of(names)
        if _is_platform(names.get("__name__") or "") or (path and _is_installed(path)):
            return parts
        if path:
            self.add_file(path)
        else:
            self.typed.add(hashlib.sha256(b"".join(map(_instructions, codes))).digest())
        return parts + [names[name] for code in codes for name in code.co_names if name in names]

    def _parts_of_class(self, kind: type) -> list[Any]:
        if _is_platform(kind.__module__):
            return []
        path = _path_of(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
        is_installed = path and _is_installed(path)
        if path and (not is_installed or issubclass(kind, nn.Module)):
            self.add_file(path)
        return [*kind.__bases__, *(() if is_installed else vars(kind).values())]

    def _add_own(self, module: ModuleType) -> None:
        path = _path_of(vars(module))
        if path and not _is_platform(module.__name__) and not _is_installed(path):
            self.add_file(path)


def _path_of(names: dict[str, Any]) -> Path | None:
    file = names.get("__file__")
    return Path(file).resolve() if isinstance(file, str) and Path(file).is_file() else None


def _is_installed(path: Path) -> bool:
    return not _INSTALLED.isdisjoint(path.parts)


def _is_platform(module: object) -> bool:
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _PLATFORM
    # A user's file may have the name of a standard module.
    path = _path_of(getattr(sys.modules.get(package), "__dict__", {}))
    return path is None or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> bytes:
    constants = [
        sorted(map(repr, each)) if isinstance(each, frozenset) else each
        for each in code.co_consts
        if not isinstance(each, CodeType)
    ]
    return code.co_code + repr((constants, code.co_names)).encode()


def _imported_by(path: Path, source: bytes) -> Iterator[Path]:
    """The files that it may import, also inside functions. Nothing is run to find them."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # An import that is never reached may name a broken file.
        return
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, base = getattr(node, "level", 0), getattr(node, "module", None)
        for alias in node.names:
            parts = [*(base.split(".") if base else ()), *alias.name.split(".")]
            if level:
                yield from _files_along(path.parents[:level][-1], parts)
            elif not _is_platform(parts[0]):
                yield from _files_of_package(parts)


def _files_of_package(parts: list[str]) -> Iterator[Path]:
    with suppress(ImportError, ValueError):
        if spec := find_spec(parts[0]):
            if spec.has_location and spec.origin:
                yield Path(spec.origin).resolve()
            for folder in spec.submodule_search_locations or ():
                yield from _files_along(Path(folder).resolve(), parts[1:])


def _files_along(folder: Path, parts: list[str]) -> Iterator[Path]:
    yield folder / "__init__.py"
    for part in parts:
        yield folder / f"{part}.py"
        folder /= part
        yield folder / "__init__.py"
