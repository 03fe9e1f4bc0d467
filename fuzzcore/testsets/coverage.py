"""`fuzzcore coverage`: how much of a model a test set covers.

The inputs are run and shown to the same trackers that guide a campaign. Nothing is mutated or
stored. A pairwise tracker compares a mutant with its parent, so here it sees pairs of inputs.
The neurons that stay uncovered are listed, and `unreachable` finds those that no search can cover.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.loading import load_models, model_name
from fuzzcore.campaign.preflight.search import prepare_trackers, warn_of_saturation
from fuzzcore.contracts.batches import Trial, join_trials
from fuzzcore.engine.coverage import readings_for, seed_trials
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.errors import InputError
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.settings.declarations import Settings
from fuzzcore.settings.parsing import parse_for_command, parse_for_run
from fuzzcore.target.layers import neuron_names
from fuzzcore.testsets.unreachable import find_unreachable
from fuzzcore.util.result import Result

_DEFAULT_CRITERIA = ["nc", "kmnc", "tknc"]
#: These criteria count values outside each neuron's usual range, and are defaults only with
#: --profile. Without it, that range comes from the test set itself, so both would be 0.
_PROFILE_CRITERIA = ["nbc", "snac"]
#: Pairs grow with the square of the inputs, so inputs are paired only within blocks of this size.
_BLOCK_SIZE = 1000


@dataclass(frozen=True)
class Measurement(Result):
    """The coverage of a test set. Each attribute is a key of the JSON output."""

    model: str
    inputs: int
    #: `covered` and `total`, by criterion.
    coverage: dict[str, dict[str, Any]]
    #: `covered` and `total`, by criterion and then by layer.
    layers: dict[str, dict[str, dict[str, Any]]]
    #: The neurons that stay uncovered, as LAYER[INDEX], by each criterion that can name them.
    uncovered: dict[str, list[str]]
    #: Those of them for which bounds prove that no input in any input's ball can cover them.
    unreachable: dict[str, list[str]]
    #: The ball, in words, such as "L2 distance 0.88".
    ball: str
    #: Why some or all neurons were not bounded, or "".
    note: str


def measure_coverage(flags: Mapping[str, Any], listeners: Sequence[object] = ()) -> Measurement:
    """Measure a test set by the criteria of --coverage. `listeners` are added as plugins."""
    overrides = parse_for_command("coverage", flags)
    parse_for_run({key: flags.get(key) for key in ("radius", "norm")})  # 8/255 needs its norm.
    criteria = _DEFAULT_CRITERIA + (_PROFILE_CRITERIA if "profile" in overrides else [])
    defaults: dict[str, Any] = {"coverage": ["nearest"] if overrides.get("black_box") else criteria}
    settings = Settings(**defaults | overrides)
    if not settings.coverage:
        raise InputError("--coverage none leaves nothing to measure.", "Name a criterion.")
    registry = Registry([*settings.plugin, *listeners])
    unset = {"mutator", "oracle", "scheduler", "coverage"} - overrides.keys()
    specs = ComponentSpecs.of(registry, settings, dict.fromkeys(unset, PROJECT))
    models = load_models(registry, settings, specs)
    with open_harness(settings, models, only_measures=True) as harness:
        trackers = specs.make(GuardedTracker, harness.setup)
        prepare_trackers(harness, trackers)
        _show_inputs(harness, trackers)
        masks = {tracker.name: tracker.uncovered(in_any_way=True) for tracker in trackers}
        uncovered = {name: mask.cpu() for name, mask in masks.items() if mask is not None}
        unreachable, note = find_unreachable(harness, trackers, uncovered)
        names = list(neuron_names(harness.setup.layers if uncovered else ()))
    warn_of_saturation(trackers)
    return Measurement(
        model=model_name(settings.model),
        inputs=len(harness.setup.seeds),
        coverage={tracker.name: tracker.coverage() for tracker in trackers},
        layers={tracker.name: tracker.by_layer() for tracker in trackers},
        uncovered={name: list(compress(names, mask.tolist())) for name, mask in uncovered.items()},
        unreachable={
            name: list(compress(names, mask.tolist())) for name, mask in unreachable.items()
        },
        ball=str(harness.setup.ball),
        note=note,
    )


def _show_inputs(harness: Harness, trackers: Sequence[GuardedTracker]) -> None:
    """Update each tracker with every input, or with every ordered pair of inputs in a block."""
    for is_pairwise in (False, True):
        group = [tracker for tracker in trackers if bool(tracker.component.pairwise) == is_pairwise]
        if group:
            trials = seed_trials(harness.target, harness.setup.seeds, readings_for(group))
            for trial in _pairs(trials) if is_pairwise else trials:
                for tracker in group:
                    tracker.update(trial)


def _pairs(trials: Iterable[Trial]) -> Iterator[Trial]:
    """Yield trials in which each input has every other input of its block as its parent once."""
    for block in _blocks(trials):
        rows = torch.arange(len(block), device=block.seed_ids.device)
        for shift in range(1, len(block)):
            yield replace(block, parent=block.take(rows.roll(shift)))


def _blocks(trials: Iterable[Trial]) -> Iterator[Trial]:
    """Regroup trials into blocks of `_BLOCK_SIZE` rows, without their large, unneeded inputs."""
    waiting: list[Trial] = []
    for trial in trials:
        waiting.append(replace(trial, _inputs=trial.inputs.new_empty((len(trial), 0))))
        while sum(map(len, waiting)) >= _BLOCK_SIZE:
            joined = join_trials(waiting)
            yield joined.take(slice(_BLOCK_SIZE))
            waiting = [joined.take(slice(_BLOCK_SIZE, None))]
    if waiting:
        yield join_trials(waiting)
