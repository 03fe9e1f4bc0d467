"""From MODEL and SEEDS, as the user gives them, to a module and arrays."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from fuzzcore.corpus.schema import Fingerprint
from fuzzcore.errors import FOREIGN_FAULTS, FuzzcoreError, InputError, describe, existing_file
from fuzzcore.inputs.arrays import from_python
from fuzzcore.inputs.gather import Progress
from fuzzcore.inputs.objects import from_objects
from fuzzcore.inputs.reading import SeedData, SeedOptions
from fuzzcore.paths import without_folders
from fuzzcore.registry.discovery import Offer, Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.target.calls import WatchedCall, aborts_as_errors
from fuzzcore.target.model import Model
from fuzzcore.target.objects import model_of
from fuzzcore.target.weights import load_weights, read_weights


def load_model(
    registry: Registry, source: object, weights: Path | None, in_use: Sequence[nn.Module] = ()
) -> Model:
    """A module that was passed in, or that is `in_use`, keeps its weights: a copy gets the new."""
    state = read_weights(weights) if weights else None
    if isinstance(source, str | os.PathLike):
        text = os.path.expanduser(source)  # noqa: PTH111 (a Path would rewrite `hf:org//name`)
        with _opening(registry, "loader", "model", text) as offer:
            model = offer.value.load(text) if state is None else offer.value.load_for(text, state)
            if not isinstance(model, Model):
                raise TypeError(f"the result is a {type(model).__name__}, not a fuzzcore.Model")
    else:
        model = model_of(source)
    if weights and state is not None:
        if model.black_box:
            raise InputError(
                f"weights cannot be loaded into {model_name(source)}, which is a black box.",
                "Leave them out, or name a torch module.",
            )
        own = set(model.module.modules())
        if not isinstance(source, str | os.PathLike) or any(
            not own.isdisjoint(other.modules()) for other in in_use
        ):
            model = replace(model, module=copy.deepcopy(model.module))
        load_weights(model.module, state, weights)
    return model


def fingerprint_of(model: Model, weights: Path | None) -> Fingerprint | None:
    """Only of an ONNX file that is used as it is. Loading any other kind may run code."""
    if model.file and model.file.suffix.lower() == ".onnx" and not weights:
        return Fingerprint.of(model.file)
    return None


def model_name(source: object) -> str:
    """For people, and without the folder: a corpus holds no path."""
    if not isinstance(source, str | os.PathLike):
        return str(getattr(source, "__name__", type(source).__name__))
    text = os.fspath(source)
    if re.fullmatch(r"[a-z]{2,}:\w[\w.-]*/\w[\w.-]*", text):
        return text
    return without_folders(Path(text).name)  # a plugin's loader may take a Windows path


def read_seeds(
    registry: Registry, source: object, options: SeedOptions, progress: Progress
) -> SeedData:
    if not isinstance(source, str | os.PathLike):
        data = from_objects(source, progress)
    else:
        text = str(Path(source).expanduser())
        with _opening(registry, "reader", "seeds file", text) as offer:
            data = offer.value.read(text, options)
            y, targets = (None if v is None else from_python(v) for v in (data.y, data.targets))
            x = from_python(data.x) if isinstance(data.x, torch.Tensor) else data.x
            data = replace(data, x=x, y=y, targets=targets)
    return data if options.wants_labels else replace(data, y=None)


@contextmanager
def _opening(registry: Registry, kind: str, role: str, source: str) -> Iterator[Offer]:
    """The plugin that takes `source`. Later ones go first, so that a user's own can take over."""
    offers = registry.offers(kind)
    for offer in reversed(offers):
        # A built-in plugin may take long over a large file, but runs none of the user's code.
        is_plain = offer.package == PROJECT and os.path.exists(source)  # noqa: PTH110
        watch = nullcontext() if is_plain else WatchedCall(f"loading {source}", is_loading=True)
        with aborts_as_errors(), watch:
            try:
                if offer.value.accepts(source):
                    yield offer
                    return
            except FuzzcoreError:
                raise
            except FOREIGN_FAULTS as error:
                raise InputError(
                    f"cannot load the {role} {source}. {describe(error)}",
                    f"It was given to the {kind} '{offer.name}'. "
                    "Add --debug to see where that failed.",
                ) from error
    if ":" not in source and not Path(source).is_dir():
        existing_file(source, role)
    forms = ", or ".join(
        filter(None, (getattr(offer.value, "form", offer.name) for offer in offers))
    )
    raise InputError(f"the {role} {source} is in no form that fuzzcore reads.", f"Pass {forms}.")
