"""From a corpus's contents to an engine that goes on where it stopped."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from fuzzcore.campaign.assembly import assemble, generator, make_parts
from fuzzcore.campaign.code import Code
from fuzzcore.campaign.declarations import require_unchanged
from fuzzcore.campaign.meeting import meet
from fuzzcore.campaign.progress import restore
from fuzzcore.campaign.running import running
from fuzzcore.campaign.settings import Settings
from fuzzcore.corpus.contents import Contents
from fuzzcore.corpus.progress import Origin
from fuzzcore.engine.engine import Engine
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.engine.setup import Setup
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.classes import Classes
from fuzzcore.inputs.prepare import PreparedSeeds
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import space_from_facts
from fuzzcore.target.anatomy import Anatomy
from fuzzcore.target.insight import Insight
from fuzzcore.target.machine import choose_device


def ball_and_seeds(contents: Contents, device: torch.device) -> tuple[Ball, Seeds]:
    header, table = contents.header, contents.table
    labels, scores = (torch.tensor(array, device=device) for array in (table.labels, table.scores))
    targets = None if table.targets is None else torch.tensor(table.targets, device=device)
    compact = torch.from_numpy(contents.seeds).to(device)
    space = space_from_facts(header.space, device)
    ball = Ball(space, header.settings["norm"], header.settings["radius"])
    return ball, Seeds(compact, labels, scores, header.labelled, targets)


def prepared_from(contents: Contents, ids: NDArray[Any] | None = None) -> PreparedSeeds:
    """Its seeds, or these of them, as a model that has not seen them needs them."""
    header, table, rows = contents.header, contents.table, slice(None) if ids is None else ids
    return PreparedSeeds(
        space=space_from_facts(header.space, choose_device("cpu")),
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
    contents: Contents, settings: Settings, code: Code, origin: Origin
) -> Iterator[tuple[Engine, list[GuardedTracker]]]:
    """With the trackers that must be rebuilt first. The model has not been run."""
    header, device = contents.header, choose_device(settings.device)
    ball, seeds = ball_and_seeds(contents, device)
    with running(code.model, ball.space.shape, device, settings, code.others) as target:
        known = Anatomy.from_facts(header.anatomy) if header.anatomy else None
        insight = Insight(target, seeds, settings.layers, known)
        target.recall(header.habits)
        target.outputs.names = contents.class_names
        models = meet(target, code.others, seeds, ball.space)
        setup = Setup(ball, seeds, header.outputs, device, insight, *models)
        parts = make_parts(code.choices, setup, header.components.searching)
        require_unchanged(header, code.choices, parts.mutators, parts.oracles)
        engine = assemble(settings, parts, setup, contents.table, target, header.model_id, origin)
        engine.rng = generator(device, None)
        yield engine, restore(engine, contents, origin)
