"""Reading the state dict of `--weights` without running code, and loading it into a model."""

import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fuzzcore.errors import InputError, describe, existing_file

#: The keys under which a training checkpoint may keep its state dict.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
#: `torch.compile` puts this into the keys of whichever part of a model it wraps.
_COMPILED = "_orig_mod."


class _Placeholder:
    """Stands in for any class or function that a checkpoint names beside its tensors."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        """Ignore the arguments that the checkpoint gives."""

    def __setstate__(self, state: object) -> None:
        """Ignore the state that the checkpoint gives."""


class _DictPlaceholder:
    """Stands in for a subclass of dict. torch's safe unpickler fills only plain dicts."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def load_weights(module: nn.Module, state: dict[str, Any], path: Path) -> None:
    """Load `state` into the module. Raise `InputError`, which names `path`, unless all keys fit."""
    module_keys = {key.replace(_COMPILED, ""): key for key in module.state_dict()}
    state = _without_prefix(state, set(module_keys))
    state = {module_keys.get(key, key): value for key, value in state.items()}
    try:
        # Keys that do not fit are refused below, with a shorter message than torch's.
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(
            f"the weights in {path} do not fit the model. {describe(error)}",
            "Build the model with the sizes that it was trained with.",
        ) from error
    problems = [
        f"{words} {', '.join(keys[:3])}" + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
        for words, keys in (("it lacks", missing), ("the model has no", unexpected))
        if keys
    ]
    if problems:
        raise InputError(
            f"the weights file {path} does not fit the model: {'; '.join(problems)}.",
            "Name the model that these weights were saved from.",
        )


def read_weights(path: Path) -> dict[str, Any]:
    """Return the state dict in a safetensors file, a torch file or a training checkpoint."""
    existing_file(path, "weights file")
    hint = "Save the weights alone: torch.save(model.state_dict(), FILE), or use safetensors."
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        state = _unpickle_safely(path)
    except Exception as error:  # torch's message is left out: it advises unsafe loading.
        raise InputError(
            f"{path} is damaged, or holds more than plain tensors ({type(error).__name__}).", hint
        ) from error
    if not isinstance(state, Mapping):
        kind = "pickled object" if isinstance(state, _Placeholder) else type(state).__name__
        raise InputError(f"{path} holds a {kind}, not a state dict of plain tensors.", hint)
    inner = next(
        (state[key] for key in _STATE_DICT_KEYS if isinstance(state.get(key), Mapping)), state
    )
    if any(isinstance(value, _Placeholder) for value in inner.values()):
        raise InputError(f"{path} holds more than plain tensors among its weights.", hint)
    return {str(key).replace(_COMPILED, ""): value for key, value in inner.items()}


def _unpickle_safely(path: Path) -> object:
    """Unpickle a torch file, with placeholders for everything but tensors and plain containers.

    A checkpoint, such as Lightning's, also holds settings and callbacks, whose code must not run.
    """
    names = []
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    placeholders: Any = [
        (_DictPlaceholder if name.lower().endswith("dict") else _Placeholder, name)
        for name in names
    ]
    with torch.serialization.safe_globals(placeholders):
        return torch.load(path, map_location="cpu", weights_only=True)


def _without_prefix(state: dict[str, Any], expected: set[str]) -> dict[str, Any]:
    """Strip a prefix that all keys share, such as `module.`, if some keys then match `expected`."""
    stripped = state
    while not stripped.keys() <= expected:
        prefixes = {key.partition(".")[0] for key in stripped}
        if len(prefixes) != 1 or not all("." in key for key in stripped):
            return stripped if stripped.keys() & expected else state
        stripped = {key.partition(".")[2]: value for key, value in stripped.items()}
    return stripped
