"""Starting a campaign. Everything is checked before anything is written."""

import os
import secrets
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from fuzzcore.campaign import health
from fuzzcore.campaign.assembly import assemble, generator, make_parts
from fuzzcore.campaign.components import Choices
from fuzzcore.campaign.memory import remember
from fuzzcore.campaign.opening import Opening, opening, warn_of_saturation
from fuzzcore.campaign.progress import Origin
from fuzzcore.campaign.radius import check_radius
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import DEFAULT_PRESET, DEFINING, KINDS, Settings, checked, read_toml
from fuzzcore.campaign.sources import model_name
from fuzzcore.corpus import folder
from fuzzcore.corpus.schema import HEADER, Header, seed_records
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, log
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT

_LIMITS = ("samples", "queries", "time", "plateau")


def start(given: Mapping[str, Any], watchers: Sequence[object] = ()) -> Summary:
    """`given` comes from `user_settings`. `watchers` are plugins that are not remembered."""
    corpus = _require_essentials(given)
    folder.require_vacant(corpus)
    registry = Registry([*given.get("plugin", ()), *watchers])
    settings, choices = _with_preset(registry, {"rng": secrets.randbelow(2**31), **given})
    with health.starting_within(settings.queries), opening(registry, settings) as opened:
        setup, parts = opened.setup, make_parts(choices, opened.setup)
        if "radius" in given and "ball" not in setup.regions:
            log.warning(
                "--radius has no effect: every mutator here is a transformation.\n"
                "Those keep to their own limits, such as rotate:low=-5,high=5."
            )
        usable = health.without_failing(
            opened.table.usable, opened.target, parts.oracles, setup.seeds
        )
        table = replace(opened.table, usable=usable)
        engine = assemble(settings, parts, setup, table, opened.target)
        if "ball" in setup.regions:
            seed_ids = engine.pool.columns["seed_ids"]
            check_radius(setup, opened.target, seed_ids, generator(setup.device, 0))
        opened.prepare_trackers(parts.trackers, parts.oracles)
        engine.feedback.prime(setup.seeds, torch.from_numpy(table.usable).to(setup.device))
        if "coverage" in given:
            warn_of_saturation(engine.feedback.trackers)
        header = _header(opened, choices)
        session = Session(engine, header, table, Origin.new(corpus, setup.device), registry)
        records = session.records(None)[1] | seed_records(table, setup.seeds.compact.cpu().numpy())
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
    left_to = {
        key: offer.package if key in preset else PROJECT for key in KINDS if key not in given
    }
    return settings, Choices.of(registry, settings, left_to)


def _header(opened: Opening, choices: Choices) -> Header:
    settings, setup, anatomy = opened.settings, opened.setup, opened.insight.known
    files = [plugin for plugin in settings.plugin if isinstance(plugin, str | os.PathLike)]
    defining = {key: getattr(settings, key) for key in ("preset", *DEFINING)}
    defining["mean"], defining["std"] = opened.target.feed.normalisation  # maybe the model's own
    return Header(
        id=uuid.uuid4().hex,
        settings=defining | {"radius": setup.radius, "task": setup.task} | choices.specs(),
        space=setup.space.facts(),
        outputs=setup.outputs,
        labelled=setup.seeds.labelled,
        model=model_name(settings.model),
        weights=settings.weights.name if settings.weights else None,
        plugins=[Path(file).name for file in files],
        weights_digest=opened.digests[0],
        definition_digest=opened.digests[1],
        others={flag: [o.facts() for o in models] for flag, models in opened.others.items()},
        habits=opened.target.habits(),
        anatomy=anatomy.facts() if anatomy else None,
        versions={"fuzzcore": version("fuzzcore"), "torch": str(torch.__version__)},
    )
