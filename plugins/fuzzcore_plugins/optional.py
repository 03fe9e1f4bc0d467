"""Importing the libraries that only some loaders and mutators need."""

import warnings
from importlib import import_module
from types import ModuleType

import fuzzcore


def library(module: str, package: str | None = None) -> ModuleType:
    """Import `module`, or raise `InputError` with the way to install it.

    `package` is the name to give pip, if that differs from `module`.
    """
    try:
        # Such libraries warn about their own optional extras, which do not matter here.
        with warnings.catch_warnings(action="ignore"):
            return import_module(module)
    except Exception as error:  # A library that was built for another torch may raise anything.
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == module
        raise fuzzcore.InputError(
            f"{module} is needed, and does not import ({type(error).__name__}: {error}).",
            f"Run: pip install {package or module}"
            if is_missing
            else "Install releases of it, and of torchvision if it uses that, that fit torch.",
        ) from error
