"""The models of --against and --surrogate: loading them, and knowing them again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fuzzcore.campaign.groups import OTHERS
from fuzzcore.campaign.settings import Resumption
from fuzzcore.campaign.sources import fingerprint_of, load_model, model_name
from fuzzcore.corpus.schema import OtherModel
from fuzzcore.errors import InputError
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.model import Model, weights_digest


@dataclass(frozen=True)
class Other:
    model: Model
    facts: OtherModel

    @property
    def name(self) -> str:
        return self.facts.name


#: By the setting that names them.
Others = Mapping[str, Sequence[Other]]


def load_others(registry: Registry, settings: Resumption, target: Model) -> Others:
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


def recognised(others: Others, known: Mapping[str, Sequence[OtherModel]]) -> Others:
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
