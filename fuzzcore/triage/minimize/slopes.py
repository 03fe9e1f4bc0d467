"""The direction in which an outcome gets firmer: from gradients, or from answers alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fuzzcore.target.target import Answer
from fuzzcore.triage.minimize.closest import Closest
from fuzzcore.triage.minimize.shrinking import per_row

_PROBES = 20
#: A probe's length against the change's, where it must flip an answer and where it need not.
_REACH, _REACH_WITH_LEADS = 0.3, 0.1
#: Probes of an image are smooth, with so many cells along a side.
_CELLS = (7, 10, 14, 20)


def exact(closest: Closest, inputs: Tensor, rows: Tensor) -> Tensor:
    def lead(answers: Sequence[Answer], part: slice) -> Tensor:
        return closest.leads(torch.stack([answer.scores for answer in answers], 1), rows[part])

    closest.tick(len(rows))
    return closest.rig.setup.space.unscale(closest.rig.target.joint_gradient(inputs, lead)[1])


class Probing:
    """Random probes, weighted by what they do to the lead or, without one, to the verdict."""

    def __init__(self, by_leads: bool) -> None:
        self._by_leads, self._rng = by_leads, torch.Generator().manual_seed(0)

    def __call__(self, closest: Closest, inputs: Tensor, rows: Tensor) -> Tensor:
        space = closest.rig.setup.space
        lengths = space.scale(inputs - closest.seeds[rows]).flatten(1).norm(dim=1)
        lengths *= _REACH_WITH_LEADS if self._by_leads else _REACH
        if space.levels:  # or it would round away
            lengths = lengths.clamp(min=0.5 * space.size**0.5 / space.levels)
        weighted, total = torch.zeros_like(inputs), torch.zeros_like(inputs)
        mean, base = torch.zeros_like(lengths), None
        for _ in range(_PROBES):
            probes = per_row(lengths, inputs) * self._direction(space.shape).to(inputs.device)
            tried = closest.offer(inputs + space.unscale(probes), rows)
            values = tried.leads.nan_to_num(0, 0, 0) if self._by_leads else tried.holds.float()
            base = values if base is None else base
            moved = space.scale(tried.inputs - inputs)
            weighted.addcmul_(moved, per_row(values - base, inputs))
            total += moved
            mean += (values - base) / _PROBES
        return weighted - per_row(mean, inputs) * total

    def _direction(self, shape: tuple[int, ...]) -> Tensor:
        """Of length 1. The rows of a batch share it."""
        if len(shape) == 3:
            cells = _CELLS[int(torch.randint(len(_CELLS), (), generator=self._rng))]
            coarse = [min(side, max(cells, cells * side // 64)) for side in shape[1:]]
            noise = torch.randn((1, shape[0], *coarse), generator=self._rng)
            noise = torch.nn.functional.interpolate(noise, shape[1:], mode="bilinear")[0]
        else:
            noise = torch.randn(shape, generator=self._rng)
        return noise / torch.linalg.vector_norm(noise)  # type: ignore[no-any-return]
