"""Finding the usual mistakes in a plugin's hooks and constructors, and saying how to fix them."""

import difflib
import inspect
from collections.abc import Callable
from typing import Any

import pluggy

from fuzzcore.errors import InputError
from fuzzcore.registry.hooks import PROJECT, Hooks

_HOOKS = [name for name in vars(Hooks) if name.startswith(f"{PROJECT}_")]
#: The kind of component by its base class's name. The classes themselves would import torch.
_KINDS = {name: name.lower() for name in ("Mutator", "Oracle", "Tracker", "Scheduler", "Task")}


def require_known_hooks(manager: pluggy.PluginManager, plugin: object) -> None:
    """Raise `ValueError` if a registered plugin has a hook with an unknown name."""
    for hook in manager.get_hookcallers(plugin) or ():
        if not (hook.has_spec() or all(each.optionalhook for each in hook.get_hookimpls())):
            (closest,) = difflib.get_close_matches(hook.name, _HOOKS, n=1, cutoff=0)
            raise ValueError(f"there is no hook called {hook.name}. Did you mean {closest}?")


def how_to_offer(plugin: object) -> str:
    """Return what to add to a plugin that has no marked hook."""
    members = getattr(plugin, "__dict__", {})
    if unmarked := next((name for name in _HOOKS if hasattr(plugin, name)), None):
        return f"Put that line above {unmarked}."
    module = getattr(plugin, "__name__", None)
    own = (each for each in members.values() if getattr(each, "__module__", None) == module)
    kind, name = next(
        (
            (_KINDS[base.__name__], each.__name__)
            for each in filter(inspect.isclass, own)
            for base in each.__mro__
            if base.__name__ in _KINDS
        ),
        ("mutator", "MyMutator"),
    )
    return f'Put that line above `def fuzzcore_{kind}s(): return {{"{name.lower()}": {name}}}`.'


def require_first_parameter(kind: str, name: str, factory: Callable[..., Any]) -> None:
    """Raise `InputError` if a factory has no parameter for the setup, or a task's for its options.

    Otherwise the setup would silently become the value of the first option.
    """
    first = next(iter(inspect.signature(factory).parameters.values()), None)
    expected = "options" if kind == "task" else "setup"
    if (
        first is None
        or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD)
        or isinstance(first.default, int | float | str)
    ):
        rest = f", *, {first.name}=..." if first and first.kind != first.VAR_KEYWORD else ""
        start = "def __init__(self, " if inspect.isclass(factory) else "def factory("
        raise InputError(
            f"the {kind} '{name}' has no parameter for its {expected}, which is passed first.",
            f"Write `{start}{expected}{rest})`.",
        )
