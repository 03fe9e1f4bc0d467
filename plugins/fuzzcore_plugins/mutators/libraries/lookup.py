"""Finding an attack in an optional library, and checking its options."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any


def attack_named(name: str, module: ModuleType, base: type) -> Any:
    """In any letter case."""
    known = {
        key: value
        for key, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, base) and not inspect.isabstract(value)
    }
    for key, value in known.items():
        if key.lower() == name.lower():
            return value
    raise ValueError(f"{module.__name__} has no attack '{name}'. {_guess(name, known)}")


def parameters_of(attack: type, options: Mapping[str, Any]) -> set[str]:
    """Those that it takes. Raises ValueError if one of `options` is not among them."""
    parameters = inspect.signature(attack).parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in options.keys() - parameters.keys():
            known = parameters.keys() - {"classifier", "estimator"}
            raise ValueError(f"{attack.__name__} has no option '{key}'. {_guess(key, known)}")
    return set(parameters)


def _guess(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = [key for key in names if name.lower() in key.lower()]
    if close := close or difflib.get_close_matches(name, names):
        return f"Did you mean {' or '.join(close[:6])}?"
    return f"Choose from: {', '.join(names)}." if names else "It takes none."
