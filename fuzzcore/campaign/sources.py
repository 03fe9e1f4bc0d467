"""From MODEL and SEEDS, as the user gives them, to a module and arrays."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fuzzcore.errors import FOREIGN_FAULTS, FuzzcoreError, InputError, describe, existing_file
from fuzzcore.inputs.arrays import Array, SeedData
from fuzzcore.registry.discovery import Offer, Registry
from fuzzcore.target.model import Model
from fuzzcore.target.weights import load_weights


def load_model(registry: Registry, source: object, weights: Path | None) -> Model:
    if isinstance(source, nn.Module):
        if weights:
            raise InputError(
                "weights cannot be loaded into a module that you pass: it would be changed.",
                "Load them yourself, with load_state_dict.",
            )
        return Model(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"the model is a {type(source).__name__}.", "Pass a torch.nn.Module, or a path."
        )
    text = os.path.expanduser(source)  # noqa: PTH111 (a Path would rewrite `hf:org//name`)
    with _opening(registry, "loader", "model", text) as offer:
        model = offer.value.load(text)
        if not isinstance(model, Model):
            raise TypeError(f"the result is a {type(model).__name__}, not a fuzzcore.Model")
    if weights:
        load_weights(model.module, weights)
    return model


def model_name(source: object) -> str:
    """For people, and without the folder: a corpus holds no path."""
    return Path(source).name if isinstance(source, str | os.PathLike) else type(source).__name__


def read_seeds(registry: Registry, source: object) -> SeedData:
    if isinstance(source, str | os.PathLike):
        text = str(Path(source).expanduser())
        with _opening(registry, "reader", "seeds file", text) as offer:
            data = offer.value.read(text)
            return _as_arrays(data.x, data.y, data.targets, data.names)
    x, *rest = source if isinstance(source, tuple) and len(source) in (2, 3) else (source,)
    if not isinstance(x, np.ndarray | torch.Tensor):
        raise InputError(
            f"the seeds are a {type(x).__name__}.",
            "Pass a path, a tuple (x, y) of arrays or tensors, or x alone.",
        )
    return _as_arrays(x, *rest)


def _as_arrays(x: Any, y: Any = None, targets: Any = None, names: Any = None) -> SeedData:
    y, targets = (None if values is None else _array(values) for values in (y, targets))
    return SeedData(_array(x), y, names, targets)


def _array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return np.asarray((values.float() if values.is_floating_point() else values).numpy())
    return np.asarray(values)


@contextmanager
def _opening(registry: Registry, kind: str, role: str, source: str) -> Iterator[Offer]:
    """The plugin that takes `source`. Later ones go first, so that a user's own can take over."""
    offers = registry.offers(kind)
    for offer in reversed(offers):
        try:
            if offer.value.accepts(source):
                yield offer
                return
        except FuzzcoreError:
            raise
        except FOREIGN_FAULTS as error:
            raise InputError(
                f"cannot load the {role} {source}. {describe(error)}",
                f"It was given to the {kind} '{offer.name}'. Add --debug to see where that failed.",
            ) from error
    if ":" not in source and not Path(source).is_dir():
        existing_file(source, role)
    forms = " or ".join(getattr(offer.value, "form", offer.name) for offer in offers)
    raise InputError(f"the {role} {source} is in no form that fuzzcore reads.", f"Pass {forms}.")
