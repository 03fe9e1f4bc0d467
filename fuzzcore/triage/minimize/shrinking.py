"""Making a change smaller without turning it."""

import torch
from torch import Tensor

from fuzzcore.engine.guards import GuardedMutator
from fuzzcore.triage.minimize.closest import Closest

_HALVINGS = 9
_MOST_REVERTS, _MOST_REVERTS_IF_COUNTED = 24, 400
_MOST_ROUNDS = 32
#: A chain has this many variants, roughly.
_VARIANTS = 32


def per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def approach(closest: Closest) -> None:
    """Bisect the line to the seed."""
    rows = closest.rows
    seeds, changes = closest.seeds[rows], closest.inputs[rows] - closest.seeds[rows]
    shares = seeds.new_full((len(rows),), 0.5)
    for halving in range(2, 2 + _HALVINGS):
        holds = closest.offer(seeds + per_row(shares, seeds) * changes, rows).holds
        shares += torch.where(holds, -1, 1) * 0.5**halving


def revert(closest: Closest) -> None:
    """Put values back, the least changed first, in groups that grow while that works."""
    setup, rows = closest.rig.setup, closest.rows
    changes = setup.space.scale(closest.inputs[rows] - closest.seeds[rows]).flatten(1).abs()
    counts = changes.count_nonzero(1)
    ranks = changes.where(changes > 0, torch.inf).argsort(dim=1, stable=True).argsort(1)
    starts, sizes = torch.zeros_like(counts), (counts // 8).clamp(min=1)
    is_counted = setup.norm == "l0" or not setup.space.levels
    for _ in range(_MOST_REVERTS_IF_COUNTED if is_counted else _MOST_REVERTS):
        if not len(left := (starts < counts).nonzero()[:, 0]):
            return
        own, start, size = rows[left], starts[left], sizes[left]
        group = (ranks[left] >= start[:, None]) & (ranks[left] < (start + size)[:, None])
        seeds = closest.seeds[own]
        holds = closest.offer(seeds.where(group.view_as(seeds), closest.inputs[own]), own).holds
        starts[left] += size * (holds | (size == 1))
        sizes[left] = torch.where(holds, 2 * size, size // 2).clamp(min=1)


def simplify(closest: Closest, mutator: GuardedMutator) -> None:
    """Take the best of a mutator's milder variants, until none is better."""
    for rows in closest.rows.split(max(1, closest.rig.target.step_rows // _VARIANTS)):
        for _ in range(_MOST_ROUNDS):
            before = closest.notes[rows]
            if not len(rows) or not (variants := mutator.simplify(closest.seeds[rows], before)):
                break
            inputs, parents, notes = variants
            if admitted := mutator.admitted(closest.samples(inputs, rows[parents], notes)):
                closest.offer(admitted.inputs, rows[parents[admitted.mutant_rows]], admitted.notes)
            rows = rows[(closest.notes[rows] != before).any(1)]
