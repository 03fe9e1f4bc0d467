"""Libraries that only some loaders and mutators need."""

import warnings
from importlib import import_module
from types import ModuleType

import fuzzcore


def library(module: str, package: str | None = None) -> ModuleType:
    try:
        with warnings.catch_warnings(action="ignore"):  # of extras that it could also use
            return import_module(module)
    except Exception as error:  # beside another build of torch, it may be anything
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == module
        raise fuzzcore.InputError(
            f"{module} is needed, and does not import ({type(error).__name__}: {error}).",
            f"Run: pip install {package or module}"
            if is_missing
            else "Install releases of it, and of torchvision if it uses that, that fit torch.",
        ) from error
