"""Loaders for a model that the user's own Python code defines."""

import re
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from torch import nn

import fuzzcore


class PythonFile(fuzzcore.Loader):
    """Runs a Python file. NAME is an nn.Module, a function that makes one, or a black box."""

    form = "FILE.py:NAME"

    def accepts(self, source: str) -> bool:
        return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")

    def load(self, source: str) -> fuzzcore.Model:
        file, name = (source, "") if source.endswith(".py") else source.rsplit(":", 1)
        path = fuzzcore.existing_file(file, "model file")
        return _model_in(fuzzcore.import_file(path), name, str(path))


class PythonModule(fuzzcore.Loader):
    """Imports a Python module that is installed, or that lies in the current folder."""

    form = "PACKAGE.MODULE:NAME"

    def accepts(self, source: str) -> bool:
        return bool(re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", source))

    def load(self, source: str) -> fuzzcore.Model:
        origin, name = source.split(":")
        # The current folder stays on `sys.path`, for workers and for imports that the model makes
        # while it runs.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            module = import_module(origin)
        except ModuleNotFoundError as error:
            if not f"{origin}.".startswith(f"{error.name}."):
                raise  # The module exists, and one of its own imports is missing.
            raise fuzzcore.InputError(
                f"there is no Python module '{error.name}'.",
                "Install it, or name its file, as in folder/model.py:NAME.",
            ) from None
        return _model_in(module, name, origin)


def _model_in(module: ModuleType, name: str, origin: str) -> fuzzcore.Model:
    """Return the model that has this dotted `name` in `module`. Errors call the module `origin`."""
    value: object = module
    for part in name.split("."):
        if (value := getattr(value, part, None)) is None:
            candidates = [key for key, each in vars(module).items() if _may_be_model(each, module)]
            raise fuzzcore.InputError(
                f"{origin} defines no '{name}'." if name else f"which model in {origin} is meant?",
                f"Write {origin}:NAME. It defines: {', '.join(candidates) or 'no model'}.",
            )
    file = getattr(module, "__file__", None)
    return replace(fuzzcore.model_of(value, f"{origin}:{name}"), file=Path(file) if file else None)


def _may_be_model(value: object, module: ModuleType) -> bool:
    """Return whether a global of `module` is worth suggesting as the model."""
    is_defined_here = getattr(value, "__module__", None) == module.__name__
    return is_defined_here or isinstance(value, nn.Module) or hasattr(type(value), "predict")
