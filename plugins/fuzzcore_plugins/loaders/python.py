"""A model that the user's own code builds."""

import re
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from torch import nn

import fuzzcore


class PythonFile(fuzzcore.Loader):
    """Runs the file. NAME is an nn.Module, a function that makes one, or a black box."""

    form = "FILE.py:NAME"

    def accepts(self, source: str) -> bool:
        return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")

    def load(self, source: str) -> fuzzcore.Model:
        file, name = (source, "") if source.endswith(".py") else source.rsplit(":", 1)
        path = fuzzcore.existing_file(file, "model file")
        return _model_in(fuzzcore.import_file(path), name, str(path))


class PythonModule(fuzzcore.Loader):
    """The same for a module that is installed, or that lies in the current folder."""

    form = "PACKAGE.MODULE:NAME"

    def accepts(self, source: str) -> bool:
        return bool(re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", source))

    def load(self, source: str) -> fuzzcore.Model:
        place, name = source.split(":")
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            module = import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
            raise fuzzcore.InputError(
                f"there is no Python module '{error.name}'.",
                "Install it, or name its file, as in folder/model.py:NAME.",
            ) from None
        return _model_in(module, name, place)


def _model_in(module: ModuleType, name: str, place: str) -> fuzzcore.Model:
    value: object = module
    for part in name.split("."):
        if (value := getattr(value, part, None)) is None:
            own = [key for key, each in vars(module).items() if _may_be_model(each, module)]
            raise fuzzcore.InputError(
                f"{place} defines no '{name}'." if name else f"which model in {place} is meant?",
                f"Write {place}:NAME. It defines: {', '.join(own) or 'no model'}.",
            )
    file = getattr(module, "__file__", None)
    return replace(fuzzcore.model_of(value, f"{place}:{name}"), file=Path(file) if file else None)


def _may_be_model(value: object, module: ModuleType) -> bool:
    is_own = getattr(value, "__module__", None) == module.__name__
    return is_own or isinstance(value, nn.Module) or hasattr(type(value), "predict")
