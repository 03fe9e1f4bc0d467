"""From a corpus's contents to an engine that goes on where it stopped."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from fuzzcore.campaign.build import assemble, generator, make_parts
from fuzzcore.campaign.declarations import require_unchanged
from fuzzcore.campaign.harness import running
from fuzzcore.campaign.model_paths import Code
from fuzzcore.campaign.preflight.extra_models import meet
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.state import restore
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.counters import RngStream
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.classes import Classes
from fuzzcore.inputs.prepare import PreparedSeeds
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import space_from_json
from fuzzcore.target.layer_discovery import ModelInfo
from fuzzcore.target.layers import LayerMap
from fuzzcore.target.torch_state import choose_device


def ball_and_seeds(contents: CorpusState, device: torch.device) -> tuple[Ball, Seeds]:
    header, table = contents.header, contents.table
    labels, scores = (torch.tensor(array, device=device) for array in (table.labels, table.scores))
    targets = None if table.targets is None else torch.tensor(table.targets, device=device)
    compact = torch.from_numpy(contents.seeds).to(device)
    space = space_from_json(header.space, device)
    ball = Ball(space, header.settings["norm"], header.settings["radius"])
    return ball, Seeds(compact, labels, scores, header.labelled, targets)


def prepared_from(contents: CorpusState, ids: NDArray[Any] | None = None) -> PreparedSeeds:
    """Its seeds, or these of them, as a model that has not seen them needs them."""
    header, table, rows = contents.header, contents.table, slice(None) if ids is None else ids
    return PreparedSeeds(
        space=space_from_json(header.space, choose_device("cpu")),
        compact=contents.seeds[rows],
        task=header.settings["task"],
        labels=table.labels[rows].copy() if header.labelled else None,
        rows=table.rows[rows],
        names=table.names if ids is None else None,
        targets=None if table.targets is None else table.targets[rows],
        classes=Classes(contents.class_names),
        least_classes=header.outputs,
    )


@contextmanager
def revived(
    contents: CorpusState, settings: Settings, code: Code, origin: RngStream
) -> Iterator[tuple[Engine, list[GuardedTracker]]]:
    """With the trackers that must be rebuilt first. The model has not been run."""
    header, device = contents.header, choose_device(settings.device)
    ball, seeds = ball_and_seeds(contents, device)
    with running(code.model, ball.space.shape, device, settings, code.others) as target:
        known = LayerMap.from_facts(header.anatomy) if header.anatomy else None
        insight = ModelInfo(target, seeds, settings.layers, known)
        target.recall(header.habits | header.task.state)
        target.outputs.names = contents.class_names
        models = meet(target, code.others, seeds, ball.space)
        setup = Setup(ball, seeds, header.outputs, device, insight, *models)
        parts = make_parts(code.choices, setup, header.components.searching)
        require_unchanged(header, code.choices, parts.mutators, parts.oracles)
        engine = assemble(settings, parts, setup, contents.table, target, header.model_id, origin)
        engine.rng = generator(device, None)
        yield engine, restore(engine, contents, origin)
