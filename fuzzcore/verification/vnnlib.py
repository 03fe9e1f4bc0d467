"""Verifying a property from a VNN-LIB file."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fuzzcore.campaign.harness import open_executor
from fuzzcore.campaign.loading import load_model, load_models
from fuzzcore.campaign.settings import Settings
from fuzzcore.errors import InputError, ModelError, log
from fuzzcore.inputs.space import UnitSpace
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import Decoded, Output, Threshold
from fuzzcore.target.torch_state import choose_device
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.progress import Progress
from fuzzcore.verification.job import Verification
from fuzzcore.verification.solver.solver import Solver
from fuzzcore.verification.vnnlib_parser import Specification, read_vnnlib


class _PlainOutputs:
    """Takes the place of a task: a property file speaks of the model's outputs as they are."""

    threshold: Threshold | None = None
    has_classes = False

    def decode(self, output: Output) -> Decoded:
        return Decoded(output.scores())

    def predict(self, decoded: Decoded) -> torch.Tensor:
        return decoded.scores


def verify_file(
    path: Path, given: Mapping[str, Any], seconds: float, bounds: str, progress: Progress
) -> Verification:
    settings, specification = Settings(**given), read_vnnlib(path)
    registry, device = Registry(settings.plugin), choose_device(settings.device)
    model = _model_in_its_units(registry, settings, specification)
    shape = _shape_of(model, specification.inputs, path)
    if not specification.properties:
        raise InputError(
            f"no input lies within the bounds of {path}, so there is nothing to prove.",
            "Check that each input's lower bound is at most its upper bound.",
        )
    # Without a declared shape nothing is rearranged: the file counts in the model's own order.
    models = load_models(registry, settings, target=replace(model, input_shape=None))
    space = UnitSpace(shape, None, "signal")
    with open_executor(settings, models, _PlainOutputs(), space, device) as target:
        started, first = time.monotonic(), specification.properties[0].lower
        try:
            outputs = target.run(first.to(device, torch.float32).view(1, *shape)).scores.shape[1]
        except ModelError as error:
            hint = f"It was given the {specification.inputs:,} inputs that {path} declares."
            raise InputError(error.cause, hint) from error
        if outputs != specification.outputs:
            raise _mismatch(path, specification.outputs, "outputs", str(outputs))
        solver = Solver.of(target, shape, specification.properties, bounds)
        solver.tick = lambda: progress("Seconds", int(time.monotonic() - started), int(seconds))
        decision = solver.decide(specification.properties, seconds - (time.monotonic() - started))
        example = answer = None
        if decision.example is not None:
            example = decision.example.tolist()
            answer = (
                target.run(torch.tensor(example, device=device).view(1, *shape)).scores[0].tolist()
            )
    spent = time.monotonic() - started
    return Verification(decision.verdict, example, answer, solver.regions, spent)


def _mismatch(path: Path, declared: int, what: str, actual: str) -> InputError:
    return InputError(
        f"{path} declares {declared:,} {what}, and the model has {actual}.",
        "Pass the model that the property was written for.",
    )


def _shape_of(model: Model, inputs: int, path: Path) -> tuple[int, ...]:
    """Free sizes are taken to be equal."""
    declared = model.input_shape or model.likely_shape() or (None,)
    known, free = math.prod(filter(None, declared)), max(1, declared.count(None))
    shape = tuple(size or round((inputs / known) ** (1 / free)) for size in declared)
    if math.prod(shape) == inputs:
        return shape
    if model.input_shape is None:
        return (inputs,)
    raise _mismatch(path, inputs, "inputs", shape_text(declared))


def _model_in_its_units(
    registry: Registry, settings: Settings, specification: Specification
) -> Model:
    """Published properties are in normalised units, and a .nnet file takes raw ones."""
    model = load_model(registry, settings.model, settings.weights)
    if len(model.features or ()) != specification.inputs or not specification.properties:
        return model
    lower, upper = (
        torch.stack([getattr(each, end) for each in specification.properties])
        for end in ("lower", "upper")
    )
    is_outside = any(
        (feature.low is not None and (upper[:, place] < feature.low).all())
        or (feature.high is not None and (lower[:, place] > feature.high).all())
        for place, feature in enumerate(model.features or ())
    )
    if not is_outside:
        return model
    if str(settings.model).lower().endswith(".nnet") and max(-lower.min(), upper.max()) <= 1:
        log.info("the property is in normalised units, so the model is read as FILE:normalised.")
        return load_model(registry, f"{settings.model}:normalised", settings.weights)
    log.warning("the property lies outside the model's own bounds.\nCheck that its units agree.")
    return model
