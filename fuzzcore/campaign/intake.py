"""Reading SEEDS as the settings and the model ask."""

import math
import time
from dataclasses import replace
from pathlib import Path

from torch import nn

from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.sources import read_seeds
from fuzzcore.errors import InputError
from fuzzcore.inputs.classes import Classes, read_classes
from fuzzcore.inputs.features import read_features
from fuzzcore.inputs.images import Fit
from fuzzcore.inputs.prepare import PreparedSeeds, Recipe, prepare
from fuzzcore.inputs.reading import SeedOptions
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.model import Model
from fuzzcore.target.objects import takes_float32
from fuzzcore.target.target import TARGET

_SECONDS_BETWEEN_NEWS = 0.25


class Intake:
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
        self._recipe = Recipe(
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

    def _read(self, source: object, options: SeedOptions, recipe: Recipe) -> PreparedSeeds:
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
