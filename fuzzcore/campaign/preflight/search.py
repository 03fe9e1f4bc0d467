"""Checking that a search can mean something: its radius, and its coverage criteria."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fuzzcore.campaign.harness import Harness
from fuzzcore.contracts.setup import Setup
from fuzzcore.engine.coverage import show_profile
from fuzzcore.engine.guards import GuardedOracle, GuardedTracker
from fuzzcore.errors import InputError, ModelError, log
from fuzzcore.inputs.ball import default_radius
from fuzzcore.target.executor import Executor

_MUTANTS, _FEWEST_MUTANTS = 32, 8
#: The share of the random mutants, or of a criterion's total, from which a warning is given.
_NEARLY_ALL = 0.9
#: A radius is suspected of being too large from this many times the default.
_LARGE_RADIUS_FACTOR = 3
_VALUES_TO_COMPARE = 2**28


def check_radius(setup: Setup, target: Executor, usable: Tensor, rng: torch.Generator) -> None:
    """Warn of a radius that is too small to change anything, or too large to mean anything."""
    ball, seeds = setup.ball, setup.seeds
    ids = usable[torch.arange(_MUTANTS, device=setup.device) * len(usable) // _MUTANTS]
    mutants, distances = ball.confine(seeds.inputs(ids) + _noise(setup, rng), seeds.inputs(ids))
    usual = default_radius(setup.space, setup.norm)
    if (share := float((distances == 0).float().mean())) >= _NEARLY_ALL:
        log.warning(
            f"the radius is so small that {share:.0%} of random mutants round back to their seeds."
            f"\nOnly a few values can change at once. Raise --radius: the default is {usual:g}."
        )
    if (
        setup.radius < _LARGE_RADIUS_FACTOR * usual
        or not setup.task_plugin.has_classes
        or len(usable) < _FEWEST_MUTANTS
    ):
        return
    hint = (
        f"Findings this far from their seeds mean little. Lower --radius: the default is {usual:g}."
    )
    if (share := _share_in_conflict(setup, mutants, ids)) >= _NEARLY_ALL:
        log.warning(
            f"the radius is so large that {share:.0%} of random mutants are also within it of a "
            f"seed of another class: in a conflict region, where the right answer is unclear."
            f"\n{hint}"
        )
    elif (
        target.budget.left > 10 * _MUTANTS
        and (share := _share_failing(target, mutants, seeds.labels[ids])) >= _NEARLY_ALL
    ):
        log.warning(f"the radius is so large that {share:.0%} of random mutants fail.\n{hint}")


def _noise(setup: Setup, rng: torch.Generator) -> Tensor:
    """Return random changes that are about as long as the radius."""
    size, radius = setup.space.size, min(setup.radius, setup.space.size)
    signs = torch.rand((_MUTANTS, *setup.shape), generator=rng, device=setup.device) - 0.5
    each = {"l0": 1, "l1": radius / size, "l2": radius / math.sqrt(size), "linf": radius}
    lengths = signs.sign() if setup.norm == "linf" else signs * math.sqrt(12)
    return setup.space.unscale(lengths * each[setup.norm])


def _share_in_conflict(setup: Setup, mutants: Tensor, ids: Tensor) -> float:
    """Return the share of mutants that lie in the ball of a seed of another class.

    `ids` are the mutants' own seeds. If there are many seeds, only a sample of them is compared.
    """
    seeds = setup.seeds
    near = torch.zeros_like(ids, dtype=torch.bool)
    others = seeds.some(max(1, _VALUES_TO_COMPARE // mutants.numel()))
    for part in others.split(max(1, 2**18 // setup.space.size)):
        centres, labels = seeds.inputs(part), seeds.labels[part]
        for row in (~near).nonzero().squeeze(1).tolist():
            is_inside = setup.ball.contains(mutants[row].expand_as(centres), centres)
            near[row] = (is_inside & (labels != seeds.labels[ids[row]])).any()
    return float(near.float().mean())


def _share_failing(target: Executor, mutants: Tensor, labels: Tensor) -> float:
    """Return the share of the mutants that get a wrong class, or 0 if the model raises."""
    try:
        return float((target.run(mutants).scores.argmax(1) != labels).float().mean())
    except ModelError:  # The campaign will meet that crash too, and will handle it.
        return 0.0


def prepare_trackers(
    harness: Harness, trackers: Sequence[GuardedTracker], oracles: Sequence[GuardedOracle] = ()
) -> None:
    """Refuse --layers and --profile where nothing uses them, and show the trackers the profile."""
    settings, reads_layers = harness.settings, any(each.component.reads for each in trackers)
    is_used = {
        "layers": reads_layers or any(oracle.component.reads for oracle in oracles),
        "profile": any(tracker.needs_profile for tracker in trackers),
    }
    for name in is_used:
        if not is_used[name] and getattr(settings, name) is not None:
            raise InputError(
                f"--{name} would have no effect: no coverage criterion here uses it.",
                "Leave it out, or name one that does, such as --coverage kmnc.",
            )
    if reads_layers and not settings.layers and len(harness.setup.layers) == 1:
        log.warning(
            "no activation function was seen in the model, so only its outputs count for "
            "coverage.\nName other layers with --layers. TorchScript hides them all."
        )
    show_profile(harness.target, trackers, harness.profile)


def warn_of_saturation(trackers: Sequence[GuardedTracker]) -> None:
    """Warn of each tracker that is nearly full. Call this when they have seen only seeds."""
    for tracker in trackers:
        covered, total = tracker.coverage().values()
        if covered and total and covered >= _NEARLY_ALL * total:
            log.warning(
                f"the seeds alone saturate '{tracker.name}': they cover {covered:,} of {total:,}.\n"
                "It can neither guide a search nor tell test sets apart. Make it stricter "
                f"(see `fuzzcore plugins`), or use a finer criterion, such as kmnc with a large k."
            )
