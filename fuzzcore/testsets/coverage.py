"""The coverage of a test set."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.flag_groups import COVERAGE
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.loading import load_models, model_name
from fuzzcore.campaign.preflight.search import prepare_trackers, warn_of_saturation
from fuzzcore.campaign.settings import Settings, parse_for_command
from fuzzcore.contracts.batches import Trial, join_trials
from fuzzcore.corpus.summary import Measurement
from fuzzcore.engine.coverage import readings_for, seed_trials
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.errors import InputError
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT

_USUAL = ["nc", "kmnc", "tknc"]
# Against the test set's own ranges these two would be 0 by definition.
_WITH_PROFILE = ["nbc", "snac"]
#: Pairs grow with the square of the inputs, so a larger set is paired within blocks of this many.
PAIRED_INPUTS = 1000


def measure(flags: Mapping[str, Any], listeners: Sequence[object] = ()) -> Measurement:
    given = parse_for_command("coverage", COVERAGE, flags)
    usual = ["nearest"] if given.get("black_box") else _USUAL + _WITH_PROFILE * ("profile" in given)
    settings = Settings(**{"coverage": usual, **given})
    if not settings.coverage:
        raise InputError("--coverage none leaves nothing to measure.", "Name a criterion.")
    registry = Registry([*settings.plugin, *listeners])
    preset_defaults = dict.fromkeys(
        {"mutator", "oracle", "scheduler", "coverage"} - given.keys(), PROJECT
    )
    choices = ComponentSpecs.of(registry, settings, preset_defaults)
    with open_harness(settings, load_models(registry, settings, choices)) as harness:
        trackers = choices.make(GuardedTracker, harness.setup)
        prepare_trackers(harness, trackers)
        _show_inputs(harness, trackers)
    warn_of_saturation(trackers)
    return Measurement(
        model=model_name(settings.model),
        inputs=len(harness.setup.seeds),
        coverage={tracker.name: tracker.coverage() for tracker in trackers},
        layers={tracker.name: tracker.by_layer() for tracker in trackers},
    )


def _show_inputs(harness: Harness, trackers: Sequence[GuardedTracker]) -> None:
    single = [tracker for tracker in trackers if not tracker.component.pairwise]
    paired = [tracker for tracker in trackers if tracker.component.pairwise]
    if single:
        for trial in seed_trials(harness.target, harness.setup.seeds, readings_for(single)):
            for tracker in single:
                tracker.update(trial)
    if paired:
        for block in _blocks(
            seed_trials(harness.target, harness.setup.seeds, readings_for(paired))
        ):
            rows = torch.arange(len(block), device=harness.setup.device)
            for shift in range(1, len(block)):
                pairs = replace(block, parent=block.take(rows.roll(shift)))
                for tracker in paired:
                    tracker.update(pairs)


def _blocks(trials: Iterable[Trial]) -> Iterator[Trial]:
    """The same rows in blocks of one size. Inputs are left out: they are large, and not needed."""
    waiting: list[Trial] = []
    for trial in trials:
        waiting.append(replace(trial, _inputs=trial.inputs.new_empty((len(trial), 0))))
        while sum(map(len, waiting)) >= PAIRED_INPUTS:
            joined = join_trials(waiting)
            yield joined.take(slice(PAIRED_INPUTS))
            waiting = [joined.take(slice(PAIRED_INPUTS, None))]
    if waiting:
        yield join_trials(waiting)
