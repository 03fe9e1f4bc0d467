"""Libraries that only some forms of MODEL need."""

from importlib import import_module
from types import ModuleType

import fuzzcore


def library(name: str, source: str) -> ModuleType:
    try:
        return import_module(name)
    except Exception as error:  # beside another build of torch, it may be anything
        raise fuzzcore.InputError(
            f"{source} needs {name}, which does not import ({type(error).__name__}: {error}).",
            f"Run: pip install {name}. If it is there, install the torchvision that fits torch.",
        ) from error
