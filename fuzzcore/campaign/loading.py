"""From MODEL and SEEDS, as the user gives them, to a module and arrays."""

import copy
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fuzzcore.campaign.flag_groups import OTHERS
from fuzzcore.campaign.settings import RunOptions, Settings
from fuzzcore.corpus.schema.header import Fingerprint, OtherModel
from fuzzcore.errors import PLUGIN_ERRORS, FuzzcoreError, InputError, describe, existing_file
from fuzzcore.inputs.arrays import from_objects, from_python
from fuzzcore.inputs.classes import Classes, read_classes
from fuzzcore.inputs.features import read_features
from fuzzcore.inputs.images import Fit
from fuzzcore.inputs.prepare import PreparedSeeds, PrepareOptions, prepare
from fuzzcore.inputs.reader import SeedData, SeedOptions
from fuzzcore.registry.discovery import PluginEntry, Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.target.calls import WatchedCall, aborts_as_errors
from fuzzcore.target.executor import TARGET
from fuzzcore.target.model import Model, model_of, takes_float32, weights_digest
from fuzzcore.target.weights import load_weights, read_weights
from fuzzcore.util.paths import without_folders
from fuzzcore.util.progress import Progress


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
def _opening(registry: Registry, kind: str, role: str, source: str) -> Iterator[PluginEntry]:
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
            except PLUGIN_ERRORS as error:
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


@dataclass(frozen=True)
class Other:
    model: Model
    facts: OtherModel

    @property
    def name(self) -> str:
        return self.facts.name


#: By the setting that names them.
ExtraModels = Mapping[str, Sequence[Other]]


def load_extra_models(registry: Registry, settings: RunOptions, target: Model) -> ExtraModels:
    others: dict[str, list[Other]] = {flag: [] for flag in OTHERS}
    in_use = [target.module]
    for flag, loaded in others.items():
        for spec in getattr(settings, flag):
            loaded.append(_load(registry, flag, spec, in_use))
            in_use.append(loaded[-1].model.module)
    return others


def _load(
    registry: Registry, flag: str, spec: Mapping[str, Any], in_use: Sequence[nn.Module]
) -> Other:
    options = dict(spec)
    source, weights = options.pop("model"), options.pop("weights", None)
    if isinstance(source, str | Path) and str(source).endswith((".safetensors", ".ckpt")):
        raise InputError(
            f"--{flag} {source} holds weights, and does not say which network they are for.",
            f"Write --{flag} FILE.py:NAME,weights={source}",
        )
    model = load_model(registry, source, weights, in_use)
    names = model_name(source), weights.name if weights else None
    return Other(
        model, OtherModel(*names, weights_digest(model), fingerprint_of(model, weights), options)
    )


def recognised(others: ExtraModels, known: Mapping[str, Sequence[OtherModel]]) -> ExtraModels:
    """The same models as a corpus knows, with their options, which need not be repeated."""
    for flag, models in others.items():
        if len(models) != len(known[flag]):
            raise InputError(
                f"the campaign has {len(known[flag])} of --{flag}, and {len(models)} are named."
            )
        for other, facts in zip(models, known[flag], strict=True):
            own, options = other.facts, facts.options
            if own.digest != facts.digest or options | own.options != options:
                raise InputError(
                    f"--{flag} {other.name} has other weights or options than {facts.name} had.",
                    "Name the same models in the same order, or start a new campaign with `run`.",
                )
    return {
        flag: [Other(o.model, facts) for o, facts in zip(models, known[flag], strict=True)]
        for flag, models in others.items()
    }


_SECONDS_BETWEEN_NEWS = 0.25


class SeedLoader:
    def __init__(self, registry: Registry, settings: Settings, model: Model) -> None:
        if settings.size and settings.resize:
            raise InputError(
                "--size and --resize cannot both be given.",
                "--size stretches images to one size. --resize sets their shorter side.",
            )
        self._registry, self._settings = registry, settings
        self._model = model
        self._news_at = time.monotonic() + _SECONDS_BETWEEN_NEWS
        classes = Classes(list(model.classes) if model.classes else None)
        if settings.classes is not None:
            classes = Classes(read_classes(settings.classes), are_given=True)
        features = None if settings.features is None else read_features(settings.features)
        shape = model.likely_shape()
        size = math.prod(side or 0 for side in shape or (0,)) or None
        self._options = SeedOptions(settings.label, features, size)
        self._recipe = PrepareOptions(
            max_seeds=settings.max_seeds,
            task=settings.task or ("classification" if settings.threshold is not None else None),
            classes=classes,
            features=features or model.features,
            fit=Fit(settings.size, settings.resize, settings.crop, model.fit.method),
            own_fit=model.fit,
            shape=shape,
            progress=self.progress,
        )

    def seeds(self) -> PreparedSeeds:
        return self._read(self._settings.seeds, self._options, self._recipe)

    def profile(self, seeds: PreparedSeeds) -> PreparedSeeds:
        recipe = replace(self._recipe, max_seeds=None, classes=seeds.classes)
        options = self._options
        if options.label and Path(options.label).is_file():  # the seeds' own labels
            options = replace(options, label="none")
        profile = self._read(self._settings.profile, options, recipe)
        if (type(profile.space), profile.space.shape) != (type(seeds.space), seeds.space.shape):
            raise InputError(
                f"each input of --profile is {profile.space}, but each seed is {seeds.space}.",
                "Save the profile data in the same form as the seeds.",
            )
        return profile

    def progress(self, task: str, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._news_at:
            self._news_at = now + _SECONDS_BETWEEN_NEWS
            self._registry.notify("fuzzcore_starting", task=task, done=done, total=total)

    def _read(self, source: object, options: SeedOptions, recipe: PrepareOptions) -> PreparedSeeds:
        prepared = prepare(read_seeds(self._registry, source, options, self.progress), recipe)
        is_shifted = bool(self._settings.mean or self._model.mean)
        require_exact(prepared, self._model.module, is_shifted, TARGET)
        return prepared


def require_exact(prepared: PreparedSeeds, module: nn.Module, is_shifted: bool, role: str) -> None:
    """Refuse a column that float32 has spoilt, unless this model would round it in the same way.

    A model whose inputs have a mean subtracted first would not lose their differences.
    """
    for rounded in prepared.rounded:
        if not takes_float32(module) or (is_shifted and rounded.is_blurred):
            raise rounded.refusal(role)
