"""`--weights`: a state dict, loaded strictly and without running code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fuzzcore.errors import InputError, describe, existing_file

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")


def load_weights(module: nn.Module, path: Path) -> None:
    state = _read(existing_file(path, "weights file"))
    expected = module.state_dict().keys()
    try:
        # strict=False only so that the message is ours: anything left over is refused below.
        missing, unexpected = module.load_state_dict(
            _without_prefix(state, set(expected)), strict=False
        )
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


def _read(path: Path) -> dict[str, Any]:
    cure = "Save the weights alone: torch.save(model.state_dict(), FILE), or use safetensors."
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch's own message advises turning the protection off
        raise InputError(
            f"{path} is damaged, or holds more than plain tensors ({type(error).__name__}).", cure
        ) from error
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state dict.", cure)
    inner = next(
        (state[key] for key in _WRAPPER_KEYS if isinstance(state.get(key), Mapping)), state
    )
    return {str(key): value for key, value in inner.items()}


def _without_prefix(state: dict[str, Any], expected: set[str]) -> dict[str, Any]:
    """Drop what wrappers put before every key, such as `module.`, if that makes the keys fit."""
    stripped = state
    while not stripped.keys() <= expected:
        heads = {key.partition(".")[0] for key in stripped}
        if len(heads) != 1 or not all("." in key for key in stripped):
            return stripped if stripped.keys() & expected else state
        stripped = {key.partition(".")[2]: value for key, value in stripped.items()}
    return stripped
