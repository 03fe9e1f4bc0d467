"""Letting the mutators prepare for a campaign's seeds, and noting the seeds that they leave out."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from fuzzcore.campaign.build import generator
from fuzzcore.campaign.harness import Harness
from fuzzcore.contracts.setup import Setup
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.engine.mutation import ModelAccess
from fuzzcore.engine.mutator_guard import GuardedMutator, step_without_model
from fuzzcore.errors import InputError
from fuzzcore.target.executor import Executor

#: The random seed of `Mutator.prepare`. It is fixed, so that a claim does not depend on --rng.
_RNG = 0


def prepare_mutators(
    setup: Setup,
    target: Executor,
    mutators: Sequence[GuardedMutator],
    oracles: Sequence[GuardedOracle],
    usable: NDArray[np.bool_],
) -> dict[str, list[int]]:
    """Call `prepare` on each mutator that has it. `usable` is `[seeds]`: those that are fuzzed.

    Returns:
        The ids of the usable seeds that each of those mutators leaves out, by its name.
    """
    excluded = {}
    seed_ids = torch.from_numpy(np.flatnonzero(usable)).to(setup.device)
    for mutator in (each for each in mutators if each.implements("prepare")):
        access = ModelAccess(Evaluator(setup, target, oracles))
        make_step = step_without_model if mutator.hides_answers else access.make_step
        is_kept = mutator.prepare(seed_ids, make_step(generator(setup.device, _RNG), lambda: None))
        excluded[mutator.name] = seed_ids[~is_kept].tolist()
    return excluded


def require_generator(
    harness: Harness, mutators: Sequence[GuardedMutator], must_be_used: bool = True
) -> None:
    """Refuse a mutator that lacks its generator, and a generator that `must_be_used` and is not."""
    users = [mutator.name for mutator in mutators if mutator.component.uses_generator]
    if users and not harness.setup.generator:
        raise InputError(
            f"the mutator '{users[0]}' searches the codes of a generator, and there is none.",
            "Name a GAN's generator or an autoencoder's decoder with --generator MODEL.",
        )
    if harness.setup.generator and must_be_used and not users:
        entries = harness.models.registry.entries("mutator")
        names = (each.name for each in entries if getattr(each.value, "uses_generator", False))
        raise InputError(
            "--generator would have no effect: no mutator here searches its codes.",
            f"Leave it out, or add --mutator {' or '.join(names)}.",
        )
