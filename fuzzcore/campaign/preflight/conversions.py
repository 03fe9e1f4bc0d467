"""Comparing converted models with their references at the start. None of this costs a query."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fuzzcore.campaign.build import generator
from fuzzcore.errors import log
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import expand
from fuzzcore.target.executor import Executor

#: The most seeds that get mutants. Large inputs get fewer, since they come in smaller batches.
_MOST_SEEDS = 32


@contextmanager
def checking_conversions(target: Executor, compact: Tensor, ball: Ball) -> Iterator[None]:
    """Compare a new campaign's models on mutants, and the target on all that the block runs.

    A model whose conversion differs becomes a black box. `compact` are the seeds.
    """
    for model in _converted(target):
        model.compare_with_reference(_seeds_and_mutants(model, compact, ball))
        _use_reference_if_different(model)
    with target.comparing():
        yield
    _use_reference_if_different(target)


def recheck_conversions(target: Executor, compact: Tensor, ball: Ball) -> None:
    """Compare a stored campaign's models. Its components may need their gradients and layers.

    So a conversion that differs stays as a guide, and only the answers come from the reference.
    """
    for model in _converted(target):
        model.check_conversion(_seeds_and_mutants(model, compact, ball))


def _use_reference_if_different(model: Executor) -> None:
    """Make the model a black box, and say why, if its conversion was seen to differ."""
    if (reference := model.reference) and reference.difference:
        log.warning(
            f"the conversion of {model.traits.role} to torch {reference.difference}.\n"
            f"It goes on as a black box through {reference.name}, "
            "without gradients and without layers."
        )
        model.drop_conversion()


def _converted(target: Executor) -> list[Executor]:
    return [m for m in (target, *target.against_models, *target.surrogates) if m.reference]


def _seeds_and_mutants(model: Executor, compact: Tensor, ball: Ball) -> Tensor:
    """Return some seeds, a mutant of each in the ball, and one as far as a transformation goes."""
    count = min(_MOST_SEEDS, max(2, model.batch_size // 2))
    rows = torch.arange(count, device=compact.device) * len(compact) // count
    seeds = expand(compact[rows].to(model.preprocess.device))
    shares = torch.rand(seeds.shape, generator=generator(seeds.device, 0), device=seeds.device)
    far = ball.space.snap(seeds + ball.space.unscale(shares - 0.5))
    return torch.cat([seeds, ball.confine(far, seeds)[0], far])
