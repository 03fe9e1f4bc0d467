"""Loading the weights of `--weights` into a model, and checking what a checkpoint has besides."""

import re
from collections.abc import Sequence

import numpy as np

from fuzzcore.errors import InputError, describe, log
from fuzzcore.inputs.features import join_first
from fuzzcore.target.checkpoint import USUAL_KEYS, Checkpoint, Weights
from fuzzcore.target.model import Loader, Model
from fuzzcore.target.normaliser import normalisers
from fuzzcore.target.weights_file import SAVE_HINT, Placeholder

#: The names under which a wrapper keeps a whole network, and not a part such as its backbone.
_WHOLE_NETWORK = re.compile(r"model|net|student|teacher|ema", re.IGNORECASE)
_KEYS_SHOWN = 3


def load_sized(loader: Loader, source: str, checkpoint: Checkpoint) -> Model:
    """Load a model whose sizes may depend on the weights that it is about to get."""
    guess = checkpoint.likeliest()
    model = loader.load_for(source, guess)
    if type(loader).load_for is Loader.load_for:
        return model
    # Only a model's keys show which of the checkpoint's tensors are its weights.
    state = checkpoint.weights_for(model.module, has_final_sizes=False).state
    is_guessed = state.keys() == guess.keys() and all(state[key] is guess[key] for key in guess)
    return model if is_guessed else loader.load_for(source, state)


def load_weights(model: Model, checkpoint: Checkpoint, is_normalised: bool) -> None:
    """Load the checkpoint's weights into the model. Raise `InputError` unless all keys fit.

    `is_normalised` says that the user has given the model a mean or a standard deviation.
    """
    path, weights = checkpoint.path, checkpoint.weights_for(model.module)
    where = f"{path}, under '{weights.place}'," if weights.place else str(path)
    if any(isinstance(value, Placeholder) for value in weights.state.values()):
        raise InputError(f"{path} holds more than plain tensors among its weights.", SAVE_HINT)
    try:
        # Keys that do not fit are refused below, with a shorter message than torch's.
        missing, unexpected = model.module.load_state_dict(weights.state, strict=False)
    except RuntimeError as error:
        raise InputError(
            f"the weights in {where} do not fit the model. {describe(error)}",
            "Build the model with the sizes that it was trained with.",
        ) from error
    problems = [
        f"{words} {join_first(keys, _KEYS_SHOWN)}"
        for words, keys in (("it lacks", missing), ("the model has no", unexpected))
        if keys
    ]
    if problems:
        raise InputError(
            f"the weights file {where} does not fit the model: {'; '.join(problems)}.",
            "Name the model that these weights were saved from.",
        )
    if weights.others:
        log.info(
            f"the weights in {where} are loaded. Other weights fit too, under "
            f"{join_first(weights.others, _KEYS_SHOWN)}.\n"
            f"To test those, pass --weights {path}:{weights.others[0]}"
        )
    elif (
        weights.place.partition(".")[0] not in ("", "module", *USUAL_KEYS) and not weights.left_out
    ):
        log.info(f"the weights in {where} are loaded.")
    if weights.left_out:
        _check_left_out(checkpoint, weights)
    _check_normalisers(model, checkpoint, weights, is_normalised)


def _check_left_out(checkpoint: Checkpoint, weights: Weights) -> None:
    """Say which tensors of a wrapper around the model are left out. Refuse if they seem needed."""
    path, place, left_out = checkpoint.path, weights.place, weights.left_out
    found = f"the model's weights are under '{place}' in {path}"
    keys = join_first(list(left_out), _KEYS_SHOWN)
    has_layers = any(key.endswith("weight") and left_out[key].ndim > 1 for key in left_out)
    is_whole = _WHOLE_NETWORK.search(place.removesuffix(".module").rpartition(".")[2])
    if has_layers and not (is_whole or checkpoint.named_place):
        raise InputError(
            f"{found}, but seem to be only a part of a network that also has {keys}.",
            f"Name that whole network as the model. To test the part alone, pass --weights "
            f"{path}:{place}",
        )
    log.info(f"{found}. The tensors beside them are left out: {keys}.")


def _check_normalisers(
    model: Model, checkpoint: Checkpoint, weights: Weights, is_normalised: bool
) -> None:
    """Refuse a checkpoint that has a normaliser, unless the model or the user normalises."""
    shape, own = model.likely_shape(), {"mean": model.mean or [0], "std": model.std or [1]}
    for keys, flags in normalisers(
        checkpoint.beside(weights), weights.place, shape[0] if shape else None
    ):
        if all(_are_close(values, own[flag]) for flag, values in flags.items()):
            continue
        found = f"{checkpoint.path} has a normaliser that the model lacks: {', '.join(keys)}."
        advice = " ".join(_flag(flag, values) for flag, values in flags.items())
        if "std" not in flags:
            advice += " and any --std that it was trained with"
        if not is_normalised:
            raise InputError(
                found,
                f"Pass {advice}, or name a model that normalises. If the inputs need no "
                "normalising, pass --mean 0 --std 1. A second model takes mean= and std=.",
            )
        log.info(f"{found}\nIts normalisation is {advice}.")


def _are_close(values: Sequence[float], others: Sequence[float]) -> bool:
    return len(others) in (1, len(values)) and np.allclose(values, others)


def _flag(name: str, values: Sequence[float]) -> str:
    """Return a flag as it is typed. A value that begins with a minus would look like a flag."""
    listed = ",".join(str(np.float32(value)) for value in values)
    return f"--{name}={listed}" if listed.startswith("-") else f"--{name} {listed}"
