"""Finding the 8-bit levels that a model cannot tell apart, as after a threshold or coarse rounding.

A *plateau* is a run of such levels. A value has its whole effect as soon as it enters a new one,
so a search that knows them needs far less distance.
"""

import torch
from torch import Tensor

from fuzzcore.inputs.space import EIGHT_BIT
from fuzzcore.target.executor import Executor

#: A model that tells these levels apart is taken to have no plateaus, unless it has a dead zone.
_TELLING_LEVELS = (100, 101, 102, 103)
#: All levels are run only if this many queries are left.
_LEAST_BUDGET = 1000
#: What the place of a row in its batch may do to a score, as a share of the largest.
_NOISE = 1e-6


def find_plateaus(target: Executor, seed: Tensor) -> tuple[int, ...]:
    """Return the first level of each plateau, or () if there are none or too few queries are left.

    `seed` is one 8-bit input. Every other one of its values is set to each level in turn.
    """

    def differ(inputs: Tensor) -> Tensor:
        scores = target.run(inputs).scores
        return (scores.diff(dim=0).abs() > _NOISE * scores.abs().max()).any(1)

    def at_levels(levels: Tensor) -> Tensor:
        inputs = seed.flatten().repeat(len(levels), 1)
        inputs[:, ::2] = levels[:, None] / EIGHT_BIT
        return inputs.view(-1, *seed.shape)

    levels = torch.arange(EIGHT_BIT + 1, device=seed.device)
    if target.budget.left < _LEAST_BUDGET:
        return ()
    has_dead_zone = target.layer_map.steps == "dead_zones"
    if not has_dead_zone and differ(at_levels(levels[list(_TELLING_LEVELS)])).all():
        return ()
    parts = (
        levels[start : start + target.batch_size + 1] for start in levels[: -1 : target.batch_size]
    )
    is_first = torch.cat([levels[:1] == 0, *(differ(at_levels(part)) for part in parts)])
    # The plateaus must hold for any input, and not only where half of the values are equal.
    firsts, rng = levels[is_first], torch.Generator().manual_seed(0)
    noise = torch.randint(len(levels), seed.shape, generator=rng, device="cpu").to(seed.device)
    lowered = firsts[is_first.cumsum(0) - 1][noise]
    if not 1 < len(firsts) < len(levels) or differ(torch.stack([noise, lowered]) / EIGHT_BIT).any():
        return ()
    return tuple(firsts.tolist())
