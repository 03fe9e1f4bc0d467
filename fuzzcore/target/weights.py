"""`--weights`: a state dict, loaded strictly and without running code."""

import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fuzzcore.errors import InputError, describe, existing_file

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")


class _Inert:
    """Stands in for any class or function that a checkpoint names beside its tensors."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertTable:
    """The same for a kind of dict, which torch fills only if it is a plain one."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def load_weights(module: nn.Module, state: dict[str, Any], path: Path) -> None:
    own = {key.replace("_orig_mod.", ""): key for key in module.state_dict()}
    state = {own.get(key, key): value for key, value in _without_prefix(state, set(own)).items()}
    try:
        # strict=False only so that the message is ours: anything left over is refused below.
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
    existing_file(path, "weights file")
    hint = "Save the weights alone: torch.save(model.state_dict(), FILE), or use safetensors."
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        state = _tensors_only(path)
    except Exception as error:  # torch's own message advises turning the protection off
        raise InputError(
            f"{path} is damaged, or holds more than plain tensors ({type(error).__name__}).", hint
        ) from error
    if not isinstance(state, Mapping):
        kind = "pickled object" if isinstance(state, _Inert) else type(state).__name__
        raise InputError(f"{path} holds a {kind}, not a state dict of plain tensors.", hint)
    inner = next(
        (state[key] for key in _WRAPPER_KEYS if isinstance(state.get(key), Mapping)), state
    )
    if any(isinstance(value, _Inert) for value in inner.values()):
        raise InputError(f"{path} holds more than plain tensors among its weights.", hint)
    # torch.compile puts its mark before the keys of whichever part it wraps.
    return {str(key).replace("_orig_mod.", ""): value for key, value in inner.items()}


def _tensors_only(path: Path) -> object:
    """A checkpoint, such as Lightning's, also has settings and callbacks. None is made."""
    names = []
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: Any = [
        (_InertTable if name.lower().endswith("dict") else _Inert, name) for name in names
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _without_prefix(state: dict[str, Any], expected: set[str]) -> dict[str, Any]:
    """Drop what wrappers put before every key, such as `module.`, if that makes the keys fit."""
    stripped = state
    while not stripped.keys() <= expected:
        heads = {key.partition(".")[0] for key in stripped}
        if len(heads) != 1 or not all("." in key for key in stripped):
            return stripped if stripped.keys() & expected else state
        stripped = {key.partition(".")[2]: value for key, value in stripped.items()}
    return stripped
