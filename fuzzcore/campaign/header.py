"""What a corpus records of a campaign and its model, once they have met."""

import os
import uuid
from importlib.metadata import version
from pathlib import Path

import torch

from fuzzcore.campaign.build import ComponentSpecs, Parts
from fuzzcore.campaign.declarations import claim_of, with_declarations
from fuzzcore.campaign.harness import Opening
from fuzzcore.campaign.loading import model_name
from fuzzcore.campaign.settings import DEFINING, Settings
from fuzzcore.corpus.schema.header import Components, Header, TaskInfo
from fuzzcore.util.paths import without_folders


def model_id_of(weights_digest: str) -> str:
    return weights_digest[:12]


def header_for(opened: Opening, choices: ComponentSpecs, parts: Parts, model_id: str) -> Header:
    settings, setup, anatomy = opened.settings, opened.setup, opened.insight.known
    files = [plugin for plugin in settings.plugin if isinstance(plugin, str | os.PathLike)]
    defining = {key: getattr(settings, key) for key in ("preset", *DEFINING)}
    defining["mean"], defining["std"] = opened.target.feed.normalisation  # maybe the model's own
    header = Header(
        id=uuid.uuid4().hex,
        revision=0,
        settings=defining | {"radius": setup.radius, "task": setup.task} | choices.specs(),
        components=Components(
            mutators={m.name: m.scope(n >= parts.searching) for n, m in enumerate(parts.mutators)},
            oracles=[oracle.name for oracle in parts.oracles],
            trackers=[tracker.name for tracker in parts.trackers],
            ball=str(setup.ball),
            claim=", and ".join(map(claim_of, parts.oracles)),
        ),
        task=TaskInfo(
            setup.task,
            f"fuzzcore/{setup.task}",
            "class" if setup.task == "classification" else "values",
            {key: opened.target.habits()[key] for key in ("classes", "cut", "are_whole")},
        ),
        space=setup.space.facts(),
        outputs=setup.outputs,
        labelled=setup.seeds.labelled,
        profiled=settings.profile is not None,
        model=model_name(settings.model),
        weights=settings.weights.name if settings.weights else None,
        plugins=[Path(file).name for file in files],
        intake=_intake(settings),
        model_id=model_id,
        weights_digest=opened.digests[0],
        definition_digest=opened.digests[1],
        fingerprint=opened.fingerprint,
        others={flag: [other.facts for other in models] for flag, models in opened.others.items()},
        habits=opened.target.habits(),
        anatomy=anatomy.facts() if anatomy else None,
        versions={"fuzzcore": version("fuzzcore"), "torch": str(torch.__version__)},
    )
    return with_declarations(header, choices, parts.mutators, parts.oracles)


def _intake(settings: Settings) -> dict[str, str]:
    """As they would be typed. What was an object in Python has its name in capitals."""

    def text(key: str, value: object) -> str:
        if key in ("size", "crop", "resize", "task"):
            return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
        if not isinstance(value, str | os.PathLike):
            return key.upper()
        is_path = key == "seeds" or os.path.exists(Path(value).expanduser())  # noqa: PTH110
        return Path(value).absolute().name if is_path else without_folders(str(value))

    keys = "seeds", "size", "resize", "crop", "classes", "features", "label", "profile", "task"
    values = {key: getattr(settings, key) for key in keys}
    texts = {key: text(key, value) for key, value in values.items() if value is not None}
    return texts | switches_of(settings)


def switches_of(settings: Settings) -> dict[str, str]:
    """The flags without a value that the command to repeat a campaign needs."""
    return {key: "" for key in ("force", "bfloat16") if getattr(settings, key)}
