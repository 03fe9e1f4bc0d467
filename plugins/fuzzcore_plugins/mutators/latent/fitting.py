"""Finding the code whose decoding is nearest to each seed."""

from collections.abc import Callable

import torch
from torch import Tensor

import fuzzcore

#: A fit starts from the best of some random codes. Their scale is unknown, so `_STARTS` codes are
#: drawn at each of these scales.
_SCALES, _STARTS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0), 16
#: The first and the longest step of each value of a code, as shares of the codes' scale.
_FIRST_STEP, _LONGEST_STEP = 0.1, 0.5
#: The step of a finite difference, in the same unit. A quantised generator ignores a tiny step.
_DIFFERENCE = 0.03
#: The number of seeds among which the usual distance is measured.
_SEEDS_FOR_DISTANCE = 64


def fit_codes(setup: fuzzcore.Setup, steps: int, step: fuzzcore.Step) -> Tensor:
    """Return `[seeds, size]`: the best code that `steps` steps of descent find for each seed."""
    generator, space, rng = setup.generator, setup.space, step.rng
    assert generator
    scales = torch.tensor(_SCALES, device=rng.device).repeat_interleave(_STARTS)
    starts = torch.randn(len(scales), generator.size, generator=rng, device=rng.device)
    starts *= scales[:, None]
    with torch.no_grad():
        decodings = space.to_unit(generator.decode(starts)).flatten(1)
    batches = torch.arange(len(setup.seeds), device=rng.device).split(generator.batch_size)
    seeds = (space.to_unit(setup.seeds.inputs(ids)).flatten(1) for ids in batches)
    gaps = torch.cat([torch.cdist(each, decodings) for each in seeds]).nan_to_num_(torch.inf)
    scale = float(scales[gaps.argmin(1)].median())
    # A larger start may saturate the generator, and then has no gradient to follow.
    nearest = gaps.masked_fill_(scales > scale, torch.inf).argmin(1)
    return torch.cat(
        [_descend(setup, starts[nearest[ids]], ids, scale, steps, step.tick) for ids in batches]
    )


def _descend(
    setup: fuzzcore.Setup,
    codes: Tensor,
    seed_ids: Tensor,
    scale: float,
    steps: int,
    tick: Callable[[], None],
) -> Tensor:
    """Improve the codes of one batch of seeds, and return the best that each has had."""
    generator, space, seeds = setup.generator, setup.space, setup.seeds.inputs(seed_ids)
    assert generator
    # Rprop adapts a step to each value of each code, so that their scales do not matter.
    optimiser = torch.optim.Rprop(
        [codes], lr=_FIRST_STEP * scale, step_sizes=(1e-6 * scale, _LONGEST_STEP * scale)
    )
    best, least = codes.clone(), torch.full_like(codes[:, 0], torch.inf)
    for _ in range(steps):
        tick()
        decodings, pull_back = linearise(generator, codes, codes.new_full((generator.size,), scale))
        residuals = space.scale(decodings - seeds)
        errors = residuals.flatten(1).norm(dim=1)
        is_better = errors < least
        best[is_better], least[is_better] = codes[is_better], errors[is_better]
        codes.grad = pull_back(space.scale(residuals))
        optimiser.step()
    return best


def linearise(
    generator: fuzzcore.Generator, codes: Tensor, units: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Decode codes, and return a function that turns gradients of the inputs into the codes'.

    Without gradients through the generator, that function decodes each code `size` more times.

    Args:
        generator: The campaign's generator.
        codes: `[rows, size]`.
        units: `[size]`: the usual scale of each value of a code.
    """
    leaf = codes.detach().requires_grad_(generator.has_gradients)
    with torch.set_grad_enabled(generator.has_gradients):
        decodings = generator.decode(leaf)

    def pull_back(gradients: Tensor) -> Tensor:
        if generator.has_gradients:
            return torch.autograd.grad(decodings, leaf, gradients)[0].nan_to_num(0, 0, 0)
        with torch.no_grad():
            changes = (generator.decode(leaf + move) - decodings for move in moves.diag())
            slopes = torch.stack([(each * gradients).flatten(1).sum(1) for each in changes], 1)
        return (slopes / moves).nan_to_num(0, 0, 0)

    moves = _DIFFERENCE * units
    return decodings.detach(), pull_back


def distances(space: fuzzcore.Space, inputs: Tensor, others: Tensor) -> Tensor:
    """Return the `[rows]` L2 distances between valid inputs, in shares of each value's range."""
    return space.measure(inputs - others).flatten(1).square().sum(1).sqrt()


def usual_distance(setup: fuzzcore.Setup) -> float:
    """Return the mean distance between two different seeds, or NaN if all seeds are the same."""
    seeds = setup.seeds.inputs(setup.seeds.some(_SEEDS_FOR_DISTANCE))
    pairs = torch.cat([distances(setup.space, seeds[n:], seed) for n, seed in enumerate(seeds)])
    return float(pairs[pairs > 0].mean())
