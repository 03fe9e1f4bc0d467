"""Going on with a campaign, where it began or elsewhere."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fuzzcore.campaign import health
from fuzzcore.campaign.assembly import assemble, limits_of, make_parts
from fuzzcore.campaign.components import Choices
from fuzzcore.campaign.meeting import meet
from fuzzcore.campaign.memory import recall, remember
from fuzzcore.campaign.others import Others, load_others, recognised
from fuzzcore.campaign.progress import restore
from fuzzcore.campaign.running import running
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import DEFINING, KINDS, Resumption, Settings, checked
from fuzzcore.campaign.sources import load_model
from fuzzcore.corpus import folder
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema import CLASS_NAMES, Header, SeedTable, StoredSeeds
from fuzzcore.corpus.store import Snapshot, snapshot
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.limits import Limits
from fuzzcore.engine.setup import Setup
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import space_from_facts
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.anatomy import Anatomy
from fuzzcore.target.insight import Insight
from fuzzcore.target.machine import choose_device
from fuzzcore.target.model import Model, definition_digest, weights_digest
from fuzzcore.target.survey import survey
from fuzzcore.target.target import Target

_SEEDS_FOR_BLACK_BOX = 16
_START_ANEW = "Pass the original with --model and --weights, or start a new campaign with `run`."


def resume(corpus: Corpus, flags: Mapping[str, Any], watchers: Sequence[object] = ()) -> Summary:
    header = corpus.header
    settings = _settings(corpus, checked(Resumption, flags))
    device = choose_device(settings.device)
    registry, choices, model, others = _load_code(corpus, settings, watchers)
    shape = tuple(header.space["shape"])
    with (
        folder.writing(corpus.path) as store,
        running(model, shape, device, settings, others) as target,
    ):
        with snapshot(corpus.path) as records:
            setup, table = _stored_setup(records, header, target, others, device)
            engine = assemble(settings, make_parts(choices, setup), setup, table, target)
            origin = restore(engine, records, corpus.path)
        if (more := limits_of(settings)) != Limits():
            if more.plateau:
                engine.last_news = engine.spent().time
            engine.limits = more.after(engine.spent())
        if reached := engine.limits.reached(engine.spent()):
            log.warning(
                f"the campaign has reached its limit on {reached}.\n"
                "To go on, pass --samples, --queries, --time or --plateau."
            )
        elif model.black_box or definition_digest(model) != header.definition_digest:
            queries = engine.limits.left("queries", engine.spent())
            seeds = setup.seeds.some(_SEEDS_FOR_BLACK_BOX if model.black_box else len(setup.seeds))
            health.reserve_queries(target, queries, len(seeds))
            with health.starting_within(queries):
                _require_same_answers(header, target, setup, seeds)
                _require_same_layers(header, target, setup)
        remember(header.id, settings)
        return Session(engine, header, table, origin, registry).run(store, settings.fail_above)


def _settings(corpus: Corpus, given: dict[str, Any]) -> Settings:
    """Code comes from the user's flags or from their own memory of it, never from the corpus."""
    remembered = recall(corpus.header.id)
    if isinstance(given.get("model"), torch.nn.Module):
        remembered.pop("weights", None)
    stored = {key: corpus.header.settings[key] for key in (*DEFINING, *KINDS)}
    settings = Settings(**stored | remembered | given)
    if settings.model is None:
        raise InputError(
            f"the corpus {corpus.path} does not say where its model, {corpus.header.model}, is: "
            "it was made by another user, on another machine, or from an object in Python.",
            _name_the_code(corpus),
        )
    return settings


def _load_code(
    corpus: Corpus, settings: Settings, watchers: Sequence[object]
) -> tuple[Registry, Choices, Model, Others]:
    try:
        registry = Registry([*settings.plugin, *watchers])
        choices = Choices.of(registry, settings, {})
        model = load_model(registry, settings.model, settings.weights)
        others = recognised(load_others(registry, settings, model), corpus.header.others)
    except InputError as error:
        raise InputError(error.cause, f"{error.cure}\n{_name_the_code(corpus)}".strip()) from error
    if weights_digest(model) != corpus.header.weights_digest:
        raise InputError(
            f"the model's weights are not those that this corpus tests ({corpus.header.model}).",
            _START_ANEW,
        )
    return registry, choices, model, others


def _name_the_code(corpus: Corpus) -> str:
    header = corpus.header
    words = ["fuzzcore", "resume", str(corpus.path), "--model", header.model]
    words += ["--weights", header.weights] if header.weights else []
    for flag, others in header.others.items():
        for other in others:
            weights = f",weights={other['weights']}" if other["weights"] else ""
            words += [f"--{flag}", other["name"] + weights]
    words += [word for name in header.plugins for word in ("--plugin", name)]
    return f"Say where its files are now: {shlex.join(words)}"


def _stored_setup(
    records: Snapshot, header: Header, target: Target, others: Others, device: torch.device
) -> tuple[Setup, SeedTable]:
    stored = StoredSeeds(records)
    arrays = stored.all(records), stored.table.labels.copy(), stored.table.scores.copy()
    compact, labels, scores = (torch.from_numpy(array).to(device) for array in arrays)
    targets = stored.table.targets
    aims = None if targets is None else torch.tensor(targets, device=device)
    seeds = Seeds(compact, labels, scores, header.labelled, aims)
    space = space_from_facts(header.space, device)
    ball = Ball(space, header.settings["norm"], header.settings["radius"])
    known = Anatomy.from_facts(header.anatomy) if header.anatomy else None
    insight = Insight(target, seeds, header.settings["layers"], known)
    target.recall(header.habits)
    target.outputs.names = records.get(CLASS_NAMES).facts["names"]
    models = meet(target, others, seeds, space)
    return Setup(ball, seeds, header.outputs, device, insight, *models), stored.table


def _require_same_answers(header: Header, target: Target, setup: Setup, ids: Tensor) -> None:
    """Equal weights in other code may be another model, as may a black box. Its answers tell."""
    compact, before = setup.seeds.compact, setup.seeds.scores
    if len(ids) < len(compact):
        compact, before = compact[ids], before[ids]
    health.choose_layout(target, compact)
    scores = health.score_seeds(target, compact, setup.space)
    same = torch.zeros(len(ids), dtype=torch.bool)
    if scores.shape == before.shape:
        same = scores.isclose(before, rtol=1e-3, atol=1e-3, equal_nan=True).all(1)
    if not (same.all() or (target.is_unsteady and scores.shape == before.shape)):
        likeness = "stands for" if target.is_closed else "has the weights of"
        raise InputError(
            f"the model {likeness} {header.model}, "
            f"but answers differently on {(~same).sum():,} of {len(same):,} seeds.",
            _START_ANEW,
        )


def _require_same_layers(header: Header, target: Target, setup: Setup) -> None:
    """Other code may give the layers other names."""
    if header.anatomy and not target.black_box:
        before, now = target.anatomy, survey(target, setup.seeds, header.settings["layers"])
        if [layer.neurons for layer in before.layers] != [layer.neurons for layer in now.layers]:
            raise InputError(
                f"the model answers like {header.model}, but has other layers, "
                "so the campaign's coverage does not apply to it.",
                _START_ANEW,
            )
        target.anatomy = now
