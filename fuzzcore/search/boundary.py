"""Walking along a decision boundary towards the seeds, without gradients.

Each round estimates the boundary's normal from random *probes* around a point on it, steps along
that normal, and finds the boundary again, as HopSkipJump does (Chen et al. 2020). The probes of an
image are smooth, as in QEBA (Li et al. 2020), since a network hardly reacts to the finest detail.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fuzzcore.inputs.space import Space
from fuzzcore.search.changes import ChangeSpace, unit_rows

_PROBES, _TRIES = 24, 5
#: The most values in the probes of one call.
_MOST_VALUES = 2**21
#: A probe's length, as a share of the change's. To alter a verdict, it must cross the boundary.
_PROBE_FOR_VERDICTS, _PROBE_FOR_MARGINS = 0.4, 0.1
#: The probes of an image with this side have about this many waves across it. The number grows
#: with the root of the side.
_USUAL_SIDE, _USUAL_WAVES = 28, 6
#: The share of the earlier estimates that a normal keeps in each round.
_MOMENTUM = 0.85
#: A step's first length, as a share of the change's, in L2 and in the other norms. Those cut off a
#: part of each step. After `_SLOWING` rounds, the length has fallen to 70%.
_L2_STEP, _OTHER_STEP, _SLOWING = 0.3, 0.6, 20
#: A round first tries this share of the last radius, and then moves the radius by halves of this.
_FIRST_TRY, _FIRST_MOVE = 0.97, 0.08


@dataclass
class BoundaryWalk:
    """Points on a decision boundary, one for each seed, which `advance` moves towards the seeds.

    The points may lie outside the ball. The fields are all of the state, so a caller can save them.

    Attributes:
        changes: The valid changes of the seeds.
        points: `[rows, values]`: the change from each seed to its point on the boundary.
        normals: `[rows, values]`: the estimates of the boundary's normal. They start as zeros.
        rounds: `[rows, 1]`: how often each row has advanced.
        queries: The number of inputs that a round runs for each row.
    """

    changes: ChangeSpace
    points: Tensor
    normals: Tensor
    rounds: Tensor
    queries: ClassVar[int] = _PROBES + _TRIES

    def advance(
        self,
        respond: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        rng: torch.Generator,
        has_margins: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Do one round.

        Args:
            respond: Takes valid inputs, and the row that each belongs to. It returns a bool for
                each that says whether it fails, and a number that is higher towards failure.
            rng: The source of all randomness.
            has_margins: Whether those numbers are margins. Otherwise they are only verdicts.

        Returns:
            The `[rows, *shape]` nearest inputs that failed in this round, and their `[rows]`
            distances. A distance is infinite if none did.
        """
        changes, ball = self.changes, self.changes.ball
        lengths = self.points.norm(dim=1, keepdim=True)
        share = _PROBE_FOR_MARGINS if has_margins else _PROBE_FOR_VERDICTS
        estimates = self._estimate_normals(share * lengths, respond, rng)
        self.normals = estimates.add_(self.normals, alpha=_MOMENTUM)
        first_step = _L2_STEP if ball.norm == "l2" else _OTHER_STEP
        lengths *= first_step / (1 + self.rounds / _SLOWING).sqrt()
        stepped = self.points + lengths * unit_rows(changes.movable(self.normals, self.points))
        radii, rows = _FIRST_TRY * changes.sizes(self.points), self._rows()
        nearest, least = changes.inputs(self.points), torch.full_like(radii, torch.inf)
        for halving in range(_TRIES):
            inputs = changes.on_grid(self._within(stepped, radii))
            fails, distances = respond(inputs, rows)[0][:, None], changes.distances(inputs)
            is_nearer = (fails & (distances < least))[:, 0]
            nearest[is_nearer], least[is_nearer] = inputs[is_nearer], distances[is_nearer]
            radii = radii * (1 + torch.where(fails, -1, 1) * _FIRST_MOVE / 2**halving)
        self.points, self.rounds = self._within(stepped, radii), self.rounds + 1
        return nearest, least[:, 0]

    def _rows(self) -> Tensor:
        return torch.arange(len(self.points), device=self.points.device)

    def _within(self, changes: Tensor, radii: Tensor) -> Tensor:
        """Project changes to these radii. No radius is less than the smallest possible change."""
        ball = self.changes.ball
        radii = radii.clamp(min=ball.least_distance)
        return self.changes.project(changes, radii.round() if ball.norm == "l0" else radii)

    def _estimate_normals(
        self,
        lengths: Tensor,
        respond: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        rng: torch.Generator,
    ) -> Tensor:
        """Return unit vectors along the covariance of such long probes with the responses."""
        space, (count, size) = self.changes.ball.space, self.points.shape
        if space.levels:  # A shorter probe would be rounded away.
            lengths = lengths.clamp(min=0.5 * math.sqrt(size) / space.levels)
        weighted, moved = torch.zeros_like(self.points), torch.zeros_like(self.points)
        total, first = torch.zeros_like(lengths), None
        at_once = max(1, _MOST_VALUES // (count * size))
        for start in range(0, _PROBES, at_once):
            rows = self._rows().repeat(min(at_once, _PROBES - start))
            probes = self.changes.take(rows)
            noise = _random_directions(space, len(rows), rng).to(lengths.device)
            inputs = probes.inputs(self.points[rows].addcmul_(noise, lengths[rows]))
            responses = respond(inputs, rows)[1].nan_to_num(0, 0, 0).view(-1, count, 1)
            # Responses count from the first, so that rounding does not hide their spread.
            first = responses[0] if first is None else first
            moves = probes.of(inputs).view(-1, count, size).sub_(self.points)
            moved += moves.sum(0)
            total += (responses - first).sum(0)
            weighted += moves.mul_(responses - first).sum(0)
        return unit_rows(weighted - moved * total / _PROBES)


def _random_directions(space: Space, count: int, rng: torch.Generator) -> Tensor:
    """Return `[count, values]` random rows of length 1. For an image, they are smooth."""
    noise = torch.randn((count, *space.shape), generator=rng, device=rng.device)
    if space.kind == "image":
        height, width = space.shape[1:]
        down = torch.fft.fftfreq(height, device=rng.device)[:, None]
        across = torch.fft.rfftfreq(width, device=rng.device)
        # The frequencies are in waves per pixel. The lowest are damped, but never left out.
        usual = _USUAL_WAVES / math.sqrt(_USUAL_SIDE * max(height, width))
        frequencies = torch.hypot(down, across) / usual
        spectrum = (1.5 * frequencies).clamp(0.25, 1) * torch.exp(-frequencies.square() / 2)
        noise = torch.fft.irfft2(torch.fft.rfft2(noise).mul_(spectrum), (height, width))
    return torch.nn.functional.normalize(noise.flatten(1), dim=1)
