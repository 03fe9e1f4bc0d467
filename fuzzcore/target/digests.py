"""Digests of a model, by which a corpus notices that the model has changed."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from fuzzcore.target.model import Model

#: The code of these packages does not count as the model's, so upgrading them is not an edit.
_PLATFORM = {"torch", "numpy", "fuzzcore", "fuzzcore_plugins"}
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
#: A container with more items than this is taken for data, and is not searched for code.
_MAX_ITEMS = 2000


def weights_digest(model: Model) -> str:
    """Return a digest of the weights that ignores their names, device and memory layout."""
    digest = hashlib.sha256()
    for value in model.module.state_dict().values():
        # A quantised layer keeps its weights in a tuple.
        for tensor in filter(torch.is_tensor, value if isinstance(value, tuple) else [value]):
            dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
            digest.update(f"{dense.dtype}{tuple(dense.shape)}".encode())
            if dense.numel():  # An empty tensor cannot be viewed as bytes.
                digest.update(dense.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def definition_digest(model: Model) -> str:
    """Return a digest of the model's layers, file and code. A harmless edit changes it too.

    Corpora store the digest, and drop their proofs and attempts when it changes. It covers the
    `repr` and the source of `forward`, comments included, of fuzzcore's own layers as well. So
    those must stay as they are, which `tests/compatibility/test_model_digests.py` checks.
    """
    digest = hashlib.sha256(repr(model.module).encode())
    if model.file:
        with model.file.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    for layer_type in dict.fromkeys(type(layer) for layer in model.module.modules()):
        if not layer_type.__module__.startswith("torch."):
            # Code that was typed at a prompt, or compiled, has no source.
            with suppress(OSError, TypeError):
                digest.update(inspect.getsource(layer_type.forward).encode())
    digest.update(b"".join(code_digests(model.module, model.file)))
    return digest.hexdigest()


def code_digests(module: nn.Module, file: Path | None) -> list[bytes]:
    """Return the sorted digests of the model's code, except `file`. Moving a file changes none.

    The user's own files are followed through their imports. A file of an installed package counts
    only if it defines a layer, or if one of the user's files imports it.
    """
    code = _CodeCollector()
    code.visit(module)
    if file and file.suffix == ".py":
        code.add_file(file.resolve())
    others = [digest for path, digest in code.files.items() if not file or path != file.resolve()]
    return sorted({*others, *code.functions})


def class_digest(kind: type) -> str:
    """Return a digest of the code of a plugin's class, or "" if the class is fuzzcore's own.

    The class's file is followed through its imports, also if it is installed. So the digest stays
    the same when a file becomes a package.
    """
    file = _module_file(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
    code = _CodeCollector(own_file=file)
    code.visit(kind)
    if file and not _is_platform(kind.__module__):
        code.add_file(file)
    digests = b"".join(sorted({*code.files.values(), *code.functions}))
    return hashlib.sha256(digests).hexdigest() if digests else ""


class _CodeCollector:
    """Walks the objects that a model refers to, and hashes the code that defines them."""

    def __init__(self, own_file: Path | None = None) -> None:
        """`own_file` counts as the user's own, even if it is installed."""
        self._own_file = own_file
        self.files: dict[Path, bytes] = {}
        #: The digests of functions that have no file, such as those of a notebook.
        self.functions: set[bytes] = set()

    def visit(self, root: object) -> None:
        """Collect the code of `root`, and of everything that can be reached from it."""
        # `seen` keeps each object alive, so that its id is not used again.
        seen, waiting = dict[int, object](), [root]
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                waiting += self._parts_of(value)

    def add_file(self, first: Path) -> None:
        """Hash a file and, unless it is installed, all that it imports."""
        waiting = [first]
        while waiting:
            path = waiting.pop()
            if path not in self.files and path.is_file():
                source = path.read_bytes()
                self.files[path] = hashlib.sha256(source).digest()
                if path.suffix == ".py" and not self._is_installed(path):
                    waiting += _imported_files(path, source)

    def _is_installed(self, path: Path) -> bool:
        return path != self._own_file and not _INSTALL_FOLDERS.isdisjoint(path.parts)

    def _parts_of(self, value: Any) -> list[Any]:
        """Hash the code that defines `value`, and return its parts that may hold more code."""
        kind = type(value)
        if issubclass(kind, dict | list | tuple):
            items = value.values() if issubclass(kind, dict) else value
            return list(items) if len(value) <= _MAX_ITEMS else []
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind is partial:
            return [value.func, value.args, value.keywords]
        if kind is FunctionType:
            return self._parts_of_function(value)
        if issubclass(kind, ModuleType):
            path = _module_file(vars(value))
            if path and not _is_platform(value.__name__) and not self._is_installed(path):
                self.add_file(path)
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
        names, codes = function.__globals__, list(_nested_code(function.__code__))
        path = _module_file(names)
        if _is_platform(names.get("__name__") or "") or (path and self._is_installed(path)):
            return parts
        if path:
            self.add_file(path)
        else:
            self.functions.add(hashlib.sha256(b"".join(map(_serialize_code, codes))).digest())
        return parts + [names[name] for code in codes for name in code.co_names if name in names]

    def _parts_of_class(self, kind: type) -> list[Any]:
        if _is_platform(kind.__module__):
            return []
        path = _module_file(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
        is_installed = path and self._is_installed(path)
        if path and (not is_installed or issubclass(kind, nn.Module)):
            self.add_file(path)
        return [*kind.__bases__, *(() if is_installed else vars(kind).values())]


def _module_file(names: dict[str, Any]) -> Path | None:
    """Return the file of the Python module that has these global names, if it has one."""
    file = names.get("__file__")
    return Path(file).resolve() if isinstance(file, str) and Path(file).is_file() else None


def _is_platform(module: object) -> bool:
    """Return whether a module's name is in the standard library, or in one of `_PLATFORM`."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _PLATFORM
    # A user's file may have the name of a standard module.
    path = _module_file(getattr(sys.modules.get(package), "__dict__", {}))
    return path is None or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions that are defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _serialize_code(code: CodeType) -> bytes:
    """Return a function's bytecode, constants and names, in the same form in every process."""
    constants = [
        sorted(map(repr, each)) if isinstance(each, frozenset) else each
        for each in code.co_consts
        if not isinstance(each, CodeType)
    ]
    return code.co_code + repr((constants, code.co_names)).encode()


def _imported_files(path: Path, source: bytes) -> Iterator[Path]:
    """Yield the files that a source file may import, also inside functions, without running it."""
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
    """Yield the files that an absolute import of this dotted name may run."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(parts[0]):
            if spec.has_location and spec.origin:
                yield Path(spec.origin).resolve()
            for folder in spec.submodule_search_locations or ():
                yield from _files_along(Path(folder).resolve(), parts[1:])


def _files_along(folder: Path, parts: list[str]) -> Iterator[Path]:
    """Yield the files that importing a dotted name from `folder` may run. Some may not exist."""
    yield folder / "__init__.py"
    for part in parts:
        yield folder / f"{part}.py"
        folder /= part
        yield folder / "__init__.py"
