"""Following gradients to the failure nearest to a seed, on the grid.

All four norms share one loop. A change takes a step along the gradient, and is projected into a
ball. The ball shrinks while the change fails, and grows while it does not. Both moves get smaller
over the run. The change is kept in floats, and the model gets its nearest input on the grid, so
whatever fails can be stored as it is.

The attacks that `Ascent` follows search for their radius or penalty over hundreds of steps. Here
the margin also says how far the boundary is, so that 20 steps come close.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fuzzcore.search.ascent import Ascent
from fuzzcore.search.changes import ChangeSpace

#: Takes `[rows, *shape]` inputs. Returns which of them fail, their margins, and the gradients.
Measure = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]

_TINY = 1e-12
#: The last step's length, as a share of the first's.
_LAST_STEP = 0.02
#: The largest shares by which one margin makes a radius grow and shrink.
_MOST_GROWTH, _MOST_SHRINKING = 0.1, 0.5
#: After this many failures in a row, a radius shrinks faster with each further one.
_USUAL_STREAK = 2


def least_distance(changes: ChangeSpace, starts: Tensor, measure: Measure, steps: int) -> Tensor:
    """Search from some inputs for the failures that are nearest to their seeds.

    Args:
        changes: The valid changes of the seeds.
        starts: `[rows, *shape]` valid inputs that fail, or nearly do.
        measure: Takes `[rows, *shape]` valid inputs. It returns `[rows]` bool for those that fail,
            `[rows]` margins that rise towards failure, and the margins' `[rows, *shape]` gradients.
            The search is fastest if a margin is 0 on the boundary.
        steps: How often to call `measure`.

    Returns:
        `[rows, *shape]`: the nearest input that failed or, if none did, the start.
    """
    ball = changes.ball
    method = Ascent.for_norm(changes, changes.of(starts))
    inputs, nearest = starts, starts.clone()
    radii = changes.distances(starts)
    least, streaks = torch.full_like(radii, torch.inf), torch.zeros_like(radii)
    # Without a grid, or in L2 and L1, any smaller distance is possible.
    grid_step = ball.least_distance if ball.norm in ("linf", "l0") else 0.0
    for done in range(steps):
        fails, margins, gradients = measure(inputs)
        fails, margins, distances = fails[:, None], margins[:, None], changes.distances(inputs)
        is_nearer = fails & (distances < least) & (distances > 0)
        least = distances.where(is_nearer, least)
        nearest[is_nearer[:, 0]] = inputs[is_nearer[:, 0]]
        if done == steps - 1:
            break
        gradients = ball.space.unscale(gradients).flatten(1)
        decay = _LAST_STEP + (1 - _LAST_STEP) * (1 + math.cos(math.pi * done / steps)) / 2
        # This share of the radius lies beyond the boundary, if the margin is linear.
        excess = margins / method.margin_at_stake(gradients, radii).clamp_(min=_TINY)
        excess = excess.where((margins > 0) == fails, 0).nan_to_num_(0)
        excess = excess.clamp_(-_MOST_GROWTH, _MOST_SHRINKING)
        # A long run of failures means that the boundary is still far, whatever the margin says.
        streaks = (streaks + 1) * fails
        pace = torch.where(fails, (streaks / _USUAL_STREAK).clamp_(min=1), -1) * decay
        radii = radii * (1 - excess - pace * method.radius_change).clamp_(min=1 - _MOST_SHRINKING)
        radii = radii.minimum(least - grid_step).clamp_(ball.least_distance, ball.radius)
        nearest_step = (radii / grid_step).round_() * grid_step if grid_step else radii
        inputs = changes.on_grid(method.step(gradients, nearest_step, decay))
    return nearest
