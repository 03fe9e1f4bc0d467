"""The models of --against: loading them, checking them, and knowing them again."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fuzzcore.campaign import health
from fuzzcore.campaign.sources import load_model, model_name
from fuzzcore.errors import InputError
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.insight import Insight
from fuzzcore.target.model import Model, weights_digest
from fuzzcore.target.target import Target
from fuzzcore.target.weights import load_weights


@dataclass(frozen=True)
class Rival:
    model: Model
    #: For people: the names of the files, without their folders.
    name: str
    weights: str | None
    digest: str
    #: Those of `mean`, `std` and `size` that were given.
    options: dict[str, Any]

    def facts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}


def load_rivals(
    registry: Registry, specs: Sequence[Mapping[str, Any]], target: Model
) -> list[Rival]:
    rivals: list[Rival] = []
    for spec in specs:
        options = dict(spec)
        source, weights = options.pop("model"), options.pop("weights", None)
        if str(source).endswith((".safetensors", ".ckpt", ".pth")):
            raise InputError(
                f"--against {source} holds weights, and does not say which network they are for.",
                f"Write --against FILE.py:NAME,weights={source}",
            )
        model = load_model(registry, source, None)
        if weights:
            # The user's code may hand out one module twice, and the other must keep its weights.
            others = [target.module, *(rival.model.module for rival in rivals)]
            if isinstance(source, nn.Module) or any(_overlap(model.module, o) for o in others):
                model = replace(model, module=copy.deepcopy(model.module))
            load_weights(model.module, weights)
        names = model_name(source), weights.name if weights else None
        rivals.append(Rival(model, *names, weights_digest(model), options))
    return rivals


def _overlap(one: nn.Module, other: nn.Module) -> bool:
    return not set(one.modules()).isdisjoint(other.modules())


def recognised(rivals: Sequence[Rival], known: Sequence[Mapping[str, Any]]) -> list[Rival]:
    """The same models as a corpus knows, with their options, which need not be repeated."""
    if len(rivals) != len(known):
        raise InputError(
            f"the campaign compares its model with {len(known)} more, not with {len(rivals)}."
        )
    for rival, facts in zip(rivals, known, strict=True):
        if rival.digest != facts["digest"] or facts["options"] | rival.options != facts["options"]:
            raise InputError(
                f"--against {rival.name} has other weights or options than {facts['name']} had.",
                "Name the same models in the same order, or start a new campaign with `run`.",
            )
    return [Rival(rival.model, **facts) for rival, facts in zip(rivals, known, strict=True)]


def meet_rivals(
    target: Target, rivals: Sequence[Rival], seeds: Seeds, space: Space
) -> tuple[Insight, ...]:
    insights = []
    for rival, running in zip(rivals, target.rivals, strict=True):
        health.choose_layout(running, seeds.compact)
        outputs = health.score_seeds(running, seeds.compact[:2], space).shape[1]
        if outputs != seeds.scores.shape[1]:
            raise InputError(
                f"{running.role} has {outputs} outputs, and the target {seeds.scores.shape[1]}.",
                "Compare models that have the same outputs, in the same order.",
            )
        insights.append(Insight(running, seeds, name=rival.name))
    return tuple(insights)
