"""Starting a campaign. Everything is checked before anything is written."""

import math
import os
import secrets
import uuid
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from fuzzcore.campaign import health
from fuzzcore.campaign.assembly import KINDS, Choices, assemble
from fuzzcore.campaign.memory import remember
from fuzzcore.campaign.progress import Origin
from fuzzcore.campaign.running import running
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import DEFAULT_PRESET, DEFINING, Settings, checked, read_toml
from fuzzcore.campaign.sources import load_model, model_name, read_seeds
from fuzzcore.corpus import folder
from fuzzcore.corpus.schema import HEADER, Header, SeedTable, seed_records
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.contracts import Setup
from fuzzcore.errors import InputError
from fuzzcore.inputs.arrays import PreparedSeeds, prepare
from fuzzcore.inputs.ball import Ball, default_radius
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import space_from_facts
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.target.machine import choose_device
from fuzzcore.target.model import definition_digest, weights_digest
from fuzzcore.target.target import Target

_LIMITS = ("samples", "queries", "time")


def start(given: Mapping[str, Any], watchers: Sequence[object] = ()) -> Summary:
    """`given` comes from `user_settings`. `watchers` are plugins that are not remembered."""
    corpus = _require_essentials(given)
    folder.require_vacant(corpus)
    registry = Registry([*given.get("plugin", ()), *watchers])
    settings, choices = _with_preset(registry, given)
    device = choose_device(settings.device)
    model = load_model(registry, settings.model, settings.weights)
    prepared = prepare(read_seeds(registry, settings.seeds), settings.max_seeds)
    health.require_queries(settings.queries or math.inf, len(prepared.compact))
    space = space_from_facts(prepared.space.facts(), device)
    ball = Ball(space, settings.norm, settings.radius or default_radius(space, settings.norm))
    rng = secrets.randbelow(2**31) if settings.rng is None else settings.rng
    settings = settings.model_copy(update={"radius": ball.radius, "rng": rng})
    digests = weights_digest(model), definition_digest(model)
    with running(model, space.shape, device, settings) as target:
        setup, table = _meet_seeds(target, prepared, ball, device)
        engine = assemble(settings, choices, setup, table, target)
        header = _header(settings, choices, setup, target, digests)
        session = Session(engine, header, table, Origin.new(corpus, device), registry)
        records = session.records(None)[1] | seed_records(table, prepared.compact)
        with folder.creating(corpus, records | {HEADER: header.record()}) as store:
            del records
            remember(header.id, settings)
            return session.run(store, settings.fail_above)


def _require_essentials(given: Mapping[str, Any]) -> Path:
    for key, what in (("model", "MODEL"), ("seeds", "SEEDS"), ("corpus", "-o CORPUS")):
        if key not in given:
            raise InputError(
                f"the campaign has no {key}.",
                f"Pass {what}, as in `fuzzcore run net.onnx seeds.npz -o corpus`, "
                f"or set '{key}' in the campaign file or the Python call.",
            )
    return Path(given["corpus"])


def _with_preset(registry: Registry, given: Mapping[str, Any]) -> tuple[Settings, Choices]:
    name = given.get("preset")
    offer = registry.find("preset", name or f"{PROJECT}/{DEFAULT_PRESET}")
    preset = checked(Settings, read_toml(offer.value), f"the preset '{offer.name}'")
    if extra := preset.keys() - {*KINDS, *DEFINING, *_LIMITS}:
        raise InputError(
            f"the preset '{offer.name}' sets '{extra.pop()}', which is for its user to choose.",
            "Remove that key from the preset.",
        )
    settings = Settings(**preset | dict(given))
    prefer = {
        kind: offer.package if kind in preset else PROJECT for kind in KINDS if kind not in given
    }
    return settings, Choices.of(registry, settings, prefer)


def _meet_seeds(
    target: Target, prepared: PreparedSeeds, ball: Ball, device: torch.device
) -> tuple[Setup, SeedTable]:
    compact = torch.from_numpy(prepared.compact).to(device)
    health.choose_layout(target, compact)
    answers, top_scores, classes = health.answer_seeds(target, compact, ball.space)
    labels = answers.clip(0) if prepared.labels is None else prepared.labels
    health.check_answers(answers, labels, classes, ball.space)
    setup = Setup(ball, Seeds(compact, torch.from_numpy(labels).to(device)), classes, device)
    return setup, SeedTable(prepared.rows, labels, answers, top_scores, prepared.names)


def _header(
    settings: Settings, choices: Choices, setup: Setup, target: Target, digests: tuple[str, str]
) -> Header:
    files = [plugin for plugin in settings.plugin if isinstance(plugin, str | os.PathLike)]
    return Header(
        id=uuid.uuid4().hex,
        settings={key: getattr(settings, key) for key in ("preset", *DEFINING)} | choices.specs(),
        space=setup.space.facts(),
        classes=setup.classes,
        model=model_name(settings.model),
        weights=settings.weights.name if settings.weights else None,
        plugins=[Path(file).name for file in files],
        weights_digest=digests[0],
        definition_digest=digests[1],
        channels_last=target.channels_last,
        versions={"fuzzcore": version("fuzzcore"), "torch": str(torch.__version__)},
    )
