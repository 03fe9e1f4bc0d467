"""Checking the radius, with a few random mutants."""

import math

import torch
from torch import Tensor

from fuzzcore.contracts.setup import Setup
from fuzzcore.errors import ModelError, log
from fuzzcore.inputs.ball import default_radius
from fuzzcore.target.executor import Executor

_MUTANTS, _FEWEST_MUTANTS = 32, 8
_NEARLY_ALL = 0.9
#: A radius is suspected of being too large from this many times the default.
_SUSPECT = 3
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
        setup.radius < _SUSPECT * usual
        or not setup.task_plugin.has_classes
        or len(usable) < _FEWEST_MUTANTS
    ):
        return
    hint = (
        f"Findings this far from their seeds mean little. Lower --radius: the default is {usual:g}."
    )
    if (share := _in_conflict(setup, mutants, ids)) >= _NEARLY_ALL:
        log.warning(
            f"the radius is so large that {share:.0%} of random mutants are also within it of a "
            f"seed of another class: in a conflict region, where the right answer is unclear."
            f"\n{hint}"
        )
    elif (
        target.budget.left > 10 * _MUTANTS
        and (share := _failing(target, mutants, seeds.labels[ids])) >= _NEARLY_ALL
    ):
        log.warning(f"the radius is so large that {share:.0%} of random mutants fail.\n{hint}")


def _noise(setup: Setup, rng: torch.Generator) -> Tensor:
    """Return random changes that are about as long as the radius."""
    size, radius = setup.space.size, min(setup.radius, setup.space.size)
    signs = torch.rand((_MUTANTS, *setup.shape), generator=rng, device=setup.device) - 0.5
    each = {"l0": 1, "l1": radius / size, "l2": radius / math.sqrt(size), "linf": radius}
    lengths = signs.sign() if setup.norm == "linf" else signs * math.sqrt(12)
    return setup.space.unscale(lengths * each[setup.norm])


def _in_conflict(setup: Setup, mutants: Tensor, ids: Tensor) -> float:
    """Return the share of mutants in the ball of another class. Of many seeds, only some count."""
    seeds = setup.seeds
    near = torch.zeros_like(ids, dtype=torch.bool)
    others = seeds.some(max(1, _VALUES_TO_COMPARE // mutants.numel()))
    for part in others.split(max(1, 2**18 // setup.space.size)):
        centres, labels = seeds.inputs(part), seeds.labels[part]
        for row in (~near).nonzero().squeeze(1).tolist():
            is_inside = setup.ball.contains(mutants[row].expand_as(centres), centres)
            near[row] = (is_inside & (labels != seeds.labels[ids[row]])).any()
    return float(near.float().mean())


def _failing(target: Executor, mutants: Tensor, labels: Tensor) -> float:
    """Return the share of the mutants that get a wrong class."""
    try:
        return float((target.run(mutants).scores.argmax(1) != labels).float().mean())
    except ModelError:  # The campaign will meet that crash too, and will handle it.
        return 0.0
